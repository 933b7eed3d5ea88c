"""Plans attention in memory that is linear in the length: one launch forward, and two backward.

One of those two gives the gradient of the queries, and the other those of the keys and the values. Both compute the
scores again, so that no two blocks add to the same result. The second is the same template, on transposed scores.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from tapegraph.opcodes.dtypes import FLOAT32, INT64
from tapegraph.opcodes.primitives.attention import Attention, AttentionGradient, AttentionPass, Scoring, finite_top
from tapegraph.opcodes.primitives.expr import CoreResult, Expr, Literal
from tapegraph.opcodes.primitives.formula import Formula, Map, Term, flatten, storing
from tapegraph.opcodes.primitives.nodes import Composite, ReduceOp
from tapegraph.opcodes.primitives.view import Buffer, View, allocate, splat
from tapegraph.opcodes.sizes import ceil_div, round_up
from tapegraph.runtime.cuda.planning.arguments import Arguments, formula_arguments, require_indexable, walk_along
from tapegraph.runtime.cuda.planning.steps import Launch, map_launches
from tapegraph.runtime.cuda.specs import ATTENTION_GRADIENT_TILE, ATTENTION_TILE, VEC4, KernelTemplate
from tapegraph.runtime.devices import Target

# Each step of a head's features computes the scores anew, which in a wider head is most of the work. Such a head stores
# its scores, unless they outgrow its operands by this factor.
WIDE_HEAD, MAX_GROWTH = 4 * ATTENTION_TILE.step, 8
# With fewer queries or keys, the scores are smaller than the operands, and a long row of tiles would be mostly empty.
MIN_LENGTH = 16


def has_kernel(node: Composite, target: Target) -> bool:
    if not isinstance(node, AttentionPass) or (isinstance(node, AttentionGradient) and node.dlogits is not None):
        return False
    shorter, longer = sorted(node.scoring.shape[-2:])
    narrower, wider = sorted((node.query.shape[-1], node.value.shape[-1]))
    if node.query.dtype != FLOAT32 or 0 in (*node.scoring.shape, narrower):
        return False
    if wider > WIDE_HEAD:
        return shorter > MAX_GROWTH * wider
    return shorter >= MIN_LENGTH or longer <= ATTENTION_TILE.columns


def attention_launches(node: Attention) -> list[Launch]:
    operands, copies = _in_vec4s((node.query, node.key, node.value), node.commands)
    scoring, factor = node.scoring, node.scoring.dropped(Literal(1, FLOAT32))
    scores = _of_cores(scoring.shape, lambda products, _: (scoring.logits(products), factor))
    saved = _of_cores(node.top.shape, lambda top, share: (finite_top(top), share), (node.top, node.share))
    results = _results(node.output), formula_arguments(saved, [walk_along(saved.views, range(node.top.rank))], None)
    return [*copies, _launch(node, "attention", scores, operands, results, node.outputs)]


def gradient_launches(node: AttentionGradient) -> list[Launch]:
    scores, scale = _of_cores(node.scoring.shape, node.weights_and_slopes), node.scoring.scale
    (query, key, value, doutput), copies = _in_vec4s((node.query, node.key, node.value, node.doutput), node.commands)
    # The first launch leaves its second result alone. It has one so that the two are the same kernel.
    results = _results(node.dquery, scale), _results(node.dquery)
    first = _launch(node, "attention_query", scores, (query, key, doutput, value), results, [node.dquery], False)
    scores, results = scores.transform(View.transposed), (_results(node.dkey, scale), _results(node.dvalue))
    operands, outputs = (key, query, value, doutput), (node.dkey, node.dvalue)
    return [*copies, first, _launch(node, "attention_key", scores, operands, results, outputs, True)]


def _in_vec4s(operands: Sequence[View], commands: tuple[int, ...]) -> tuple[list[View], list[Launch]]:
    """The operands with their features in whole, aligned vec4s, and the launches of any copies that this takes."""
    aligned, copies = [], list[Launch]()
    for view in operands:
        *outer, features = view.shape
        if view.strides[-1] != 1 or any(each % VEC4 for each in (view.offset, *view.strides[:-1], features)):
            sizes = [size if stride else 1 for size, stride in zip(outer, view.strides, strict=False)]
            copy = allocate((*sizes, round_up(features, VEC4)), FLOAT32).slice(-1, 0, features)
            copies += map_launches(storing(copy, view.restride(copy.shape, view.strides)), commands)
            view = copy.broadcast(view.shape)
        aligned.append(view)
    return aligned, copies


def _launch(
    node: AttentionPass,
    name: str,
    scores: Map,
    operands: Sequence[View],
    results: Sequence[Arguments],
    outputs: Sequence[View],
    *flags: bool,
) -> Launch:
    """A block owns some rows of ``scores``. The operands and the flags are in the template's order."""
    is_forward, scoring = isinstance(node, Attention), node.scoring
    tile = ATTENTION_TILE if is_forward else ATTENTION_GRADIENT_TILE
    *leading, length, others = scores.shape
    batch_axes, features = range(len(leading)), [node.query.shape[-1], node.value.shape[-1]]

    reach = splat(0, INT64, (*leading, 1, 1)) if scoring.reach is None else scoring.reach
    scalars: list[int | Buffer] = [each for view in operands for each in (view.buffer, view.strides[-2])]
    scalars += reach.buffer if reach.in_memory else 0, reach.strides[-2], reach.in_memory
    pairs = (*operands[:2], reach), (*operands[2:], reach)
    origins = [Arguments(views, (walk_along(views, batch_axes),)) for views in pairs]
    # This view supplies the shape when the formula has none.
    views = [*scores.inputs, splat(0, FLOAT32, scores.shape)]
    walks = [[axis.of(slice(-1)) for axis in walk_along(views, axes)] for axes in (batch_axes, [-2], [-1])]

    blocks = require_indexable(math.prod(leading) * ceil_div(length, tile.rows))
    widths = [view.shape[-1] for view in outputs]
    steps = ceil_div(max(widths), tile.step)
    for_each_score = steps * (sum(features[: 2 - is_forward]) + len(scores.formula.terms)) + sum(widths)
    return Launch(
        name,
        node.commands,
        [view.buffer for view in (*operands, reach, *scores.inputs) if view.in_memory],
        [view.buffer for view in outputs],
        KernelTemplate(node.kernel, FLOAT32, tile),
        (blocks, steps),
        (*scalars, length, others, *features, *flags),
        (formula_arguments(scores, walks, vec4_walk=2), *origins, *results),
        int(blocks * tile.rows * round_up(others, tile.columns) * for_each_score * _visible_share(scoring)),
        ReduceOp.MAX if is_forward else ReduceOp.SUM,
    )


def _visible_share(scoring: Scoring) -> float:
    """Of all scores, those that causality leaves. What a mask hides is not known before the run."""
    queries, keys = scoring.shape[-2:]
    diagonal = min(queries, keys)
    return diagonal * (queries - (diagonal - 1) / 2) / (queries * keys) if scoring.causal else 1


def _of_cores(
    shape: Sequence[int], results: Callable[[Expr, Expr], Sequence[Expr]], outputs: Sequence[View] = ()
) -> Map:
    """The map of a function of two values that the template computes, as core terms with the slots 0 and 1."""
    cores = [allocate(shape, FLOAT32) for _ in range(2)]
    source = flatten(results(*cores), shape, outputs)
    terms = tuple(
        Term("core", FLOAT32, slot=cores.index(source.inputs[term.slot]))
        if term.operation == "load" and source.inputs[term.slot] in cores
        else term
        for term in source.formula.terms
    )
    return replace(source, formula=Formula(terms, source.formula.results)).renumbered()


def _results(output: View, scale: float | None = None) -> Arguments:
    source = storing(output, None if scale is None else CoreResult(output.shape, FLOAT32) * scale)
    last = output.rank - 1
    return formula_arguments(source, [walk_along([output], range(last)) + walk_along([output], [last])], vec4_walk=0)
