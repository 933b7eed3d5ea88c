"""A model's nodes as plain data, each held to the schema of its own opset."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import onnx

from tapegraph.importing.problems import Problems
from tapegraph.onnx.loading import Model
from tapegraph.opcodes.dtypes import Array
from tapegraph.opcodes.errors import FormatError, TapeError

OLDEST_OPSET = 9
# An operator that changed in a later opset is refused, as its meaning may have changed.
NEWEST_OPSET = 29
PRODUCER = "tapegraph"
# An exported initializer's doc_string, by whether it is trained.
MARKS = {True: "tapegraph: parameter", False: "tapegraph: state"}
_STANDARD_DOMAINS = ("", "ai.onnx")
_ML_DOMAIN = "ai.onnx.ml"
_NEWEST_ML_OPSET = 5


class Guard(NamedTuple):
    """A node came from the branch that the If ``label`` takes when its condition has this value."""

    condition: str
    value: bool
    label: str


@dataclass(frozen=True)
class Step:
    """A node. An absent input or unused output is the empty string. One that is not valid has no schema."""

    operator: str
    label: str
    scope: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    schema: onnx.defs.OpSchema | None = None
    # With the schema's defaults.
    attributes: dict[str, Any] = field(default_factory=dict)
    fault: str = ""
    # The outermost first.
    guards: tuple[Guard, ...] = ()


@dataclass(frozen=True)
class Graph:
    steps: list[Step]
    initializers: dict[str, Array]
    outputs: list[str]
    # The initializers that are parameters, if the model says so of each.
    parameters: set[str] | None
    # Otherwise, whether an initializer is one, as far as the model says.
    trainable: dict[str, bool] = field(default_factory=dict)
    # What someone who trains the model should know.
    notes: Sequence[str] = ()

    @property
    def producers(self) -> dict[str, Step]:
        return {name: step for step in self.steps for name in step.outputs if name}

    def literal(self, name: str, producers: dict[str, Step]) -> Array | None:
        """The value of an initializer, or of a Constant node that holds a tensor or whole numbers."""
        step = producers.get(name)
        if step is None or step.operator != "Constant":
            return self.initializers.get(name)
        return (
            np.array(step.attributes["value_ints"]) if "value_ints" in step.attributes else step.attributes.get("value")
        )

    def pruned(self) -> "Graph":
        """Without the nodes and results that no output needs."""
        needed, kept = set(self.outputs), []
        for step in reversed(self.steps):
            if needed.intersection(step.outputs):
                kept.append(replace(step, outputs=tuple(name if name in needed else "" for name in step.outputs)))
                needed.update(filter(None, step.inputs), (guard.condition for guard in step.guards))
        return replace(self, steps=kept[::-1])


def read_graph(model: Model, problems: Problems) -> Graph:
    graph, reader = model.proto.graph, _Reader(model, problems)
    reader.read(graph, {}, ())
    outputs = list(dict.fromkeys(output.name for output in graph.output))
    _check_names({*(value.name for value in graph.input), *reader.constants}, reader.steps, outputs, problems)
    whole = Graph(reader.steps, reader.initializers, outputs, _marked_parameters(graph))
    return _with_duplicates_restored(whole.pruned())


def constant_names(graph: onnx.GraphProto) -> list[str]:
    return [tensor.name for tensor in (*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer))]


def _names_given_in(graph: onnx.GraphProto) -> list[str]:
    return [*constant_names(graph), *(name for node in graph.node for name in node.output if name)]


class _Reader:
    """Lists the nodes of both branches of an If in its place, each with its guard, and copies out their results."""

    def __init__(self, model: Model, problems: Problems) -> None:
        self._model, self._problems, self._opset = model, problems, _opset(model.proto, problems)
        self._taken = {*_names_given_in(model.proto.graph), *(value.name for value in model.proto.graph.input)}
        self.steps: list[Step] = []
        self.initializers: dict[str, Array] = {}
        # Damaged ones too.
        self.constants: set[str] = set()

    def read(self, graph: onnx.GraphProto, names: Mapping[str, str], guards: tuple[Guard, ...]) -> None:
        """``names`` has the names within branches, which need not be unique in the model."""
        for name, tensor in zip(constant_names(graph), (*graph.initializer, *graph.sparse_initializer), strict=True):
            self.constants.add(names.get(name, name))
            try:
                self.initializers[names.get(name, name)] = _tensor(self._model, tensor)
            except TapeError as error:
                self._problems.add(str(error), name)
        for node in graph.node:
            step = _step(self._model, node, self._opset)
            inputs, outputs = (tuple(names.get(name, name) for name in each) for each in (node.input, node.output))
            step = replace(step, inputs=inputs, outputs=outputs, guards=guards)
            if step.operator == "If" and step.schema:
                self._read_branch(step, True, names)
                self._read_branch(step, False, names)
            else:
                self.steps.append(step)

    def _read_branch(self, step: Step, value: bool, outer: Mapping[str, str]) -> None:
        branch, names = step.attributes["then_branch" if value else "else_branch"], dict(outer)
        for name in _names_given_in(branch):
            names[name] = str(name)
            while names[name] in self._taken:
                names[name] += "_"
            self._taken.add(names[name])
        guards = (*step.guards, Guard(step.inputs[0], value, step.label))
        self.read(branch, names, guards)
        if len(branch.output) != len(step.outputs):
            self._problems.add(f"If: a branch has {len(branch.output)} outputs, not {len(step.outputs)}", step.label)
        copy = replace(step, operator="Identity", schema=onnx.defs.get_schema("Identity"), attributes={}, guards=guards)
        for result, output in zip(branch.output, step.outputs, strict=False):
            self.steps.append(replace(copy, inputs=(names.get(result.name, result.name),), outputs=(output,)))


def _tensor(model: Model, tensor: onnx.TensorProto | onnx.SparseTensorProto) -> Array:
    return model.array(tensor) if isinstance(tensor, onnx.TensorProto) else model.dense(tensor)


def _marked_parameters(graph: onnx.GraphProto) -> set[str] | None:
    """An initializer without a mark is another tool's, which may have folded parameters into it."""
    if not graph.initializer or any(tensor.doc_string not in MARKS.values() for tensor in graph.initializer):
        return None
    return {tensor.name for tensor in graph.initializer if tensor.doc_string == MARKS[True]}


def _with_duplicates_restored(graph: Graph) -> Graph:
    """PyTorch stores tensors that happen to be equal once, and gives the others back with Identity nodes."""
    if graph.parameters is not None:
        return graph
    readers = Counter(name for step in graph.steps for name in step.inputs)
    copies = {
        step.outputs[0]: graph.initializers[step.inputs[0]]
        for step in graph.steps
        if step.operator == "Identity" and step.schema and not step.guards
        if step.inputs[0] in graph.initializers and readers[step.inputs[0]] > 1
    }
    steps = [step for step in graph.steps if step.outputs[0] not in copies]
    return replace(graph, steps=steps, initializers=graph.initializers | copies)


def _opset(proto: onnx.ModelProto, problems: Problems) -> int:
    opset = max((each.version for each in proto.opset_import if each.domain in _STANDARD_DOMAINS), default=None)
    installed = onnx.defs.onnx_opset_version()
    if opset is None:
        if any(node.domain in _STANDARD_DOMAINS for node in proto.graph.node):
            problems.add("the model does not say which opset it follows")
        return installed
    if opset > installed:
        problems.add(f"opset {opset} is newer than {installed}, the last that the installed onnx package knows")
    return min(max(opset, 1), installed)


def _check_names(defined: set[str], steps: Sequence[Step], outputs: Iterable[str], problems: Problems) -> None:
    for step in steps:
        for name in (*filter(None, step.inputs), *(guard.condition for guard in step.guards)):
            if name not in defined:
                problems.add(f"{name!r} is read before anything gives it a value", step.label)
        for name in filter(None, step.outputs):
            if name in defined and not step.guards:
                problems.add(f"{name!r} is given a value twice", step.label)
            defined.add(name)
    for name in outputs:
        if name not in defined:
            problems.add(f"nothing gives the output {name!r} a value")


def _step(model: Model, node: onnx.NodeProto, opset: int) -> Step:
    standard = node.domain in _STANDARD_DOMAINS
    label = str(node.name or next(iter(node.output), "") or node.op_type)
    operator = node.op_type if standard else f"{node.domain}.{node.op_type}"
    step = Step(operator, label, _scope(node, label), tuple(node.input), tuple(node.output))
    domain = "" if standard else node.domain
    if domain == _ML_DOMAIN:
        opset = max((each.version for each in model.proto.opset_import if each.domain == domain), default=1)
        opset = min(max(opset, 1), onnx.defs.onnx_ml_opset_version())
    if not (
        domain in ("", _ML_DOMAIN) and isinstance(node.op_type, str) and onnx.defs.has(node.op_type, opset, domain)
    ):
        return replace(step, fault=f"opset {opset} has no such operator")
    schema = onnx.defs.get_schema(node.op_type, opset, domain)
    try:
        _check_signature(node, schema)
        defaults = [each.default_value for each in schema.attributes.values() if each.default_value.type]
        attributes = {each.name: _attribute(model, each) for each in (*defaults, *node.attribute)}
    except TapeError as error:
        return replace(step, fault=str(error))
    return replace(step, schema=schema, attributes=attributes)


def _check_signature(node: onnx.NodeProto, schema: onnx.defs.OpSchema) -> None:
    newest = _NEWEST_ML_OPSET if schema.domain else NEWEST_OPSET
    if schema.since_version > newest:
        raise FormatError(f"it changed in opset {schema.since_version}, and {newest} is the newest supported")
    if (
        not schema.domain
        and schema.since_version < OLDEST_OPSET
        and (schema.since_version < onnx.defs.get_schema(schema.name, OLDEST_OPSET).since_version)
    ):
        raise FormatError(f"it differs before opset {OLDEST_OPSET}: convert the model with onnx.version_converter")
    inputs, outputs = len(node.input), len(node.output)
    if not (schema.min_input <= inputs <= schema.max_input and schema.min_output <= outputs <= schema.max_output):
        raise FormatError(f"it cannot have {inputs} inputs and {outputs} outputs")
    declared, given = schema.attributes, {each.name: each.type for each in node.attribute}
    for name in {*given, *(name for name, each in declared.items() if each.required)}:
        if name not in declared:
            raise FormatError(f"it has no attribute {name!r} in this opset")
        kind: Any = declared[name].type
        if given.get(name) != int(kind):
            raise FormatError(f"it needs the attribute {name!r} as {kind.name.lower()}")


def _attribute(model: Model, attribute: onnx.AttributeProto) -> Any:
    if attribute.ref_attr_name:
        raise FormatError(f"its attribute {attribute.name!r} refers to a function's")
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return _tensor(model, value) if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto) else value


def _scope(node: onnx.NodeProto, label: str) -> str:
    """The module that a node came from, as far as its exporter tells."""
    notes = {entry.key: str(entry.value) for entry in node.metadata_props}
    # Both of these end in the node's own name.
    path = re.findall("'([^']*)'", notes.get("pkg.torch.onnx.name_scopes", "")) or label.split("/")
    parts = [part[:200] for part in path if part and part.isprintable()]
    return "/".join(parts[:-1] or parts)
