"""Decodes a program and proves its sizes, so that kernels can trust them.

``decoded`` gives the program with its sizes left free, for all that only reads it. That refuses only what no run could
take, so each run's sizes are verified too, with ``verify_program``, before they are planned.

Commands that differ only in their ids have one *form*. A form is decoded and verified once, on its first command. For a
run's sizes, that is done again only for the forms that depend on them.
"""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count, islice
from typing import Any

from tapegraph.opcodes import catalog  # noqa: F401  Importing it registers the opcodes.
from tapegraph.opcodes.buffer import CommandReader
from tapegraph.opcodes.codec import count_commands, decode_opcode, decode_operands, skim
from tapegraph.opcodes.dtypes import INT64
from tapegraph.opcodes.errors import FormatError, InputError, ShapeError, TapeError
from tapegraph.opcodes.instruction import Instruction
from tapegraph.opcodes.limits import COMMANDS
from tapegraph.opcodes.native.conditions import Require
from tapegraph.opcodes.operands import Ref, Role
from tapegraph.opcodes.sizes import BATCH, BATCH_NAME, Dim, Shape, Size, known_below, names_in, substitute
from tapegraph.opcodes.tape_data import GRADIENT_SUFFIX, Kind, Phase, Program, TapeData, check_element_count
from tapegraph.runtime.collector import collector_paused


@dataclass(frozen=True, eq=False)
class Form:
    """The first of the commands that have the same opcode and settings, and tensors of the same types and kinds."""

    position: int
    offset: int
    instruction: Instruction
    # Its distinct ids, each with its place among them.
    places: dict[str, int]
    # The places of those that it reads, and of those that it writes.
    reads: list[int]
    writes: list[int]

    @cached_property
    def has_free_sizes(self) -> bool:
        settings = self.instruction.settings().values()
        values = [ref.shape for ref in self.instruction.refs(*Role)] + [
            each for each in settings if type(each) is tuple
        ]
        return any(isinstance(size, Size) for sizes in (settings, *values) for size in sizes)


@dataclass(eq=False, slots=True)
class Command:
    position: int
    offset: int
    form: Form
    # Its distinct ids, in the places of its form's.
    ids: tuple[str, ...]
    phase: Phase
    scope: str
    _instruction: Instruction | None = field(default=None, init=False)

    @property
    def instruction(self) -> Instruction:
        if self._instruction is None:
            first, places = self.form.instruction, self.form.places
            is_first = self.position == self.form.position
            self._instruction = (
                first if is_first else first.renamed(lambda ref: Ref(self.ids[places[ref.id]], ref.shape, ref.dtype))
            )
        return self._instruction

    def with_settings(self, **settings: Any) -> "Command":
        return replace(self, form=replace(self.form, instruction=self.form.instruction.replace(**settings)))

    def __str__(self) -> str:
        return f"command {self.position} ({self.form.instruction.name}) at byte {self.offset}"


class Scope:
    """The tensors that one program can name, with these values in place of the names of sizes."""

    def __init__(self, data: TapeData, program: Program, sizes: Mapping[str, Dim]) -> None:
        # A copy, so that a later change to the tape's declarations can be noticed.
        self.persistent, self._program, self.sizes = dict(data.tensors), program, sizes
        self._refs: dict[str, Ref] = {}
        # Each declared shape at these sizes. A declaration has already checked it with the sizes left free.
        self._shapes: dict[Shape, Shape] = {}

    def __contains__(self, tensor_id: str) -> bool:
        return tensor_id in self._program.tensors or tensor_id in self.persistent

    def kind(self, tensor_id: str) -> Kind:
        return (self._program.tensors.get(tensor_id) or self.persistent[tensor_id]).kind

    def resolve(self, tensor_id: str) -> Ref:
        if tensor_id not in self._refs:
            if tensor_id not in self:
                raise FormatError(f"no tensor has the id {tensor_id!r}")
            declared = self._program.tensors.get(tensor_id) or self.persistent[tensor_id]
            shape = self._shapes.get(declared.shape) if self.sizes else declared.shape
            if shape is None:
                shape = tuple(substitute(size, self.sizes) for size in declared.shape)
                if any(known_below(size, 0) for size in shape):
                    raise ShapeError(f"{tensor_id!r} {declared.shape} would have the shape {shape}")
                check_element_count(tensor_id, shape)
                self._shapes[declared.shape] = shape
            self._refs[tensor_id] = Ref(tensor_id, shape, declared.dtype)
        return self._refs[tensor_id]


@dataclass(frozen=True)
class DecodedProgram:
    """A program whose commands have been checked, at one run's sizes or with those left free."""

    program: Program
    scope: Scope
    commands: tuple[Command, ...]
    forms: tuple[Form, ...]
    # The ids that its commands read, and those that they write, each with the position of the last to do so.
    last_readers: dict[str, int]
    last_writers: dict[str, int]

    @property
    def instructions(self) -> list[Instruction]:
        return [command.instruction for command in self.commands]

    @property
    def outputs(self) -> dict[str, Ref]:
        return {name: self.scope.resolve(tensor_id) for name, tensor_id in self.program.outputs.items()}

    @cached_property
    def reads(self) -> dict[str, Ref]:
        """The tensors that its commands read, by id."""
        return {tensor_id: self.scope.resolve(tensor_id) for tensor_id in self.last_readers}

    @cached_property
    def writes(self) -> dict[str, Ref]:
        return {tensor_id: self.scope.resolve(tensor_id) for tensor_id in self.last_writers}

    @property
    def changed(self) -> dict[str, Ref]:
        """The persistent tensors that its commands write."""
        return {each: self.scope.resolve(each) for each in self.last_writers if each not in self.program.tensors}


def verify_tape(data: TapeData) -> None:
    """Check all that does not depend on a run's sizes."""
    for program in data.programs.values():
        decoded(data, program)


def decoded(data: TapeData, program: Program) -> DecodedProgram:
    """With the sizes left free. The tape keeps it until the program or a persistent declaration changes."""
    known: DecodedProgram | None = data.decoded.get(program.name)
    if known is None or known.program is not program or known.scope.persistent != data.tensors:
        with _naming(program, {}), collector_paused():
            _check_structure(data, program)
            known = data.decoded[program.name] = _decode(program, Scope(data, program, {}))
    return known


def verify_program(data: TapeData, program: Program, sizes: Mapping[str, Dim]) -> DecodedProgram:
    """Check it with these values in place of the names of sizes."""
    free, scope = decoded(data, program), Scope(data, program, sizes)
    with _naming(program, sizes):
        decoder = _Decoder(program, scope)
        forms = {
            form: replace(form, instruction=decoder.verified(form.position, form.offset, form.instruction))
            if form.has_free_sizes
            else form
            for form in free.forms
        }
        for tensor_id in _results(program):
            scope.resolve(tensor_id)
    commands = [
        Command(each.position, each.offset, forms[each.form], each.ids, each.phase, each.scope)
        for each in free.commands
    ]
    return replace(free, scope=scope, commands=tuple(commands), forms=tuple(forms.values()))


@contextmanager
def _naming(program: Program, sizes: Mapping[str, Dim]) -> Iterator[None]:
    try:
        yield
    except TapeError as error:
        if isinstance(error, ShapeError) and sizes:
            raise InputError(f"program {program.name!r} cannot take {program.sizes_text(sizes)}: {error}") from None
        raise type(error)(f"program {program.name!r}: {error}") from None


def _results(program: Program) -> list[str]:
    return [*program.outputs.values(), *([] if program.loss is None else [program.loss])]


def _size_operand(size: Dim, scope: Scope) -> Dim:
    value = substitute(size, scope.sizes)
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise ShapeError(f"the size {size} does not fit in 64 bits")
    return value


def _recorded_shapes(program: Program, instruction: Instruction | None) -> str:
    """Shows which named size an error's numbers come from."""
    declared = (program.tensors.get(ref.id) for ref in (instruction.refs(*Role) if instruction else ()))
    named = {each.id: each.ref for each in declared if each and names_in(*each.shape) - {BATCH_NAME}}
    return f"; as recorded: {', '.join(map(str, islice(named.values(), 4)))}" if named else ""


class _Decoder:
    def __init__(self, program: Program, scope: Scope) -> None:
        self._program, self._scope, self._reader = program, scope, CommandReader(program.commands)
        self._batch, self._table = (
            substitute(BATCH, scope.sizes),
            [_size_operand(size, scope) for size in program.sizes],
        )

    def verified(self, position: int, offset: int, free: Instruction | None = None) -> Instruction:
        """The command at this offset, with all checked that does not depend on the commands around it."""
        self._reader.offset, name, instruction = offset, "", None
        try:
            kind = decode_opcode(self._reader)
            name = f" ({kind.name})"
            instruction = decode_operands(self._reader, kind, self._scope.resolve, self._batch, self._table)
            instruction.verify()
            if instruction.counts_runs and self._program.counter is None:
                raise FormatError("it needs a run counter, and the program has none")
            for ref in instruction.writes:
                if self._scope.kind(ref.id) is Kind.INPUT:
                    raise FormatError(f"it overwrites the input {ref.id!r}")
        except TapeError as error:
            recorded = _recorded_shapes(self._program, instruction) if self._scope.sizes else ""
            if isinstance(free, Require):
                recorded = f"; as recorded: {free.condition}"
            raise type(error)(f"command {position}{name} at byte {offset}: {error}{recorded}") from None
        return instruction

    def form(self, position: int, offset: int, ids: tuple[str, ...]) -> Form:
        instruction, places = self.verified(position, offset), dict(zip(ids, count()))
        reads, writes = ([places[ref.id] for ref in refs] for refs in (instruction.reads, instruction.writes))
        return Form(position, offset, instruction, places, reads, writes)


def _decode(program: Program, scope: Scope) -> DecodedProgram:
    decoder, most, numbers = _Decoder(program, scope), COMMANDS.value, dict[Hashable, int]()
    # An id with no number stands for itself in a form's key: it is either unknown, or that of an absent operand.
    types = {
        tensor_id: numbers.setdefault((declared.shape, declared.dtype, declared.kind), len(numbers))
        for tensor_id, declared in (scope.persistent | program.tensors).items()
        if tensor_id
    }
    forms: dict[Hashable, Form] = {}
    commands: list[Command] = []
    last_readers: dict[str, int] = {}
    last_writers: dict[str, int] = {}

    def require_value(tensor_id: str, reader: object = None) -> None:
        unwritten = tensor_id not in last_writers and scope.kind(tensor_id) is Kind.TEMPORARY
        if unwritten and not tensor_id.endswith(GRADIENT_SUFFIX):
            raise FormatError(
                f"{f'{reader}: ' if reader else ''}the temporary {tensor_id!r} is read before it is written"
            )

    offset = section_end = 0
    for section in program.sections:
        section_end += section.length
        while offset < section_end:
            position = len(commands)
            if (skimmed := skim(program.commands, offset, most)) is None:
                decoder.verified(position, offset)
                raise AssertionError(f"command {position} can be decoded, but not skimmed")
            named, rest, end = skimmed
            places = dict(zip(named, count()))
            key, ids = (rest, *map(types.get, named, named), *map(places.get, named)), tuple(places)
            if (form := forms.get(key)) is None:
                form = forms[key] = decoder.form(position, offset, ids)
            commands.append(command := Command(position, offset, form, ids, section.phase, section.scope))
            if end > section_end:
                raise FormatError(f"{command}: it runs past the end of its section, at byte {section_end}")
            for place in form.reads:
                require_value(ids[place], command)
                last_readers[ids[place]] = position
            for place in form.writes:
                last_writers[ids[place]] = position
            offset = end
    for tensor_id in _results(program):
        require_value(scope.resolve(tensor_id).id)
    return DecodedProgram(program, scope, tuple(commands), tuple(forms.values()), last_readers, last_writers)


def _check_structure(data: TapeData, program: Program) -> None:
    lengths = [section.length for section in program.sections]
    if sum(lengths) != len(program.commands) or min(lengths, default=0) < 0:
        raise FormatError(f"its sections cover {sum(lengths)} bytes, but it has {len(program.commands)}")
    # An opcode alone takes four bytes, so most programs are too short to need counting.
    most = COMMANDS.value
    if len(program.commands) > 4 * most and count_commands(program.commands, most) > most:
        raise COMMANDS.refusal("it has too many commands")
    program.check_sizes_are_determined()
    if program.counter is not None:
        counter = data.tensors.get(program.counter)
        if counter is None or program.counter in program.tensors or counter.ref.type != ((), INT64):
            raise FormatError(f"its run counter {program.counter!r} is not a persistent int64 scalar")
