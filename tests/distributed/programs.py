"""Training programs that differ in their loss, and batches for them."""

from types import SimpleNamespace

import numpy as np

import tapegraph as tg
from tapegraph.tape import data_of

IGNORED = -100


def recorded(body, dtype="float64", batch="batch"):
    """``body`` records the program "train" around a small network, and may return a loss to be minimised."""
    tape, generator = tg.Tape(), np.random.default_rng(0)

    def parameter(name, *shape):
        return tape.parameter(name, generator.normal(0, 0.5, shape).astype(dtype))

    with tape.record("train"):
        x, y = tape.input("x", (batch, 4), dtype), tape.input("y", (batch,), "int64")
        w, b, v = parameter("w", 6, 4), parameter("b", 6), parameter("v", 3, 6)
        hidden = tg.tanh(tg.linear(x, w, b))
        net = SimpleNamespace(tape=tape, parameter=parameter, x=x, y=y, w=w, v=v, hidden=hidden)
        net.logits, net.target = tg.linear(hidden, v), x[:, 1:] ** 2
        net.step = lambda: tg.optim.SGD(tape.parameters(), lr=0.1, momentum=0.5).step()
        if (loss := body(net)) is not None:
            loss.backward()
            net.step()
            tape.output("loss", loss)
    return tape


def batches(sizes):
    """Some labels are ignored, among them all of the first two examples'."""
    generator = np.random.default_rng(1)
    for size in sizes:
        y = generator.integers(3, size=size)
        y[: 2 if size > 4 else 0] = IGNORED
        yield {"x": generator.normal(size=(size, 4)), "y": y}


def state(session):
    return data_of(session.to_tape()).values


def labels(net):
    return tg.cross_entropy(net.logits, net.y)


def squares(net):
    return tg.mse_loss(net.logits, net.target)


def class_weights(net):
    weight = net.tape.state("weight", np.array([0.2, 1, 3], net.x.dtype))
    return tg.cross_entropy(net.logits, net.y, weight, label_smoothing=0.1)


def masked_mean(net):
    mask = net.y != IGNORED
    return tg.where(mask, ((net.logits - net.target) ** 2).sum(1), 0).sum() / tg.clamp(mask.sum(), 1).to(net.x.dtype)


def learned_weights(net):
    scale = net.parameter("scale")
    return labels(net) * tg.exp(-scale) + squares(net) / (scale**2 + 1) + scale


def clipped(net):
    loss = labels(net)
    loss.backward()
    net.tape.output("norm", tg.clip_grad_norm_(net.tape.parameters(), 0.05))
    tg.optim.Adam(net.tape.parameters(), lr=0.01).step()
    net.tape.output("loss", loss)


def by_hand(net):
    labels(net).backward()
    for each in net.tape.parameters():
        each.copy_(each - 0.1 * tg.tanh(each.grad))


def two_passes_and_optimizers(net):
    labels(net).backward()
    squares(net).backward()
    tg.optim.RMSprop([net.w], name="first").step()
    tg.optim.SGD([net.v], name="second").step()


def two_separate_models(net):
    labels(net).backward()
    tg.optim.SGD([net.w, net.v], name="first").step()
    other = net.parameter("other", 3, 4)
    tg.mse_loss(tg.linear(net.x, other), net.target).backward()
    tg.optim.SGD([other], name="second").step()


def metrics(net):
    loss, right = labels(net), (tg.argmax(net.logits, 1) == net.y).sum()
    seen = net.tape.state("seen", np.array(2**60))
    seen.copy_(seen + right + net.x.shape[0])
    for name, value in {"right": right, "perplexity": tg.exp(loss), "logits": net.logits, "y": net.y}.items():
        net.tape.output(name, value)
    return loss


def mixed_types(net):
    return labels(net) + tg.mse_loss(
        net.logits.to("float32") * net.tape.parameter("s", 1.0), net.target.to("float32")
    ).to(net.x.dtype)


def attention(net):
    tokens = tg.embedding(tg.clamp(net.y, 0), net.parameter("table", 3, 6)) + net.hidden
    heads = tg.layer_norm(tokens, 6).reshape(net.x.shape[0] * 2, 3, 1)
    attended = tg.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
    return tg.cross_entropy(attended.reshape(-1, 6) @ net.v.T, net.y)


def masked_attention(net):
    """Learned queries and a learned bias, a mask for each example, and heads that are grouped along with the batch."""
    keys, queries = net.hidden.reshape(-1, 1, 3, 2), net.parameter("queries", 2, 3, 2)
    masks = (net.target > 0.3)[:, None, None], net.parameter("bias", 3, 3)
    first, second = (tg.scaled_dot_product_attention(queries, keys, keys, mask, enable_gqa=True) for mask in masks)
    heads, shared = (first + second).flatten(0, 1), keys.flatten(0, 1)
    return (tg.scaled_dot_product_attention(heads, shared, shared, enable_gqa=True) ** 2).mean()


def examples_as_queries(net):
    return tg.cross_entropy(tg.scaled_dot_product_attention(net.hidden, net.v, net.w[:3, :3], net.target), net.y)


def time_first(net):
    steps = tg.stack([net.logits, net.logits * net.target]).reshape(-1, 3)
    return tg.nll_loss(tg.log_softmax(steps, 1), tg.cat([net.y, net.y]))


def twin_towers(net):
    both = tg.linear(tg.cat([net.x, tg.sin(net.x)]), net.w)
    return tg.l1_loss(both[: net.x.shape[0]], both[net.x.shape[0] :])


def convolution(net):
    images = tg.conv2d(net.hidden.reshape(-1, 1, 2, 3), net.parameter("kernel", 3, 1, 2, 2), padding="same")
    return tg.cross_entropy(tg.max_pool2d(tg.group_norm(images, 1), (2, 3)).flatten(1), net.y)


def volumes(net):
    kernel = net.parameter("kernel", 3, 1, 2, 2, 2)
    features = tg.conv3d(net.hidden.reshape(-1, 1, 2, 1, 3), kernel, net.parameter("bias", 3), padding=1)
    larger = tg.interpolate(tg.max_pool3d(features, 2, 1), scale_factor=2, mode="trilinear")
    return tg.cross_entropy(tg.adaptive_avg_pool3d(larger, 1).flatten(1), net.y)


def many_parts(net):
    table, row = net.parameter("table", 9, 3), tg.clamp(net.y, 0)
    windows = sum(net.hidden[:, first : first + 3] * net.w[first, :3] for first in range(3))
    return tg.cross_entropy(windows * tg.embedding(row, table) + tg.embedding(row + 1, table), net.y)


def orders(net):
    best, places = net.hidden.cumsum(1).topk(3)
    return tg.cross_entropy(net.logits + best + net.hidden.scatter_add(1, places, net.logits).prod(1, True), net.y)


def moved_images(net):
    images = net.x.reshape(-1, 1, 2, 2) * net.v[0, 0]
    grid = tg.affine_grid(net.hidden.reshape(-1, 2, 3), (net.x.shape[0], 1, 1, 3))
    return tg.cross_entropy(tg.grid_sample(images, grid).flatten(1), net.y)


def unaligned_labels(net):
    frames = tg.stack([net.logits, net.logits * net.target, -net.logits]).log_softmax(2)
    return tg.ctc_loss(frames, net.y.unsqueeze(1), tg.full_like(net.y, 3), (net.y > 0).long())


def weight_noise(net):
    return tg.cross_entropy(tg.linear(net.hidden, tg.dropout(net.v, 0.3)), net.y)


def layers(net):
    """In float32. Attention and the LSTM put the batch on the second axis, and fold the heads into it."""
    nn = tg.nn
    modules = nn.TransformerEncoderLayer(4, 2, 8, 0), nn.LSTM(4, 3), nn.InstanceNorm1d(3, track_running_stats=True)
    encoder, lstm, norm = net.tape.add(nn.ModuleList(modules))
    steps = tg.stack([net.x, tg.sin(3 * net.x), net.x**2]).to("float32")
    sequence = lstm(encoder(steps))[0].permute(1, 2, 0)
    return tg.cross_entropy(norm(sequence)[:, :, -1], net.y)


EXACT = {
    **{
        each.__name__: each for each in (labels, squares, class_weights, masked_mean, learned_weights, clipped, by_hand)
    },
    **{each.__name__: each for each in (two_passes_and_optimizers, metrics, attention, time_first, twin_towers)},
    **{each.__name__: each for each in (convolution, volumes, many_parts, weight_noise, two_separate_models)},
    **{each.__name__: each for each in (orders, moved_images, unaligned_labels, masked_attention, examples_as_queries)},
    "clamped": lambda net: net.logits.clamp(-net.v[:, 0].abs(), net.target).clamp(-0.5, 0.5).mean(),
    "summed": lambda net: tg.cross_entropy(net.logits, net.y, reduction="sum"),
    "unreduced": lambda net: tg.cross_entropy(net.logits, net.y, reduction="none"),
    "mean_of_terms": lambda net: tg.cross_entropy(net.logits, net.y, reduction="none").mean(),
    "probabilities": lambda net: tg.cross_entropy(net.logits, tg.softmax(net.target, 1)),
    "binary": lambda net: tg.binary_cross_entropy_with_logits(net.logits, tg.sigmoid(net.target)),
    "regulariser": lambda net: 0.1 * (net.w**2).sum() + labels(net) - abs(net.v).mean() + 0.01 * net.hidden.sum(),
    "over_batch_size": lambda net: (net.logits**2).sum() / (net.x.shape[0] + 1),
    "centred_data": lambda net: tg.cross_entropy(tg.linear(net.x - net.x.mean(0), net.w), net.y),
    "stacked_losses": lambda net: tg.stack([labels(net), squares(net)]).mean(),
    "product_over_batch": lambda net: (net.hidden.T @ net.logits).mean(),
    "no_examples_used": lambda net: (net.w**2).sum(),
}
