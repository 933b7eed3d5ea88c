import numpy as np

from tapegraph.opcodes.native.conditions import Relation, Require
from tapegraph.tensor import recorder_of
from tests.conformance.case import Formula, Free


def within_conditions(x):
    batch, length = x.shape
    for relation, left, right in zip(Relation, (length % 2, batch, batch), (0, length, length), strict=True):
        recorder_of(x).emit(Require(left=left, relation=relation, right=right))
    return -x


CASES = [Formula("conditions on sizes that hold", within_conditions, np.negative, (Free((2, 4), batch=0, length=1),))]
