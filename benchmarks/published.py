"""Models as timm and transformers define them, with random weights, as a step for each library."""

import os
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.contenders import OPTIMIZERS, Work, onnx_session, pytorch_training
from benchmarks.models import loss_of

# The tokens of a text, and the words to draw them from. Any other name is one of timm's.
TEXTS = {"DistilBERT": (128, 30_522), "GPT-2": (512, 2048)}


class Published(NamedTuple):
    model: str
    batch: int
    # None for inference.
    optimizer: str | None = None
    precision: str = "float32"

    def __str__(self):
        return f"{Work(*self[:3])}{'' if self.precision == 'float32' else ', ' + self.precision}"

    def data(self):
        rng = np.random.default_rng(0)
        if self.model in TEXTS:
            tokens, words = TEXTS[self.model]
            return tuple(rng.integers(words, size=(2, self.batch, tokens)))
        return rng.standard_normal((self.batch, 3, 224, 224), np.float32), rng.integers(1000, size=self.batch)

    def feed(self):
        return dict(zip("xy" if self.optimizer else "x", self.data(), strict=False))


def _language_model(name):
    import torch
    import transformers

    class FirstOutput(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, x):
            return self.model(x)[0]

    if name == "DistilBERT":
        return FirstOutput(transformers.DistilBertModel(transformers.DistilBertConfig()))
    # Without dropout, so that the libraries' losses can be compared.
    rates = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    sizes = {"vocab_size": 2048, "n_positions": 512, "n_embd": 256, "n_layer": 4, "n_head": 4}
    config = transformers.GPT2Config(**sizes, **rates, use_cache=False, bos_token_id=0, eos_token_id=0)
    return FirstOutput(transformers.GPT2LMHeadModel(config))


def module_of(work):
    """The same in every process. Running statistics fit the weights, so that activations keep an ordinary size."""
    import torch

    torch.manual_seed(0)
    if work.model in TEXTS:
        return _language_model(work.model).train(work.optimizer is not None)
    import timm

    module = timm.create_model(work.model)
    for layer in module.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            layer.weight.data.clamp_(min=0.1)  # A weight of 0, as timm gives a residual branch, would hide its errors.
    with torch.no_grad():
        module(torch.from_numpy(work._replace(batch=4).data()[0]))
    return module.train(work.optimizer is not None)


def record(work):
    """A tape with the program "step"."""
    import torch

    import tapegraph as tg

    x, y = work.data()
    tape = tg.from_torch(module_of(work), {"x": torch.from_numpy(x)})
    with tape.record("step"):
        given = {"x": tape.input("x", ("batch", *x.shape[1:]), x.dtype)}
        result = tape.call("forward" if work.optimizer else "predict", given)["output"]
        if work.optimizer:
            result = loss_of(tg.cross_entropy, result, tape.input("y", ("batch", *y.shape[1:]), y.dtype))
            result.backward()
            getattr(tg.optim, work.optimizer)(tape.parameters(), **OPTIMIZERS[work.optimizer]).step()
        tape.output("result", result)
    return tape


def tapegraph_step(path, work, threads):
    import tapegraph as tg

    session, inputs = tg.Session(tg.load(path), "cpu", threads, precision=work.precision), work.feed()
    return lambda: session.run("step", inputs)["result"]


def pytorch_step(work, threads, compiled=False):
    """In bfloat16, inference converts the whole model, which is fastest, and training uses autocast."""
    import torch

    torch.set_num_threads(threads)
    module, (x, y), rounds = module_of(work), map(torch.from_numpy, work.data()), work.precision == "bfloat16"
    if x.ndim == 4:
        module, x = module.to(memory_format=torch.channels_last), x.contiguous(memory_format=torch.channels_last)
    if work.optimizer:
        module.forward = torch.autocast("cpu", enabled=rounds)(partial(_widened, module.forward))
        _, train = pytorch_training(work, torch.compile(module) if compiled else module, x, y)
        return lambda: train().item()
    if rounds:
        module, x = module.bfloat16(), x.bfloat16() if x.is_floating_point() else x
    # Freezing lets the compiler fold the norms into the weights, and pack those.
    forward = torch.compile(module, options={"freezing": True}) if compiled else module
    return torch.no_grad()(lambda: forward(x).float().numpy())


def _widened(forward, x):
    return forward(x).float()


def onnx_runtime_step(path, work, threads):
    session, inputs = onnx_session(path, threads), work.feed()
    return lambda: session.run(None, inputs)[0]


def openvino_step(path, work, threads):
    os.environ["CI"] = "true"  # OpenVINO then sends no usage statistics.
    import openvino

    precision = "bf16" if work.precision == "bfloat16" else "f32"
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": precision}
    request, inputs = openvino.Core().compile_model(path, "CPU", settings).create_infer_request(), work.feed()
    return lambda: request.infer(inputs, share_inputs=True, share_outputs=True)[0]


def field(work, folder, threads):
    """The tape, and each library's step."""
    import torch

    tape, tape_path, onnx_path = record(work), Path(folder, "model.tape"), Path(folder, "model.onnx")
    tape.save(tape_path)
    steps = {
        "tapegraph": partial(tapegraph_step, tape_path),
        "PyTorch": pytorch_step,
        "`torch.compile`": partial(pytorch_step, compiled=True),
    }
    if work.optimizer is None:
        with warnings.catch_warnings(action="ignore"):
            example = (torch.from_numpy(work.data()[0]),)
            torch.onnx.export(module_of(work), example, onnx_path, input_names=["x"], verbose=False)
        steps["OpenVINO"] = partial(openvino_step, onnx_path)
        if work.precision == "float32":
            steps["ONNX Runtime"] = partial(onnx_runtime_step, onnx_path)
    return tape, {name: partial(step, work, threads) for name, step in steps.items()}
