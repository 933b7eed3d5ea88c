"""The vector registers that tiles are shaped for."""

import importlib
import os
from typing import NamedTuple

from tapegraph.opcodes.dtypes import DType
from tapegraph.opcodes.errors import DeviceError

CACHE_LINE = 64
# NumPy's name for each feature, and the width of its vectors in bits.
_FEATURES = {
    "avx2": ("AVX2", 256),
    "avx512": ("AVX512VL", 512),
    "avx512_bf16": ("AVX512BF16", 512),
    "neon": ("ASIMD", 128),
}


class Machine(NamedTuple):
    """The vector width to use, and those of the features above that the kernels may rely on."""

    vector_bytes: int = 16
    features: frozenset[str] = frozenset()

    @property
    def registers(self) -> int:
        return 32 if self.features & {"avx512", "neon"} else 16

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize

    @property
    def formula_lanes(self) -> int:
        """The lanes of a formula's vectors. It may mix types, so all have as many as a vector of float32."""
        return self.vector_bytes // 4


def host_machine() -> Machine:
    """This CPU. ``TAPEGRAPH_VECTOR_BITS`` narrows its vectors, to round as a machine with narrower ones does."""
    limit = os.environ.get("TAPEGRAPH_VECTOR_BITS") or "512"
    if limit not in ("128", "256", "512"):
        raise DeviceError(f"TAPEGRAPH_VECTOR_BITS must be 128, 256 or 512, not {limit!r}")
    present = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
    usable = {name: bits for name, (flag, bits) in _FEATURES.items() if present.get(flag) and bits <= int(limit)}
    return Machine(max(usable.values(), default=128) // 8, frozenset(usable))


def narrowed(lanes: int, columns: int) -> int:
    """Fewer lanes for a few columns, because some CPUs take two cycles for their widest vectors."""
    return min(lanes, max(4, 1 << (columns - 1).bit_length()))
