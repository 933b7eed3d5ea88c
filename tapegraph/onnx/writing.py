"""Turns a program's commands into a model, and writes it."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import onnx

from tapegraph.files.atomic import PathLike, replacing
from tapegraph.importing.problems import Problems
from tapegraph.onnx import (  # noqa: F401  Importing them registers the opcodes.
    write_alignments,
    write_attention,
    write_dart,
    write_dart_matrices,
    write_elementwise,
    write_layers,
    write_maths,
    write_orders,
    write_recurrent,
    write_resampling,
    write_shapes,
    write_windows,
)
from tapegraph.onnx.builder import OPSET, WRITERS, Builder, Term
from tapegraph.onnx.graph import MARKS, PRODUCER
from tapegraph.opcodes.dtypes import Array
from tapegraph.opcodes.errors import FormatError, TapeError
from tapegraph.opcodes.operands import Ref
from tapegraph.opcodes.tape_data import Kind, Program, TapeData
from tapegraph.runtime.verifier import Command, decoded

# A protobuf message ends at 2 GiB. Larger weights go into a second file.
MAX_EMBEDDED_BYTES = 2**31 - 2**26
# Stands in the graph for a command that cannot be exported, which matters only if an output needs it.
_REFUSED = "Refused"


def write_model(data: TapeData, program: Program, path: PathLike) -> None:
    model, ids = _model_and_ids(data, program)
    with replacing(path) as file, ExitStack() as stack:
        location, external = Path(path).name + ".data", None
        if sum(data.values[tensor_id].nbytes for tensor_id in ids.values()) > MAX_EMBEDDED_BYTES:
            external = stack.enter_context(replacing(Path(path).with_name(location)))
        for name, tensor_id in ids.items():
            array = data.values[tensor_id]
            tensor = _stored(external, location, name, array) if external else onnx.numpy_helper.from_array(array, name)
            tensor.doc_string = MARKS[data.tensors[tensor_id].kind in (Kind.PARAMETER, Kind.FROZEN)]
            model.graph.initializer.append(tensor)
        file.write(model.SerializeToString())


def _stored(file: BinaryIO, location: str, name: str, array: Array) -> onnx.TensorProto:
    code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    tensor = onnx.TensorProto(name=name, dims=array.shape, data_type=code, data_location=onnx.TensorProto.EXTERNAL)
    file.write(bytes(-file.tell() % 64))
    for key, value in (("location", location), ("offset", file.tell()), ("length", array.nbytes)):
        tensor.external_data.add(key=key, value=str(value))
    file.write(array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes())
    return tensor


def _model_and_ids(data: TapeData, program: Program) -> tuple[onnx.ModelProto, dict[str, str]]:
    """The model without its initializers, and the persistent id for each of their names."""
    builder, problems, source = Builder(program, list(data.tensors)), Problems(), decoded(data, program)
    changed = {tensor_id for command in source.commands for tensor_id in _add(builder, command)}
    if not program.outputs:
        problems.add("it has no output: call it from a program that has, with tape.call")
    outputs = source.outputs
    for name, ref in outputs.items():
        if name not in program.inputs:
            builder.add("Identity", [builder.read(ref)], [Term(builder, name, ref.dtype)])
        elif ref.id != name:
            problems.add("in ONNX an output cannot have an input's name", name)
    nodes = _needed(builder.nodes, list(outputs))
    for node in nodes:
        if node.op_type == _REFUSED:
            problems.add(node.doc_string, *filter(None, [node.name.rpartition("/")[0]]))
    read = {name for node in nodes for name in node.input}
    used = {tensor_id: name for tensor_id, name in builder.initializers.items() if name in read}
    if carried := [tensor_id for tensor_id in used if tensor_id in changed]:
        problems.add("it reads persistent tensors that it also changes, and an ONNX model keeps no state", *carried)
    problems.raise_if_any(f"program {program.name!r} cannot be exported to ONNX")
    inputs = [_declared(name, each.ref) for name, each in program.inputs.items()]
    graph = onnx.helper.make_graph(nodes, program.name, inputs, [_declared(*item) for item in outputs.items()])
    opsets = [onnx.helper.make_opsetid("", OPSET)]
    version = onnx.helper.find_min_ir_version_for(opsets)
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=version, producer_name=PRODUCER)
    return model, {name: tensor_id for tensor_id, name in used.items()}


def _add(builder: Builder, command: Command) -> list[str]:
    """Adds a command's nodes, and returns the ids that it changes."""
    instruction, builder.scope = command.instruction, command.scope
    try:
        if type(instruction) not in WRITERS:
            raise FormatError("this opcode has no counterpart in ONNX")
        results = WRITERS[type(instruction)](builder, instruction)
    except TapeError as error:
        results = [builder.fresh(ref.dtype) for ref in instruction.writes]
        sources = [builder.read(ref) for ref in instruction.reads]
        builder.add(_REFUSED, sources, results, doc_string=f"{instruction.name}: {error}")
    pairs = zip(instruction.writes, [results] if isinstance(results, Term) else results, strict=True)
    written = [(ref, term) for ref, term in pairs if term is not None]
    for ref, term in written:
        builder.write(ref, term)
    return [ref.id for ref, _ in written]


def _needed(nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> list[onnx.NodeProto]:
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        if needed.intersection(node.output):
            # Runtimes have much faster pooling for a node that gives no indices.
            if node.op_type == "MaxPool" and node.output[1] not in needed:
                del node.output[1]
            needed.update(node.input)
            kept.append(node)
    return kept[::-1]


def _declared(name: str, ref: Ref) -> onnx.ValueInfoProto:
    shape = [size if isinstance(size, int) else str(size) for size in ref.shape]
    return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(ref.dtype), shape)
