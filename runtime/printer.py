"""A program as text at each stage of planning, for ``tapegraph inspect --plan``.

A buffer goes by the id of the tensor that it holds, or else by a number, and ``@`` marks a persistent one. A view is
``buffer[shape]``, followed by its strides and offset unless it is the whole buffer in C order.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from tapegraph.opcodes.dtypes import BFLOAT16, DType
from tapegraph.opcodes.primitives.formula import Map, Term
from tapegraph.opcodes.primitives.nodes import Composite, Convolve, Core, Node, Reduce, Scatter
from tapegraph.opcodes.primitives.view import Buffer, Iota, PersistentBuffer, View
from tapegraph.opcodes.sizes import Sizes
from tapegraph.opcodes.tape_data import Program, TapeData
from tapegraph.runtime.checker import check_graph
from tapegraph.runtime.devices import Target
from tapegraph.runtime.graph import Graph, lower_program
from tapegraph.runtime.plan import Plan, passes, plan_graph
from tapegraph.runtime.protocols import Step

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}


def planning_text(data: TapeData, program: Program, sizes: Sizes, target: Target) -> str:
    """The graph as lowered and after each pass that changes it, and then the plan. Each stage is checked."""
    graph, printer = lower_program(data, program, sizes), _Printer()
    at = ", ".join(f"{name} {value}" for name, value in sizes.items())
    lines, shown = [f"program {program.name!r} at {at} on {target.name}"], None
    for stage, rewrite in [("lowering", None), *passes(target)]:
        if rewrite is not None:
            rewrite(graph)
        check_graph(graph)
        if shown != (shown := list(printer.graph(graph))):
            lines += ["", f"after {stage}:", *_indented(shown)]
    return "\n".join([*lines, *printer.plan(plan_graph(graph, target))])


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)


def _listed(numbers: Iterable[object]) -> str:
    return ",".join(map(str, numbers))


def _type_name(dtype: DType) -> str:
    return "bfloat16" if dtype == BFLOAT16 else dtype.name


class _Printer:
    """A buffer keeps its name from stage to stage."""

    def __init__(self) -> None:
        self._names: dict[Buffer, str] = {}
        self._taken: Counter[str] = Counter()

    def name(self, buffer: Buffer) -> str:
        if isinstance(buffer, PersistentBuffer | Iota):
            return "iota" if isinstance(buffer, Iota) else f"@{buffer.tensor_id}"
        if buffer not in self._names:
            number = self._taken[buffer.label]
            self._names[buffer] = buffer.label + ("" if buffer.label and not number else f"%{number}")
            self._taken[buffer.label] += 1
        return self._names[buffer]

    def view(self, view: View) -> str:
        layout = "" if view.fills_buffer() else f" strides {_listed(view.strides)}"
        return f"{self.name(view.buffer)}[{_listed(view.shape)}{layout}{f' from {view.offset}' if view.offset else ''}]"

    def graph(self, graph: Graph) -> Iterator[str]:
        yield from (f"input {self.view(view)}: {view.dtype}" for view in graph.inputs.values())
        for node in graph.nodes:
            yield from self.node(node, graph)
        yield from (f"output {name} = {self.name(view.buffer)}" for name, view in graph.results.items())
        yield from (f"update @{name} = {self.name(view.buffer)}" for name, view in graph.new_values.items())
        yield from (f"fail if {self.name(check.failed.buffer)}" for check in graph.checks)
        yield from (f"{self.name(alias)} overwrites {self.name(owner)}" for alias, owner in graph.owners.items())

    def node(self, node: Node, graph: Graph) -> Iterator[str]:
        served = ", ".join(f"{index} {graph.commands[index].instruction.name}" for index in node.commands)
        yield f"{node.kernel}{f'  # {served}' if served else ''}"
        if isinstance(node, Composite):
            body = [line for member in node.decompose() for line in self.node(member, graph)]
        elif isinstance(node, Scatter):
            operands = f"{self.view(node.source)}, at {self.view(node.index)}"
            body = [f"{self.view(node.output)}: {node.output.dtype} = {node.combine.value}({operands})"]
        else:
            core = [] if node.core is None else self._core(node.core, len(node.map.shape))
            lines, results = self._formula(node.map)
            stores = (
                f"{self.view(view)}: {_type_name(view.dtype)} = {value}"
                for view, value in zip(node.map.outputs, results, strict=True)
            )
            body = [*core, *lines, *stores]
        yield from _indented(body)

    def _core(self, core: Core, rank: int) -> list[str]:
        if isinstance(core, Reduce):
            lines, (value,) = self._formula(core.source)
            return [*lines, f"core = {core.combine.value} from axis {rank} on of {value}"]
        a, b = self.view(core.a), self.view(core.b)
        if not isinstance(core, Convolve):
            return [f"core = sum from axis {rank} on of {a} * {b}"]
        geometry = ", ".join(f"{name} {value}" for name, value in core.geometry._asdict().items())
        return [f"core = {core.kind.value}: {a}, {b}", f"  with {geometry}"]

    def _formula(self, source: Map) -> tuple[list[str], list[str]]:
        """A line for each term that is used more than once, and each result as an expression."""
        terms, results = source.formula.terms, source.formula.results
        uses = Counter([*results, *(argument for term in terms for argument in term.arguments)])
        lines: list[str] = []
        # Each term's text, and the same as an operand of an infix operator.
        plain: list[str] = []
        operand: list[str] = []
        for number, term in enumerate(terms):
            is_infix = term.operation in _INFIX
            text = self._term(source, term, [(operand if is_infix else plain)[each] for each in term.arguments])
            if uses[number] > 1 and (term.arguments or term.operation in ("load", "iota")):
                lines.append(f"v{number} = {text}")
                text, is_infix = f"v{number}", False
            plain.append(text)
            operand.append(f"({text})" if is_infix else text)
        return lines, [plain[result] for result in results]

    def _term(self, source: Map, term: Term, arguments: Sequence[str]) -> str:
        match term.operation:
            case "load" | "iota":
                return self.view(source.inputs[term.slot])
            case "gather":
                return f"gather({self.view(source.inputs[term.slot])}, {arguments[0]})"
            case "constant" | "literal":
                return str(source.constants[term.slot] if term.operation == "constant" else term.literal)
            case "core":
                return "core"
            case operation if operation in _INFIX:
                return f" {_INFIX[operation]} ".join(arguments)
        return f"{_type_name(term.dtype) if term.operation == 'cast' else term.operation}({', '.join(arguments)})"

    def plan(self, plan: Plan) -> Iterator[str]:
        places = sorted(plan.offsets.items(), key=lambda item: item[1])
        arena = [f"{self.name(buffer)}: {buffer.nbytes:,} bytes at {offset:,}" for buffer, offset in places]
        sections = {
            "steps when a weight has changed": list(map(self._step, plan.packing)),
            "steps of every run": list(map(self._step, plan.steps)),
            f"arena of {plan.arena_bytes:,} bytes": arena,
        }
        for title, lines in sections.items():
            if lines:
                yield from ("", f"{title}:", *_indented(lines))

    def _step(self, step: Step) -> str:
        reads, writes = (", ".join(map(self.name, dict.fromkeys(buffers))) for buffers in (step.reads, step.writes))
        return f"{writes} = {step.kernel}({reads})"
