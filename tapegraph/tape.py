"""The tape: persistent tensors, and the programs recorded over them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from tapegraph.arguments import SizeLike, as_choice, as_dtype, as_int, as_shape
from tapegraph.files.atomic import PathLike
from tapegraph.files.export import export_slim_tape, export_suffix, export_weights, exported_program, exported_weights
from tapegraph.files.tape_file import read_tape, write_tape
from tapegraph.files.weights import matched_weights
from tapegraph.nn.module import Module
from tapegraph.nn.registration import register
from tapegraph.onnx.exporter import export_onnx
from tapegraph.opcodes.buffer import CommandBuffer
from tapegraph.opcodes.dtypes import FLOATS, Array
from tapegraph.opcodes.errors import ShapeError, TapeError
from tapegraph.opcodes.tape_data import Kind, Phase, TapeData
from tapegraph.recorder import Output, Recorder
from tapegraph.reuse import inline_program
from tapegraph.runtime.arrays import as_tensor_value
from tapegraph.step_counts import assign_step_counts
from tapegraph.tape_builder import TapeBuilder, check_name
from tapegraph.tensor import Tensor, recorder_of

AnyModule = TypeVar("AnyModule", bound=Module)


class Tape:
    """Persistent tensors and the programs that share them. The seed feeds all random numbers."""

    def __init__(self, seed: int = 0) -> None:
        self._builder = TapeBuilder(TapeData(as_int(seed, "the seed")))

    @property
    def programs(self) -> list[str]:
        """The names of the recorded programs."""
        return list(self._builder.data.programs)

    def parameter(self, id: str, value: Any) -> Tensor:
        """Add a trainable tensor, with a copy of the value."""
        return self._persist(id, value, Kind.PARAMETER)

    def state(self, id: str, value: Any) -> Tensor:
        """Add a persistent tensor that is not trained, such as a constant or a running statistic."""
        return self._persist(id, value, Kind.STATE)

    def add(self, module: AnyModule, prefix: str = "") -> AnyModule:
        """Register a module's parameters and buffers under PyTorch's names, behind ``prefix.``, and return it."""
        register(self._builder, module, prefix)
        return module

    def tensor(self, id: str) -> Tensor:
        """Find a persistent tensor."""
        return Tensor(self._builder, self._builder.data.persistent(id).ref)

    def parameters(self, glob: str = "*") -> list[Tensor]:
        """The trainable tensors whose ids match, in the order of their creation."""
        tensors = self._builder.data.tensors.values()
        return [self.tensor(each.id) for each in tensors if each.kind is Kind.PARAMETER and fnmatchcase(each.id, glob)]

    @contextmanager
    def record(self, name: str) -> Iterator[None]:
        """Record the block's operations as a program. If the block raises, the tape stays as it was."""
        builder = self._builder
        check_name(name, "a program's name")
        if builder.recorder is not None:
            raise TapeError(f"cannot record {name!r} inside the recording of {builder.recorder.name!r}")
        before = builder.data.copy(), builder.next_number
        builder.recorder = recorder = Recorder(builder, name)
        try:
            with recorder.activated():
                yield
            builder.data.programs[name] = recorder.finish()
            assign_step_counts(builder, name, before[0])
        except BaseException:
            builder.data, builder.next_number = before
            raise
        finally:
            builder.recorder = None

    @contextmanager
    def scope(self, name: str) -> Iterator[None]:
        """Label the block's commands, and their gradients, for reports. Scopes nest."""
        check_name(name, "a scope's name")
        self._builder.scopes.append(name)
        try:
            yield
        finally:
            self._builder.scopes.pop()

    def input(
        self, name: str, shape: Sequence[SizeLike], dtype: Any = "float32", requires_grad: bool = False
    ) -> Tensor:
        """Declare an array that every run is given. A name, such as ``"batch"``, leaves an axis's size free."""
        recorder = self._builder.recording("tape.input")
        self._builder.check_new_id(name, persistent=False)
        if requires_grad and as_dtype(dtype) not in FLOATS:
            raise ShapeError(f"the input {name!r} is {as_dtype(dtype)}, and only floats have gradients")
        return Tensor(recorder, recorder.declare_input(name, as_shape(shape), as_dtype(dtype), requires_grad))

    def output(self, name: str, tensor: Tensor) -> None:
        """Have every run return the tensor's value at this line."""
        recorder = self._recording("tape.output", tensor)
        check_name(name, "an output's name")
        if name in recorder.outputs:
            raise TapeError(f"program {recorder.name!r} already has an output {name!r}")
        recorder.outputs[name] = Output((tensor.detach() if tensor.id in recorder.untracked else tensor)._ref)
        recorder.hold_value(recorder.outputs[name])

    def call(
        self, program: str, inputs: Mapping[str, Tensor], outputs: Sequence[str] | None = None
    ) -> dict[str, Tensor]:
        """Emit a recorded program again, differentiably. Returns its outputs, or the ids in ``outputs``."""
        if not isinstance(inputs, Mapping):
            raise TapeError(f"tape.call takes a dict of tensors by input name, not {type(inputs).__name__}")
        recorder = self._recording("tape.call", *inputs.values())
        refs = inline_program(
            recorder,
            self._builder.data.program(program),
            {name: tensor._ref for name, tensor in inputs.items()},
            [outputs] if isinstance(outputs, str) else outputs,
        )
        results = {name: Tensor(recorder, ref) for name, ref in refs.items()}
        for result in results.values():
            if recorder.kind(result.id).persistent:
                recorder.hold_value(result)
        return results

    def commands(self, program: str, phase: str | None = None) -> CommandBuffer:
        """A program's bytes, or those of its ``"forward"``, ``"backward"`` or ``"update"`` commands."""
        recorded = self._builder.data.program(program)
        if phase is not None:
            as_choice(phase, [each.value for each in Phase], "the phase")
        pieces, start = [], 0
        for section in recorded.sections:
            if phase in (None, section.phase):
                pieces.append(recorded.commands[start : start + section.length])
            start += section.length
        return CommandBuffer(b"".join(pieces))

    def save(self, path: PathLike) -> None:
        """Write the tape to a file. An existing file is replaced whole or not at all."""
        write_tape(path, data_of(self))

    def load_weights(self, path_or_mapping: PathLike | Mapping[str, Any]) -> None:
        """Replace all parameters and state, by id, from a .safetensors or .npz file, an index of shards or a dict.

        If any is missing, extra or misshapen, the error names them and nothing changes.
        """
        data = data_of(self)
        data.values.update(matched_weights(data, path_or_mapping))

    def state_dict(self, program: str | None = None) -> dict[str, Array]:
        """Copies of the weights that ``export`` writes: the whole tape's, or those that one program uses."""
        return {name: array.copy() for name, array in exported_weights(data_of(self), program).items()}

    def export(self, path: PathLike, program: str | None = None) -> None:
        """Write, by the path's extension, ONNX, weights, or a .tape with one program and only the tensors it uses.

        With no ``program``, weights are the whole tape's, and the others take the only program or ``"predict"``.
        """
        data = data_of(self)
        match export_suffix(path):
            case ".onnx":
                export_onnx(data, exported_program(data, program), path)
            case ".tape":
                export_slim_tape(data, path, exported_program(data, program))
            case _:
                export_weights(data, path, program)

    def __repr__(self) -> str:
        return f"<Tape with {len(self._builder.data.tensors)} persistent tensors and the programs {self.programs}>"

    def _persist(self, tensor_id: str, value: Any, kind: Kind) -> Tensor:
        self._builder.check_new_id(tensor_id, persistent=True)
        array = as_tensor_value(value, f"the value of {tensor_id!r}", trainable=kind is Kind.PARAMETER)
        if kind is Kind.PARAMETER and array.dtype not in FLOATS:
            raise ShapeError(f"the parameter {tensor_id!r} is {array.dtype}, and only floats can be trained")
        return Tensor(self._builder, self._builder.persist(tensor_id, array, kind))

    def _recording(self, what: str, *tensors: Tensor) -> Recorder:
        recorder = self._builder.recording(what)
        for tensor in tensors:
            if recorder_of(tensor) is not recorder:
                raise TapeError(f"{what}: {tensor.id!r} belongs to another tape")
        return recorder


def data_of(tape: Tape) -> TapeData:
    if not isinstance(tape, Tape):
        raise TapeError(f"expected a Tape, not {type(tape).__name__}: open a file with tapegraph.load(path)")
    if (recorder := tape._builder.recorder) is not None:
        raise TapeError(f"the program {recorder.name!r} is still being recorded: end its `with` block first")
    return tape._builder.data


def tape_of(data: TapeData) -> Tape:
    tape = Tape()
    tape._builder = TapeBuilder(data)
    return tape


def load(path: PathLike) -> Tape:
    """Read a tape from a file, checking its checksums and every command."""
    return tape_of(read_tape(path))
