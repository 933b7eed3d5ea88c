"""Lends a module out to be traced and run, and puts everything back."""

import copy
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from tapegraph.aten.dtypes import widened


@contextmanager
def restored(module: torch.nn.Module) -> Iterator[None]:
    """Meanwhile its half-precision tensors are widened, and those that are not parameters are copies.

    Modes, attributes and random generators are restored. A deep copy would need the weights' memory once more, and
    some modules allow none.
    """
    attributes = {each: dict(vars(each)) for each in module.modules()}
    containers = [value for held in attributes.values() for value in held.values() if isinstance(value, dict | list)]
    contents = [copy.copy(container) for container in containers]
    parameters = [(each, each.data, each.requires_grad) for each in module.parameters()]
    gpus = {each.device.index for each in module.parameters() if each.is_cuda}
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        for parameter, data, _ in parameters:
            parameter.data = widened(data)
        _copy_other_tensors(module)
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for parameter, data, requires_grad in parameters:
            parameter.data, parameter.requires_grad = data, requires_grad
        for container, content in (
            *zip(containers, contents, strict=True),
            *((vars(k), v) for k, v in attributes.items()),
        ):
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(content)


def _copy_other_tensors(module: torch.nn.Module) -> None:
    copies: dict[torch.Tensor, torch.Tensor] = {}
    for each in module.modules():
        for held in (each._buffers, vars(each)):
            for name, value in held.items():
                if isinstance(value, torch.Tensor) and not value.requires_grad:
                    held[name] = copies.setdefault(value, widened(value).clone())
