"""The arithmetic and the memory that one run of a program takes."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

from tapegraph.arguments import as_int
from tapegraph.opcodes.errors import InputError
from tapegraph.opcodes.operands import Role
from tapegraph.opcodes.sizes import BATCH_NAME, Sizes
from tapegraph.opcodes.tape_data import Program, TapeData
from tapegraph.reports.batches import at_sizes, check_size_names
from tapegraph.reports.calibration import calibration_of
from tapegraph.reports.estimate import estimate_plan
from tapegraph.reports.layers import command_seconds, layers_of
from tapegraph.reports.measure import Measurement, measure_plan
from tapegraph.reports.memory import PARAMETER_KINDS, Memory, describe_memory, most_held, temporary_lives
from tapegraph.reports.text import ratio
from tapegraph.reports.work import recomputed_flops
from tapegraph.runtime.devices import choose_target
from tapegraph.runtime.plan import Plan, make_plan
from tapegraph.runtime.verifier import Command
from tapegraph.self_test.trust import trusted_target
from tapegraph.tape import Tape, data_of


@dataclass(frozen=True)
class CommandCost:
    index: int
    name: str
    phase: str
    scope: str
    output: str | None
    shape: list[int]
    parameters: int
    flops: int
    bytes: int
    intensity: float
    share: float
    seconds: float | None
    estimated_seconds: float | None
    recomputed_flops: int | None


@dataclass(frozen=True)
class Total:
    name: str
    commands: int
    parameters: int
    flops: int
    bytes: int
    share: float
    seconds: float | None
    estimated_seconds: float | None
    recomputed_flops: int | None


@dataclass(frozen=True)
class Layer(Total):
    # The most that the temporaries which its commands make take at one time.
    temporary_bytes: int


@dataclass(frozen=True, repr=False)
class CostReport:
    """Shows as a table in a terminal or a notebook. The fields are the keys of ``to_dict()``."""

    program: str
    batch: int
    device: str
    threads: int
    flops: int
    bytes: int
    parameters: int
    persistent_bytes: int
    temporary_bytes: int
    # The launches, or the steps, of one replay.
    kernels: int
    memory: Memory
    phases: list[Total]
    opcodes: list[Total]
    layers: list[Layer]
    ops: list[CommandCost]
    # The free sizes other than the batch.
    sizes: dict[str, int] = field(default_factory=dict)
    # What a memory limit adds to `flops`.
    recomputed_flops: int = 0
    # If there is one, the layers are folded to it, and each command counts for one of them.
    depth: int | None = None
    measured: Measurement | None = None
    estimated_seconds: float | None = None

    @property
    def absent_keys(self) -> set[str]:
        """The fields, here or in the rows, that are None because they do not apply to this report."""
        sources = {
            "depth": self.depth,
            "measured": self.measured,
            "seconds": self.measured,
            "estimated_seconds": self.estimated_seconds,
            "recomputed_flops": self.recomputed_flops or None,
        }
        return {key for key, source in sources.items() if source is None}

    def to_dict(self) -> dict[str, Any]:
        """What ``tapegraph cost --format json`` prints."""
        absent = self.absent_keys

        def present(items: list[tuple[str, Any]]) -> dict[str, Any]:
            return {key: value for key, value in items if value is not None or key not in absent}

        return asdict(self, dict_factory=present)

    # Drawing needs Rich, which `import tapegraph` should not wait for.
    def __repr__(self) -> str:
        from tapegraph.reports.cost_tables import cost_tables
        from tapegraph.reports.table import terminal_text

        return terminal_text(cost_tables(self))

    def _repr_html_(self) -> str:
        from tapegraph.reports.cost_tables import cost_tables
        from tapegraph.reports.table import html_table

        return f"<div>{''.join(map(html_table, cost_tables(self)))}</div>"


def cost(
    tape: Tape,
    program: str,
    *,
    batch: int = 1,
    device: str = "cpu",
    threads: int | None = None,
    allow_tf32: bool = False,
    allow_winograd: bool = True,
    sizes: Mapping[str, int] | None = None,
    measure: bool = False,
    estimate: bool = False,
    memory_limit: int | str | None = None,
    precision: str = "float32",
    allow_cudnn: bool = True,
) -> CostReport:
    """What one run takes at this batch size and these other sizes.

    Nothing runs, and the device need not be present, unless ``measure`` asks to time the kernels on a copy of the tape.
    ``estimate`` predicts the time without running the program, from a calibration of the device that is made once.
    """
    if not isinstance(sizes, Mapping | None):
        raise InputError(f"sizes must be a dict of numbers by name, not {type(sizes).__name__}")
    given = {name: as_int(value, f"the {name} size") for name, value in {BATCH_NAME: batch, **(sizes or {})}.items()}
    if batch not in (1, given[BATCH_NAME]):
        raise InputError(f"batch is {batch}, but sizes makes it {given[BATCH_NAME]}")
    for name, value in given.items():
        if value < 1:
            raise InputError(f"the {name} size must be at least 1, not {value}")
    data = data_of(tape)
    chosen, choose = data.program(program), trusted_target if measure or estimate else choose_target
    target = choose(
        device,
        threads,
        allow_tf32=allow_tf32,
        allow_winograd=allow_winograd,
        memory_limit=memory_limit,
        precision=precision,
        allow_cudnn=allow_cudnn,
    )
    check_size_names([chosen], given)
    found, plan = at_sizes(chosen, given, partial(make_plan, data, chosen, target=target))
    return describe_cost(
        data, chosen, found, plan, measure_plan(data, chosen, plan) if measure else None, estimate=estimate
    )


def describe_cost(
    data: TapeData,
    program: Program,
    sizes: Sizes,
    plan: Plan,
    measured: Measurement | None = None,
    depth: int | None = None,
    estimate: bool = False,
) -> CostReport:
    elements = {
        name: buffer.count
        for name, buffer in plan.graph.persistent.items()
        if data.tensors[name].kind in PARAMETER_KINDS
    }
    commands = plan.graph.commands
    used = [{ref.id for ref in command.instruction.refs(*Role)} & elements.keys() for command in commands]
    counts = [command.instruction.flops() for command in commands]
    flops = sum(counts)
    ops = [
        _command_cost(command, sum(elements[name] for name in names), count, flops)
        for command, names, count in zip(commands, used, counts, strict=True)
    ]
    if measured is not None:
        seconds = command_seconds(counts, ((kernel.commands, kernel.seconds) for kernel in measured.kernels))
        ops = [replace(op, seconds=seconds[op.index]) for op in ops]
    if estimated := estimate_plan(plan, calibration_of(plan.target)) if estimate else None:
        seconds = command_seconds(counts, estimated.steps)
        ops = [replace(op, estimated_seconds=seconds[op.index]) for op in ops]
    again = recomputed_flops(plan.graph)
    if recomputes := any(again):
        ops = [replace(op, recomputed_flops=again[op.index]) for op in ops]
    layers = {scope: layers_of(scope, depth) for scope in {op.scope for op in ops}}
    lives = temporary_lives(plan, counts)
    held = most_held(lives, lambda command: layers[ops[command].scope])

    def totals(groups_of: Callable[[CommandCost], Iterable[str]]) -> list[Total]:
        groups = defaultdict(list)
        for op in ops:
            for name in groups_of(op):
                groups[name].append(op)
        return [total(name, members) for name, members in groups.items()]

    def total(name: str, members: list[CommandCost]) -> Total:
        parameters = sum(elements[each] for each in {each for op in members for each in used[op.index]})
        count = sum(op.flops for op in members)
        moved = sum(op.bytes for op in members)
        seconds = None if measured is None else sum(op.seconds or 0.0 for op in members)
        expected = sum(op.estimated_seconds or 0.0 for op in members) if estimate else None
        repeated = sum(again[op.index] for op in members) if recomputes else None
        return Total(name, len(members), parameters, count, moved, ratio(count, flops), seconds, expected, repeated)

    return CostReport(
        program=program.name,
        batch=sizes[BATCH_NAME],
        device=plan.target.name,
        threads=plan.target.threads,
        flops=flops,
        bytes=sum(op.bytes for op in ops),
        parameters=sum(elements.values()),
        persistent_bytes=plan.persistent_bytes,
        temporary_bytes=plan.arena_bytes,
        kernels=len(plan.launches),
        memory=describe_memory(data, plan, counts, lives),
        phases=totals(lambda op: [op.phase]),
        opcodes=sorted(totals(lambda op: [op.name]), key=lambda each: -each.flops),
        layers=[
            Layer(**vars(each), temporary_bytes=held.get(each.name, 0)) for each in totals(lambda op: layers[op.scope])
        ],
        ops=ops,
        sizes={name: sizes[name] for name in program.other_sizes},
        depth=depth,
        measured=measured,
        estimated_seconds=estimated.seconds if estimated else None,
        recomputed_flops=sum(again),
    )


def _command_cost(command: Command, parameters: int, flops: int, program_flops: int) -> CommandCost:
    instruction = command.instruction
    writes = instruction.writes
    moved = instruction.moved_bytes()
    output = max(writes, key=lambda ref: ref.count, default=None)
    return CommandCost(
        index=command.position,
        name=instruction.name,
        phase=command.phase.value,
        scope=command.scope,
        output=None if output is None else output.id,
        shape=[] if output is None else list(output.sizes),
        parameters=parameters,
        flops=flops,
        bytes=moved,
        intensity=ratio(flops, moved),
        share=ratio(flops, program_flops),
        seconds=None,
        estimated_seconds=None,
        recomputed_flops=None,
    )
