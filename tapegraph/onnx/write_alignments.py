"""The recursion of CTC, as a Scan over the frames."""

import math
import operator
from functools import reduce

import onnx

from tapegraph.onnx.builder import Builder, Term, Written, writes
from tapegraph.opcodes.native.alignments import CtcPaths


@writes(CtcPaths)
def paths(builder: Builder, command: CtcPaths) -> Written:
    scores, skips, shape = builder.read(command.scores), builder.read(command.skips), command.skips.shape
    start = builder.counting(shape[1]).apply("Equal", 0).where(builder.full(shape, 0, scores.dtype), -math.inf)
    first = len(builder.nodes)
    inputs = before, allowed, frame = [builder.fresh(each.dtype) for each in (start, skips, scores)]
    after = _arrived(before, allowed) + frame
    outputs = [each.apply("Identity") for each in (after, allowed, after)]
    body = onnx.helper.make_graph(builder.nodes[first:], "frame", _declared(inputs), _declared(outputs))
    del builder.nodes[first:]
    results = [builder.fresh(each.dtype) for each in outputs]
    builder.add("Scan", [start, skips, scores], results, body=body, num_scan_inputs=1)
    return builder.concat([start.reshape(1, *shape), results[-1]], 0)


def _arrived(totals: Term, skips: Term) -> Term:
    padded = totals.pad([(0, 0), (2, 0)], -math.inf)
    logs = [totals, padded.slice(1, 1, -1), skips.where(padded.slice(1, 0, -2), -math.inf)]
    top = totals.apply("Max", *logs[1:])
    scale = top.apply("Equal", -math.inf).where(0, top)
    return reduce(operator.add, [(each - scale).apply("Exp") for each in logs]).apply("Log") + scale


def _declared(terms: list[Term]) -> list[onnx.ValueInfoProto]:
    codes = (onnx.helper.np_dtype_to_tensor_dtype(each.dtype) for each in terms)
    return [
        onnx.helper.make_tensor_value_info(each.name, code, [None] * 2) for each, code in zip(terms, codes, strict=True)
    ]
