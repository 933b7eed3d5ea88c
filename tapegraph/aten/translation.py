"""Makes a tape of a module: its tensors, and a program for each of its two modes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export.graph_signature import InputKind, InputSpec

from tapegraph.arguments import SizeLike
from tapegraph.aten.aliases import Alias
from tapegraph.aten.decomposing import operator_nodes
from tapegraph.aten.dtypes import dtype_of
from tapegraph.aten.examples import Examples
from tapegraph.aten.exporting import PREFIX, Exported, export
from tapegraph.aten.table import named_arguments
from tapegraph.aten.walking import Walker, storage_of
from tapegraph.aten.weights import Weights
from tapegraph.importing.attention import fuse_attention
from tapegraph.importing.problems import Problems
from tapegraph.opcodes.errors import InputError, TapeError
from tapegraph.opcodes.native.conditions import Require
from tapegraph.ops.creation import full
from tapegraph.tape import Tape, data_of
from tapegraph.tensor import Tensor
from tapegraph.training.modes import pair_modes

PREDICT, FORWARD = "predict", "forward"


def translate(module: Any, inputs: Mapping[str, Any], shapes: Mapping[str, Sequence[SizeLike]]) -> Tape:
    if not isinstance(module, torch.nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise InputError(f"from_torch takes a torch.nn.Module that is not TorchScript, not {type(module).__name__}")
    examples, tape, problems = Examples(module, inputs, shapes), Tape(), Problems()
    headline = f"{type(module).__name__} cannot be imported"
    weights = Weights(tape, module, problems)
    problems.raise_if_any(headline)
    for name, each in module.named_modules():
        if each._backward_hooks or each._backward_pre_hooks:
            problems.add("a hook on a gradient cannot be recorded", name or "the module itself")
    for name, training in ((PREDICT, False), (FORWARD, True)):
        if (exported := export(module, examples, training, problems)) is None:
            break
        with tape.record(name):
            _record(tape, exported, examples, weights, problems)
    problems.raise_if_any(headline)
    for name in (PREDICT, FORWARD):
        fuse_attention(tape, name)
    pair_modes(data_of(tape), PREDICT, FORWARD)
    return tape


def _record(tape: Tape, exported: Exported, examples: Examples, weights: Weights, problems: Problems) -> None:
    program, recorder = exported.program, tape._builder.recording()
    inputs = [tape.input(name, examples.shapes[name], dtype_of(each.dtype)) for name, each in examples.tensors.items()]
    for left, relation, right in exported.conditions:
        recorder.emit(Require(left=left, relation=relation, right=right))
    written = _storages_written(program.graph_module)
    aliases: dict[str, Alias] = {}
    initial: dict[str, Tensor] = {}
    held: list[Alias | None] = []
    for spec, node in zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True):
        if spec.kind is InputKind.USER_INPUT:
            continue
        try:
            tensor = _held_tensor(spec, program, weights) if node.users else None
        except TapeError as error:
            problems.add(str(error), spec.target.removeprefix(f"{PREFIX}."))
            tensor = None
        if tensor is not None and tensor.id not in aliases:
            # The graph works on a copy, so that a backward pass still finds the old value.
            initial[tensor.id] = tensor.clone() if storage_of(node.meta["val"]) in written else tensor
            aliases[tensor.id] = Alias(initial[tensor.id])
        held.append(None if tensor is None else aliases[tensor.id])
    walker = Walker(recorder, weights, exported.symbols, problems)
    results = walker.walk(program.graph_module, [*held, *map(Alias, inputs)])
    for name, result in zip(exported.outputs, results, strict=True):
        if result is not None:
            tape.output(name, result.read())
    for tensor_id, alias in aliases.items():
        if alias.read() is not initial[tensor_id] and recorder.kind(tensor_id).persistent:
            tape.tensor(tensor_id).copy_(alias.read())


def _storages_written(graph: torch.fx.GraphModule) -> set[int | None]:
    targets = [
        named_arguments(node).get(argument.name)
        for node in operator_nodes(graph)
        for argument in node.target._schema.arguments
        if argument.is_write
    ]
    return {storage_of(each.meta["val"]) for each in targets if isinstance(each, torch.fx.Node)}


def _held_tensor(spec: InputSpec, program: torch.export.ExportedProgram, weights: Weights) -> Tensor:
    name = spec.target.removeprefix(f"{PREFIX}.")
    if spec.kind in (InputKind.PARAMETER, InputKind.BUFFER):
        return weights.named(name)
    value = program.constants[spec.target]
    # Export makes a tensor of each number that is assigned to elements.
    if not value.ndim and name.rpartition(".")[2].startswith("lifted_tensor"):
        return full((), value.item(), dtype=dtype_of(value.dtype))
    return weights.constant(name, value)
