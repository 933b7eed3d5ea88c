"""Small tapes for the reports' tests."""

from functools import cache

import numpy as np

import tapegraph as tg


def cnn(channels=4, side=12):
    """Two convolutions and a linear layer in named scopes, with the programs train and predict."""
    random, tape = np.random.default_rng(0), tg.Tape()
    shapes = {
        "w1": (channels, 1, 3, 3),
        "b1": (channels,),
        "w2": (2 * channels, channels, 3, 3),
        "w3": (10, 2 * channels * (side // 2 - 2) ** 2),
        "b3": (10,),
    }
    w1, b1, w2, w3, b3 = (
        tape.parameter(name, random.normal(0, 0.2, shape).astype("float32")) for name, shape in shapes.items()
    )

    def model(x):
        with tape.scope("features"):
            with tape.scope("first"):
                x = tg.relu(tg.conv2d(x, w1, b1))
            with tape.scope("second"):
                x = tg.max_pool2d(tg.relu(tg.conv2d(x, w2)), 2)
        with tape.scope("head"):
            return tg.linear(x.flatten(1), w3, b3)

    with tape.record("train"):
        x, y = tape.input("x", ("batch", 1, side, side)), tape.input("y", ("batch",), "int64")
        loss = tg.cross_entropy(model(x), y)
        loss.backward()
        tg.optim.Adam(tape.parameters(), lr=1e-3).step()
        tape.output("loss", loss)
    with tape.record("predict"):
        tape.output("logits", model(tape.input("x", ("batch", 1, side, side))))
    return tape


@cache
def resnet18():
    tape = tg.Tape()

    def parameter(*shape):
        return tape.parameter(f"p{len(tape.parameters())}", np.zeros(shape, "float32"))

    def normalised(x, channels, kernel, stride):
        x = tg.conv2d(x, parameter(channels, x.shape[1], kernel, kernel), stride=stride, padding=kernel // 2)
        return tg.batch_norm(x, None, None, parameter(channels), parameter(channels), training=True)

    with tape.record("train"):
        x = tg.max_pool2d(tg.relu(normalised(tape.input("x", ("batch", 3, 224, 224)), 64, 7, 2)), 3, 2, 1)
        for channels in (64, 64, 128, 128, 256, 256, 512, 512):
            stride = channels // x.shape[1]
            branch = normalised(tg.relu(normalised(x, channels, 3, stride)), channels, 3, 1)
            x = tg.relu(branch + (x if stride == 1 else normalised(x, channels, 1, stride)))
        logits = tg.linear(x.mean((2, 3)), parameter(1000, 512), parameter(1000))
        tg.cross_entropy(logits, tape.input("y", ("batch",), "int64")).backward()
        tg.optim.SGD(tape.parameters(), lr=0.1, momentum=0.9).step()
    return tape


def attention():
    """A training step with dropout and two causal masks of -inf, one made by a command and one stored."""
    random, tape = np.random.default_rng(0), tg.Tape()
    table = tape.parameter("table", random.normal(size=(7, 4)).astype("float32"))
    stored = tape.state("mask", np.triu(np.full((5, 5), -np.inf, "float32"), 1))
    with tape.record("main"):
        tokens = tape.input("tokens", ("batch", 5), "int64")
        x = tg.dropout(tg.embedding(tokens, table), 0.25)
        scores = tg.masked_fill(x @ x.transpose(1, 2), stored < 0, -np.inf) * 0.5
        x = tg.scaled_dot_product_attention(x, x, tg.softmax(scores, -1) @ x, attn_mask=stored)
        loss = tg.cross_entropy(tg.linear(x, table).transpose(1, 2), tokens)
        loss.backward()
        tg.optim.Adam([table]).step()
        tape.output("loss", loss)
    return tape, {"tokens": random.integers(0, 7, (2, 5))}


def digits(batch=3, side=12):
    random = np.random.default_rng(1)
    return {"x": random.random((batch, 1, side, side), "float32"), "y": random.integers(0, 10, batch)}


def chain(length):
    tape = tg.Tape()
    with tape.record("main"):
        x = tape.input("x", ("batch", 4))
        for index in range(length):
            with tape.scope(f"layer{index}"):
                x = tg.relu(x)
        tape.output("y", x)
    return tape


def named(name):
    """A tape in which a program, a scope and a parameter have this name, as a file from elsewhere might."""
    tape = tg.Tape()
    weight = tape.parameter(name, np.ones((3, 4), "float32"))
    with tape.record(name), tape.scope(name):
        y = tg.linear(tape.input("x" + name, ("batch", 4)), weight)
        y.sum().backward()
        tape.output(name, weight.grad)
    return tape


def raw_tape(commands, **tensors):
    """Dart commands whose operands are all ids."""
    buffer = tg.CommandBuffer()
    for opcode, *ids in commands:
        buffer.put_int(opcode)
        for tensor_id in ids:
            buffer.put_string(tensor_id)
    return tg.from_commands({"main": buffer}, tensors)


def blocks(count=15):
    """A training step of numbered blocks, as a Sequential names them, whose last lies under long and deep names."""
    tape = tg.Tape()
    with tape.record("train"):
        x = tape.input("x", ("batch", 8))
        for index in range(count):
            deep = [f"{'long-name-' * 12}{level}" for level in range(20)] if index == count - 1 else []
            with tape.scope("/".join([str(index), "body", *deep])):
                x = tg.linear(x, tape.parameter(f"w{index}", np.ones((8 + 4 * index, x.shape[1]), "float32")))
            with tape.scope(f"{index}/activation"):
                x = tg.tanh(x)
        x.sum().backward()
        tg.optim.SGD(tape.parameters(), lr=0.1).step()
    return tape


def without_scopes(length=60):
    tape = tg.Tape()
    weight = tape.parameter("w", np.ones((4, 4), "float32"))
    with tape.record("main"):
        x = tape.input("x", ("batch", 4))
        for _ in range(length):
            x = tg.relu(tg.linear(x, weight))
        tape.output("y", x)
    return tape


def recomputing(device="cpu", **settings):
    """The cost of eight layers' training step, in three quarters of the memory that it would like."""
    tape = tg.Tape()
    with tape.record("train"):
        x = tape.input("x", (512, 16))
        for index in range(8):
            with tape.scope(f"layer{index}"):
                x = tg.tanh(tg.linear(x, tape.parameter(f"w{index}", np.eye(16, dtype="float32"))))
        x.sum().backward()
        tg.optim.SGD(tape.parameters(), lr=0.1).step()
    limit = tg.cost(tape, "train", device=device, threads=1).memory.session_bytes * 3 // 4
    return tg.cost(tape, "train", device=device, threads=1, memory_limit=limit, **settings)
