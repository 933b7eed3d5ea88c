"""Exported models, through onnx.checker and ONNX Runtime."""

import numpy as np
import onnx
import pytest

import tapegraph as tg
from tapegraph.onnx import writing
from tapegraph.onnx.builder import WRITERS
from tapegraph.onnx.importer import from_onnx
from tapegraph.opcodes.instruction import OPCODES
from tests.conformance.cases.dart import CASES as DART_CASES
from tests.conformance.test_conformance import FORMULAS, case_name
from tests.conformance.test_free_sizes import REFUSALS, freed
from tests.dart import recordings
from tests.dart.case import converted
from tests.dart.table import run_table
from tests.dart.wire import raw
from tests.support import instructions, relative_error
from tests.tapegraph.onnx.models import assert_same, input_shapes, normal, peer_of, refusal, run_peer, run_tape
from tests.tapegraph.test_named_sizes import MODELS, training_tape


@pytest.fixture
def export(tmp_path):
    def checked(tape, program="predict"):
        path = tmp_path / "model.onnx"
        tape.export(path, program)
        onnx.checker.check_model(path, full_check=True)
        return path

    return checked


def recorded(function, tape=None, **inputs):
    """An input is a shape, or an array of its shape and type."""
    tape = tape or tg.Tape()
    with tape.record("predict"):
        types = [(each, "float32") if isinstance(each, tuple) else (each.shape, each.dtype) for each in inputs.values()]
        results = function(*(tape.input(name, *each) for name, each in zip(inputs, types, strict=True)))
        for number, result in enumerate(results if isinstance(results, tuple | list) else [results]):
            tape.output(f"y{number}", result)
    return tape


def formula_tape(case, dtype):
    tape = tg.Tape()
    return recorded(lambda: case.record(*case.declare_inputs(tape, dtype, gradients=False)), tape)


def assert_formula_holds(results, expected):
    for name, values in expected.items():
        assert results[name].dtype.kind == values.dtype.kind, name
        if values.dtype.kind == "f":
            assert relative_error(results[name], values) < 1e-5, name
        else:
            np.testing.assert_array_equal(results[name], values, name)


@pytest.mark.parametrize("case", FORMULAS, ids=case_name)
def test_formula(export, case):
    # ONNX Runtime has too few float64 kernels to run that form, but it must be valid.
    export(formula_tape(case, "float64"))
    path = export(formula_tape(case, "float32"))
    for each in case.instances:
        assert_formula_holds(run_peer(path, each.feed("float32")), each.outputs)


def assert_travels(path, tape, runs):
    """ONNX Runtime, and a tape imported from the file, give what the tape gives."""
    peer = peer_of(path)
    with tg.Session(tape, "reference") as session, tg.Session(from_onnx(path), "reference") as again:
        for feeds in runs:
            expected = session.run("predict", feeds)
            assert_same(peer(feeds), expected)
            assert_same(again.run("predict", feeds), expected)


@pytest.mark.parametrize(
    "case", [case.instances[0] for case in FORMULAS if case.name.split()[0] not in REFUSALS], ids=case_name
)
def test_formula_with_every_size_free(export, case):
    path = export(formula_tape(freed(case), "float32"))
    assert_formula_holds(run_peer(path, case.feed("float32")), case.outputs)
    if case.name == "ctc_loss":
        assert "Scan: this operator is not supported" in refusal(path)
    else:
        assert_formula_holds(run_tape(from_onnx(path), case.feed("float32")), case.outputs)


def halves(x):
    height, width = x.shape[2:]
    sizes = (width - height) // 3, (height - width) % 4, 7 // (height - 2 * width - 30), height * width // 2
    return [tg.full((), size) for size in sizes]


def pools(x):
    for kernel, stride, padding in ((3, 2, 1), (2, 3, 0), (3, 2, "same"), (1, 2, "same"), (2, 2, 1)):
        for ceil_mode in (False, True)[: 1 + (padding != "same")]:
            yield from tg.max_pool2d(x, kernel, stride, padding, ceil_mode=ceil_mode, return_indices=True)
            yield from (tg.avg_pool2d(x, kernel, stride, padding, ceil_mode, counts) for counts in (False, True))


def slices(x):
    offset = x.shape[3] - 6
    bounds = [(None, offset), (offset, None), (-3, 4), (9, -offset)]
    return [x[:, :, start:stop:step] for start, stop in bounds for step in (1, 3, -2)] + [x[:, :, offset // 2]]


WITH_ANY_IMAGE = {
    "sizes": halves,
    "pools": lambda x: list(pools(x)),
    "slices": slices,
    "nothing": lambda x: (
        x[:, :, 7:].mean(2),
        x[:, :, 7:].reshape(x.shape[0], 2, x.shape[3], -1).transpose(0, 3).flatten(2),
    ),
    "same convolution": lambda x: tg.conv2d(x, tg.arange(24.0).reshape(2, 2, 3, 2), None, 2, "same"),
    "padding": lambda x: [
        tg.pad(x, (x.shape[2] % 3, 1, x.shape[3] % 3 - 1, 0), mode) for mode in ("constant", "reflect", "circular")
    ],
    "bins": lambda x: (*tg.adaptive_max_pool2d(x, (3, 5), True), tg.adaptive_avg_pool2d(x, (x.shape[3], 3))),
    "patches": lambda x: [tg.fold(tg.unfold(x, 3, 1, each, 2), x.shape[2:], 3, 1, each, 2) for each in (1, "same")],
    "factors": lambda x: [
        tg.interpolate(x, None, by, mode) for by in (0.7, 1.2, 2.1) for mode in ("nearest", "nearest-exact", "bilinear")
    ],
    "sizes to resize to": lambda x: (
        tg.interpolate(x, (x.shape[3], 1)),
        tg.interpolate(x, None, 0.3, "bilinear", True),
    ),
}


@pytest.mark.parametrize("name", WITH_ANY_IMAGE)
def test_one_file_takes_any_height_and_width(export, name):
    tape = recorded(WITH_ANY_IMAGE[name], x=("batch", 2, "height", "width"))
    assert_travels(export(tape), tape, [{"x": normal(1, 2, *sizes)} for sizes in ((4, 4), (5, 12), (10, 7), (9, 5))])


@pytest.mark.parametrize("name", MODELS)
def test_whole_models_take_any_size_and_come_back(export, name):
    (*_, (shape, _), examples), (tape, _) = MODELS[name], training_tape(name)
    path = export(tape)
    assert input_shapes(from_onnx(path)) == {"x": shape}
    assert_travels(path, tape, [{"x": x} for x in examples])


@pytest.mark.parametrize(
    ("name", "options"), [("RNN", {"nonlinearity": "relu"}), ("GRU", {"bias": False}), ("LSTM", {"proj_size": 2})]
)
def test_a_recurrent_layer_keeps_its_free_length(export, name, options):
    tape = tg.Tape()
    layer = tape.add(getattr(tg.nn, name)(3, 4, 2, batch_first=True, bidirectional=True, **options))

    def twice(x):
        return layer(x, layer(x)[1])[0]

    path = export(recorded(twice, tape, x=("batch", "length", 3)))
    assert [node.op_type for node in onnx.load(path).graph.node].count(name) == 8
    assert {each.id for each in from_onnx(path).parameters()} == {each.id for each in tape.parameters()}
    assert_travels(path, tape, [{"x": normal(*sizes, 3)} for sizes in ((1, 1), (2, 7))])


def test_a_size_is_solved_from_an_input_of_a_derived_shape(export):
    tape = tg.Tape()
    with tape.record("predict"):
        batch, length = tg.zeros("batch", "length").shape
        flat, rows = tape.input("flat", (batch * length + 1,)), tape.input("rows", (batch,))
        tape.output("y", flat[1:].reshape(batch, length).sum(0) * length + rows.sum())
    assert_travels(export(tape), tape, [{"flat": normal(n * m + 1), "rows": normal(n)} for n, m in ((2, 5), (3, 1))])


def is_exportable_dart_command(command):
    kind = OPCODES[command[0]]
    return kind in WRITERS and not kind.counts_runs and not ("BATCH_NORM" in kind.name and command[-1])


DART_COMMANDS = [(case, each) for case in DART_CASES for each in case.commands if is_exportable_dart_command(each)]


@pytest.mark.parametrize(("case", "command"), DART_COMMANDS, ids=[f"{c.name} {each[0]}" for c, each in DART_COMMANDS])
def test_dart_command(export, case, command):
    tape, pool = tg.from_commands({"main": raw(command)}, case.pool), converted(case.pool, "float64")
    written = [ref.id for ref in instructions(tape, "main")[0].writes]

    def called(*inputs):
        for name, given in zip(case.pool, inputs, strict=True):
            tape.tensor(name).copy_(given)
        return list(tape.call("main", {}, written).values())

    feeds = {f"given {name}": value for name, value in case.pool.items()}
    results = run_peer(export(recorded(called, tape, **feeds)), feeds)

    run_table([command], pool, 0)
    assert_formula_holds(results, {f"y{i}": pool[name] for i, name in enumerate(written)})


def test_every_forward_opcode_is_exported():
    missing = {kind.name for kind in OPCODES.values() if kind not in WRITERS and "BACKWARD" not in kind.name}
    serve_gradients = {"COL2IM", "SUM_INTO"}
    update_state = {name for name in missing if name.startswith(("ADAM", "SGD", "RMSPROP", "CLIP_GRAD"))}
    # REQUIRE has no result, and ONNX has no operator that refuses a size.
    # An exported attention draws numbers of its own, and does not read the result of RANDOM_DRAW.
    others = {"REQUIRE", "RANDOM_DRAW", "BATCH_NORM_TRACK", "COUNT_STEP", "MARKOV_COUNT"}
    assert missing == serve_gradients | update_state | others


WITH_ANY_BATCH = {
    "sizes as values": lambda x: (
        x + tg.arange(x.shape[0]).reshape(-1, 1, 1, 1),
        x / x.shape[0],
        tg.var(x, 0, correction=0),
    ),
    "slices": lambda x: (x[::-1], x[-1], x[1:], x[: x.shape[0] - 1, ::-2], *tg.split(tg.cat([x, x * 2]), x.shape[0])),
    "batch on two axes": lambda x: (tg.tril(x.flatten(1) @ x.flatten(1).T).reshape(1, x.shape[0], x.shape[0]),),
    "batch as the width": lambda x: tg.avg_pool2d(tg.pad(x.transpose(0, 3), (1, 2), "replicate"), 3, 1, "same"),
    "unpooling": lambda x: tg.max_unpool2d(*tg.max_pool2d(x, 2, return_indices=True), 2, output_size=(5, 6)),
    "dilated pooling": lambda x: tg.max_pool2d(x, 2, 2, ((2, 1), (1, 2)), 3, ceil_mode=True, return_indices=True),
    "uneven bins": lambda x: (*tg.adaptive_max_pool2d(x, (3, 4), True), tg.adaptive_avg_pool2d(x, (2, 4))),
    "patches": lambda x: tg.fold(tg.unfold(x, 2, layout="NHWC"), (4, 5), 2, layout="NHWC"),
    "resizing": lambda x: (tg.interpolate(x, (7, 4), mode="bilinear"), tg.interpolate(x, scale_factor=1.7)),
    "norms": lambda x: (tg.group_norm(x, 2), tg.layer_norm(x, (5, 6)), tg.batch_norm(x, None, None, training=True)),
    "losses": lambda x: tg.cross_entropy(x, tg.argmax(x[:, :, ::-1], 1), label_smoothing=0.1),
    "extremes": lambda x: (*tg.max(x, (0, 2)), tg.amin(x, 3)),
}


@pytest.mark.parametrize("name", WITH_ANY_BATCH)
def test_one_file_takes_any_batch_size(export, name):
    tape = recorded(WITH_ANY_BATCH[name], x=("batch", 4, 5, 6))
    assert_travels(export(tape), tape, [{"x": normal(batch, 4, 5, 6)} for batch in (1, 2, 5)])


def classifier(tape):
    shapes = {"conv": (6, 2, 3, 3), "scale": (6,), "query": (6, 6), "head": (3, 6), "bias": (3,)}
    conv, scale, query, head, bias = (tape.parameter(name, normal(*shape) / 2) for name, shape in shapes.items())
    mean, variance = tape.state("mean", np.zeros(6, np.float32)), tape.state("variance", np.ones(6, np.float32))

    def model(x, training=False):
        with tape.scope("stem"):
            x = tg.batch_norm(tg.conv2d(x, conv, None, 2, "same"), mean, variance, scale, training=training)
        tokens = tg.max_pool2d(tg.relu(x), 2, ceil_mode=True).flatten(2).transpose(1, 2)
        tokens = tg.scaled_dot_product_attention(tg.linear(tokens, query), tokens, tokens, is_causal=True)
        return tg.linear(tg.dropout(tg.gelu(tokens).mean(1), 0.1, training), head, bias)

    with tape.record("train"):
        x, y = tape.input("x", ("batch", 2, 10, 9)), tape.input("y", ("batch",), "int64")
        loss = tg.cross_entropy(model(x, training=True), y)
        loss.backward()
        tg.optim.Adam(tape.parameters(), lr=0.1).step()
        tape.output("loss", loss)
    return recorded(model, tape, x=("batch", 2, 10, 9))


def test_trained_model_runs_in_onnx_runtime_and_comes_back(export, device):
    with tg.Session(classifier(tg.Tape()), device) as session:
        for _ in range(3):
            session.run("train", {"x": normal(4, 2, 10, 9), "y": [0, 2, 1, 2]})
        feeds, trained = {"x": normal(3, 2, 10, 9)}, session.to_tape()
        expected = session.run("predict", feeds)

    path = export(trained)

    assert_same(run_peer(path, feeds), expected)
    graph = onnx.load(path).graph
    assert {each.name for each in graph.initializer} == {"conv", "scale", "query", "head", "bias", "mean", "variance"}
    assert [len(node.output) for node in graph.node if node.op_type == "MaxPool"] == [1]
    again = from_onnx(path)
    assert_same(run_tape(again, feeds, device), expected)
    assert {each.id for each in again.parameters()} == {each.id for each in trained.parameters()}
    assert "stem" in {row["scope"] for row in tg.cost(again, "predict").to_dict()["ops"]}


def test_one_message_lists_all_that_cannot_be_exported_and_the_file_stays(tmp_path):
    tape, path = tg.Tape(), tmp_path / "model.onnx"
    calls, weight = tape.state("calls", 0.0), tape.parameter("weight", normal(3, 3))
    with tape.record("predict"):
        x = tape.input("x", ("batch", 3))
        calls.copy_(calls + 1)
        tape.output("scaled", x * calls)
        with tape.scope("odd"):
            (x @ weight).backward()
        tape.output("slope", weight.grad)
        tape.output("x", x + 1)
    path.write_bytes(b"before")

    with pytest.raises(tg.FormatError) as raised:
        tape.export(path, "predict")

    for part in ("'odd'", "MATMUL_ND_BACKWARD_B", "keeps no state (at 'calls')", "input's name"):
        assert part in str(raised.value)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"before"]


def test_program_without_outputs_is_refused(tmp_path):
    with pytest.raises(tg.FormatError, match="has no output"):
        tg.from_commands({"main": raw((10, "y"))}, {"y": normal(2)}).export(tmp_path / "model.onnx", "main")


def test_names_that_clash(export):
    tape = tg.Tape()
    weight, other = tape.parameter("y", np.asfortranarray(normal(2, 3))), tape.state("value_1", normal(3))
    with tape.record("predict"):
        x = tape.input("value_0", (2, 3))
        for name, result in {"y": x * weight + other, "value_0": x, "twice": weight, "again": weight}.items():
            tape.output(name, result)
    feeds = {"value_0": normal(2, 3, seed=1)}
    assert_same(run_peer(export(tape), feeds), run_tape(tape, feeds))


def test_random_numbers_keep_their_distributions(export):
    tape = recorded(lambda x: (tg.rand_like(x), tg.randn_like(x), tg.dropout(x, 0.75)), x=("batch", 100))
    uniform, gaussian, dropped = run_peer(export(tape), {"x": np.ones((400, 100), np.float32)}).values()
    assert (uniform.mean(), uniform.std()) == pytest.approx((0.5, 12**-0.5), abs=0.02)
    assert (gaussian.mean(), gaussian.std()) == pytest.approx((0, 1), abs=0.05)
    assert (set(dropped.flat), dropped.mean()) == ({0, 4}, pytest.approx(1, abs=0.08))


def test_attention_drops_weights_at_its_rate(export):
    tape = recorded(lambda x, v: tg.scaled_dot_product_attention(x, x, v, dropout_p=0.75), x=(200, 1), v=(200, 200))
    feeds = {"x": np.zeros((200, 1), np.float32), "v": 200 * np.eye(200, dtype=np.float32)}
    (weights,) = run_peer(export(tape), feeds).values()
    assert (set(weights.round(4).flat), weights.mean()) == ({0, 4}, pytest.approx(1, abs=0.08))


def test_attention_gives_its_statistics(export):
    tape = recorded(tg.scaled_dot_product_attention, q=(2, 3), k=(4, 3), v=(5, 4, 1), mask=np.ones((2, 1), bool))
    feeds = {"q": normal(2, 3), "k": normal(4, 3), "v": normal(5, 4, 1), "mask": np.array([[True], [False]])}
    (command,) = instructions(tape, "predict")

    def statistics(*given):
        return list(
            tape.call("predict", dict(zip(feeds, given, strict=True)), [command.top.id, command.share.id]).values()
        )

    logits = feeds["k"] @ feeds["q"][0] / 3**0.5
    expected = [np.tile([[first], [0]], (5, 1, 1)) for first in (logits.max(), 1 / np.exp(logits - logits.max()).sum())]
    assert_formula_holds(
        run_peer(export(recorded(statistics, tape, **feeds)), feeds), dict(zip(("y0", "y1"), expected, strict=True))
    )


def test_darts_dropout_keeps_its_rate(export):
    pool = {name: np.ones(40_000, np.float32) for name in ("x", "y", "mask")}
    tape = tg.from_commands({"main": raw((826, "x", "y", "mask", 0.75, 1))}, pool)
    y, mask = run_peer(export(recorded(lambda: list(tape.call("main", {}, ["y", "mask"]).values()), tape)), {}).values()
    np.testing.assert_array_equal(y, mask)
    assert (set(y.flat), y.mean()) == ({0, 4}, pytest.approx(1, abs=0.08))


def test_large_weights_go_into_a_second_file(export, monkeypatch):
    monkeypatch.setattr(writing, "MAX_EMBEDDED_BYTES", 100)
    tape, feeds = classifier(tg.Tape()), {"x": normal(2, 2, 10, 9)}

    path = export(tape)

    assert sorted(each.name for each in path.parent.iterdir()) == ["model.onnx", "model.onnx.data"]
    assert_same(run_peer(path, feeds), run_tape(tape, feeds))
    assert_same(run_tape(from_onnx(path), feeds), run_tape(tape, feeds))


@pytest.mark.parametrize("name", ["model_cnn", "model_lstm", "model_transformer_block"])
def test_forward_tape_recorded_by_dart(export, name):
    tape = recordings.tape(name)
    written = list(dict.fromkeys(ref.id for each in instructions(tape, "1-forward") for ref in each.writes))
    recorded(lambda: list(tape.call("1-forward", {}, written).values()), tape)
    assert_same(run_peer(export(tape), {}), run_tape(tape, {}))


def odd_parameters():
    """No rule about layers would find all these parameters, or leave the projection and the first state alone."""
    tape = tg.Tape()
    token, slope, scale = (
        tape.parameter(*each) for each in (("token", normal(1, 3)), ("slope", [0.2]), ("scale", 0.5))
    )
    projection, recurrent = tape.state("projection", normal(3, 3)), tape.parameter("recurrent", normal(3, 3, seed=1))

    def network(x):
        first_state = tg.zeros(x.shape) @ recurrent
        mixed = tg.prelu(x @ projection + token.expand(x.shape) + first_state, slope) @ recurrent
        return mixed * tg.exp(scale)

    return recorded(network, tape, x=("batch", 3))


def parameter_gradients(tape):
    with tape.record("train"):
        (tape.call("predict", {"x": tape.input("x", ("batch", 3))})["y0"] ** 2).backward()
        for parameter in tape.parameters():
            tape.output(parameter.id, parameter.grad)
    return run_tape(tape, {"x": normal(4, 3)}, program="train")


def test_a_model_comes_back_with_the_parameters_that_it_left_with(export):
    tape = odd_parameters()

    assert_same(parameter_gradients(from_onnx(export(tape))), parameter_gradients(tape))


def test_a_model_that_another_tool_rewrote_is_judged_by_its_layers(export):
    model = onnx.load(export(odd_parameters()))
    model.graph.initializer[0].doc_string = ""

    # The token is added straight after a product, as a bias is.
    assert {each.id for each in from_onnx(model).parameters()} == {"projection", "recurrent", "token"}
