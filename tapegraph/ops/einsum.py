"""Einstein summation, as matrix products of two operands at a time."""

import re
import string
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from tapegraph.opcodes.dtypes import FLOATS
from tapegraph.opcodes.errors import ShapeError
from tapegraph.opcodes.sizes import Dim, broadcast_shapes, differ, element_count
from tapegraph.ops.shapes import diagonal
from tapegraph.tensor import Tensor, promote, recorder_of, required

_SUBSCRIPTS = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")
# The labels that PyTorch's lists of numbers stand for.
_LETTERS = string.ascii_uppercase + string.ascii_lowercase


class _Operand(NamedTuple):
    """A label for each axis. Those of an ellipsis are numbers, which count down to "1"."""

    tensor: Tensor
    labels: list[str]

    def arranged(self, *groups: Sequence[str]) -> Tensor:
        """With an axis for each group of labels."""
        sizes = dict(zip(self.labels, self.tensor.shape, strict=True))
        moved = self.tensor.permute([self.labels.index(label) for group in groups for label in group])
        return moved.reshape([element_count(sizes[label] for label in group) for group in groups])

    def summed_to(self, kept: Collection[str]) -> "_Operand":
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        return _Operand(self.tensor.sum(axes), [label for label in self.labels if label in kept]) if axes else self


def einsum(equation: Any, *operands: Any) -> Tensor:
    """Products of the operands' elements, summed over the labels that the result lacks: ``"bij,bjk->bik"``.

    Operands are multiplied from left to right. Each may instead be followed by a list of numbers, as in PyTorch.
    """
    if isinstance(equation, Tensor):
        return _einsum_of_lists([equation, *operands])
    tensors = operands[0] if len(operands) == 1 and isinstance(operands[0], list | tuple) else operands
    inputs, arrow, output = str(equation).replace(" ", "").partition("->")
    terms = inputs.split(",")
    if len(terms) != len(tensors) or not all(map(_SUBSCRIPTS.fullmatch, [*terms, output])):
        raise ShapeError(f"einsum: {equation!r} is not an equation for {len(tensors)} operands")
    promoted = promote(*map(required, tensors))
    labelled = [_labelled(term, tensor) for term, tensor in zip(terms, promoted, strict=True)]
    sizes = _sizes(labelled)
    if not arrow:
        output = "..." + "".join(
            sorted(label for label, uses in Counter(inputs).items() if label.isalpha() and uses == 1)
        )
    wanted = _labels(output, sum(label.isdigit() for label in sizes))
    if len(set(wanted)) < len(wanted) or not sizes.keys() >= set(wanted):
        raise ShapeError(f"einsum: each label of the result in {equation!r} must be an operand's, and occur once")
    result, *others = (_fitted(operand, sizes) for operand in labelled)
    for position, other in enumerate(others, 1):
        later = {label for operand in others[position:] for label in operand.labels}
        result = _product(result, other, later.union(wanted), sizes)
    tensor = result.summed_to(wanted).arranged(*([label] for label in wanted))
    return tensor if tensor.dtype == promoted[0].dtype else tensor.to(promoted[0].dtype)


def _einsum_of_lists(arguments: list[Any]) -> Tensor:
    def term(numbers: Any) -> str:
        if not isinstance(numbers, list | tuple) or not all(each is ... or each in range(52) for each in numbers):
            raise ShapeError(f"einsum: the labels {numbers!r} must be a list of numbers from 0 to 51")
        return "".join("..." if each is ... else _LETTERS[each] for each in numbers)

    output = "->" + term(arguments.pop()) if len(arguments) % 2 else ""
    return einsum(",".join(map(term, arguments[1::2])) + output, arguments[::2])


def _labels(term: str, unnamed: int) -> list[str]:
    before, dots, after = term.partition("...")
    return [*before, *map(str, range(unnamed if dots else 0, 0, -1)), *after]


def _labelled(term: str, tensor: Tensor) -> _Operand:
    """A label that is repeated takes the diagonal."""
    labels = _labels(term, tensor.ndim - len(term.replace(".", "")))
    if len(labels) != tensor.ndim:
        raise ShapeError(f"einsum: the labels {term!r} do not fit the {tensor.ndim} axes of {tensor._ref}")
    while repeated := [label for label in labels if labels.count(label) > 1]:
        first, second, *_ = (axis for axis, label in enumerate(labels) if label == repeated[0])
        if differ(tensor.shape[first], tensor.shape[second]):
            raise ShapeError(f"einsum: the axes {repeated[0]!r} of {term!r} differ in size in {tensor._ref}")
        recorder, square = (
            recorder_of(tensor),
            (*tensor.shape[:second], tensor.shape[first], *tensor.shape[second + 1 :]),
        )
        tensor = diagonal(Tensor(recorder, recorder.with_shape(tensor._ref, square)), 0, first, second)
        labels = [*(label for axis, label in enumerate(labels) if axis not in (first, second)), repeated[0]]
    return _Operand(tensor, labels)


def _sizes(operands: Sequence[_Operand]) -> dict[str, Dim]:
    sizes: dict[str, Dim] = {}
    for tensor, labels in operands:
        for label, size in zip(labels, tensor.shape, strict=True):
            try:
                (sizes[label],) = broadcast_shapes([sizes.get(label, 1)], [size])
            except ShapeError:
                name = repr(label) if label.isalpha() else "an axis of '...'"
                raise ShapeError(f"einsum: {name} is {size} in {tensor._ref}, but {sizes[label]} before it") from None
    return sizes


def _fitted(operand: _Operand, sizes: dict[str, Dim]) -> _Operand:
    """Without the axes that broadcast. Free sizes are held to their label's before a reshape can hide them."""
    tensor, labels = operand
    kept = [axis for axis, size in enumerate(tensor.shape) if size != 1 or sizes[labels[axis]] == 1]
    if len(kept) < tensor.ndim:
        tensor, labels = tensor.reshape([tensor.shape[axis] for axis in kept]), [labels[axis] for axis in kept]
    shape = tuple(sizes[label] for label in labels)
    return _Operand(tensor if tensor.shape == shape else tensor.expand(shape), labels)


def _product(a: _Operand, b: _Operand, kept: set[str], sizes: dict[str, Dim]) -> _Operand:
    a, b = a.summed_to(kept.union(b.labels)), b.summed_to(kept.union(a.labels))
    batch, inner = ([label for label in a.labels if label in b.labels and (label in kept) == each] for each in (1, 0))
    rows, columns = ([label for label in one.labels if label not in other.labels] for one, other in ((a, b), (b, a)))
    leading = [[label] for label in batch]
    left, right = a.arranged(*leading, rows, inner), b.arranged(*leading, inner, columns)
    if not inner:
        product = left * right
    elif left.dtype in FLOATS:
        product = left @ right
    else:
        product = (left.unsqueeze(-1) * right.unsqueeze(-3)).sum(-2)
    labels = batch + rows + columns
    return _Operand(product.reshape([sizes[label] for label in labels]), labels)
