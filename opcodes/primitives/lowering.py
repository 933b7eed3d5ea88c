"""The builder as an opcode sees it: tensor ids on one side, views on the other."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from tapegraph.opcodes.dtypes import FLOATS, INT32, INT64
from tapegraph.opcodes.operands import Ref
from tapegraph.opcodes.primitives.builder import Builder, Log
from tapegraph.opcodes.primitives.expr import Expr, equal, is_nan, not_equal, where
from tapegraph.opcodes.primitives.nodes import ReduceOp
from tapegraph.opcodes.primitives.patterns import Memo, Renaming, pattern_of, renamed
from tapegraph.opcodes.primitives.view import PersistentBuffer, Splat, View, allocate, splat

T = TypeVar("T")


class IndexCheck(NamedTuple):
    """``failed`` is an int32 scalar that is 1 if an index is neither below ``limit`` nor ``ignored``."""

    failed: View
    indices: View
    tensor_id: str
    limit: int
    ignored: int | None
    command: int


class _Undo(NamedTuple):
    """Writing ``replaced`` at ``positions`` along ``axis`` gives ``base`` back."""

    base: View
    replaced: View
    positions: View
    axis: int


# Views, each after the position of the id that it is written to.
_Results: TypeAlias = list[tuple[int, View]]


class Lowering(Builder):
    """Gives every write a new value. A command reads what was there before it began."""

    def __init__(self, values: dict[str, View], seed: int, run_count: View | None) -> None:
        super().__init__()
        self.values = values
        self.seed = seed
        self.checks: list[IndexCheck] = []
        self._checked: set[View] = set()
        self._undos: dict[View, _Undo] = {}
        self._run_count = run_count
        self._written: dict[str, View] = {}
        self._writes: list[tuple[str, View]] = []
        self._built = Memo[tuple[Log, _Results]]()
        self._shared: dict[Hashable, Any] = {}
        self._repeatable = True

    def command(self, form: Hashable, ids: Sequence[str], lower: Callable[[], None]) -> None:
        """Lower a command, or repeat an earlier one. ``form`` is all of it but its distinct ``ids``."""

        def writes() -> _Results:
            self._writes = []
            lower()
            self._written, positions = {}, {tensor_id: position for position, tensor_id in enumerate(ids)}
            return [(positions[tensor_id], view) for tensor_id, view in self._writes]

        for position, view in self._once(form, [*map(self.values.get, ids), self._run_count], writes):
            self.values[ids[position]] = view
            view.buffer.label = view.buffer.label or ids[position]

    def new_value(self, new: View, old: View, failed: View | None) -> View:
        """What a persistent tensor holds after the run, in a buffer of its own: ``old`` if a check has failed."""

        def stored() -> _Results:
            target = allocate(old.shape, old.dtype)
            self.store(target, new if failed is None else self._unless_failed(equal(failed, 0), new, old))
            return [(0, target)]

        return self._once(new in self._undos, [new, old, failed], stored)[0][1]

    def _once(self, form: Hashable, operands: Sequence[View | None], build: Callable[[], _Results]) -> _Results:
        """What ``build`` gives. It is called only if it cannot be repeated from an earlier call of this pattern."""
        pattern, buffers = pattern_of(*operands)
        if (known := self._built.get((form, pattern))) is not None:
            originals, (log, results) = known
            renaming = Renaming(zip(originals, buffers, strict=True))
            if self._try_repeating(log, renaming):
                return [(position, renamed(view, renaming)) for position, view in results]
        self._log, self._repeatable, before = [], True, (len(self.checks), self._phases)
        results, log, self._log = build(), self._log, []
        # A repetition would neither check its indices nor count its phases.
        if self._repeatable and before == (len(self.checks), self._phases):
            self._built.keep((form, pattern), buffers, (log, results))
        return results

    def shared(self, key: Hashable, build: Callable[[], T]) -> T:
        """What ``build`` gives, for every command with this key. Unlike values, stores are not merged by themselves."""
        self._repeatable = False
        if key not in self._shared:
            self._shared[key] = build()
        result: T = self._shared[key]
        return result

    @property
    def run_count(self) -> View:
        """How many runs of this program have finished: an int64 scalar, for opcodes with ``counts_runs``."""
        assert self._run_count is not None
        return self._run_count

    def read(self, ref: Ref) -> View:
        # The verifier lets only a gradient be read before it is written, and gradients start at zero.
        return self.values[ref.id] if ref.id in self.values else splat(0, ref.dtype, ref.sizes)

    def write(self, ref: Ref, value: Expr) -> None:
        """The value is broadcast to the tensor's shape."""
        assert value.dtype == ref.dtype
        view = self._written[ref.id] = self.compute(value).broadcast(ref.sizes)
        self._writes.append((ref.id, view))

    def accumulate(self, ref: Ref, value: Expr) -> None:
        """An id that a command names twice receives both values, in order."""
        before = self._written[ref.id] if ref.id in self._written else self.read(ref)
        starts_at_zero = isinstance(before.buffer, Splat) and before.buffer.value == 0
        self.write(ref, value if starts_at_zero else before + value)

    def checked_indices(self, ref: Ref, limit: int, ignored: int | None = None) -> View:
        """Read a tensor of indices. One outside ``range(limit)`` fails the run, which then changes nothing.

        The run still goes on to its end, so what uses the indices must be safe with any value.
        """
        self._repeatable = False
        given = self.read(ref)
        # An axis that only repeats the indices is neither copied nor checked.
        stored = self.own_copy(given.unbroadcast())
        indices = stored.to(INT64)
        wrong = (indices < 0) | (indices >= limit)
        if ignored is not None:
            wrong &= not_equal(indices, ignored)
        if stored.dtype in FLOATS:
            wrong |= is_nan(stored)
        if stored.count:
            failed = self.reshape(self.reduce(ReduceOp.MAX, wrong.to(INT32), range(stored.rank)), ())
            if failed not in self._checked:
                self._checked.add(failed)
                self.checks.append(IndexCheck(failed, stored, ref.id, limit, ignored, self.commands[0]))
        return stored.broadcast(given.shape)

    def replace_slices(self, base: View, source: View, index: View, axis: int) -> View:
        """``overwrite``, in a way that ``new_value`` can take back."""
        self._repeatable = False
        # One map makes both, so that fusion cannot move the reading of the old slices behind the scatter.
        source, replaced = self.compute_all([source, base.gather({axis: index})])
        result = self.overwrite(base, source, index, axis)
        self._undos[result] = _Undo(base, replaced, index, axis)
        return result

    def _unless_failed(self, succeeded: Expr, new: View, old: View) -> Expr:
        """``where(succeeded, new, old)``. If only some slices were replaced, it costs no more than those."""
        undos, origin, self._repeatable = [], new, new not in self._undos
        while origin in self._undos:
            undos.append(self._undos[origin])
            origin = undos[-1].base
        if origin != old:
            return where(succeeded, new, old)
        for _, replaced, index, axis in undos:
            new = self.overwrite(new, replaced, where(succeeded, -1, index), axis)
        return new

    def own_copy(self, value: View) -> View:
        """The value in C order, in a buffer that no update of a persistent tensor will overwrite."""
        if isinstance(value.buffer, PersistentBuffer):
            return self.compute_all([value], range(value.rank))[0]
        return self.dense(value)
