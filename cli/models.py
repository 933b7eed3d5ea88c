"""Opens the model that a command is given: a tape, or an ONNX file."""

from pathlib import Path

from tapegraph.files.atomic import reading
from tapegraph.files.formats import Format, identify
from tapegraph.files.tape_file import read_tape
from tapegraph.onnx.importer import from_onnx
from tapegraph.opcodes.tape_data import TapeData
from tapegraph.tape import data_of


def is_onnx(path: Path) -> bool:
    """ONNX has no signature, so the name decides where the content does not."""
    with reading(path) as file:
        kind = identify(file)
    return kind is Format.ONNX or (kind is None and path.suffix.lower() == ".onnx")


def read_model(path: Path, values: bool = True) -> TapeData:
    """Without ``values``, a tape's tensors are not read. An ONNX model's always are, as its shapes may need them."""
    return data_of(from_onnx(path)) if is_onnx(path) else read_tape(path, values)
