"""An optimizer's parameter groups, and the ids of the tensors that hold their rates."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tapegraph.arguments import as_float
from tapegraph.opcodes.errors import TapeError
from tapegraph.opcodes.tape_data import listing
from tapegraph.tensor import Tensor, required

Parameters: TypeAlias = Iterable[Tensor] | Iterable[Mapping[str, Any]]

# The id of a group's rate: the first group's is `lr` or `NAME.lr`, and the others' add their number.
RATE_ID = re.compile(r"(?P<first>(?:.*\.)?lr)(?:\.[0-9]+)?")
# Behind a rate's id: the rate that its schedule scales, and the rate before it was rounded to the parameters' type.
BASE_SUFFIX, UNROUNDED_SUFFIX = ".base", ".unrounded"


@dataclass
class Group:
    """``settings`` holds the optimizer's arguments. Making a scheduler changes them to its first values."""

    number: int
    parameters: list[Tensor]
    settings: dict[str, Any]
    # The rate before any scheduler changed it, and the one that `train --lr` replaces, which is OneCycleLR's peak.
    initial_lr: float
    base_lr: float
    cycles_momentum: bool = False

    @property
    def rate_id(self) -> str:
        return f"lr.{self.number}" if self.number else "lr"


def non_negative(value: float, what: str, below: float = np.inf) -> float:
    number = as_float(value, what)
    if not 0 <= number < below:
        raise TapeError(f"{what} must be at least 0 and below {below}, not {value}")
    return number


def given_groups(params: Parameters, defaults: Mapping[str, Any]) -> list[tuple[list[Tensor], dict[str, Any]]]:
    """Each group's parameters and settings. A plain list of parameters is one group."""
    if isinstance(params, Tensor):
        raise TapeError(f"an optimizer takes a list of parameters: write [{params.id}], not {params.id}")
    if isinstance(params, Mapping) and "params" in params:
        raise TapeError("an optimizer takes a list of parameter groups: put this one in brackets")
    given: list[Any] = _listed(params)
    groups = []
    for number, group in enumerate(given if any(isinstance(each, Mapping) for each in given) else [{"params": given}]):
        if not isinstance(group, Mapping) or "params" not in group:
            raise TapeError(f"parameter group {number} must be a dict with the key 'params'")
        # PyTorch keeps any other key, so that a misspelt setting silently has no effect.
        if unknown := [key for key in group if key not in ("params", "name", *defaults)]:
            raise TapeError(f"parameter group {number} has {listing(unknown)}; the settings are {listing(defaults)}")
        parameters = [group["params"]] if isinstance(group["params"], Tensor) else _listed(group["params"])
        groups.append((list(map(required, parameters)), {key: group.get(key, each) for key, each in defaults.items()}))
    return groups


def _listed(params: Any) -> list[Any]:
    if not isinstance(params, Iterable):
        raise TapeError(f"an optimizer takes parameters, such as model.parameters(), not {type(params).__name__}")
    return list(params)
