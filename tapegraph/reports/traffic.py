"""What a step on several ranks sends between them."""

from dataclasses import dataclass

from tapegraph.distributed.stages import split_program, trains
from tapegraph.opcodes.tape_data import Program, TapeData
from tapegraph.reports.table import Table
from tapegraph.reports.text import byte_size, counted
from tapegraph.runtime.verifier import decoded


@dataclass(frozen=True)
class Traffic:
    ranks: int
    buffer_bytes: int
    sent_bytes: int

    def table(self) -> Table:
        parts = {"All-reduce buffer": self.buffer_bytes, "Each rank sends": self.sent_bytes}
        rows = [[name, byte_size(size), f"{size:,}"] for name, size in parts.items()]
        return Table(f"A step on {counted(self.ranks, 'rank')}", "lrr", [], rows)


def describe_traffic(data: TapeData, program: Program, ranks: int) -> Traffic:
    """At best, each rank sends the others their shares of the buffer, and then its own share's sum to each."""
    buffers = split_program(data, program).buffers if trains(decoded(data, program)) else []
    size = sum(buffer.count * buffer.dtype.itemsize for buffer in buffers)
    return Traffic(ranks, size, 2 * (ranks - 1) * size // ranks)
