"""Records a model's nodes on a tape, one after the other."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import onnx

from tapegraph.arguments import SizeLike, as_shape
from tapegraph.importing.attention import fuse_attention
from tapegraph.importing.problems import Problems
from tapegraph.importing.rerecording import record_again
from tapegraph.importing.values import Constants, StaticValue, Value
from tapegraph.onnx import (  # noqa: F401  Importing them registers the operators.
    read_attention,
    read_constants,
    read_elementwise,
    read_layers,
    read_lookups,
    read_losses,
    read_maths,
    read_ml,
    read_orders,
    read_quantized,
    read_recurrent,
    read_resize,
    read_sampling,
    read_shapes,
    read_windows,
)
from tapegraph.onnx.folding import evaluate
from tapegraph.onnx.freed_batch import miscounted_axes, mixed_samples
from tapegraph.onnx.graph import Graph, Guard, Step, read_graph
from tapegraph.onnx.inputs import Inputs, declared_shape, settle_inputs
from tapegraph.onnx.loading import Model, dtype_of
from tapegraph.onnx.narrow_types import QUANTIZING, narrow_type, widened
from tapegraph.onnx.node import OPERATORS, Node, fixed
from tapegraph.onnx.patterns import with_patterns_fused
from tapegraph.onnx.pytorch_metadata import with_module_names
from tapegraph.onnx.weights import find_weights
from tapegraph.opcodes.dtypes import FLOATS, DType
from tapegraph.opcodes.errors import FormatError, TapeError
from tapegraph.opcodes.sizes import BATCH_NAME, Dim, Shape, Size, names_in
from tapegraph.opcodes.tape_data import Kind, TapeData, listing
from tapegraph.ops.creation import full
from tapegraph.recorder import active_recorder
from tapegraph.runtime.verifier import decoded
from tapegraph.tape import Tape, data_of
from tapegraph.tape_builder import GENERATED_PREFIX
from tapegraph.tensor import Tensor
from tapegraph.training_notes import set_training_notes

PROGRAM = "predict"
_HEADLINE = "the ONNX model cannot be imported"


def translate(model: Model, shapes: Mapping[str, Sequence[SizeLike]]) -> Tape:
    problems = Problems()
    inputs = settle_inputs(model.proto, shapes, problems)
    graph = with_patterns_fused(with_module_names(read_graph(model, problems), model.proto.graph), {})
    translation = _Translation(model, graph, inputs, problems)
    translation.record_all()
    if len((simpler := with_patterns_fused(graph, translation.shapes)).steps) < len(graph.steps):
        translation = _Translation(model, simpler, inputs, problems)
        translation.record_all()
    if inputs.fixed_batch is not None:
        translation.check_samples_stay_apart()
        problems.raise_if_any(_HEADLINE)
    tape, data = translation.tape, data_of(translation.tape)
    fuse_attention(tape, PROGRAM, _single_numbers(data))
    # Operations choose ids of their own.
    ids = {old: translation.constants.free_id(name) for old, name in translation.names.items()}
    source = decoded(data, data.program(PROGRAM))
    record_again(tape, source, source.commands, ids)
    set_training_notes(data, [*graph.notes, *_quantized_layers(graph, translation)])
    return tape


def _single_numbers(data: TapeData) -> dict[str, float]:
    """Some exporters make an initializer of every constant."""
    state = {name: data.values[name] for name, each in data.tensors.items() if each.kind is Kind.STATE}
    return {name: value.item() for name, value in state.items() if value.size == 1}


def _quantized_layers(graph: Graph, translation: "_Translation") -> list[str]:
    results = set(translation.names.values())
    labels = [step.label for step in graph.steps if step.operator in QUANTIZING and results.intersection(step.outputs)]
    advice = "so what comes before them trains little or not at all: train the model from before it was quantized"
    return [f"no gradient passes the quantizing nodes {listing(labels, 3)}, {advice}"] if labels else []


class _Translation:
    """A name has no value if a problem lies before it. The nodes that read it get only the checks that need none."""

    def __init__(self, model: Model, graph: Graph, inputs: Inputs, problems: Problems) -> None:
        self._model, self._graph, self._inputs, self._problems = model, graph, inputs, problems
        self.tape = Tape()
        self._weights = find_weights(graph)
        self._values: dict[str, Value] = {}
        self.constants = Constants(self.tape)
        # ONNX's names, by the ids that the recorder gave.
        self.names: dict[str, str] = {}
        self._axis_sizes: set[Dim] = set()
        # The model's own types for the values that are held as int32.
        self._narrow = dict(inputs.narrow)
        self._undecided: set[str] = set()
        # The node that each command came from.
        self._origins: list[Step] = []

    @property
    def shapes(self) -> dict[str, Shape]:
        return {name: value.shape for name, value in self._values.items()}

    def record_all(self) -> None:
        with self.tape.record(PROGRAM):
            for name, declared in self._inputs.types.items():
                self._values[name] = self.tape.input(self.constants.free_id(name), *declared)
            for name, array in self._graph.initializers.items():
                self._define(name, StaticValue(array, array.dtype, initializer=True))
            for step in self._graph.steps:
                self._record_step(step)
            self._record_outputs()
            self._problems.raise_if_any(_HEADLINE)

    def _record_step(self, step: Step) -> None:
        if not all(map(self._holds, step.guards)):
            return
        faults = _faults(step)
        if not faults and step.schema and all(name in self._values for name in step.inputs if name):
            try:
                self._record(self._node(step, step.schema))
                return
            except TapeError as error:
                faults = [self._with_names(str(error))]
            except (ValueError, LookupError, ArithmeticError, MemoryError) as error:
                # Lists of the wrong length and absurd sizes, which the schema does not rule out.
                faults = [f"its inputs and attributes do not fit together: {error}"]
        for fault in faults:
            self._problems.add(f"{step.operator}: {fault}", step.label)
        if faults and any(isinstance(self._values.get(name), Tensor) for name in step.inputs):
            self._stand_in_for(step)

    def _record_outputs(self) -> None:
        # What stands in for a refused node may have lost the batch, through no fault of the model.
        needs_batch = self._inputs.fixed_batch is not None and not self._problems
        if not self._problems and (lost := [name for name in self._graph.outputs if name not in self._values]):
            self._problems.add("an output depends on a branch that is not taken", *lost)
        for name in filter(self._values.__contains__, self._graph.outputs):
            try:
                result = self.constants.tensor(self._values[name])
                if needs_batch and BATCH_NAME not in names_in(*result.shape):
                    raise FormatError(f"the batch size cannot be freed: the output {result.shape} has no batch axis")
                self.tape.output(name, result)
            except TapeError as error:
                self._problems.add(str(error), name)

    def check_samples_stay_apart(self) -> None:
        data = data_of(self.tape)
        batched = {name for name, value in self._values.items() if BATCH_NAME in names_in(*value.shape)}
        found = miscounted_axes(self._graph.steps, batched) if self._inputs.fixed_batch == 1 else None
        found = found or mixed_samples(decoded(data, data.program(PROGRAM)), self._origins)
        if found:
            self._problems.add(self._with_names(found[0]), found[1])

    def _holds(self, guard: Guard) -> bool:
        condition = self._values.get(guard.condition)
        if condition is None or guard.condition in self._undecided:
            return False
        try:
            if isinstance(condition, Tensor) or condition.array.size != 1:
                raise FormatError("its condition must be one constant, or follow from shapes alone")
            return bool(fixed(condition.items()[0], "the sizes choose its branch")) == guard.value
        except TapeError as error:
            self._undecided.add(guard.condition)
            self._problems.add(f"If: {error}", guard.label)
            return False

    def _node(self, step: Step, schema: onnx.defs.OpSchema) -> Node:
        values = [self._values[name] if name else None for name in step.inputs]
        types = [
            None if value is None else self._narrow.get(name, value.dtype)
            for name, value in zip(step.inputs, values, strict=True)
        ]
        values = [widened(step.operator, value, dtype) for value, dtype in zip(values, types, strict=True)]
        return Node(step, schema, values, types, self.constants, self._inputs.fixed_batch, self._axis_sizes)

    def _record(self, node: Node) -> None:
        _check_types(node)
        with self.tape.scope(node.step.scope or node.operator):
            results = evaluate(node)
            for position, name in enumerate(node.step.outputs):
                if not name:
                    continue
                if (result := results[position]) is None:
                    raise FormatError(f"its output {position} is not supported")
                # A result that is simply the node's input needs an id of its own to go by its name.
                if isinstance(result, Tensor) and (result.id in self.names or not _is_temporary(result)):
                    result = result.reshape(result.shape)
                self._define(name, result)
                if (narrow := narrow_type(node, result)) is not None:
                    self._narrow[name] = narrow
        self._origins += [node.step] * (active_recorder("an import").last_position + 1 - len(self._origins))

    def _with_names(self, message: str) -> str:
        return re.sub(f"{GENERATED_PREFIX}[0-9]+", lambda id: self.names.get(id[0], id[0]), message)

    def _define(self, name: str, value: Value) -> None:
        if isinstance(value, Tensor):
            self.names[value.id] = name
            self._axis_sizes.update(value.shape)
        else:
            trainable = name in self._weights and value.dtype in FLOATS and not value.symbolic
            value = replace(value, name=name, trainable=trainable)
        self._values[name] = value

    def _stand_in_for(self, step: Step) -> None:
        """Tensors of the types that ONNX infers, so that the nodes after a refused one are checked in full."""
        known = names_in(*(size for each in self._inputs.types.values() for size in each.shape))
        for name in step.outputs:
            inferred = self._inferred.get(name)
            shape = None if inferred is None else declared_shape(inferred)
            if inferred and shape is not None and known.issuperset(size for size in shape if isinstance(size, str)):
                with suppress(TapeError):
                    self._define(name, full(as_shape(shape), 0, dtype=dtype_of(inferred.type.tensor_type.elem_type)))

    @cached_property
    def _inferred(self) -> dict[str, onnx.ValueInfoProto]:
        proto = onnx.ModelProto()
        proto.CopyFrom(self._model.proto)
        if self._inputs.fixed_batch is not None:
            del proto.graph.value_info[:], proto.graph.output[:]
        for value in proto.graph.input:
            if declared := self._inputs.types.get(value.name):
                shape = [str(size) if isinstance(size, Size) else size for size in declared.shape]
                value.type.CopyFrom(onnx.helper.make_tensor_type_proto(value.type.tensor_type.elem_type, shape))
        with suppress(ValueError, RuntimeError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            proto = onnx.shape_inference.infer_shapes(proto)
        return {value.name: value for value in (*proto.graph.value_info, *proto.graph.output)}


def _is_temporary(tensor: Tensor) -> bool:
    return active_recorder("an import").kind(tensor.id) is Kind.TEMPORARY


def _faults(step: Step) -> list[str]:
    """What is wrong with a node whatever its inputs are."""
    if step.operator not in OPERATORS:
        return ["this operator is not supported"]
    faults = [step.fault] if step.fault else []
    for name, supported in OPERATORS[step.operator].choices.items():
        if name in step.attributes and step.attributes[name] not in supported:
            faults.append(f"{name}={step.attributes[name]!r} is not supported")
    if step.operator == "Cast" and step.schema:
        try:
            dtype_of(step.attributes["to"])
        except TapeError as error:
            faults.append(str(error))
    return faults


def _check_types(node: Node) -> None:
    """Operations would convert some mixed types without a word, where ONNX has no meaning for them."""
    formals = node.schema.inputs
    bound: dict[str, DType] = {}
    for position, dtype in enumerate(node.types):
        if dtype is None:
            continue
        formal = formals[min(position, len(formals) - 1)]
        if (earlier := bound.setdefault(formal.type_str, dtype)) != dtype:
            raise FormatError(f"its input {formal.name!r} is {dtype}, but an earlier one is {earlier}")
        code = onnx.helper.np_dtype_to_tensor_dtype(dtype)
        if f"tensor({onnx.TensorProto.DataType.Name(code).lower()})" not in formal.types:
            raise FormatError(f"its input {formal.name!r} cannot be {dtype} in this opset")
