"""Traces a module in one mode with ``torch.export``, and leaves it as it was."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from traceback import walk_tb
from typing import Any

import sympy
import torch
from torch.export.graph_signature import InputKind
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from tapegraph.aten.decomposing import decompose
from tapegraph.aten.examples import Examples, named_tensors
from tapegraph.aten.own_gradients import FunctionCalls
from tapegraph.aten.restoring import restored
from tapegraph.aten.size_one import Replay, agree
from tapegraph.aten.symbols import InexpressibleError, Symbols, expression_of
from tapegraph.aten.watching import Watch, model_line
from tapegraph.importing.problems import Problems
from tapegraph.opcodes.native.conditions import Condition, Relation
from tapegraph.opcodes.sizes import Size, named_size, smaller
from tapegraph.opcodes.tape_data import MAX_ELEMENTS

# What export puts before the module's own names.
PREFIX = "module"


@dataclass(frozen=True)
class Exported:
    program: torch.export.ExportedProgram
    outputs: list[str]
    symbols: Symbols
    # The graph is the module's only for sizes that meet these.
    conditions: list[Condition]


class _Wrapper(torch.nn.Module):  # type: ignore[misc]
    """The module as a function from tensors to tensors."""

    def __init__(self, module: torch.nn.Module, examples: Examples, notes: "_Notes") -> None:
        super().__init__()
        self.module = module
        # Export resets a module's attributes afterwards, and does not look into functions.
        self.call: Callable[..., Any] = lambda tensors: notes.call(module, examples, tensors)

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.call(tensors)


class _Notes:
    """What is learnt during the traced call."""

    def __init__(self, problems: Problems) -> None:
        self.watch, self.functions = Watch(problems), FunctionCalls()
        self.free_axes: dict[sympy.Symbol, tuple[Size, torch.SymInt]] = {}
        self.outputs: list[str] = []
        self.reassigned: set[str] = set()

    def call(self, module: torch.nn.Module, examples: Examples, tensors: tuple[torch.Tensor, ...]) -> Any:
        for shape, tensor in zip(examples.shapes.values(), tensors, strict=True):
            axes = zip(shape, tensor.shape, strict=True)
            self.free_axes |= {expression_of(each): (size, each) for size, each in axes if isinstance(size, Size)}
        arguments, before = examples.bound(tensors), _tensor_attributes(module)
        with self.watch.on_module(self.functions):
            result = module(*arguments.args, **arguments.kwargs)
        outputs = list(named_tensors(result))
        self.outputs = [name for name, _ in outputs]
        self.reassigned = {name for name, now in _tensor_attributes(module).items() if before.get(name) is not now}
        return tuple(tensor for _, tensor in outputs)


def _tensor_attributes(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {
        f"{path}.{name}": value
        for path, each in module.named_modules(prefix=PREFIX)
        for name, value in vars(each).items()
        if isinstance(value, torch.Tensor)
    }


def export(module: torch.nn.Module, examples: Examples, training: bool, problems: Problems) -> Exported | None:
    """None if there is no graph, and ``problems`` then says why."""
    notes = _Notes(problems)
    free = tuple(
        {axis: torch.export.Dim.AUTO for axis, size in enumerate(shape) if isinstance(size, Size)}
        for shape in examples.shapes.values()
    )
    with restored(module), _quietly(), torch.inference_mode(False), torch.enable_grad():
        # Some modules cache what follows from their weights, and forget that only when training begins.
        module.train(True)
        module.train(training)
        wrapper = _Wrapper(module, examples, notes)
        try:
            with restored(module):
                program = torch.export.export(wrapper, tuple(examples.tensors.values()), dynamic_shapes=(free,))
        except Exception as error:  # The module's own code runs here, and may raise anything.
            line = model_line(reversed(list(walk_tb(error.__traceback__))))
            problems.add(_why_not_traced(error, training), *filter(None, [line]))
            return None
        decompose(program.graph_module, notes.watch.on_branches)
        _report_the_unrecorded(program, notes, problems)
        symbols = Symbols({symbol: size for symbol, (size, _) in notes.free_axes.items()})
        conditions = _conditions(notes, symbols, problems)
        for names in dict.fromkeys([*((name,) for name in examples.sizes), tuple(examples.sizes)]):
            sizes = examples.sizes | dict.fromkeys(names, 1)
            failing = [each for each in conditions if each.at(sizes).shortfall]
            if failing and not problems and _computes_alike(wrapper, program, examples, sizes):
                conditions = [_or_ones(each, names) if each in failing else each for each in conditions]
    return Exported(program, notes.outputs, symbols, [each for each in conditions if each.shortfall != 0])


@contextmanager
def _quietly() -> Iterator[None]:
    """Export prints half a graph when it fails, and warns of things that its own users should change."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with redirect_stderr(io.StringIO()), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


def _why_not_traced(error: Exception, training: bool) -> str:
    mode = "training" if training else "eval"
    if isinstance(error, GuardOnDataDependentSymNode):
        return f"in {mode} mode it branches on the values in a tensor, or takes a size from them"
    return f"in {mode} mode it cannot be traced: {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def _report_the_unrecorded(program: torch.export.ExportedProgram, notes: _Notes, problems: Problems) -> None:
    if not notes.outputs:
        problems.add("it returns no tensor")
    for name in notes.functions.with_own_gradients():
        problems.add(f"the backward of {name} is not the derivative of its forward: write it with detach()")
    placeholders = program.graph.find_nodes(op="placeholder")
    for spec, node in zip(program.graph_signature.input_specs, placeholders, strict=True):
        if spec.target in notes.reassigned and node.users:
            name = spec.target.removeprefix(f"{PREFIX}.")
            problems.add("it carries a tensor from call to call that is no buffer: use register_buffer", name)


def _conditions(notes: _Notes, symbols: Symbols, problems: Problems) -> list[Condition]:
    branches = dict(notes.watch.branches)
    for symbol, (size, traced) in notes.free_axes.items():
        # Export replaces a symbol once it has learnt what that equals.
        if (now := expression_of(traced)).is_Integer:
            fixing = [expr for expr in branches if isinstance(expr, sympy.Eq) and expr.free_symbols == {symbol}]
            places = [place for expr in fixing for place in branches[expr]]
            problems.add(
                f"the size {size.text!r} cannot be free, as the model needs it to be {now}: see shapes", *places
            )
        elif now != symbol:
            branches[sympy.Eq(symbol, now)] = []
    conditions: dict[Condition, None] = {}
    for expr, places in branches.items():
        # No size comes near the number that stands for the open end of a slice.
        if expr is not sympy.true and not any(abs(each) > MAX_ELEMENTS for each in expr.atoms(sympy.Integer)):
            try:
                conditions[symbols.condition(expr)] = None
            except InexpressibleError as error:
                problems.add(f"it branches on its sizes, and {error}", *places)
    return list(conditions)


def _or_ones(condition: Condition, names: tuple[str, ...]) -> Condition:
    """The condition, or else that all these sizes are 1."""
    sizes = {name: named_size(name) for name in names}
    always = all(condition.at({name: size + 1}).shortfall == 0 for name, size in sizes.items())
    beyond_one = sum(size - 1 for size in sizes.values())
    return Condition(0 if always else smaller(condition.shortfall, beyond_one), Relation.EQUAL, 0)


def _computes_alike(
    wrapper: _Wrapper, program: torch.export.ExportedProgram, examples: Examples, sizes: dict[str, int]
) -> bool:
    """Both run on copies of the module's tensors, and draw the same random numbers."""
    module, held = wrapper.module, program.state_dict | program.constants
    specs = [spec for spec in program.graph_signature.input_specs if spec.kind is not InputKind.USER_INPUT]
    arguments = examples.bound(list(examples.resized(sizes).values()))
    try:
        with restored(module), torch.no_grad():
            copies = [held[spec.target].clone() for spec in specs]
            actual = Replay(program.graph_module).run(*copies, *examples.resized(sizes).values())
        # Under any mode, as under the trace's, PyTorch's transformers compute their padded positions.
        with restored(module), torch.overrides.BaseTorchFunctionMode():
            copies_by_name = {name: each.clone() for name, each in module.named_parameters()}
            result = torch.func.functional_call(module, copies_by_name, arguments.args, arguments.kwargs)
    except Exception:  # Then the size stays refused.
        return False
    return agree(actual, [tensor for _, tensor in named_tensors(result)])
