"""PyTorch's side of a race. All but ``_captured`` runs on the CPU too, where the tests run it."""

import gc

import torch

from benchmarks import contenders

WARM_UP_STEPS = 3
# Every contender uploads a smaller batch on each step. A larger one is on the GPU already, as a loader would have it.
RESIDENT_BYTES = 2**20


def configure(allow_tf32):
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allow_tf32
    torch.backends.cudnn.benchmark = True


def place(inputs, device):
    """The batch as PyTorch takes it on each step, and as tapegraph does."""
    tensors = {name: torch.from_numpy(array) for name, array in inputs.items()}
    if inputs["x"].nbytes > RESIDENT_BYTES:
        resident = {name: tensor.to(device) for name, tensor in tensors.items()}
        return resident, resident
    return {name: each.pin_memory() if device == "cuda" else each for name, each in tensors.items()}, inputs


def steps(work, weights, batch, device, peer, precision="float32"):
    """For the peer "eager" or "graphs", a step in each layout that suits the model."""
    layouts = {peer: torch.contiguous_format}
    if batch["x"].ndim == 4:
        layouts[f"{peer}, channels-last"] = torch.channels_last
    graphed = peer == "graphs"
    return {name: _step(work, weights, batch, device, layout, graphed, precision) for name, layout in layouts.items()}


def _step(work, weights, batch, device, layout, graphed, precision):
    module = contenders.pytorch_module(work, weights).to(device, memory_format=layout)
    if precision == "bfloat16":
        # Autocast's cache of rounded weights does not suit a capture. The loss is taken in float32, as ours is.
        forward = torch.autocast(device, torch.bfloat16, cache_enabled=False)(module.forward)
        module.forward = lambda x: forward(x).float()
    x, y = batch["x"].to(device).clone(memory_format=layout), batch["y"].to(device).clone()
    # Fused SGD needs no such setting: it counts no steps.
    settings = {"capturable": graphed} if work.optimizer == "Adam" else {}
    optimizer, train = contenders.pytorch_training(work, module, x, y, **settings)
    if graphed:
        stream = _warm_up(train, device)
        train = _captured(train, stream) if device == "cuda" else train
        _reset(module, optimizer, weights)

    def step():
        x.copy_(batch["x"], non_blocking=True)
        y.copy_(batch["y"], non_blocking=True)
        return train().item()

    return step


def _warm_up(train, device):
    """A capture can neither tune cuDNN nor create the optimizer's state, and it cannot use the default stream."""
    streams = torch.get_device_module(device)
    side = streams.Stream()
    side.wait_stream(streams.current_stream())
    with streams.stream(side):
        for _ in range(WARM_UP_STEPS):
            train()
    streams.current_stream().wait_stream(side)
    gc.collect()  # Collecting an earlier race's graph during the capture would spoil it.
    return side


def _captured(train, stream):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        loss = train()

    # The graph holds only addresses. Without ``train``, the weights and the optimizer's state would be freed.
    def replay(_alive=train):
        graph.replay()
        return loss

    return replay


def _reset(module, optimizer, weights):
    """Undoes the warm-up, so that all start alike. It works in place, as a graph has the addresses."""
    module.load_state_dict(contenders.pytorch_state(weights))
    for state in optimizer.state.values():
        for value in state.values():
            value.zero_()
