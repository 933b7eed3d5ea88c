"""A plan's steps on the CPU."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tapegraph.opcodes.dtypes import BFLOAT16_PAIR
from tapegraph.opcodes.primitives.patterns import Renaming
from tapegraph.opcodes.primitives.view import Buffer, View
from tapegraph.runtime.cpu.arguments import ZEROS, ZEROS_BYTES, Word


@dataclass(frozen=True)
class Routine:
    """Machine code that is built when first needed: a kernel in ``loops``, or a generator in ``vector``."""

    name: str
    parameters: tuple[Hashable, ...] = ()


class Scratch(Buffer):
    """The scratch memory of whichever thread runs a task. The kernel adds that address to a view's offset."""


@dataclass(slots=True, unsafe_hash=True)
class Words(Buffer):
    """A buffer of bfloat16, seen as pairs."""

    whole: Buffer

    @classmethod
    def of(cls, whole: Buffer) -> "Words":
        return cls(BFLOAT16_PAIR, whole.count // 2, whole)

    def another(self, renaming: Mapping[Buffer, Buffer]) -> Buffer:
        return Words.of(renaming[self.whole])


def owner_of(buffer: Buffer) -> Buffer:
    return buffer.whole if isinstance(buffer, Words) else buffer


class Layout(NamedTuple):
    """Nested blocks of words, laid end to end. Binding adds an address to the words at the indices listed."""

    words: tuple[int, ...]
    # The address of the first word.
    links: tuple[int, ...]
    # That of the block of zeros.
    zeros: tuple[int, ...]
    routines: tuple[tuple[int, Routine], ...]
    # That of one of the call's buffers, given by its position.
    places: tuple[tuple[int, int], ...]


class Arguments(NamedTuple):
    layout: Layout
    buffers: tuple[Buffer, ...]


def laid_out(block: Sequence[Word]) -> Arguments:
    words = list(block)
    links, zeros, routines, places, slots = [], [], [], [], dict[Buffer, int]()
    for index, word in enumerate(words):  # A nested block goes to the end, where this loop comes to it.
        if type(word) is int:
            continue
        if isinstance(word, tuple):
            links.append(index)
            words[index] = 8 * len(words)
            words.extend(word)
        elif isinstance(word, View):
            if not isinstance(word.buffer, Scratch):
                places.append((index, slots.setdefault(owner_of(word.buffer), len(slots))))
            words[index] = word.offset * word.dtype.itemsize
        elif isinstance(word, Routine):
            routines.append((index, word))
            words[index] = 0
        elif word is ZEROS:
            zeros.append(index)
            words[index] = ZEROS_BYTES // 2
        else:
            words[index] = int(word)
    return Arguments(Layout(tuple(words), tuple(links), tuple(zeros), tuple(routines), tuple(places)), tuple(slots))


@dataclass(eq=False, slots=True)
class Call:
    """``routine(arguments, task, thread)`` for every task, in any order and on any thread."""

    kernel: str
    routine: Routine
    tasks: int
    # How many threads the call has enough work for.
    threads: int
    element_wise: bool
    # An estimate, for all tasks together.
    cycles: float
    commands: tuple[int, ...]
    arguments: Arguments
    reads: list[Buffer]
    writes: list[Buffer]

    def repeated(self, renaming: Renaming, commands: tuple[int, ...]) -> "Call":
        work = self.kernel, self.routine, self.tasks, self.threads, self.element_wise, self.cycles
        rename = renaming.__getitem__
        arguments = Arguments(self.arguments.layout, tuple(map(rename, self.arguments.buffers)))
        return Call(*work, commands, arguments, list(map(rename, self.reads)), list(map(rename, self.writes)))
