"""Hostile tapes that still verify: a conformance case is bent, and then mended as far as the verifier demands."""

from functools import cache

import numpy as np

from tapegraph.opcodes.codec import encode
from tapegraph.opcodes.dtypes import DTYPES, INT64
from tapegraph.opcodes.errors import TapeError
from tapegraph.opcodes.native.memory import Full
from tapegraph.opcodes.operands import Ref, Role, TensorType
from tapegraph.opcodes.sizes import BATCH, Size, terms
from tapegraph.opcodes.tape_data import GRADIENT_SUFFIX, Declaration, Kind, Phase, Program, Section, TapeData
from tests.conformance.test_conformance import CASES
from tests.fuzz.choices import LARGE, REAL, SMALL, WHOLE
from tests.support import instructions

# A larger operand is made by FULL, which takes no memory: that is how a small file gets a huge tensor.
MOST_STORED = 20_000


@cache
def original(index):
    tape, _ = CASES[index].make("float32")
    return [command for program in tape.programs for command in instructions(tape, program)]


class Mutant:
    def __init__(self, choices):
        self.choices = choices
        self.commands = list(original(choices.below(len(CASES))))
        self.types = {ref.id: ref.type for command in self.commands for ref in command.refs(*Role)}
        bends = (*[self.resize] * 3, *[self.reset] * 4, self.reshape, self.retype, self.overlap)
        for _ in range(1 + choices.below(3)):
            choices.pick(bends)()

    def resize(self):
        """Every axis of one size gets another."""
        old = self.choices.pick(dict.fromkeys([1, *(size for shape, _ in self.types.values() for size in shape)]))
        new = self.choices.pick([*SMALL, 0, 1, 1, *LARGE, BATCH, 2 * BATCH + 1, BATCH - 3, 4 - BATCH])
        for name, (shape, dtype) in self.types.items():
            self.types[name] = TensorType(tuple(new if terms(size) == terms(old) else size for size in shape), dtype)

    def reshape(self):
        """Every tensor of one shape gains or loses axes."""
        old = self.choices.pick(self.types.values()).shape
        new = self.choices.pick([(), old[1:], old[:-1], old[::-1], (1, *old), (*old, 1), (*[2, 1] * 8, *old)[-16:]])
        for name, (shape, dtype) in self.types.items():
            if [*map(terms, shape)] == [*map(terms, old)]:
                self.types[name] = TensorType(new, dtype)

    def retype(self):
        old, new = self.choices.pick(self.types.values()).dtype, self.choices.pick(DTYPES)
        self.types |= {name: TensorType(shape, new) for name, (shape, dtype) in self.types.items() if dtype == old}

    def overlap(self):
        """One command names another tensor, often one that it names already."""
        naming = [index for index, command in enumerate(self.commands) if command.refs(*Role)]
        index = self.choices.pick(naming)
        donor = self.commands[self.choices.pick([index, self.choices.pick(naming)])]
        old, new = (self.choices.pick(command.refs(*Role)) for command in (self.commands[index], donor))
        self.commands[index] = self.commands[index].renamed(lambda ref: new if ref.id == old.id else ref)

    def reset(self):
        """A setting changes alike in a command and in its gradient's."""
        settings = [
            (name, value, each.wires[name]) for each in self.commands for name, value in each.settings().items()
        ]
        if not settings:
            return self.resize()
        name, old, wire = self.choices.pick(settings)
        options = {"bool": (False, True), "f32": REAL, "f64": REAL, "size": (*WHOLE, BATCH, -BATCH)}
        new = self.choices.pick(options.get(wire.encoding, WHOLE))
        if wire.counted:
            at = self.choices.below(len(old) + 1)
            new = self.choices.pick([(new,) * len(old), (*old[:at], new, *old[at + 1 :]), old[:at]])
        for index, command in enumerate(self.commands):
            if command.wires.get(name) == wire and repr(getattr(command, name)) == repr(old):
                self.commands[index] = command.replace(**{name: new})
        return None

    def mended(self):
        """The commands that verify once their results are declared as they infer them."""
        kept, settled = [], set()

        def declared(ref):
            return Declaration(ref.id, *self.types[ref.id], Kind.TEMPORARY).ref

        for command in self.commands:
            try:
                for ref, inferred in zip(command.refs(Role.WRITE), command.renamed(declared).infer(), strict=True):
                    for name in {ref.id, ref.id + GRADIENT_SUFFIX} - settled:
                        self.types[name] = inferred
                command = command.renamed(declared)
                command.verify()
                encode(command, {})
            except TapeError:
                continue
            kept.append(command)
            settled.update(ref.id for ref in command.refs(*Role))
        return kept

    def tape_data(self):
        """What is read before it is written becomes an input, a persistent tensor or a constant."""
        commands, kinds, fills = self.mended(), {}, []
        written = {ref.id: None for command in commands for ref in command.writes}
        for command in commands:
            for ref in command.reads:
                if ref.id not in kinds:
                    kinds[ref.id] = self._source(ref, ref.id in written)
                    fills += [Full(y=ref, value=1.0)] * (kinds[ref.id] is Kind.TEMPORARY)
            kinds |= {ref.id: Kind.TEMPORARY for ref in command.writes if ref.id not in kinds}
        table = {}
        raw = b"".join(encode(command, table) for command in [*fills, *commands])
        declared = {name: Declaration(name, *self.types[name], kind) for name, kind in kinds.items()}
        own = {name: tensor for name, tensor in declared.items() if not tensor.kind.persistent}
        state = {name: tensor for name, tensor in declared.items() if tensor.kind.persistent}
        state["runs"] = Declaration("runs", (), INT64, Kind.COUNTER)
        outputs = {name: name for name in written if not self.choices.one_in(3)}
        program = Program(
            "main", raw, (Section(len(raw), Phase.FORWARD, ""),), own, outputs, counter="runs", sizes=tuple(table)
        )
        return TapeData(0, state, {name: self.value(each.ref) for name, each in state.items()}, {"main": program})

    def _source(self, ref, is_written):
        largest = np.prod(
            [max(1.0, sum(3.0 ** len(atoms) * abs(n) for atoms, n in terms(size).items())) for size in ref.shape]
        )
        varies = any(isinstance(size, Size) for size in ref.shape)
        if largest > MOST_STORED or self.choices.one_in(6) or (is_written and varies):
            return Kind.TEMPORARY
        return Kind.STATE if is_written or (not varies and self.choices.one_in(3)) else Kind.INPUT

    def value(self, ref: Ref):
        """Mostly small whole numbers, which pass as indices."""
        pool = self.choices.pick([(0, 1), (0, 1, 2, 3), (0, -1, 1e3, 2**31 - 1, -(2**31), 2.0**62, np.nan, np.inf)])
        with np.errstate(all="ignore"):
            return np.random.default_rng(0).choice(np.array(pool, np.float64), ref.sizes).astype(ref.dtype)
