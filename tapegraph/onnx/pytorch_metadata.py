"""What PyTorch's exporter says in a file about the module's parameters, and what its optimizer did to them."""

import re
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import onnx

from tapegraph.onnx.graph import Graph, Step
from tapegraph.opcodes.dtypes import Array
from tapegraph.opcodes.tape_data import listing

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_SCOPES = "pkg.torch.onnx.name_scopes"
_IS_PARAMETER = {"PARAMETER": True, "BUFFER": False, "CONSTANT_TENSOR": False}
# A folded constant is called after the operation that gave it. These only rearrange.
_VIEW = re.compile(r"(_unsafe_view|clone|expand|permute|reshape|squeeze|t|transpose|unsqueeze|view)(_\d+)?")


def with_module_names(graph: Graph, proto: onnx.GraphProto) -> Graph:
    """Says which initializers are parameters, and names those that were folded after what they came from."""
    if graph.parameters is not None:
        return graph
    trainable, initializers, steps = _kinds(proto), dict(graph.initializers), list(graph.steps)
    has_signature = bool(_metadata(proto.metadata_props, _SIGNATURE))
    untrained: list[str] = []
    taken = {*initializers, *graph.producers, *(value.name for value in proto.input)}
    for name, sources in _folded(proto).items():
        array = initializers.get(name)
        if has_signature:
            sources = sorted(filter(trainable.__contains__, sources), key=lambda source: not trainable[source])
        if array is None or array.dtype.kind != "f" or not sources:
            continue
        source = sources[0]
        # A constant of one value may have taken no more than its shape or its type from the parameter.
        if not (_varies(array) or _VIEW.fullmatch(str(name)) or _is_linear_weight(proto, name, sources)):
            untrained += [source] if trainable.get(source) else []
            continue
        # Under the module's own name, a weight must also have the module's layout.
        tied = source in initializers and array.ndim == 2 and np.array_equal(initializers[source].T, array)
        transposed = tied or (source not in taken and array.ndim == 2 and _is_linear_weight(proto, name, sources))
        stored = source if transposed else f"{source}.{name}"
        if stored in taken and not tied:
            continue
        del initializers[name]
        initializers[stored] = array.T if transposed else array
        taken.add(stored)
        operator = "Transpose" if transposed else "Identity"
        at, scope = next(((at, step.scope) for at, step in enumerate(steps) if name in step.inputs), (0, ""))
        steps.insert(at, Step(operator, name, scope, (stored,), (name,), onnx.defs.get_schema(operator)))
        if source in trainable:
            trainable[stored] = trainable[source]
    untrained = [name for name in untrained if not any(f"{each}.".startswith(f"{name}.") for each in initializers)]
    notes = [*_folded_parameters(proto, untrained), *_unnamed_weights(initializers)]
    return replace(graph, steps=steps, initializers=initializers, trainable=trainable, notes=notes).pruned()


def _folded_parameters(proto: onnx.GraphProto, untrained: list[str]) -> list[str]:
    """Notes on the module's parameters that the file no longer has."""
    kinds = _kinds(proto)
    kept = {tensor.name for tensor in proto.initializer}.union(*_folded(proto).values())
    lost = [name for name in kinds if name not in kept]
    norms = [name.removesuffix(".running_mean") for name in lost if name.endswith(".running_mean")]
    norms = [norm for norm in norms if kept.isdisjoint(f"{norm}.{each}" for each in ("weight", "bias", "running_var"))]
    merged = [name for name in lost if kinds[name] and name.rpartition(".")[0] not in norms]
    notes = {
        "the exporter folded the batch norms {} into the layers before them, which may then need a tenth of the "
        "learning rate, as with --lr 1e-4": norms,
        "the parameters {} were merged with equal ones and train as one with those, or were dropped": merged,
        "the parameters {} were folded into constants, which do not train": untrained,
    }
    advice = "To keep them, export with torch.onnx.export(..., optimize=False)"
    return [f"{note.format(listing(names, 4))}. {advice}" for note, names in notes.items() if names]


def _unnamed_weights(initializers: Iterable[str]) -> list[str]:
    """The older exporter leaves no metadata, and numbers the weights that it has folded."""
    names = [name for name in initializers if re.fullmatch(r"onnx::(Conv|MatMul)_\d+", str(name))]
    note = (
        f"the weights {listing(names, 4)} lost their names when the exporter transposed them or folded batch norms "
        "into them, so freezing a layer by its name misses them. "
        "To keep both, export with torch.onnx.export(..., do_constant_folding=False)"
    )
    return [note] if names else []


def _metadata(entries: Iterable[onnx.StringStringEntryProto], key: str) -> str:
    return next((str(entry.value) for entry in entries if entry.key == key), "")


def _names(text: str) -> list[str]:
    return re.findall("'([^']*)'", text)


def _kinds(proto: onnx.GraphProto) -> dict[str, bool]:
    """For each tensor of the module, whether it is a parameter."""
    listed = re.findall(r": (\w+) target='([^']*)'", _metadata(proto.metadata_props, _SIGNATURE))
    listed += [(_metadata(value.metadata_props, _KIND), str(value.name)) for value in _values(proto)]
    return {name: _IS_PARAMETER[kind] for kind, name in listed if kind in _IS_PARAMETER}


def _values(proto: onnx.GraphProto) -> list[onnx.ValueInfoProto | onnx.TensorProto]:
    return [*proto.input, *proto.value_info, *proto.initializer]


def _folded(proto: onnx.GraphProto) -> dict[str, list[str]]:
    """What each constant was computed from, but for the exporter's own intermediate values."""
    folded = {value.name: text for value in _values(proto) if (text := _metadata(value.metadata_props, _FOLDED_FROM))}
    return {
        name: [each for each in _names(text) if not re.fullmatch(r"val_\d+", each)] for name, text in folded.items()
    }


def _is_linear_weight(proto: onnx.GraphProto, name: str, sources: list[str]) -> bool:
    """A linear layer is exported as a product with its transposed weight."""
    for node in proto.node:
        if node.op_type == "MatMul" and node.input[1:] == [name]:
            *_, module, own = "", "", *_names(_metadata(node.metadata_props, _SCOPES))
            return sources == [f"{module}.weight".lstrip(".")] and bool(re.fullmatch(r"linear(_\d+)?", own))
    return False


def _varies(array: Array) -> bool:
    return bool((array.ravel() != array.ravel()[:1]).any())
