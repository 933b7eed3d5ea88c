"""The way out to ONNX. Importing this module does not import ``onnx``."""

from tapegraph.files.atomic import PathLike
from tapegraph.onnx.extra import require_onnx
from tapegraph.opcodes.tape_data import TapeData


def export_onnx(data: TapeData, program: str, path: PathLike) -> None:
    """Write a program as an ONNX model, whole or not at all. One error lists all that cannot be exported."""
    require_onnx("exporting")
    from tapegraph.onnx.writing import write_model

    write_model(data, data.program(program), path)
