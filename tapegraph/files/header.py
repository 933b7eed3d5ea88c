"""A tape's header as plain maps and lists, and back. docs/format.md is the specification."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, TypeVar

from tapegraph.files.size_table import pack_expression, unpack_table
from tapegraph.opcodes.buffer import MAX_STRING_BYTES
from tapegraph.opcodes.dtypes import DTYPE_BY_NAME
from tapegraph.opcodes.errors import FormatError
from tapegraph.opcodes.sizes import BATCH, BATCH_NAME, Dim, Size, batch_terms
from tapegraph.opcodes.tape_data import Declaration, Extensible, Kind, Phase, Program, Section, TapeData

Value = TypeVar("Value")

_HEADER_KEYS = "seed", "tensors", "programs"
_TENSOR_KEYS = "id", "kind", "dtype", "shape"
_PROGRAM_KEYS = "name", "commands", "sections", "tensors", "outputs", "loss", "counter", "sizes"
# The tag of an axis whose size is in the program's table.
_IN_TABLE = "size"


def pack_header(data: TapeData) -> dict[str, Any]:
    return _extended(
        data,
        seed=data.seed,
        tensors=[_pack_tensor(tensor, {}) for tensor in data.tensors.values()],
        programs=[_pack_program(program) for program in data.programs.values()],
    )


def _extended(level: Extensible, **fields: Any) -> dict[str, Any]:
    return fields | ({"metadata": level.metadata} if level.metadata else {}) | level.unknown


def _pack_tensor(tensor: Declaration, table: dict[Dim, int]) -> dict[str, Any]:
    shape = [_pack_size(size, table) if isinstance(size, Size) else size for size in tensor.shape]
    return _extended(tensor, id=tensor.id, kind=tensor.kind.value, dtype=tensor.dtype.name, shape=shape)


def _pack_size(size: Size, table: dict[Dim, int]) -> list[Any]:
    terms = batch_terms(size)
    return [BATCH_NAME, *terms] if terms else [_IN_TABLE, table.setdefault(size, len(table))]


def _pack_program(program: Program) -> dict[str, Any]:
    table = {size: position for position, size in enumerate(program.sizes)}
    packed = _extended(
        program,
        name=program.name,
        commands=program.commands,
        sections=[[section.length, section.phase.value, section.scope] for section in program.sections],
        tensors=[_pack_tensor(tensor, table) for tensor in program.tensors.values()],
        outputs=[list(pair) for pair in program.outputs.items()],
        loss=program.loss,
        counter=program.counter,
    )
    if table:
        packed["sizes"] = list(map(pack_expression, table))
        packed["required"] = list(dict.fromkeys([*packed.pop("required", []), "sizes"]))
    return packed


def _typed(value: Any, kind: type[Value], what: str) -> Value:
    if type(value) is not kind:
        raise FormatError(f"{what} must be of type {kind.__name__}, not {type(value).__name__}")
    return value


def _row(value: Any, kinds: Collection[type], what: str) -> list[Any]:
    if len(_typed(value, list, what)) != len(kinds):
        raise FormatError(f"{what} must have {len(kinds)} items, not {len(value)}")
    return [_typed(item, kind, f"an item of {what}") for item, kind in zip(value, kinds, strict=True)]


def _one_of(text: str, choices: Collection[str], what: str) -> str:
    if text not in choices:
        raise FormatError(f"{what} is {text[:40]!r}, not one of {', '.join(choices)}")
    return text


def _by_name(items: Iterable[Value], name_of: Callable[[Value], str], what: str) -> dict[str, Value]:
    named: dict[str, Value] = {}
    for item in items:
        name = name_of(item)
        if not (name and name.isprintable()):
            raise FormatError(f"the {what} name {name[:40]!r} is empty or not printable")
        if len(name.encode()) > MAX_STRING_BYTES:
            raise FormatError(f"the {what} name {name[:40]!r}... is longer than {MAX_STRING_BYTES} bytes")
        if name in named:
            raise FormatError(f"the {what} {name!r} occurs twice")
        named[name] = item
    return named


class _Level:
    """One map of the header. What is not taken from it is kept for the next save."""

    def __init__(self, value: Any, what: str, known: Collection[str]) -> None:
        self.what = what
        self._left = dict(_typed(value, dict, what))
        # First of all: a newer file may also hold values that this release would take for damage.
        for key in _typed(self._left.get("required", []), list, f"'required' in {what}"):
            if _typed(key, str, f"a required key of {what}") not in (*known, "metadata"):
                raise FormatError(f"{what} requires {key[:40]!r}, which needs a newer tapegraph")

    def requires(self, key: str) -> bool:
        return key in self._left.get("required", [])

    def take(self, key: str, kind: type[Value]) -> Value:
        if key not in self._left:
            raise FormatError(f"{self.what} lacks the key {key!r}")
        return _typed(self._left.pop(key), kind, f"{key!r} in {self.what}")

    def take_id(self, key: str) -> str | None:
        if self._left.get(key) is not None:
            return self.take(key, str)
        self._left.pop(key, None)
        return None

    def rest(self) -> dict[str, Any]:
        metadata = self.take("metadata", dict) if "metadata" in self._left else {}
        return {"metadata": metadata, "unknown": self._left}


def _title(entry: Any, key: str, kind: str, unnamed: str) -> str:
    """What errors call an entry: by its name, if it has one."""
    name = entry.get(key) if type(entry) is dict else None
    return f"the {kind} {name[:80]!r}" if type(name) is str else unnamed


def unpack_header(header: Any) -> TapeData:
    level = _Level(header, "the header", _HEADER_KEYS)
    seed = level.take("seed", int)
    if not -(2**63) <= seed < 2**63:
        raise FormatError(f"the seed {seed} does not fit in 64 signed bits")
    tensors = _unpack_tensors(level, persistent=True)
    programs = _by_name(map(_unpack_program, level.take("programs", list)), lambda each: each.name, "program")
    return TapeData(seed, tensors, {}, programs, **level.rest())


def _unpack_tensors(owner: _Level, persistent: bool, table: Sequence[Size] = ()) -> dict[str, Declaration]:
    kinds = [kind.value for kind in Kind if kind.persistent == persistent]

    def unpack(entry: Any) -> Declaration:
        level = _Level(entry, _title(entry, "id", "tensor", f"a tensor of {owner.what}"), _TENSOR_KEYS)
        tensor_id = level.take("id", str)
        kind = Kind(_one_of(level.take("kind", str), kinds, f"the kind of {level.what}"))
        dtype = DTYPE_BY_NAME[_one_of(level.take("dtype", str), DTYPE_BY_NAME, f"the type of {level.what}")]
        shape = tuple(_unpack_size(size, f"a size of {level.what}", table) for size in level.take("shape", list))
        return Declaration(tensor_id, shape, dtype, kind, **level.rest())

    return _by_name(map(unpack, owner.take("tensors", list)), lambda tensor: tensor.id, "tensor")


def _unpack_size(size: Any, what: str, table: Sequence[Size]) -> Dim:
    if type(size) is int:
        return size
    if type(size) is list and size[:1] == [_IN_TABLE]:
        if not 0 <= (position := int(_row(size, (str, int), what)[1])) < len(table):
            raise FormatError(f"{what} is size number {position}, but there are {len(table)}")
        return table[position]
    symbol, scale, offset = _row(size, (str, int, int), what)
    _one_of(symbol, [BATCH_NAME], f"the symbol in {what}")
    return BATCH * int(scale) + int(offset)


def _unpack_program(entry: Any) -> Program:
    level = _Level(entry, _title(entry, "name", "program", "a program"), _PROGRAM_KEYS)
    name = level.take("name", str)
    rows = (_row(row, (int, str, str), f"a section of {level.what}") for row in level.take("sections", list))
    sections = tuple(
        Section(length, Phase(_one_of(phase, list(Phase), f"a phase of {level.what}")), scope)
        for length, phase, scope in rows
    )
    if not all(section.scope.isprintable() for section in sections):
        raise FormatError(f"a scope of {level.what} is not printable")
    table = unpack_table(level.take("sizes", list), level.what) if level.requires("sizes") else ()
    pairs = (_row(pair, (str, str), f"an output of {level.what}") for pair in level.take("outputs", list))
    return Program(
        name,
        level.take("commands", bytes),
        sections,
        _unpack_tensors(level, persistent=False, table=table),
        dict(_by_name(pairs, lambda pair: pair[0], "output").values()),
        level.take_id("loss"),
        level.take_id("counter"),
        table,
        **level.rest(),
    )
