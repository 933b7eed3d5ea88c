"""Bytes in flutter_ml's encoding: little-endian, unaligned, strings behind a 16-bit length."""

import math
import struct
from typing import Any

from tapegraph.opcodes.errors import FormatError

_INT, _LONG, _FLOAT, _DOUBLE, _LENGTH, _BYTE = (struct.Struct("<" + code) for code in "iqfdHB")
MAX_STRING_BYTES = 0xFFFF


class CommandBuffer:
    """A growing run of commands. ``bytes(buffer)`` is the tape as the Dart package would write it."""

    def __init__(self, data: bytes = b"") -> None:
        self._data = bytearray(data)

    def put_int(self, value: int) -> None:
        self._put(_INT, value, "a 32-bit integer")

    def put_long(self, value: int) -> None:
        self._put(_LONG, value, "a 64-bit integer")

    def put_float(self, value: float) -> None:
        try:
            self._put(_FLOAT, value, "a 32-bit float")
        except OverflowError:  # Dart rounds to infinity where Python refuses.
            self._put(_FLOAT, math.copysign(math.inf, value), "a 32-bit float")

    def put_double(self, value: float) -> None:
        self._put(_DOUBLE, value, "a 64-bit float")

    def put_bool(self, value: bool) -> None:
        self._data.append(bool(value))

    def put_string(self, value: str) -> None:
        try:
            encoded = str.encode(value)
        except (TypeError, UnicodeEncodeError):
            raise FormatError(f"{value!r} cannot be written as UTF-8") from None
        if len(encoded) > MAX_STRING_BYTES:
            raise FormatError(f"a string holds at most {MAX_STRING_BYTES} bytes, not {len(encoded)}")
        self._data += _LENGTH.pack(len(encoded)) + encoded

    def _put(self, layout: struct.Struct, value: float, description: str) -> None:
        try:
            self._data += layout.pack(value)
        except struct.error:
            raise FormatError(f"{value!r} cannot be written as {description}") from None

    def __bytes__(self) -> bytes:
        return bytes(self._data)

    def __len__(self) -> int:
        return len(self._data)

    def __repr__(self) -> str:
        return f"<CommandBuffer of {len(self)} bytes>"


class CommandReader:
    """Reads back what a ``CommandBuffer`` wrote."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self.offset = 0

    @property
    def remaining(self) -> int:
        return len(self._data) - self.offset

    def get_int(self) -> int:
        return int(self._get(_INT))

    def get_long(self) -> int:
        return int(self._get(_LONG))

    def get_float(self) -> float:
        return float(self._get(_FLOAT))

    def get_double(self) -> float:
        return float(self._get(_DOUBLE))

    def get_bool(self) -> bool:
        return bool(self._get(_BYTE) == 1)  # As in the Dart engine, only 1 is true.

    def get_string(self) -> str:
        encoded = self._take(self._get(_LENGTH))
        try:
            return encoded.decode()
        except UnicodeDecodeError:
            raise FormatError(f"the id {encoded[:40]!r} is not UTF-8") from None

    def _get(self, layout: struct.Struct) -> Any:
        return layout.unpack(self._take(layout.size))[0]

    def _take(self, count: int) -> bytes:
        if self.offset + count > len(self._data):
            raise FormatError(
                f"the commands are cut short: {count} bytes are needed at byte {self.offset}, "
                f"and {self.remaining} are left"
            )
        self.offset += count
        return self._data[self.offset - count : self.offset]
