"""Runs a sample in both libraries, and compares results, types and gradients."""

import warnings
from functools import cache
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map

import tapegraph as tg
from tapegraph.opcodes.dtypes import DTYPE_BY_NAME

RIGHT, REFUSED, WRONG = "right", "refused", "wrong"
# ``item`` needs a value while recording, and the method ``unfold`` is not the function of that name.
OTHER_MEANING = ("item", "unfold")
# Only the shapes and types of their results can agree.
RANDOM = ("dropout", "dropout1d", "dropout2d", "dropout3d", "multinomial", "rand_like", "randn", "randn_like")
# Where a tensor lives and how it is stored. A session decides that, so they are left out of the call.
PLACEMENT = ("device", "inplace", "layout", "memory_format", "requires_grad")
# These entries call their function with the arguments in another order.
REORDERED = {
    "einsum": lambda tensors, equation: tg.einsum(equation, tensors),
    "embedding": lambda weight, index, **options: tg.embedding(index, weight, **options),
    "where": lambda x, condition, other: tg.where(condition, x, other),
}
# Its indices repeat, and PyTorch then gives a gradient to values that were overwritten. So PyTorch does not check
# this entry's gradient either, but that of the variant "grad".
UNCHECKED_GRADIENT = "nn.functional.max_unpool2d"
TOLERANCE = {"float32": 2e-4, "float64": 1e-6}


class Outcome(NamedTuple):
    verdict: str
    detail: str = ""


def short_name(entry):
    return entry.name.removeprefix("nn.functional.")


def counterpart(entry):
    name = short_name(entry)
    if name in tg.__all__:
        return REORDERED.get(name, getattr(tg, name))
    member = getattr(tg.Tensor, name, None)
    return member.fget if isinstance(member, property) else member


@cache
def entries():
    """By their full names."""
    from torch.testing._internal.common_methods_invocations import op_db

    return {each.full_name: each for each in op_db if counterpart(each) and each.name not in OTHER_MEANING}


def _type_name(value):
    dtype = value.dtype if isinstance(value, torch.Tensor) else value
    return str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else None


def samples(entry, dtype):
    dtype = getattr(torch, dtype)
    if not entry.supports_dtype(dtype, "cpu"):
        return []
    torch.manual_seed(0)
    # The method sample_inputs searches the call stack, which takes longer than the comparisons.
    return list(entry.sample_inputs_func(entry, "cpu", dtype, entry.supports_autograd and dtype.is_floating_point))


def _arguments(sample):
    return (sample.input, *sample.args), sample.kwargs


def _listed(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def _in_pytorch(entry, sample, widened=False):
    """The arguments, the results ``yN``, and the seeds that flowed into those."""

    def leaf(each):
        if not isinstance(each, torch.Tensor):
            return each
        dtype = torch.float64 if widened and each.is_floating_point() else each.dtype
        return each.detach().to(dtype, copy=True).requires_grad_(each.requires_grad)

    args, kwargs = tree_map(leaf, _arguments(sample))
    # It may overwrite an argument, such as running statistics.
    copies = tree_map(lambda each: each.clone() if isinstance(each, torch.Tensor) else each, (args, kwargs))
    results = _listed(entry(*copies[0], **copies[1]))
    generator = torch.Generator().manual_seed(0)
    seeds = {
        i: torch.randn(each.shape, generator=generator).to(each.dtype)
        for i, each in enumerate(results)
        if each.requires_grad
    }
    if seeds and entry.supports_autograd and entry.full_name != UNCHECKED_GRADIENT:
        torch.autograd.backward([results[i] for i in seeds], list(seeds.values()))
    return (args, kwargs), {f"y{i}": each.detach().numpy() for i, each in enumerate(results)}, seeds


def _here(entry, arguments, seeds, device):
    tape, feeds, wanted, numbers = tg.Tape(), {}, {}, count()

    def converted(each):
        if not isinstance(each, torch.Tensor):
            return _type_name(each) or (tuple(each) if isinstance(each, torch.Size) else each)
        name, array = f"x{next(numbers)}", each.detach().numpy()
        if "_norm" in entry.name and not each.requires_grad:
            return tape.state(name, array)
        feeds[name], tensor = array, tape.input(name, array.shape, array.dtype, each.requires_grad)
        if each.grad is not None:
            wanted[f"d{name}"] = tensor
        return tensor

    with tape.record("main"):
        args, kwargs = arguments
        args, kwargs = tree_map(converted, (args, {key: each for key, each in kwargs.items() if key not in PLACEMENT}))
        for i, result in enumerate(_listed(counterpart(entry)(*args, **kwargs))):
            tape.output(f"y{i}", result)
            if i in seeds and result.requires_grad and result.shape == tuple(seeds[i].shape):
                feeds[f"dy{i}"] = seeds[i].numpy()
                result.backward(tape.input(f"dy{i}", result.shape, result.dtype))
        for name, tensor in wanted.items():
            tape.output(name, tg.zeros_like(tensor) if tensor.grad is None else tensor.grad)
    with tg.Session(tape, device) as session:
        return session.run("main", feeds)


def _gradients(arguments):
    tensors = [each for each in tree_leaves(arguments) if isinstance(each, torch.Tensor)]
    return {f"dx{i}": each.grad.numpy() for i, each in enumerate(tensors) if each.grad is not None}


def _difference(returned, expected, values):
    if returned.keys() != expected.keys():
        return f"{sorted(returned)} in place of {sorted(expected)}"
    coarsest = max((TOLERANCE.get(each.dtype.name, 0) for each in expected.values()), default=0)
    for name, wanted in expected.items():
        found = returned[name]
        if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
            return f"{name} is {found.dtype} {found.shape}, not {wanted.dtype} {wanted.shape}"
        if wanted.dtype.kind == "f":
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            agree = np.isclose(found, wanted, coarsest, coarsest * max(min(scale, 100), 0.1), equal_nan=True)
        else:
            agree = found == wanted
        if values and not np.all(agree):
            return f"{name} has {found[~agree][:3]} in place of {wanted[~agree][:3]}"
    return None


def outcome(entry, sample, device="reference"):
    """A refusal is an error that says what is wrong, or Python's for an argument that the function lacks."""
    if lacking := {_type_name(each) for each in tree_leaves(_arguments(sample))} - {None, *DTYPE_BY_NAME}:
        return Outcome(REFUSED, f"tapes have no {lacking.pop()}")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        arguments, expected, seeds = _in_pytorch(entry, sample)
        try:
            returned = _here(entry, arguments, seeds, device)
        except Exception as error:
            refused = isinstance(error, tg.TapeError) or (isinstance(error, TypeError) and " argument" in str(error))
            return Outcome(REFUSED if refused else WRONG, f"{type(error).__name__}: {error}")
    random = short_name(entry) in RANDOM or sample.kwargs.get("dropout_p")
    difference = _difference(returned, expected | _gradients(arguments), values=not random)
    if difference and difference.startswith("dx"):
        # PyTorch's own rounding can exceed the tolerance, as where a norm's true gradient is 0.
        exact = _gradients(_in_pytorch(entry, sample, widened=True)[0])
        rounded = {name: exact[name].astype(each.dtype) for name, each in _gradients(arguments).items()}
        difference = _difference(returned, expected | rounded, values=not random)
    return Outcome(WRONG, difference) if difference else Outcome(RIGHT)


def spread(items, most):
    """At most so many, evenly spaced."""
    return [items[i * len(items) // most] for i in range(most)] if most and len(items) > most else items
