"""Names and numbers as people read them."""

import unicodedata
from collections.abc import Iterable, Mapping

from tapegraph.opcodes.sizes import Dim

NO_SCOPE = "(no scope)"


def printable(name: str) -> str:
    """With control codes spelled out, so that a name from a file cannot steer a terminal."""
    if name.isprintable():
        return name
    return "".join(character if _is_text(character) else ascii(character)[1:-1] for character in name)


def _is_text(character: str) -> bool:
    """Python calls no space but ASCII's printable, nor the two joiners that Persian, Indic scripts and emoji need."""
    return character.isprintable() or unicodedata.category(character) == "Zs" or character in "\u200c\u200d"


def _scaled(value: float, base: int, units: Iterable[str]) -> str:
    """Three significant digits, in the first unit that needs no fourth."""
    smallest, *larger = units
    unit = smallest
    while value >= 999.5 and larger:
        value, unit = value / base, larger.pop(0)
    whole = value >= 99.95 or (unit == smallest and value == int(value))
    return f"{value:.{0 if whole else 1 if value >= 9.995 else 2}f}{unit}"


def quantity(value: float) -> str:
    return _scaled(value, 1000, ["", "k", "M", "G", "T", "P", "E"])


def byte_size(value: float) -> str:
    return _scaled(value, 1024, [" B", " KiB", " MiB", " GiB", " TiB", " PiB", " EiB"])


def duration(seconds: float) -> str:
    return _scaled(seconds * 1e6, 1000, [" us", " ms", " s"])


def ratio(part: float, total: float) -> float:
    return part / total if total else 0.0


def percent(fraction: float) -> str:
    return f"{fraction:.0%}" if fraction >= 0.9995 else f"{fraction:.1%}"


def shape_text(shape: Iterable[Dim | str]) -> str:
    return "[" + ",".join(map(str, shape)) + "]"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def sizes_label(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {value:,}" for name, value in sizes.items())
