"""Records a graph of ATen operators, node by node."""

import inspect
import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch

from tapegraph.aten.aliases import Alias, View
from tapegraph.aten.decomposing import DECOMPOSITION, MISSING
from tapegraph.aten.dtypes import NARROW_INTEGERS, dtype_of
from tapegraph.aten.exporting import PREFIX
from tapegraph.aten.rules_elementwise import converted
from tapegraph.aten.rules_shapes import PUT_BACK
from tapegraph.aten.symbols import InexpressibleError, Symbols, expression_of
from tapegraph.aten.table import functional_form, name_of, named_arguments, rule_for, writes_first_argument
from tapegraph.aten.weights import Weights
from tapegraph.importing.problems import Problems
from tapegraph.opcodes.dtypes import BOOL, FLOATS, INT64
from tapegraph.opcodes.errors import FormatError, TapeError
from tapegraph.opcodes.operands import TensorType
from tapegraph.opcodes.sizes import shapes_differ
from tapegraph.opcodes.tape_data import Phase
from tapegraph.ops.creation import zeros
from tapegraph.recorder import Recorder
from tapegraph.tensor import Tensor

_ABOUT_STORAGE = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "copy", "implicit"}
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# These may return their argument itself, although their schemas do not say so.
_UNDECLARED_VIEWS = {"dropout", "type_as"}
_INDEXING = {"index.Tensor", "index_put"}
# Their operands may have several types, as those of the element-wise operators may.
_PROMOTING = {"cat", "stack", "where", "masked_fill", "rsub", "__and__", "__or__", "max", "min"}


class UnknownError(Exception):
    """A value that cannot be had, because of a problem that is reported already."""


def storage_of(traced: Any) -> int | None:
    return traced.untyped_storage()._cdata if isinstance(traced, torch.Tensor) else None


class Walker:
    """A node's value is an ``Alias``, or a list of them. After a problem it goes on, to find the others."""

    def __init__(self, recorder: Recorder, weights: Weights, symbols: Symbols, problems: Problems) -> None:
        self._recorder, self._weights, self._symbols, self._problems = recorder, weights, symbols, problems
        self._values: dict[torch.fx.Node, Any] = {}
        self._differentiable = True
        self._submodule = ""

    def walk(self, module: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
        """The graph's results. None stands for a value that is unknown."""
        self._values |= zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)
        for node in module.graph.nodes:
            if node.op == "get_attr":
                held = operator.attrgetter(node.target)(module)
                is_tensor = isinstance(held, torch.Tensor)
                self._values[node] = Alias(self._weights.constant(node.target, held)) if is_tensor else held
            elif node.op == "call_function":
                self._values[node] = self._visit(node)
        return torch.fx.map_arg(module.graph.output_node().args[0], self._values.get)

    def _visit(self, node: torch.fx.Node) -> Any:
        # A decomposition's nodes have no stack, and stay in the submodule of the node that they stand for.
        if stack := node.meta.get("nn_module_stack"):
            self._submodule = list(stack.values())[-1][0].removeprefix(PREFIX).removeprefix(".")
        with self._recorder.section(Phase.FORWARD, self._submodule.replace(".", "/")):
            try:
                return self._evaluate(node)
            except TapeError as error:
                name = getattr(node.target, "overloadpacket", getattr(node.target, "__name__", node.target))
                self._problems.add(f"{name}: {error}", self._submodule or "the module itself")
            except UnknownError:
                pass
            return self._stand_in(node.meta.get("val"))

    def _stand_in(self, traced: Any) -> Any:
        if isinstance(traced, list | tuple):
            return [self._stand_in(each) for each in traced]
        with suppress(TapeError):
            if isinstance(traced, torch.Tensor):
                return Alias(zeros([self._symbols.size(size) for size in traced.shape], dtype=dtype_of(traced.dtype)))
        return None

    def _evaluate(self, node: torch.fx.Node) -> Any:
        target, traced = node.target, node.meta.get("val")
        if MISSING in node.meta:
            raise FormatError("this operator is not supported")
        if DECOMPOSITION in node.meta:
            return self.walk(node.meta[DECOMPOSITION], [self._values[each] for each in node.all_input_nodes])
        if target is operator.getitem:
            items = self._values[node.args[0]]
            return None if items is None else items[node.args[1]]
        if isinstance(target, torch._ops.HigherOrderOperator):
            return self._block(node)
        if isinstance(target, torch._ops.OpOverload) and (rule := rule_for(target)):
            return self._operator(node, rule)
        if isinstance(traced, torch.Tensor):
            raise FormatError("this function is not supported")
        return None

    def _block(self, node: torch.fx.Node) -> Any:
        """Under ``autocast``, the tape still computes in the types of its tensors."""
        args, before = torch.fx.map_arg(node.args, self._values.get), self._differentiable
        match node.target.__name__, args:
            case "wrap_with_set_grad_enabled", (enabled, block, *inputs):
                self._differentiable = enabled
            case "wrap_with_autocast", (_, _, _, _, block, *inputs):
                pass
            case _:
                raise FormatError("a tape has no branches, loops or functions as arguments")
        results = self.walk(block, inputs)
        self._differentiable = before
        return results

    def _argument(self, node: torch.fx.Node) -> Any:
        traced = node.meta.get("val")
        if isinstance(traced, _SYMBOLIC):
            with suppress(InexpressibleError):
                if isinstance(traced, torch.SymInt):
                    return self._symbols.size(traced)
            return self._symbols.number(traced)
        if isinstance(traced, int | float):
            return traced
        if self._values[node] is None:
            raise UnknownError
        return self._values[node].read()

    def _operator(self, node: torch.fx.Node, rule: Callable[..., Any]) -> Any:
        given = named_arguments(node)
        positional = [each for each in node.target._schema.arguments if not each.kwarg_only]
        nodes = [given.pop(each.name, each.default_value) for each in positional]
        keywords = {name: value for name, value in given.items() if name not in _ABOUT_STORAGE and value is not None}
        for parameter, value in zip(positional, nodes, strict=True):
            if "int" in str(parameter.type):  # Only an operand may be a number that no size expresses.
                torch.fx.map_arg(value, lambda each: self._symbols.size(each.meta["val"]))
        args, kwargs = torch.fx.map_arg((nodes, keywords), self._argument)
        name, in_place = name_of(functional_form(node.target)), writes_first_argument(node.target)
        if name in _INDEXING and any(each and each.meta["val"].dtype == torch.uint8 for each in nodes[1]):
            raise FormatError("as an index, a mask must be bool and not uint8")
        first = nodes[0] if nodes and isinstance(nodes[0], torch.fx.Node) else None
        traced = (nodes[0] if in_place else node).meta.get("val")
        if isinstance(traced, _SYMBOLIC):
            self._symbols.items[expression_of(traced)] = rule(*args)
            return None
        if _takes_traced(rule):
            kwargs = {
                **kwargs,
                "traced": TensorType(tuple(map(self._symbols.size, traced.shape)), dtype_of(traced.dtype)),
            }
        if torch.Tag.pointwise in node.target.tags or name.partition(".")[0] in _PROMOTING:
            args = _with_one_float_type(args)
        differentiable = self._differentiable

        def compute(*operands: Any) -> Any:
            result = rule(*operands, **kwargs)
            if isinstance(result, Tensor):
                return self._conformed(result, traced, differentiable)
            # An operator's further results, such as a norm's statistics, may be left out.
            return [self._conformed(*pair, differentiable) for pair in zip(result, traced, strict=False)]

        def aliased(value: Tensor, example: torch.Tensor, derive: Callable[[Tensor], Tensor]) -> Alias:
            may_be_view = name in _UNDECLARED_VIEWS or any(each.alias_info for each in node.target._schema.returns)
            if not (may_be_view and first and storage_of(example) == storage_of(first.meta["val"])):
                return Alias(_computed_as(value, example))
            put_back = PUT_BACK.get(name)
            undo = None if put_back is None else lambda base, new: put_back(base, new, *args[1:])
            return View(self._values[first], value, derive, undo, detached=name == "detach" or not differentiable)

        result = compute(*args)
        if in_place:
            self._values[first].write(_computed_as(result, traced), differentiable)
            return self._values[first]
        if isinstance(result, Tensor):
            return aliased(result, traced, lambda base: compute(base, *args[1:]))
        derivations = (partial(lambda at, base: compute(base, *args[1:])[at], at) for at in range(len(result)))
        return [aliased(*each) for each in zip(result, traced, derivations, strict=False)]

    def _conformed(self, result: Tensor, traced: torch.Tensor, differentiable: bool) -> Tensor:
        """The rest of the graph relies on the shape that export found, so a run in which it differs is refused."""
        with suppress(InexpressibleError):
            shape = tuple(map(self._symbols.size, traced.shape))
            if shapes_differ(shape, result.shape):
                mismatch = FormatError(f"its result would be {result.shape}, and PyTorch traced it as {shape}")
                raise UnknownError if self._problems else mismatch
            if shape != result.shape:
                result = Tensor(self._recorder, self._recorder.with_shape(result._ref, shape))
        return result if differentiable or not result.requires_grad else result.detach()


@cache
def _takes_traced(rule: Callable[..., Any]) -> bool:
    return "traced" in inspect.signature(rule).parameters


def _computed_as(result: Tensor, traced: torch.Tensor) -> Tensor:
    if traced.dtype in NARROW_INTEGERS and result.dtype != BOOL:
        limits = torch.iinfo(traced.dtype)
        result = (converted(result, INT64) - limits.min) % 2**limits.bits + limits.min
    return converted(result, dtype_of(traced.dtype))


def _with_one_float_type(args: Sequence[Any]) -> Any:
    """PyTorch mixes float32 and float64, and a tape does not. A scalar counts for less than a tensor with axes."""

    def is_float(value: Any) -> bool:
        return isinstance(value, Tensor) and value.dtype in FLOATS

    floats = [each for arg in args for each in (arg if isinstance(arg, list) else [arg]) if is_float(each)]
    widest = max(floats, key=lambda each: (each.ndim > 0, each.dtype.itemsize), default=None)
    if widest is None:
        return args
    return torch.fx.node.map_aggregate(args, lambda each: converted(each, widest.dtype) if is_float(each) else each)
