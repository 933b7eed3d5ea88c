import numpy as np
import pytest

import tapegraph as tg
from tapegraph import nn
from tapegraph.runtime.devices import choose_target
from tapegraph.runtime.plan import make_plan
from tapegraph.tape import data_of
from tests.support import instructions, relative_error
from tests.tapegraph.nn.peer import assert_agrees, values

BATCH, QUERIES, KEYS = 9, 3, 5


@pytest.mark.parametrize("given_state", [False, True], ids=["zero-state", "given-state"])
@pytest.mark.parametrize(
    ("name", "options", "shape"),
    [
        ("RNN", {}, (3, BATCH, 2)),
        ("RNN", {"num_layers": 2, "nonlinearity": "relu", "bias": False, "batch_first": True}, (3, 2)),
        ("GRU", {}, (1, BATCH, 2)),
        ("GRU", {"num_layers": 2, "bidirectional": True, "batch_first": True}, (BATCH, 3, 2)),
        ("LSTM", {"batch_first": True}, (BATCH, 3, 2)),
        ("LSTM", {"bias": False}, (3, 2)),
        ("LSTM", {"num_layers": 2, "bidirectional": True, "proj_size": 3}, (3, BATCH, 2)),
    ],
)
def test_a_recurrent_layer_agrees_with_pytorch(torch, name, options, shape, given_state):
    leading = (options.get("num_layers", 1) * (1 + options.get("bidirectional", 0)), BATCH)[: len(shape) - 1]
    state = [values(*leading, options.get("proj_size", 4)), values(*leading, 4, seed=1)][: 1 + (name == "LSTM")]

    def call(layer, x, *state):
        return layer(x, state if len(state) == 2 else state[0]) if state else layer(x)

    arrays = [values(*shape), *(state if given_state else [])]
    assert_agrees(torch, lambda nn: getattr(nn, name)(2, 4, **options), arrays, call, batch=BATCH)


@pytest.mark.parametrize("training", [False, True])
def test_recurrent_dropout_lies_between_layers_and_only_in_training(torch, training):
    # Dropping everything is the one rate at which two libraries draw the same mask.
    assert_agrees(torch, lambda nn: nn.LSTM(2, 4, 2, dropout=1.0), [values(3, BATCH, 2)], training=training)


def trained_on_any_length(name, **options):
    tape = tg.Tape()
    layer = tape.add(getattr(nn, name)(3, 20, **options))
    with tape.record("main"):
        y, _ = layer(tape.input("x", ("length", "batch", 3)))
        tape.output("y", y)
        (y * y).sum().backward()
        for parameter in layer.parameters():
            tape.output(parameter.id, parameter.grad)
    return tape


@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM"])
def test_one_saved_recurrent_tape_takes_any_length(torch, name, tmp_path):
    options = {"num_layers": 2, "bidirectional": True}
    tape, peer = trained_on_any_length(name, **options), getattr(torch.nn, name)(3, 20, **options)
    tape.load_weights(peer.state_dict())
    tape.save(tmp_path / "layer.tape")
    assert [each.name for each in instructions(tape, "main")].count(name) == 4
    with tg.Session(tg.load(tmp_path / "layer.tape"), "cpu") as session:
        for shape in (1, 2, 3), (13, 2, 3):
            x = values(*shape).astype(np.float32)
            peer.zero_grad()
            y, _ = peer(torch.from_numpy(x))
            (y * y).sum().backward()
            expected = {"y": y.detach()} | {key: each.grad for key, each in peer.named_parameters()}
            for key, found in session.run("main", {"x": x}).items():
                assert relative_error(found, expected[key].numpy()) < 1e-5, key


def test_a_time_step_is_one_product_in_each_pass():
    def products(length):
        data = data_of(trained_on_any_length("LSTM"))
        plan = make_plan(data, data.programs["main"], {"batch": 4, "length": length}, choose_target("reference"))
        return sum(node.kernel == "contract" for node in plan.graph.nodes)

    # The input's projection and the two weights' gradients. Nothing asks for the gradient of the first state.
    assert [products(length) for length in (2, 9)] == [3 + 2 * length - 1 for length in (2, 9)]


def test_recurrent_flops_are_those_of_the_products():
    ops = tg.cost(trained_on_any_length("GRU"), "main", batch=4, sizes={"length": 7}).to_dict()["ops"]
    of_input, of_hidden = (2 * 7 * 4 * 60 * width for width in (3, 20))
    flops = {op["name"]: op["flops"] for op in ops}
    assert (flops["GRU"], flops["GRU_BACKWARD"]) == (of_input + of_hidden, of_input + 2 * of_hidden)


def test_too_many_time_steps_are_refused_before_planning(monkeypatch):
    tape = trained_on_any_length("RNN", bidirectional=True)
    with pytest.raises(tg.ShapeError, match=r"take 4,000,000,000 steps .* TAPEGRAPH_MAX_UNROLLED_STEPS"):
        tg.cost(tape, "main", batch=1, sizes={"length": 10**9})
    monkeypatch.setenv("TAPEGRAPH_MAX_UNROLLED_STEPS", "12")
    with tg.Session(tape, "reference") as session:
        with pytest.raises(tg.ShapeError, match="take 16 steps in all; the limit is 12"):
            session.run("main", {"x": values(4, 1, 3)})
        assert session.run("main", {"x": values(3, 1, 3)})["y"].shape == (3, 1, 40)


def hidden(*shape):
    """A bool mask that leaves every query its first key."""
    mask = values(*shape) > 0
    mask[..., 0] = False
    return mask


@pytest.mark.parametrize("weights", [{"need_weights": False}, {}, {"average_attn_weights": False}], ids=str)
@pytest.mark.parametrize(
    ("options", "batched", "masks"),
    [
        ({}, True, {}),
        ({"batch_first": True}, True, {"key_padding_mask": hidden(BATCH, KEYS), "attn_mask": hidden(QUERIES, KEYS)}),
        ({"bias": False, "kdim": 6, "vdim": 2}, True, {"attn_mask": values(BATCH * 2, QUERIES, KEYS)}),
        ({"add_bias_kv": True, "add_zero_attn": True}, True, {"key_padding_mask": values(BATCH, KEYS)}),
        ({"vdim": 3}, False, {"key_padding_mask": hidden(KEYS), "attn_mask": hidden(2, QUERIES, KEYS)}),
        ({"batch_first": True, "add_bias_kv": True}, False, {}),
    ],
)
def test_attention_agrees_with_pytorch(torch, options, batched, masks, weights):
    def sequence(length, features, seed):
        leading = (length,) if not batched else (BATCH, length) if options.get("batch_first") else (length, BATCH)
        return values(*leading, features, seed=seed)

    def call(layer, query, key, value, *given):
        return layer(query, key, value, **dict(zip(masks, given, strict=True)), **weights)

    arrays = [
        sequence(QUERIES, 4, 0),
        sequence(KEYS, options.get("kdim", 4), 1),
        sequence(KEYS, options.get("vdim", 4), 2),
    ]
    batch = None if "kdim" in options else BATCH
    assert_agrees(
        torch, lambda nn: nn.MultiheadAttention(4, 2, **options), [*arrays, *masks.values()], call, batch=batch
    )


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("options", [{}, {"add_bias_kv": True, "add_zero_attn": True}], ids=["plain", "added-keys"])
def test_causal_attention_needs_no_mask(torch, options, padded, need_weights):
    def call(layer, query, key, padding=None):
        later = torch.ones(QUERIES, KEYS, dtype=torch.bool).triu(1)
        causality = {"is_causal": True} if isinstance(query, tg.Tensor) else {"attn_mask": later}
        return layer(query, key, key, padding, need_weights, **causality)

    arrays = [values(QUERIES, BATCH, 4), values(KEYS, BATCH, 4), *([hidden(BATCH, KEYS)] if padded else [])]
    assert_agrees(torch, lambda nn: nn.MultiheadAttention(4, 2, **options), arrays, call, batch=BATCH)


@pytest.mark.parametrize(
    ("options", "training"),
    [
        ({"dropout": 0.0}, True),
        ({"dropout": 1.0, "norm_first": True}, True),
        ({"activation": "gelu", "norm_first": True, "bias": False, "layer_norm_eps": 0.1}, False),
    ],
)
def test_an_encoder_layer_agrees_with_pytorch(torch, options, training):
    arrays = [values(KEYS, BATCH, 4), hidden(KEYS, KEYS), hidden(BATCH, KEYS)]
    assert_agrees(
        torch, lambda nn: nn.TransformerEncoderLayer(4, 2, 6, **options), arrays, training=training, batch=BATCH
    )


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_a_causal_encoder_needs_no_mask(torch, device):
    def build(nn):
        layer = nn.TransformerEncoderLayer(8, 2, 6, 0.0, "gelu", batch_first=True)
        return nn.TransformerEncoder(layer, 2, nn.LayerNorm(8))

    def call(encoder, x):
        mask = None if isinstance(x, tg.Tensor) else torch.ones(KEYS, KEYS, dtype=torch.bool).triu(1)
        return encoder(x, mask, is_causal=True)

    assert_agrees(torch, build, [values(BATCH, KEYS, 8)], call, device=device, dtype="float32", batch=BATCH)


@pytest.mark.parametrize(
    ("options", "training"),
    [({"dropout": 0.0}, True), ({"dropout": 1.0, "norm_first": True}, True), ({"bias": False}, False)],
)
def test_a_decoder_layer_agrees_with_pytorch(torch, options, training):
    masks = [hidden(QUERIES, QUERIES), hidden(QUERIES, KEYS), hidden(BATCH, QUERIES), hidden(BATCH, KEYS)]
    arrays = [values(QUERIES, BATCH, 4), values(KEYS, BATCH, 4), *masks]
    assert_agrees(
        torch, lambda nn: nn.TransformerDecoderLayer(4, 2, 6, **options), arrays, training=training, batch=BATCH
    )


def test_a_causal_decoder_needs_no_mask(torch):
    def build(nn):
        layer = nn.TransformerDecoderLayer(8, 2, 6, 0.0, "gelu", batch_first=True, norm_first=True)
        return nn.TransformerDecoder(layer, 2, nn.LayerNorm(8))

    def call(decoder, x, memory, padding):
        mask = None if isinstance(x, tg.Tensor) else torch.ones(QUERIES, QUERIES, dtype=torch.bool).triu(1)
        return decoder(x, memory, mask, memory_key_padding_mask=padding, tgt_is_causal=True)

    assert_agrees(
        torch, build, [values(BATCH, QUERIES, 8), values(BATCH, KEYS, 8), hidden(BATCH, KEYS)], call, batch=BATCH
    )


@pytest.mark.parametrize("need_weights", [False, True])
def test_attention_drops_weights_only_in_training(need_weights):
    tape = tg.Tape()
    layer = tape.add(nn.MultiheadAttention(4, 2, dropout=1.0))
    with tape.record("main"):
        x = tape.input("x", (3, 4))
        tape.output("train", layer(x, x, x, need_weights=need_weights)[0])
        tape.output("eval", layer.eval()(x, x, x, need_weights=need_weights)[0])
    result = tg.Session(tape, "reference").run("main", {"x": values(3, 4)})
    assert not result["train"].any()
    assert np.all(result["eval"])
