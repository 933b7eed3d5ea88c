"""What a compiled kernel is specialised on, and where its generated parts find their arguments.

A kernel is a template, written in Numba and compiled once, with the PTX of a formula inlined at each of its slots.
Threads work on a vec4: up to four neighbours along one axis, which one 128-bit access can move.
"""

from enum import StrEnum
from typing import NamedTuple

import numpy as np

from tapegraph.opcodes.dtypes import DType
from tapegraph.opcodes.primitives.formula import Formula
from tapegraph.opcodes.primitives.nodes import ReduceOp

VEC4 = 4
# Bytes that each thread of the copy kernel moves.
COPIED_BYTES = 16
# Up to this size a kernel moves pinned memory, which spares a graph the handovers to a copy engine and back.
MAX_KERNEL_COPY_BYTES = 2**18
WARP = 32
# What each block of a joined kernel reads first, to find its step.
JOINED_ROW_WORDS = 4
THREADS = 256
PRODUCT_THREADS = 128
# Blocks of a product that share a multiprocessor, so that one computes while another waits.
PRODUCT_BLOCKS = 3
# Attention's forward pass would spill with as many.
ATTENTION_BLOCKS = 2
# The running totals that each template of a reduction keeps for a result. Those of "moments" are the sum, the sum of
# squared deviations from the mean, the count, and the mean less any one number.
TOTALS = {"reduce": 1, "sums": 2, "moments": 4}
# A block sorts this many of a scatter's indices in shared memory, and a launch merges this many runs into one.
SORTED_RUN, MERGED_RUNS = 2048, 8
# The results along a row that one thread of a depthwise convolution computes.
STRIP = 4
NO_FORMULA = Formula((), ())
# The oldest GPUs that the CUDA 13 toolchain serves, and the first with TF32 and bfloat16.
OLDEST_CAPABILITY = (7, 5)
TENSOR_CORE_CAPABILITY = (8, 0)


class Rounding(StrEnum):
    """What a product's operands are rounded to, for tensor cores. The value ends the kernel's name."""

    NONE = ""
    TF32 = "_tf32"
    BFLOAT16 = "_bf16"


class Tile(NamedTuple):
    """One block of a product computes ``rows`` by ``columns`` results, ``step`` terms of their sums at a time."""

    rows: int
    columns: int
    step: int
    rounding: Rounding = Rounding.NONE

    @property
    def terms_per_cell(self) -> int:
        """How many terms of a sum lie in one cell of shared memory."""
        return 2 if self.rounding is Rounding.BFLOAT16 else 1

    @property
    def unrounded(self) -> "Tile":
        """The tile that runs the same launch without tensor cores. Its step divides this one's."""
        return next(tile for tile in (SMALL_TILE, NARROW_TILE, LARGE_TILE) if tile[:2] == self[:2])


SMALL_TILE = Tile(32, 32, 32)
NARROW_TILE = Tile(128, 32, 16)
LARGE_TILE = Tile(128, 64, 16)
# Two terms share a cell, so the large tile's steps are twice as deep in the same shared memory.
SMALL_BFLOAT16_TILE = Tile(32, 32, 32, Rounding.BFLOAT16)
LARGE_BFLOAT16_TILE = Tile(128, 64, 32, Rounding.BFLOAT16)
# Of attention's scores. The operands and the weights of each take 43 KiB of shared memory.
ATTENTION_TILE = Tile(64, 32, 64)
ATTENTION_GRADIENT_TILE = Tile(32, 32, 64)


class KernelTemplate(NamedTuple):
    """``codegen/toolchain.py`` has the function for each ``name``."""

    name: str
    dtype: DType | None = None
    tile: Tile | None = None

    @property
    def threads(self) -> int:
        return PRODUCT_THREADS if self.tile else THREADS

    @property
    def resident_blocks(self) -> int:
        """The blocks that must fit on a multiprocessor together, which limits a thread's registers."""
        if self.name == "attention":
            return ATTENTION_BLOCKS
        return PRODUCT_BLOCKS if self.tile else 1

    @property
    def joins(self) -> bool:
        """Whether its steps may share a launch. A large tile has no registers for arguments that come from a table."""
        return self.name != "scatter" and self.tile in (None, SMALL_TILE, SMALL_BFLOAT16_TILE)


class FormulaSlot(NamedTuple):
    """A place in a template for a formula, and the layout of its arguments. The methods give their byte offsets.

    The generated code keeps integer cursors: each view's offset, then each bounded coordinate, then the elements left
    in the vec4's row. A walk is a list of axes. It splits a flat index into a position along each, and moves every
    cursor by that position times its stride.
    """

    formula: Formula
    views: int
    bounds: int
    walks: int
    rank: int
    # In a row-wise map, the views that have one element for each row.
    per_row: tuple[int, ...] = ()

    @property
    def outputs(self) -> dict[int, int]:
        """The term that each output stores, by the number of its view."""
        return dict(enumerate(self.formula.results, self.views - len(self.formula.results)))

    @property
    def cursors(self) -> int:
        return self.views + self.bounds + 1

    @property
    def constants(self) -> int:
        return sum(term.operation == "constant" for term in self.formula.terms)

    def address_at(self, view: int) -> int:
        return 8 * view

    def constant_at(self, constant: int) -> int:
        return 8 * (self.views + constant)

    def cursor_at(self, cursor: int) -> int:
        """Where a cursor's three words lie: its start, its stride inside a vec4, and a limit.

        A coordinate must stay below its limit. A view takes a vector access when the vec4 has more cells than that.
        """
        return self.constant_at(self.constants) + 12 * cursor

    @property
    def axis_bytes(self) -> int:
        """An axis holds its size, the multiplier and shift that divide by it, and each cursor's stride."""
        return 4 * (3 + self.cursors)

    def walk_at(self, walk: int) -> int:
        """Where a walk lies: its number of axes, and then the axes from the innermost on."""
        return self.cursor_at(self.cursors) + walk * (4 + self.rank * self.axis_bytes)

    @property
    def nbytes(self) -> int:
        return -(-self.walk_at(self.walks) // 8) * 8


class Kernel(NamedTuple):
    """All that a kernel is compiled from. It holds no size, so one compiled kernel serves every shape."""

    template: KernelTemplate
    slots: tuple[FormulaSlot, ...]
    combine: ReduceOp | None = None

    @property
    def name(self) -> str:
        return f"tapegraph_{self.template.name}"


class JoinedKernel(NamedTuple):
    """Each block runs one of the members, on arguments from a table. They all have the same number of threads."""

    members: tuple[Kernel, ...]

    @property
    def name(self) -> str:
        return "tapegraph_joined"

    @property
    def template(self) -> KernelTemplate:
        return self.members[0].template


COPY = Kernel(KernelTemplate("copy", np.dtype(np.uint8)), ())
