"""One piece of work, as a step for each library. Each function imports only its own library."""

import io
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.models import MODELS, loss_of

OPTIMIZERS = {"Adam": {"lr": 1e-4}, "SGD": {"lr": 1e-3, "momentum": 0.9}}


class Work(NamedTuple):
    model: str
    batch: int
    # None for inference.
    optimizer: str | None = None

    def __str__(self):
        return f"{self.model} {'training step' if self.optimizer else 'inference'}, batch {self.batch}"

    def data(self):
        model, rng = MODELS[self.model], np.random.default_rng(0)
        shape = self.batch, *model.shape
        if model.vocabulary:  # By Zipf's law, as in a text: a few tokens are most of it.
            x = (model.vocabulary ** rng.random(shape)).astype(np.int64)
        else:
            x = rng.standard_normal(shape, np.float32)
        return x, rng.integers(model.classes, size=(self.batch, *model.label_shape))


def save_weights(work, folder):
    """Random weights, with running statistics that fit them, so that activations keep an ordinary size."""
    import torch

    torch.manual_seed(0)
    module = MODELS[work.model].build(torch)
    for layer in module.modules():
        layer.momentum = 1.0
    with torch.no_grad():
        module(torch.from_numpy(work._replace(batch=4).data()[0]))
    path = Path(folder, "weights.npz")
    np.savez(path, **module.state_dict())
    return path


def record(work, weights=None):
    """A tape with the one program "step"."""
    import tapegraph as tg

    model, tape = MODELS[work.model], tg.Tape()
    module = tape.add(model.build(tg)).train(work.optimizer is not None)
    with tape.record("step"):
        result = module(tape.input("x", ("batch", *model.shape), "int64" if model.vocabulary else "float32"))
        if work.optimizer:
            result = loss_of(tg.cross_entropy, result, tape.input("y", ("batch", *model.label_shape), "int64"))
            result.backward()
            getattr(tg.optim, work.optimizer)(tape.parameters(), **OPTIMIZERS[work.optimizer]).step()
        tape.output("result", result)
    if weights:
        tape.load_weights(weights)
    return tape


def feed(work):
    return dict(zip("xy" if work.optimizer else "x", work.data(), strict=False))


def tapegraph_step(work, weights, threads, **settings):
    import tapegraph as tg

    session, inputs = tg.Session(record(work, weights), "cpu", threads, **settings), feed(work)
    return lambda: session.run("step", inputs)["result"]


def pytorch_state(weights):
    import torch

    return {name: torch.from_numpy(value) for name, value in np.load(weights).items()}


def pytorch_module(work, weights):
    import torch

    module = MODELS[work.model].build(torch).train(work.optimizer is not None)
    module.load_state_dict(pytorch_state(weights))
    return module


def pytorch_training(work, module, x, y, **settings):
    """The optimizer, and a function that makes one step and leaves the loss on the device."""
    import torch

    settings |= OPTIMIZERS[work.optimizer]
    optimizer = getattr(torch.optim, work.optimizer)(module.parameters(), fused=True, **settings)

    def train():
        optimizer.zero_grad()
        loss = loss_of(torch.nn.functional.cross_entropy, module(x), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return optimizer, train


def pytorch_step(work, weights, threads, channels_last=False, compiled=False, checkpointed=False):
    import torch
    import torch.utils.checkpoint

    torch.set_num_threads(threads)
    module, (x, y) = pytorch_module(work, weights), map(torch.from_numpy, work.data())
    if channels_last:
        layout = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
        module, x = module.to(memory_format=layout), x.contiguous(memory_format=layout)
    for block in (each for each in module if hasattr(each, "body")) if checkpointed else ():
        block.forward = partial(torch.utils.checkpoint.checkpoint, block.forward, use_reentrant=False)
    forward = torch.compile(module) if compiled else module
    if work.optimizer is None:
        return torch.inference_mode()(lambda: forward(x).numpy())
    _, train = pytorch_training(work, forward, x, y)
    return lambda: train().item()


def onnx_session(model, threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def onnx_runtime_step(work, weights, threads):
    import torch

    exported, inputs = io.BytesIO(), feed(work)
    with warnings.catch_warnings(action="ignore"):
        example = (torch.from_numpy(inputs["x"]),)
        torch.onnx.export(pytorch_module(work, weights), example, exported, input_names=["x"], dynamo=False)
    session = onnx_session(exported.getvalue(), threads)
    return lambda: session.run(None, inputs)[0]


def _minilm_path():
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def minilm_tape(tokens):
    import tapegraph as tg

    return tg.from_onnx(
        _minilm_path(), dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), ("batch", tokens))
    )


def minilm_step(library, tokens, threads):
    """The published all-MiniLM-L6-v2 on one sentence."""
    ids = np.random.default_rng(0).integers(1000, 20000, (1, tokens))
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    if library == "PyTorch":
        import torch
        from transformers import AutoModel

        torch.set_num_threads(threads)
        module = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", add_pooling_layer=False)
        tensors = {name: torch.from_numpy(array) for name, array in inputs.items()}
        return torch.inference_mode()(lambda: module(**tensors).last_hidden_state.numpy())
    if library == "ONNX Runtime":
        peer = onnx_session(_minilm_path(), threads)
        return lambda: peer.run(None, inputs)[0]
    import tapegraph as tg

    session = tg.Session(minilm_tape(tokens), "cpu", threads)
    return lambda: session.run("predict", inputs)["last_hidden_state"]
