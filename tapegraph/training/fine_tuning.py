"""Derives a training program from a predicting one, optionally with frozen layers and a new last layer."""

import math
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from tapegraph import optim
from tapegraph.opcodes.errors import InputError
from tapegraph.opcodes.native.convolution import Conv2d
from tapegraph.opcodes.native.memory import Permute
from tapegraph.opcodes.native.products import Linear
from tapegraph.opcodes.native.resizing import Resize
from tapegraph.opcodes.native.softmax import Softmax
from tapegraph.opcodes.operands import TensorType
from tapegraph.opcodes.tape_data import Kind, Phase, Program, TapeData, listing
from tapegraph.ops.activations import log_softmax, softmax
from tapegraph.ops.losses import cross_entropy, mse_loss
from tapegraph.ops.products import linear
from tapegraph.tape import Tape, data_of, tape_of
from tapegraph.tensor import Tensor, emitted
from tapegraph.training.classes import without_class_names
from tapegraph.training.modes import Modes, modes_of, pair_modes
from tapegraph.training.prediction import Link, Prediction
from tapegraph.training.pruning import tensors_used, without_tensors
from tapegraph.training.state import Settings

TRAIN = "train"
TARGET = "y"
LOSSES = ("cross-entropy", "mse")
OPTIMIZERS = {"adam": optim.Adam, "adamw": optim.AdamW, "sgd": optim.SGD}


def derive_training(data: TapeData, predictor: Program, settings: Settings) -> TapeData:
    """The tape with a new program ``train``. An earlier one gives way, and so does its optimizer's state."""
    if predictor.name == TRAIN or any(each.phase is not Phase.FORWARD for each in predictor.sections):
        raise InputError(
            f"--loss needs a program that only predicts, and not {predictor.name!r}: leave it out, or use -p"
        )
    if TARGET in predictor.inputs:
        raise InputError(f"program {predictor.name!r} has an input {TARGET!r}, which is the name of the target")
    frozen = _matching(data, settings.freeze)
    data = _without_training(data)
    if settings.new_head is not None:
        data, head = _with_new_head(data, modes_of(data, predictor), settings.new_head, settings.seed)
        frozen -= head
    model = modes_of(data, data.program(predictor.name)).training
    # Freezing holds for this program only, so that a later run can train the rest.
    tape = tape_of(_with_kind(data, frozen, Kind.FROZEN))
    with tape.record(TRAIN):
        loss = _record_loss(tape, model, Prediction(data, model), settings.loss)
        if not loss.requires_grad:
            raise InputError(f"nothing to train: program {model.name!r} uses no parameter that is not frozen")
        loss.backward()
        OPTIMIZERS[settings.optimizer](tape.parameters(), **_optimizer_arguments(settings)).step()
        tape.output("loss", loss)
    return _with_kind(data_of(tape), frozen, Kind.PARAMETER)


def loss_program(data: TapeData, predictor: Program, loss: str) -> Program:
    """The predicting program, with the target as a further input and the loss as its output."""
    tape = tape_of(data.copy())
    with tape.record(predictor.name):
        tape.output("loss", _record_loss(tape, predictor, Prediction(data, predictor), loss))
    return data_of(tape).program(predictor.name)


def _optimizer_arguments(settings: Settings) -> dict[str, Any]:
    """Those that are left out have PyTorch's defaults."""
    given: dict[str, Any] = {} if settings.weight_decay is None else {"weight_decay": settings.weight_decay}
    if settings.momentum is not None:
        given |= (
            {"momentum": settings.momentum} if settings.optimizer == "sgd" else {"betas": (settings.momentum, 0.999)}
        )
    return given


def _matching(data: TapeData, globs: Sequence[str]) -> set[str]:
    parameters = [name for name, tensor in data.tensors.items() if tensor.kind is Kind.PARAMETER]
    for glob in globs:
        if not any(fnmatchcase(name, glob) for name in parameters):
            raise InputError(f"--freeze {glob!r} matches no parameter; the tape has {listing(parameters)}")
    return {name for name in parameters for glob in globs if fnmatchcase(name, glob)}


def _with_kind(data: TapeData, names: set[str], kind: Kind) -> TapeData:
    tensors = {name: replace(each, kind=kind) if name in names else each for name, each in data.tensors.items()}
    return replace(data.copy(), tensors=tensors)


def _without_training(data: TapeData) -> TapeData:
    data = data.copy()
    data.programs.pop(TRAIN, None)
    bookkeeping = {name for name, tensor in data.tensors.items() if tensor.kind in (Kind.OPTIMIZER, Kind.COUNTER)}
    return without_tensors(data, bookkeeping - tensors_used(data, data.programs.values()))


def _call(tape: Tape, program: Program, outputs: Sequence[str]) -> dict[str, Tensor]:
    inputs = {name: tape.input(name, each.shape, each.dtype) for name, each in program.inputs.items()}
    return tape.call(program.name, inputs, outputs)


def _record_loss(tape: Tape, predictor: Program, prediction: Prediction, loss: str | None) -> Tensor:
    if loss == "mse":
        output = _call(tape, predictor, [prediction.name])[prediction.name]
        return mse_loss(output, tape.input(TARGET, output.shape, output.dtype))
    # Cross-entropy applies its own softmax.
    source = prediction.name if prediction.softmax is None else prediction.softmax.source.id
    logits, shape, axis = _call(tape, predictor, [source])[source], prediction.output.shape, prediction.class_axis
    if not shape or shape[axis] == 1:
        raise InputError(f"cross-entropy needs a score for each of two or more classes, but the output is {shape}")
    if all(size == 1 for size in shape[axis + 1 :]):
        shape = shape[: axis + 1]
    if logits.shape != shape:
        logits = logits.reshape(list(shape))
    if axis > 1:
        logits = logits.permute(0, axis, *range(1, axis))
    return cross_entropy(logits, tape.input(TARGET, shape[:axis] + shape[axis + 1 :], "int64"))


def _with_new_head(data: TapeData, modes: Modes, classes: int, seed: int) -> tuple[TapeData, set[str]]:
    """Both modes with one fresh layer in place of their last. Also returns that layer's ids."""
    predictions = {program.name: Prediction(data, program) for program in modes}
    heads = {name: _replaceable_head(data.program(name), each) for name, each in predictions.items()}
    # The old head is cut off first, so that the new one can take its ids.
    tape = tape_of(data.copy())
    for name, prediction in predictions.items():
        _record_trunk(tape, data.program(name), prediction, heads[name])
    trunk, first = data_of(tape), modes.predicting.name
    tape = tape_of(without_tensors(trunk, tensors_used(data, modes) - tensors_used(trunk, trunk.programs.values())))
    weight, bias = _new_parameters(tape, heads[first], predictions[first].per_pixel, classes, seed)
    for name, prediction in predictions.items():
        _record_head(tape, trunk.program(name), prediction, heads[name], weight, bias)
    data = data_of(tape)
    if len(predictions) == 2:
        pair_modes(data, *predictions)
    return without_class_names(data), {weight.id, bias.id}


def _record_trunk(tape: Tape, program: Program, prediction: Prediction, head: Link) -> None:
    """The program anew, with what its head reads in place of the scores."""
    lost = prediction.downstream_of({head.instruction.writes[0].id})
    others = [name for name, tensor_id in program.outputs.items() if tensor_id not in lost]
    with tape.record(program.name):
        results = _call(tape, program, [head.source.id, *others])
        for name, source in {prediction.name: head.source.id, **{name: name for name in others}}.items():
            tape.output(name, results[source])


def _record_head(tape: Tape, trunk: Program, prediction: Prediction, head: Link, weight: Tensor, bias: Tensor) -> None:
    with tape.record(trunk.name):
        results = _call(tape, trunk, list(trunk.outputs))
        features = results[prediction.name]
        if prediction.per_pixel:
            scores, axis = _pixel_scores(features, weight, bias, head, prediction.tail), prediction.class_axis
        else:
            scores, axis = _scores(features, weight, bias, head), -1
        if prediction.softmax is not None:
            scores = (softmax if isinstance(prediction.softmax.instruction, Softmax) else log_softmax)(scores, axis)
        results[prediction.name] = scores
        for name, result in results.items():
            tape.output(name, result)


def _replaceable_head(predictor: Program, prediction: Prediction) -> Link:
    head, shape = prediction.head, prediction.output.shape
    if head is None or (prediction.per_pixel and not all(map(_keeps_pixels, prediction.tail))):
        raise InputError(
            f"--new-head: the output {prediction.name!r} {shape} of program {predictor.name!r} "
            "does not come from one linear layer, or from a convolution that is at most pooled or resized afterwards"
        )
    return head


def _keeps_pixels(link: Link) -> bool:
    """A resize is repeated on the new scores, and an activation or the like is dropped."""
    command = link.instruction
    if isinstance(command, Permute):
        return False
    return isinstance(command, Resize) or command.writes[0].shape == link.source.shape


def _new_parameters(tape: Tape, head: Link, per_pixel: bool, classes: int, seed: int) -> tuple[Tensor, Tensor]:
    """Initialised as PyTorch's Linear and Conv2d are."""
    old, taken = head.instruction, data_of(tape).tensors
    features = int(head.source.shape[1 if isinstance(old, Conv2d) and not old.channels_last else -1])
    old_weight = old.reads[1]
    same_kind = per_pixel or isinstance(old, Linear)
    stem = old_weight.id.removesuffix(".weight") if same_kind and old_weight.id.endswith(".weight") else "head"
    while f"{stem}.weight" in taken or f"{stem}.bias" in taken:
        stem = f"new_{stem}"
    row = (features, *old_weight.sizes[2:]) if per_pixel else (features,)
    generator, bound = np.random.default_rng(seed), max(1, math.prod(row)) ** -0.5
    weight, bias = (generator.uniform(-bound, bound, shape) for shape in ((classes, *row), (classes,)))
    dtype = head.source.dtype
    return tape.parameter(f"{stem}.weight", weight.astype(dtype)), tape.parameter(f"{stem}.bias", bias.astype(dtype))


def _scores(features: Tensor, weight: Tensor, bias: Tensor, head: Link) -> Tensor:
    if isinstance(head.instruction, Conv2d):
        first = 1 if head.instruction.channels_last else 2
        features = features.mean(tuple(range(first, first + head.instruction.dims)))
    return linear(features, weight, bias)


def _pixel_scores(features: Tensor, weight: Tensor, bias: Tensor, head: Link, tail: Sequence[Link]) -> Tensor:
    """A convolution with the old one's window, and the resizing that followed that."""
    old = head.instruction
    assert isinstance(old, Conv2d)
    scores = emitted(type(old), x=features, weight=weight, bias=bias, **old.settings() | {"groups": 1})
    channels = old.y.rank - 1 if old.channels_last else 1
    for resize in (link.instruction for link in tail if isinstance(link.instruction, Resize)):
        shape = (*resize.y.shape[:channels], scores.shape[channels], *resize.y.shape[channels + 1 :])
        scores = emitted(Resize, x=scores, y=TensorType(shape, scores.dtype), **resize.settings())
    return scores
