"""Commands to bytes and back, driven by the opcodes' declarations."""

from collections.abc import Callable, Sequence
from typing import Any

from tapegraph.opcodes.buffer import CommandBuffer, CommandReader
from tapegraph.opcodes.errors import FormatError
from tapegraph.opcodes.instruction import OPCODES, Instruction
from tapegraph.opcodes.limits import COMMANDS
from tapegraph.opcodes.operands import Ref, Wire
from tapegraph.opcodes.sizes import Dim, Size, batch_terms

_WRITERS: dict[str, Callable[[CommandBuffer, Any], None]] = {
    "i32": CommandBuffer.put_int,
    "i64": CommandBuffer.put_long,
    "f32": CommandBuffer.put_float,
    "f64": CommandBuffer.put_double,
    "bool": CommandBuffer.put_bool,
}
_READERS: dict[str, Callable[[CommandReader], Any]] = {
    "i32": CommandReader.get_int,
    "i64": CommandReader.get_long,
    "f32": CommandReader.get_float,
    "f64": CommandReader.get_double,
    "bool": CommandReader.get_bool,
}
_WIDTHS = {"i32": 4, "i64": 8, "f32": 4, "f64": 8, "bool": 1, "size": 16}
# In place of a size operand's ``a``: its ``b`` is a position in the table of sizes.
_IN_TABLE = -(2**63)


def encode(instruction: Instruction, table: dict[Size, int] | None = None) -> bytes:
    """Size operands that are not a*batch+b are added to ``table``, which maps the program's sizes to positions."""
    buffer = CommandBuffer()
    buffer.put_int(instruction.number)
    for name, wire in instruction.wires.items():
        value = getattr(instruction, name)
        if wire.counted:
            buffer.put_int(len(value))
        for item in value if wire.counted else (value,):
            if wire.encoding == "id":
                buffer.put_string("" if item is None else item.id)
            elif wire.encoding == "size":
                for term in _size_terms(item, table):
                    buffer.put_long(term)
            else:
                _WRITERS[wire.encoding](buffer, item)
    return bytes(buffer)


def _size_terms(size: Dim, table: dict[Size, int] | None) -> tuple[int, int]:
    terms = batch_terms(size)
    if terms is None or terms[0] == _IN_TABLE:
        assert table is not None
        assert isinstance(size, Size)
        return _IN_TABLE, table.setdefault(size, len(table))
    return terms


def decode_opcode(reader: CommandReader) -> type[Instruction]:
    number = reader.get_int()
    if number not in OPCODES:
        raise FormatError(f"unknown opcode {number}: the commands are damaged, or need a newer tapegraph")
    return OPCODES[number]


def skim(commands: bytes, offset: int, most: int) -> tuple[list[str], bytes, int] | None:
    """A command's ids, its other bytes, and where it ends. This is much quicker than decoding it.

    It gives None for damage and for a list of more than ``most`` items, which decoding will report.
    """
    rest, ids = commands[offset : offset + 4], []
    if (kind := OPCODES.get(int.from_bytes(rest, "little"))) is None:
        return None
    offset += 4
    try:
        for wire in kind.wires.values():
            items = 1
            if wire.counted:
                rest += (count := commands[offset : offset + 4])
                items, offset = int.from_bytes(count, "little"), offset + 4
                if items > most:
                    return None
            if wire.role is None:
                rest += commands[offset : (offset := offset + items * _WIDTHS[wire.encoding])]
                continue
            for _ in range(items):
                start = offset + 2
                offset = start + commands[offset] + (commands[offset + 1] << 8)
                ids.append(commands[start:offset].decode())
    except (IndexError, UnicodeDecodeError):
        return None
    return (ids, rest, offset) if offset <= len(commands) else None


def count_commands(commands: bytes, most: int) -> int:
    """It stops above ``most``, and at damage."""
    count = offset = 0
    while count <= most and (skimmed := skim(commands, offset, most)):
        count, offset = count + 1, skimmed[2]
    return count


def decode_operands(
    reader: CommandReader, kind: type[Instruction], resolve: Callable[[str], Ref], batch: Dim, table: Sequence[Dim] = ()
) -> Instruction:
    """Read the rest of a command. ``resolve`` finds an id's declaration, and ``table`` has the program's sizes."""

    def size(scale: int, offset: int) -> Dim:
        if scale != _IN_TABLE or not table:
            return scale * batch + offset
        if not 0 <= offset < len(table):
            raise FormatError(f"it uses size number {offset}, but the program has {len(table)}")
        return table[offset]

    def item(wire: Wire) -> Any:
        if wire.encoding == "id":
            tensor_id = reader.get_string()
            return None if wire.optional and not tensor_id else resolve(tensor_id)
        if wire.encoding == "size":
            return size(reader.get_long(), reader.get_long())
        return _READERS[wire.encoding](reader)

    def items(name: str, wire: Wire) -> tuple[Any, ...]:
        count = reader.get_int()
        if not 0 <= count <= reader.remaining:
            raise FormatError(f"the list {name!r} claims {count} items, with {reader.remaining} bytes left")
        if count > COMMANDS.value:
            raise COMMANDS.refusal(f"the list {name!r} has {count:,} items")
        return tuple(item(wire) for _ in range(count))

    return kind(**{name: items(name, wire) if wire.counted else item(wire) for name, wire in kind.wires.items()})
