"""Reads a model and its tensors. External data is read only from inside the model's folder."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from tapegraph.files.atomic import PathLike, reading
from tapegraph.importing.problems import unsupported_type
from tapegraph.opcodes.dtypes import DTYPES, FLOAT32, Array, DType
from tapegraph.opcodes.errors import FormatError, TapeError

_DTYPE_BY_CODE: dict[int, DType] = {onnx.helper.np_dtype_to_tensor_dtype(dtype): dtype for dtype in DTYPES}
# Half-precision floats are widened wherever they occur.
_DTYPE_BY_CODE |= dict.fromkeys((onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16), FLOAT32)
_SHARED_STORE_MARK = ".huggingface-shared-blobs"


def dtype_of(code: int) -> DType:
    if code not in _DTYPE_BY_CODE:
        known = code in onnx.TensorProto.DataType.values()
        raise unsupported_type(onnx.TensorProto.DataType.Name(code).lower() if known else f"number {code}")
    return _DTYPE_BY_CODE[code]


@dataclass(frozen=True)
class Model:
    proto: onnx.ModelProto
    path: Path | None

    def array(self, tensor: onnx.TensorProto) -> Array:
        try:
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                data = self._external_bytes({entry.key: entry.value for entry in tensor.external_data})
                tensor = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data)
            if min(tensor.dims, default=0) < 0:
                raise ValueError(f"its shape is {tuple(tensor.dims)}")
            if tensor.data_type == onnx.TensorProto.BFLOAT16:  # Older onnx packages give only its bits.
                bits = np.frombuffer(tensor.raw_data, "<u2") if tensor.raw_data else np.array(tensor.int32_data)
                return (bits.astype(np.uint32) << 16).view(FLOAT32).reshape(tuple(tensor.dims))
            array = np.asarray(onnx.numpy_helper.to_array(tensor))
            if array.dtype.names:  # Older onnx packages disguise 4-bit integers and 8-bit floats as bytes.
                raise FormatError(f"the type {array.dtype.names[0]} needs a newer onnx package")
            return array.astype(FLOAT32) if array.dtype == np.float16 else array
        except (ValueError, TypeError, KeyError) as error:
            raise FormatError(f"a tensor is damaged: {error}") from None

    def dense(self, sparse: onnx.SparseTensorProto) -> Array:
        """An index is a flat position, or a row of coordinates."""
        values, indices, shape = self.array(sparse.values), self.array(sparse.indices), tuple(sparse.dims)
        try:
            places = np.unravel_index(indices, shape) if indices.ndim == 1 else tuple(indices.T)
            if values.shape != indices.shape[:1]:
                raise ValueError(f"it has the values {values.shape} for the indices {indices.shape}")
            array = np.zeros(shape, values.dtype)
            array.flat[np.ravel_multi_index(places, shape)] = values
        except (ValueError, TypeError, MemoryError) as error:
            raise FormatError(f"a sparse tensor is damaged: {error}") from None
        return array

    def _external_bytes(self, entries: dict[str, str]) -> bytes:
        source = self._external_file(entries.get("location", ""))
        with reading(source) as file:
            size, offset = os.fstat(file.fileno()).st_size, int(entries.get("offset", 0))
            length = int(entries.get("length", size - offset))
            if not 0 <= offset <= offset + length <= size:
                raise FormatError(f"external data lies beyond the {size} bytes of {source.name!r}")
            file.seek(offset)
            return file.read(length)

    def _external_file(self, location: str) -> Path:
        if self.path is None:
            raise FormatError("the model has external data that is not loaded: pass the path of its file")
        source = Path(os.path.realpath(self.path.parent / location))
        inside = source.is_relative_to(os.path.realpath(self.path.parent))
        # A download cache links a model and its data to two files that lie side by side elsewhere.
        beside = source.parent == Path(os.path.realpath(self.path)).parent
        if (
            Path(location).is_absolute()
            or ".." in Path(location).parts
            or not (inside or beside or _in_same_cache(self.path, source))
        ):
            raise FormatError(f"the external data {location!r} must lie inside the model's folder")
        if not source.is_file():
            raise FormatError(f"the external data {location!r} is not a file in {os.fspath(self.path.parent)!r}")
        return source


def _in_same_cache(model: Path, data: Path) -> bool:
    """A Hugging Face cache keeps a file among its repository's blobs, or in a store that all repositories share."""
    for snapshots in Path(os.path.realpath(model.parent)).parents:
        if snapshots.name == "snapshots":
            store = snapshots.parent.parent / "blobs"
            shared = data.parent.parent == store and (store / _SHARED_STORE_MARK).is_file()
            if shared or data.parent == snapshots.parent / "blobs":
                return True
    return False


def load_model(source: PathLike | onnx.ModelProto) -> Model:
    if isinstance(source, onnx.ModelProto):
        proto, path, what = source, None, "the model"
    elif isinstance(source, str | os.PathLike):
        proto, path, what = onnx.ModelProto(), Path(source), repr(os.fspath(source))
        try:
            with reading(source) as file:
                proto.ParseFromString(file.read())
        except DecodeError:
            raise FormatError(f"{what} is damaged, or is not an ONNX model") from None
    else:
        raise TapeError(f"expected a path or an onnx.ModelProto, not {type(source).__name__}")
    if not proto.graph.output:
        raise FormatError(f"{what} is not an ONNX model: it has no graph with an output")
    try:
        return Model(onnx.inliner.inline_local_functions(proto) if proto.functions else proto, path)
    except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        raise FormatError(f"the functions of {what} cannot be inlined: {error}") from None
