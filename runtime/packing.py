"""Finds the work on weights that need not be repeated on every run: packing, transforming, folding a norm.

This is constant propagation, in which a persistent tensor counts as constant if the program neither writes nor
differentiates it. It starts by assuming every buffer constant, and strikes out what any other step writes.
"""

from collections.abc import Collection, Sequence

from tapegraph.opcodes.primitives.view import Buffer, PersistentBuffer
from tapegraph.runtime.protocols import Step

# A result more than this many times its sources is not kept: it is a broadcast, which may grow with the batch.
MAX_GROWTH = 64


def constant_buffers(steps: Sequence[Step], excluded: Collection[Buffer] = ()) -> set[Buffer]:
    """The persistent tensors that the steps only read, and what element-wise steps make from those alone."""
    found: set[Buffer] = {
        buffer for step in steps for buffer in step.reads if isinstance(buffer, PersistentBuffer) and not buffer.changes
    }
    if not found:
        return found
    found.update(buffer for step in steps for buffer in step.writes if not isinstance(buffer, PersistentBuffer))
    found.difference_update(excluded)

    def can_be_kept(step: Step) -> bool:
        if not step.element_wise or not found.issuperset([*step.reads, *step.writes]):
            return False
        return max(buffer.count for buffer in step.writes) <= MAX_GROWTH * sum(buffer.count for buffer in step.reads)

    # A buffer with several writers may drop out after one of them has been passed.
    count = None
    while count != (count := len(found)):
        for step in steps:
            if not can_be_kept(step):
                found.difference_update(step.writes)
    return found
