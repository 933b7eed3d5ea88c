"""The way in for ONNX models. Importing this module does not import ``onnx``."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from tapegraph.arguments import SizeLike
from tapegraph.files.atomic import PathLike
from tapegraph.onnx.extra import require_onnx
from tapegraph.tape import Tape

if TYPE_CHECKING:
    from onnx import ModelProto


def from_onnx(path_or_model: PathLike | ModelProto, shapes: Mapping[str, Sequence[SizeLike]] | None = None) -> Tape:
    """A tape with an ONNX model as its program ``"predict"``, and ONNX's names as ids.

    The model's open axes stay free under their own names, and its batch axis becomes ``"batch"``. ``shapes`` fixes or
    renames them, by input name, or frees a batch size that the model fixes. One error lists all that is unsupported.
    """
    require_onnx("importing")
    from tapegraph.onnx.loading import load_model
    from tapegraph.onnx.translation import translate

    return translate(load_model(path_or_model), {} if shapes is None else shapes)
