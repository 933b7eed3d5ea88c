"""The way in for PyTorch modules. Importing this module does not import ``torch``."""

import importlib
from collections.abc import Mapping, Sequence
from typing import Any

from tapegraph.arguments import SizeLike
from tapegraph.opcodes.errors import TapeError
from tapegraph.tape import Tape


def from_torch(
    module: Any, inputs: Mapping[str, Any], *, shapes: Mapping[str, Sequence[SizeLike]] | None = None
) -> Tape:
    """A tape with a ``torch.nn.Module`` in eval mode as ``"predict"``, and in training mode as ``"forward"``.

    ``inputs`` has an example for each argument of ``forward``. One that is no tensor is fixed. An input's first axis is
    ``"batch"``, unless ``shapes`` names its free sizes. Ids are the names in the module's ``state_dict``. The module
    is left as it was. One error lists all that is unsupported.
    """
    try:
        importlib.import_module("torch")
    except ImportError as error:
        raise TapeError(f"from_torch needs PyTorch ({error}): pip install 'tapegraph[torch]'") from None
    from tapegraph.aten.translation import translate

    return translate(module, inputs, {} if shapes is None else shapes)
