"""Programs that change persistent tensors, over several runs."""

import numpy as np

import tapegraph as tg
from tests.conformance.case import Run, Scenario


def sgd(w, g, state, step, lr, momentum=0, dampening=0, weight_decay=0, nesterov=False):
    g = g + weight_decay * w
    if momentum:
        state["momentum_buffer"] = g if step == 1 else momentum * state["momentum_buffer"] + (1 - dampening) * g
        g = g + momentum * state["momentum_buffer"] if nesterov else state["momentum_buffer"]
    return w - lr * g


def adam(w, g, state, step, lr, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, amsgrad=False):
    g = g + weight_decay * w
    mean = state["exp_avg"] = betas[0] * state.get("exp_avg", 0) + (1 - betas[0]) * g
    square = state["exp_avg_sq"] = betas[1] * state.get("exp_avg_sq", 0) + (1 - betas[1]) * g**2
    if amsgrad:
        square = state["max_exp_avg_sq"] = np.maximum(state.get("max_exp_avg_sq", 0), square)
    return w - lr * mean / (1 - betas[0] ** step) / (np.sqrt(square / (1 - betas[1] ** step)) + eps)


def adamw(w, g, state, step, lr, weight_decay=1e-2, **settings):
    return adam(w * (1 - lr * weight_decay), g, state, step, lr, **settings)


def rmsprop(w, g, state, step, lr, alpha=0.99, eps=1e-8, weight_decay=0, momentum=0, centered=False):
    g = g + weight_decay * w
    variance = state["square_avg"] = alpha * state.get("square_avg", 0) + (1 - alpha) * g**2
    if centered:
        state["grad_avg"] = alpha * state.get("grad_avg", 0) + (1 - alpha) * g
        variance = variance - state["grad_avg"] ** 2
    g = g / (np.sqrt(variance) + eps)
    if momentum:
        g = state["momentum_buffer"] = momentum * state.get("momentum_buffer", 0) + g
    return w - lr * g


def optimizer_case(kind, update, maximize=False, **settings):
    def make(dtype):
        rng, tape = np.random.default_rng(0), tg.Tape()
        w = rng.standard_normal((3, 7)).astype(dtype)
        parameter = tape.parameter("w", w)
        with tape.record("train"):
            (parameter * tape.input("g", w.shape, dtype)).backward()
            kind([parameter], lr=0.25, maximize=maximize, **settings).step()
        runs, state = [], {}
        for step in (1, 2, 3):
            g = rng.standard_normal(w.shape).astype(dtype)
            w = update(np.float64(w), np.float64(-g if maximize else g), state, step, 0.25, **settings)
            expected = {"w": w, "step": step} | {f"w.{name}": value for name, value in state.items()}
            runs.append(Run("train", {"g": g}, expected))
        return tape, runs

    return Scenario(f"{kind.__name__} {settings} {maximize=}", make)


def cycled_case(kind, update, **settings):
    """A linear cycle of five steps that peaks at the third."""

    def make(dtype):
        rng, tape = np.random.default_rng(0), tg.Tape()
        w = rng.standard_normal((3, 7)).astype(dtype)
        parameter = tape.parameter("w", w)
        optimizer = kind([parameter], **settings)
        cycle = {"base_momentum": 0.5, "max_momentum": 0.9, "div_factor": 5, "final_div_factor": 1}
        scheduler = tg.optim.lr_scheduler.OneCycleLR(
            optimizer, 0.5, 5, pct_start=0.6, anneal_strategy="linear", **cycle
        )
        with tape.record("train"):
            (parameter * tape.input("g", w.shape, dtype)).backward()
            optimizer.step()
            scheduler.step()
        runs, state, maximize = [], {}, settings.get("maximize", False)
        others = {name: value for name, value in settings.items() if name not in ("maximize", "momentum")}
        for step, (lr, momentum) in enumerate([(0.1, 0.9), (0.3, 0.7), (0.5, 0.5), (0.3, 0.7)], 1):
            g = rng.standard_normal(w.shape).astype(dtype)
            cycled = {"betas": (momentum, 0.999)} if issubclass(kind, tg.optim.Adam) else {"momentum": momentum}
            w = update(np.float64(w), np.float64(-g if maximize else g), state, step, lr, **others, **cycled)
            runs.append(Run("train", {"g": g}, {"w": w} | {f"w.{name}": value for name, value in state.items()}))
        return tape, runs

    return Scenario(f"{kind.__name__} in one cycle {settings}", make)


def swap(dtype):
    tape = tg.Tape()
    first, second = np.arange(9, dtype=dtype).reshape(3, 3), -np.ones((3, 3), dtype)
    a, b = tape.state("a", first), tape.state("b", second)
    with tape.record("swap"):
        tape.output("before", a)
        flipped = a.T
        a.copy_(b)
        b.copy_(flipped)
    once = {"before": first, "a": second, "b": first.T}
    return tape, [Run("swap", {}, once), Run("swap", {}, {"before": second, "a": first.T, "b": second})]


def shift_in_place(dtype):
    tape, start = tg.Tape(), np.arange(40, dtype=dtype)
    line = tape.state("line", start)
    with tape.record("shift"):
        line.copy_(line[::-1] + line[0] + line)
    return tape, [Run("shift", {}, {"line": np.full(40, 39.0)})]


def changing_batch(dtype):
    tape, rng = tg.Tape(), np.random.default_rng(0)
    w = tape.parameter("w", np.ones(5, dtype))
    with tape.record("gather"):
        x = tape.input("x", ("batch", 5), dtype)
        ((x * w).sum() / x.shape[0]).backward(accumulate=True)
    with tape.record("apply"):
        tg.optim.SGD([w], lr=1).step()
    batches = [rng.standard_normal((size, 5)).astype(dtype) for size in (4, 1, 19)]
    totals = np.cumsum([np.float64(batch).mean(0) for batch in batches], axis=0)
    runs = [Run("gather", {"x": x}, {"w_grad": total}) for x, total in zip(batches, totals, strict=True)]
    return tape, [*runs, Run("apply", {}, {"w": 1 - totals[-1], "w_grad": np.zeros(5)})]


def clipping(dtype):
    tape, rng = tg.Tape(), np.random.default_rng(0)
    a, b = tape.parameter("a", np.zeros((3, 7), dtype)), tape.parameter("b", np.zeros(7, dtype))
    with tape.record("clip"):
        (a + b).backward(tape.input("g", a.shape, dtype))
        tape.output("norm", tg.clip_grad_norm_([a, b], 2))
        tg.clip_grad_value_(b, 0.25)
    runs = []
    for size in (3, 0.01):
        g = np.float64((size * rng.standard_normal(a.shape)).astype(dtype))
        norm = np.linalg.norm(np.append(g, g.sum(0)))
        clipped = g * min(1, 2 / (norm + 1e-6))
        expected = {"norm": norm, "a_grad": clipped, "b_grad": np.clip(clipped.sum(0), -0.25, 0.25)}
        runs.append(Run("clip", {"g": g}, expected))
    return tape, runs


CASES = [
    optimizer_case(tg.optim.SGD, sgd),
    optimizer_case(tg.optim.SGD, sgd, momentum=0.9, dampening=0.2, weight_decay=0.1),
    optimizer_case(tg.optim.SGD, sgd, momentum=0.8, nesterov=True, maximize=True),
    optimizer_case(tg.optim.Adam, adam),
    optimizer_case(tg.optim.Adam, adam, betas=(0, 0.5), eps=0.01, weight_decay=0.1, amsgrad=True),
    optimizer_case(tg.optim.AdamW, adamw, weight_decay=0.3),
    optimizer_case(tg.optim.RMSprop, rmsprop),
    optimizer_case(tg.optim.RMSprop, rmsprop, alpha=0.9, weight_decay=0.1, momentum=0.5, centered=True),
    cycled_case(tg.optim.SGD, sgd, momentum=0.9, nesterov=True),
    cycled_case(tg.optim.AdamW, adamw, amsgrad=True),
    cycled_case(tg.optim.RMSprop, rmsprop, maximize=True),
    Scenario("copy_ swaps two tensors", swap),
    Scenario("copy_ computes the whole value first", shift_in_place),
    Scenario("gradients accumulate over batches of changing size", changing_batch),
    Scenario("gradients are clipped by norm and by value", clipping),
]
