"""One recording for any size: whole models against PyTorch, slices against Python, and sizes that do not fit."""

import itertools
import math

import numpy as np
import pytest

import tapegraph as tg
from tapegraph import nn
from tapegraph.tape import data_of
from tests.support import relative_error

RNG = np.random.default_rng(0)


def recorded(function, **shapes):
    tape = tg.Tape()
    with tape.record("main"):
        results = function(*(tape.input(name, shape) for name, shape in shapes.items()))
        for number, result in enumerate(results if isinstance(results, tuple | list) else [results]):
            tape.output(f"y{number}", result)
    return tape


def run(tape, **arrays):
    with tg.Session(tape, "reference") as session:
        return list(session.run("main", arrays).values())


def unet(f, cat, x, w):
    """Strided, padded, ``ceil_mode`` and resized paths. ``f`` is tapegraph, or PyTorch's functional module."""
    top = f.relu(f.conv2d(x, w["top"], padding=1))
    middle = f.relu(f.conv2d(top, w["middle"], stride=2, padding=1))
    bottom = f.conv2d(f.max_pool2d(middle, 2, ceil_mode=True), w["bottom"], padding=2, dilation=2)
    bottom = bottom * f.avg_pool2d(bottom, bottom.shape[2:])
    middle = cat([middle, f.interpolate(bottom, size=middle.shape[2:], mode="bilinear")], 1)
    up = f.conv_transpose2d(middle, w["up"], stride=2)
    rows, columns = (top.shape[axis] - up.shape[axis] for axis in (2, 3))
    up = f.pad(up, (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2))
    return f.conv2d(top + up, w["head"])


def attention(f, cat, ids, w):
    batch, length = ids.shape
    x = f.embedding(ids, w["words"]) + w["positions"][:length]
    q, k, v = (each.reshape(batch, length, 2, -1).transpose(1, 2) for each in f.linear(x, w["qkv"]).chunk(3, -1))
    mixed = f.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(batch, -1, 8)
    logits = f.linear(f.layer_norm(x + mixed, (8,)), w["words"])
    return f.cross_entropy(logits[:, :-1].reshape(-1, 11), ids[:, 1:].reshape(-1), reduction="none") / length


MODELS = {
    "unet": (
        unet,
        {
            "top": (4, 3, 3, 3),
            "middle": (6, 4, 3, 3),
            "bottom": (5, 6, 3, 3),
            "up": (11, 4, 2, 2),
            "head": (2, 4, 1, 1),
        },
        (("batch", 3, "height", "width"), "float32"),
        [RNG.standard_normal(shape, np.float32) for shape in [(2, 3, 8, 8), (1, 3, 9, 14), (1, 3, 1, 3)]],
    ),
    "attention": (
        attention,
        {"words": (11, 8), "positions": (12, 8), "qkv": (24, 8)},
        (("batch", "length"), "int64"),
        [RNG.integers(11, size=shape) for shape in [(2, 5), (1, 12), (3, 2)]],
    ),
}


def training_tape(name):
    model, shapes, declared, _ = MODELS[name]
    tape, rng = tg.Tape(), np.random.default_rng(1)
    values = {key: rng.standard_normal(shape, np.float32) / 3 for key, shape in shapes.items()}
    weights = {key: tape.parameter(key, value) for key, value in values.items()}
    with tape.record("predict"):
        tape.output("y", model(tg, tg.cat, tape.input("x", *declared), weights))
    with tape.record("train"):
        loss = (tape.call("predict", {"x": tape.input("x", *declared)})["y"] ** 2).mean()
        loss.backward()
        tg.optim.SGD(tape.parameters(), lr=0.1).step()
        tape.output("loss", loss)
    return tape, values


@pytest.mark.parametrize("name", MODELS)
def test_a_saved_model_predicts_and_trains_at_any_size(name, device, tmp_path):
    torch = pytest.importorskip("torch")
    (model, *_, examples), (tape, values) = MODELS[name], training_tape(name)
    weights = {key: torch.tensor(value, dtype=torch.float64, requires_grad=True) for key, value in values.items()}
    optimizer = torch.optim.SGD(weights.values(), lr=0.1)
    tape.save(tmp_path / "model.tape")
    with tg.Session(tg.load(tmp_path / "model.tape"), device) as session:
        for x in examples:
            given = torch.tensor(x.astype(float) if x.dtype.kind == "f" else x)
            y = model(torch.nn.functional, torch.cat, given, weights)
            assert relative_error(session.run("predict", {"x": x})["y"], y.detach()) < 1e-4
            optimizer.zero_grad()
            (y**2).mean().backward()
            optimizer.step()
            session.run("train", {"x": x})
        for key, value in values.items():
            assert relative_error(session.read(key) - value, weights[key].detach().numpy() - value) < 1e-4, key


def test_transformer_layers_take_free_lengths():
    tape = tg.Tape()
    encoder = tape.add(nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True), "encoder")
    cross = tape.add(nn.MultiheadAttention(8, 2, batch_first=True), "cross")
    for name, (queries, keys) in {"free": ("queries", "keys"), "fixed": (3, 5)}.items():
        with tape.record(name):
            padding = tape.input("padding", ("batch", keys), "bool")
            memory = encoder(tape.input("memory", ("batch", keys, 8)), src_key_padding_mask=padding)
            tape.output("y", cross(tape.input("x", ("batch", queries, 8)), memory, memory, padding)[0])
    inputs = {"memory": RNG.random((2, 5, 8)), "x": RNG.random((2, 3, 8)), "padding": np.arange(5) > [[2], [9]]}
    with tg.Session(tape, "reference") as session:
        np.testing.assert_array_equal(session.run("free", inputs)["y"], session.run("fixed", inputs)["y"])


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slices_are_cut_short_as_in_python(step):
    def slices(x, other):
        n = other.shape[0]
        bounds = [None, 0, 2, -1, -3, n, -n, n - 3]
        return [x[start:stop:step] for start, stop in itertools.product(bounds, bounds)]

    for declared, lengths in ((("length",), [1, 2, 5]), ((4,), [4])):
        with tg.Session(recorded(slices, x=declared, other=("n",)), "reference") as session:
            for length, n in itertools.product(lengths, [1, 3, 6]):
                x, other = np.arange(length, dtype=np.float32), np.zeros(n)
                results = session.run("main", {"x": x, "other": other}).values()
                assert [each.tolist() for each in results] == [each.tolist() for each in slices(x, other)]


def test_a_slice_of_the_batch_keeps_its_fixed_length():
    tape = recorded(lambda x: tg.stack(list(x[:4])), x=("batch", 2))
    assert run(tape, x=np.ones((5, 2)))[0].shape == (4, 2)
    with pytest.raises(tg.InputError, match="cannot take a batch of 3"):
        run(tape, x=np.ones((3, 2)))


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear"])
@pytest.mark.parametrize("factor", [0.29, 0.7, 1.2, 2, 2.1])
def test_a_scale_factor_rounds_as_in_pytorch(mode, factor):
    torch = pytest.importorskip("torch")
    tape = recorded(lambda x: tg.interpolate(x, scale_factor=(1, factor), mode=mode), x=(1, 1, 1, "width"))
    for width in (4, 9, 10, 100):
        x = RNG.standard_normal((1, 1, 1, width), np.float32)
        expected = torch.nn.functional.interpolate(torch.tensor(x), scale_factor=(1, factor), mode=mode)
        assert relative_error(run(tape, x=x)[0], expected) < 1e-4


def test_sizes_go_where_numbers_do():
    def function(x):
        h, w = x.shape
        return x / (h * w), tg.arange(w % 3, 2 * h, 2), tg.full((h // 2,), h - w), *x.chunk(2, 1), x[h // 2, -w]

    x = RNG.standard_normal((5, 7), np.float32)
    expected = x / 35, np.arange(1, 10, 2), np.full(2, -2), x[:, :4], x[:, 4:], x[2, 0]
    for actual, wanted in zip(run(recorded(function, x=("h", "w")), x=x), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-6)


def test_the_batch_divides_as_any_size_does():
    def function(x):
        n = x.shape[0]
        return x[::2], x.reshape(5, -1), *x.chunk(2), tg.full((n * n,), n % 2 + 8 // n)

    tape, x = recorded(function, x=("batch", 2)), np.arange(10.0).reshape(5, 2)
    assert [each.tolist() for each in run(tape, x=x)] == [each.tolist() for each in (x[::2], x, x[:3], x[3:])] + [
        [2] * 25
    ]
    with pytest.raises(tg.InputError, match="cannot take a batch of 4"):
        run(tape, x=x[:4])


def test_either_of_two_unrelated_sizes_may_broadcast():
    tape = recorded(lambda a, b: a + b, a=("n",), b=("m",))
    for n, m in [(1, 3), (3, 1), (3, 3)]:
        assert run(tape, a=np.ones(n), b=np.ones(m))[0].tolist() == [2, 2, 2]
    with pytest.raises(tg.InputError, match=r"n=2, m=3: .*do not broadcast"):
        run(tape, a=np.ones(2), b=np.ones(3))


@pytest.mark.parametrize("loss", [tg.mse_loss, tg.l1_loss, tg.binary_cross_entropy_with_logits])
def test_a_loss_never_broadcasts_its_target(loss):
    with pytest.raises(tg.InputError, match="n=3, m=1"):
        run(recorded(loss, a=("n",), b=("m",)), a=np.ones(3), b=np.ones(1))


def test_sizes_that_do_not_fit_are_named_and_change_nothing():
    tape, values = training_tape("attention")
    with tg.Session(tape, "cpu") as session:
        with pytest.raises(tg.InputError, match=r"batch=1, length=13: .* do not broadcast.*min\(length,12\)"):
            session.run("train", {"x": np.zeros((1, 13), int)})
        with pytest.raises(tg.InputError, match=r"with a length of at least 1, not \(1, 0\)"):
            session.run("train", {"x": np.zeros((1, 0), int)})
        np.testing.assert_array_equal(session.read("words"), values["words"])


def test_inputs_that_disagree_give_both_values():
    tape = recorded(lambda ids, mask: ids * mask, ids=("batch", "length"), mask=("batch", "length"))
    with pytest.raises(tg.InputError, match=r"'mask' needs .* where 'ids' makes the length 5, not \(2, 7\)"):
        run(tape, ids=np.ones((2, 5)), mask=np.ones((2, 7)))


def test_an_input_may_have_a_derived_shape():
    tape = tg.Tape()
    with tape.record("main"):
        batch, length = tg.zeros("batch", "length").shape
        flat, half = tape.input("flat", (batch * length,)), tape.input("half", (length // 2,))
        tape.output("y", flat.reshape(batch, -1).sum(0) + half.sum() + tape.input("rows", (batch + 1,)).sum())
    assert run(tape, flat=np.ones(10), half=np.ones(2), rows=np.ones(3))[0].tolist() == [7] * 5
    with pytest.raises(tg.InputError, match=r"'flat' needs the shape \(batch\*length,\), where .* not \(11,\)"):
        run(tape, flat=np.ones(11), half=np.ones(2), rows=np.ones(3))


def test_what_no_run_could_take_is_refused_while_recording():
    with pytest.raises(tg.ShapeError, match="no input tells the size 'lenght'"):
        recorded(lambda x: tg.zeros("lenght"), x=("length",))
    with pytest.raises(tg.ShapeError, match="cannot reshape"):
        recorded(lambda x: x.reshape(7), x=("length", 2))
    with pytest.raises(tg.ShapeError, match="must be a whole number or a name"):
        recorded(lambda x: x, x=("two words",))
    with pytest.raises(tg.ShapeError, match="must cover"):
        recorded(lambda x: tg.max_pool1d(x, x.shape[2] + 1), x=(1, 1, "length"))
    with pytest.raises(tg.ShapeError, match="no Python value"):
        recorded(lambda x: math.sqrt(x.shape[0]), x=("length",))


def test_a_comparison_warns_at_the_users_line():
    with pytest.warns(UserWarning, match="depends on the length size") as warned:
        recorded(lambda x: x if x.shape[0] // 2 == 4 else -x, x=("length",))
    assert warned[0].filename == __file__


def test_a_call_maps_names_to_the_callers_sizes():
    tape = recorded(lambda a, b: (a * b)[:, 1:], a=("batch", "length"), b=("batch", "length"))
    with tape.record("caller"):
        x, y = tape.input("x", ("length", "batch"), requires_grad=True), tape.input("y", ("rows", "batch"))
        result = tape.call("main", {"a": x, "b": y[::2]})["y0"]
        result.sum().backward()
        tape.output("dx", x.grad)
    x, y = np.ones((2, 3)), np.arange(9.0).reshape(3, 3)
    with tg.Session(tape, "reference") as session:
        assert session.run("caller", {"x": x, "y": y})["dx"].tolist() == [[0, 1, 2], [0, 7, 8]]
        with pytest.raises(tg.InputError, match="length=2, batch=3, rows=1"):
            session.run("caller", {"x": x, "y": y[:1]})


def test_cost_needs_every_size():
    tape = recorded(lambda a, b: a @ b, a=("batch", "rows", "inner"), b=("inner", 5))
    report = tg.cost(tape, "main", batch=2, sizes={"rows": 3, "inner": 4})
    assert (report.flops, report.to_dict()["sizes"]) == (2 * 2 * 3 * 4 * 5, {"rows": 3, "inner": 4})
    with pytest.raises(tg.InputError, match="give --size inner=N"):
        tg.cost(tape, "main", sizes={"rows": 3})
    with pytest.raises(tg.InputError, match="no free size 'row'"):
        tg.cost(tape, "main", sizes={"row": 3, "rows": 3, "inner": 4})
    with pytest.raises(tg.InputError, match="rows size must be at least 1"):
        tg.cost(tape, "main", sizes={"rows": 0, "inner": 4})


def test_saving_again_gives_the_same_bytes(tmp_path):
    tape, _ = training_tape("attention")
    tape.save(tmp_path / "a.tape")
    tg.load(tmp_path / "a.tape").save(tmp_path / "b.tape")
    assert (tmp_path / "a.tape").read_bytes() == (tmp_path / "b.tape").read_bytes()
    assert data_of(tg.load(tmp_path / "b.tape")).programs["train"].tensors == data_of(tape).programs["train"].tensors
