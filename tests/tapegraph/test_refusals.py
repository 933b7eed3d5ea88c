"""Each operation refuses, when it is recorded, what it cannot mean."""

import inspect

import numpy as np
import pytest

import tapegraph as tg

# x is float32 (batch, 6, 4), and i is int64 (batch,).
REFUSALS = [
    (lambda x, i: x.reshape(x.shape[0], 5, 5), "cannot reshape"),
    (lambda x, i: x.expand(-1, 3, 4), "do not broadcast"),
    (lambda x, i: x.expand(6, 4), "cannot expand"),
    (lambda x, i: x.permute(0, 1), "all 3 axes"),
    (lambda x, i: x[:, 6], "outside axis 1"),
    (lambda x, i: x[:, [0, 1], [0, 1, 2]], "do not broadcast"),
    (lambda x, i: x[i > 0], r"tg\.where"),
    (lambda x, i: x[[True, False]], "must hold whole numbers"),
    (lambda x, i: x[np.arange(2)], "not ndarray"),
    (lambda x, i: x + np.ones(4), r"tape\.state"),
    (lambda x, i: np.ones(4) * x, r"tape\.state"),
    (lambda x, i: x & x, "bool is needed"),
    (lambda x, i: i + 2**64, "not a value of int64"),
    (lambda x, i: i**-1, "whole exponent"),
    (lambda x, i: x + 10**400, "too large"),
    (lambda x, i: x.to("float16"), "not one of"),
    (lambda x, i: x.to(None), "not one of"),
    (lambda x, i: x @ x, "4 columns.*6 rows"),
    (lambda x, i: x.sum((1, -2)), "not distinct"),
    (lambda x, i: tg.mean(i), r"\.to\(dtype\)"),
    (lambda x, i: tg.amax(x[:, :0], 1), "no elements"),
    (lambda x, i: tg.softmax(x, 3), "axis 3 is out of range"),
    (lambda x, i: tg.softmax(x, None), "whole number"),
    (lambda x, i: tg.gelu(x, "fast"), "'none', 'tanh'"),
    (lambda x, i: tg.prelu(x, tg.ones(4)), "1 value, or 6"),
    (lambda x, i: tg.clamp(x), "lower bound, an upper bound"),
    (lambda x, i: tg.where(x, x, x), "bool is needed"),
    (lambda x, i: tg.masked_fill(x[:, :3], x > 0, 0), "do not broadcast"),
    (lambda x, i: tg.masked_fill(i, i > 0, 0.5), "not a value of int64"),
    (lambda x, i: tg.tril(i), "two axes"),
    (lambda x, i: tg.cat([]), "at least one tensor"),
    (lambda x, i: tg.cat(x), "takes a list"),
    (lambda x, i: tg.cat([x, x[:, :2]]), "only along axis 0"),
    (lambda x, i: tg.stack([x, x[:, :2]], 1), "one shape"),
    (lambda x, i: tg.split(x, 2), "fixed number of pieces"),
    (lambda x, i: tg.split(x, 0, 1), "pieces of size 0"),
    (lambda x, i: tg.split(x, [7, -1], 1), "do not make up"),
    (lambda x, i: tg.flip(x, [0, -3]), "not distinct"),
    (lambda x, i: tg.embedding(x, x[0]), "int32 or int64"),
    (lambda x, i: tg.embedding(i, x[0], 6), "padding_idx 6"),
    (lambda x, i: tg.index_select(x, 0, i[:, None]), "2 axes"),
    (lambda x, i: tg.gather(x, 0, i), "as many axes"),
    (lambda x, i: tg.gather(x[0], 0, tg.zeros(1, 5, dtype=int)), "only along axis 0"),
    (lambda x, i: tg.zeros(-1), "negative size"),
    (lambda x, i: tg.full((2,), x), "must be a number"),
    (lambda x, i: tg.arange(3, 0), "do not lead"),
    (lambda x, i: tg.arange(0, 3, 0), "step cannot be 0"),
    (lambda x, i: tg.arange(np.inf), "do not lead"),
    (lambda x, i: tg.rand(2, dtype=int), "float32 or float64"),
    (lambda x, i: tg.dropout(x, 1.5, training=False), "between 0 and 1"),
    (lambda x, i: tg.layer_norm(x, 6), r"normalized shape \(6,\)"),
    (lambda x, i: tg.layer_norm(x, 4, tg.ones(1)), r"needs the shape \(4,\)"),
    (lambda x, i: tg.group_norm(x, 4), "6 channels.*4 groups"),
    (lambda x, i: tg.group_norm(x, 0), "0 groups"),
    (lambda x, i: tg.instance_norm(x[..., :1]), "more than 1 value"),
    (lambda x, i: tg.batch_norm(x, None, None), "running_mean and running_var are needed"),
    (lambda x, i: tg.batch_norm(x, tg.ones(4), tg.ones(4)), r"needs the shape \(6,\)"),
    (lambda x, i: tg.batch_norm(x, tg.ones(6), None, training=True), "both or neither"),
    (lambda x, i: tg.batch_norm(x, tg.ones(6), tg.ones(6), training=True), r"tape\.state"),
    (lambda x, i: tg.batch_norm(x, None, None, training=True, eps=-1), "eps"),
    (lambda x, i: tg.local_response_norm(x, 0), "positive size"),
    (lambda x, i: tg.scaled_dot_product_attention(x, x[..., :3], x), "as many features"),
    (lambda x, i: tg.scaled_dot_product_attention(x, x, x, tg.ones(6, 4)), "do not broadcast"),
    (lambda x, i: tg.scaled_dot_product_attention(x, x, x, tg.ones(6, 6, dtype=int)), "int64"),
    (lambda x, i: tg.l1_loss(x, x[0]), "needs the shape"),
    (lambda x, i: tg.binary_cross_entropy(x, x, reduction="average"), "'none', 'mean', 'sum'"),
    (lambda x, i: tg.binary_cross_entropy_with_logits(x[0], x[0], x), "does not broadcast"),
    (lambda x, i: tg.cross_entropy(x, i), r"int64 labels \(batch, 4\)"),
    (lambda x, i: tg.nll_loss(x, x), "int32 or int64"),
    (lambda x, i: tg.ctc_loss(x, x, i, i), "the targets.*3 axes"),
    (lambda x, i: tg.ctc_loss(x, i, [1] * 6, [1] * 6, 4), "blank is 4"),
    (lambda x, i: tg.ctc_loss(x, i, [1] * 6, [1] * 5), "target_lengths.*5 values, but needs 6"),
    (lambda x, i: tg.grid_sample(x, x), "needs 4 or 5"),
    (lambda x, i: tg.grid_sample(x[None], x[None]), r"the grid.*\(1, batch, 6, 2\)"),
    (lambda x, i: tg.grid_sample(x[None], x[None, ..., :2], padding_mode="wrap"), "'zeros', 'border'"),
    (lambda x, i: tg.grid_sample(x[None, :, :0], x[None, ..., :2]), "no cells to read"),
    (lambda x, i: tg.affine_grid(x, (x.shape[0], 1, 5, 5)), r"theta.*\(batch, 2, 3\)"),
    (lambda x, i: tg.affine_grid(x[:, :2, :3], (5, 5)), "a batch of images"),
    (lambda x, i: tg.topk(x, 5), "cannot take 5 values"),
    (lambda x, i: tg.one_hot(i), "needs num_classes"),
    (lambda x, i: tg.multinomial(x[0], 5), "cannot draw 5"),
    (lambda x, i: tg.narrow(x, 1, 4, 3), "do not fit axis 1"),
    (lambda x, i: tg.glu(x[..., :3]), "cannot be halved"),
    (lambda x, i: tg.clip_grad_norm_([x], -1), "at least 0"),
    (lambda x, i: tg.clip_grad_value_([], 1), "no parameters"),
]


@pytest.mark.parametrize(("misuse", "message"), REFUSALS, ids=[message for _, message in REFUSALS])
def test_misuse_is_refused_with_a_reason(tape, run, misuse, message):
    with tape.record("main"):
        x, i = tape.input("x", ("batch", 6, 4)), tape.input("i", ("batch",), "int64")
        with pytest.raises(tg.TapeError, match=message):
            misuse(x, i)
        tape.output("i", i)
    assert run(x=np.ones((2, 6, 4)), i=[0, 1]) == {"i": [0, 1]}


def takes_a_tensor_first(function):
    return inspect.isfunction(function) and next(iter(inspect.signature(function).parameters), "") in ("input", "query")


@pytest.mark.parametrize("name", [name for name in tg.__all__ if takes_a_tensor_first(getattr(tg, name))])
def test_an_array_in_place_of_a_tensor_is_a_tape_error(tape, name):
    function = getattr(tg, name)
    needed = [each for each in inspect.signature(function).parameters.values() if each.default is each.empty]
    with tape.record("main"), pytest.raises(tg.TapeError):
        function(*(np.ones((2, 2)) if "Tensor" in str(each.annotation) else 1 for each in needed))


@pytest.mark.parametrize(
    "use",
    [
        lambda x, w: tg.batch_norm(x, w, w),
        lambda x, w: tg.cross_entropy(x, x, w),
        lambda x, w: tg.nll_loss(x, tg.zeros(3, dtype=int), w),
        lambda x, w: tg.binary_cross_entropy_with_logits(x, x, pos_weight=w),
    ],
)
def test_a_gradient_that_does_not_exist_is_not_silently_zero(tape, use):
    with tape.record("main"), pytest.raises(tg.TapeError, match=r"no gradient for.*'w'.*detach"):
        use(tape.input("x", (3, 2), requires_grad=True), tape.parameter("w", [1.0, 2.0])).backward()
