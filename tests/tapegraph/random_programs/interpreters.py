"""Records a random program on a tape, and runs the same one in PyTorch."""

import operator
import random
from typing import NamedTuple

import numpy as np

import tapegraph as tg
from tests.tapegraph.peer import TorchFunctions
from tests.tapegraph.random_programs.operations import (
    EXACT,
    FINITE_ONLY,
    INF,
    OPERATIONS,
    Operands,
    finite,
    rows_to_copy,
)

INPUTS, STATE = ("x", "y"), "memory"
# The parameters of each optimizer.
GROUPS = {"first": ("u", "v"), "second": ("w",)}
PARAMETERS = tuple(name for names in GROUPS.values() for name in names)
CALLED = "called"


class Statement(NamedTuple):
    """``action`` is an operation, or a method of ``Interpreter``. The operands count back from the latest value."""

    action: str
    operands: tuple
    seed: int


class UnsettledError(Exception):
    """From here on, two right answers may differ."""


class Interpreter:
    """What both libraries do alike. A value is a cube, or the name of a persistent one."""

    def run(self, program, inputs):
        values = [*inputs, STATE, *PARAMETERS]
        for position, (action, operands, seed) in enumerate(self.programs[program]):
            self.line, self.place = f"{position} {action}", (program, position)
            chosen = [values[-1 - back % len(values)] for back in operands]
            cubes = [self.read(each) if isinstance(each, str) else each for each in chosen]
            if action in OPERATIONS:
                values.append(self.operate(action, cubes, seed))
            else:
                values += getattr(self, action)(cubes, seed) or ()
        self.line = "end"
        self.output_gradients(PARAMETERS if program == CALLED else (*PARAMETERS, *INPUTS))
        # The first is an input as it was passed.
        return [self.read(each) if isinstance(each, str) else each for each in (values[0], values[-1])]

    def operate(self, name, cubes, seed):
        operands = Operands(self.m, [finite(self.m, each) for each in cubes] if name in FINITE_ONLY else cubes, seed)
        results = OPERATIONS[name](self.function(name, as_method=operands.pick(False, True)), operands)
        results = list(results) if isinstance(results, tuple | list) else [results]
        # A result that is no output may be fused away.
        if operands.pick(False, True) or name.startswith(("rand", "dropout")):
            for number, result in enumerate(results):
                self.output(f"result {number}", result)
        like = cubes[0]
        parts = [each if each.dtype == like.dtype else each.to(like.dtype) for each in results]
        if [each.shape for each in parts] != [like.shape]:
            line = self.m.cat([*(each.reshape(-1) for each in parts), self.m.ones(1, dtype=like.dtype)])
            parts = [line.repeat(like.numel() // len(line) + 1)[: like.numel()].reshape(like.shape)]
        return parts[0] if name in EXACT and results[-1].dtype == like.dtype else self.snapped(parts[0])

    def snapped(self, x):
        """Finite cells as quarters from -4 to 4, with a slope of 1.

        So rounding errors never add up or decide a later comparison, and zeros and ties are everywhere.
        """
        is_finite = abs(x) < INF
        kept = self.m.where(is_finite, x, 0.0)
        quarters = self.whole(kept.detach().clamp(-4, 4) * 4 + 16.43).to(x.dtype) / 4 - 4
        return self.m.where(is_finite, quarters + (kept - kept.detach()), x)

    def whole(self, x):
        return x.long()

    def overwrite(self, cubes, seed):
        self.write((STATE, STATE, *PARAMETERS)[seed % 5], cubes[0])

    def overwrite_rows(self, cubes, seed):
        operands = Operands(self.m, cubes, seed)
        self.write_rows(operands.axis, *rows_to_copy(operands))

    def backward(self, cubes, seed):
        root = (cubes[0] * finite(self.m, cubes[1]).detach()).sum() if seed % 3 else cubes[0].sum()
        # Or most programs would leave their optimizers nothing to do.
        for name in random.Random(seed).sample(PARAMETERS, seed % 4):
            root = root + finite(self.m, self.read(name)).mean()
        if root.requires_grad:
            self.differentiate(root)

    def step(self, cubes, seed):
        group = list(GROUPS)[seed % 2]
        self.output_gradients(GROUPS[group])
        if any(self.gradient(name) is not None for name in GROUPS[group]):
            self.update(group, (None, None, "clip_grad_norm_", "clip_grad_value_")[seed // 2 % 4])
            for name in GROUPS[group]:
                self.output(name, self.read(name))
                self.write(name, self.snapped(self.read(name)))

    def output_gradients(self, names):
        for name in names:
            if (gradient := self.gradient(name)) is not None:
                self.output(f"gradient of {name}", gradient)


class Recording(Interpreter):
    m = tg

    def __init__(self, programs, start, optimizers):
        self.programs, self.tape, self.refused = programs, tg.Tape(), set()
        self.tape.state(STATE, start[STATE])
        for name in PARAMETERS:
            self.tape.parameter(name, start[name])
        self.optimizers = {
            group: getattr(tg.optim, kind)(map(self.read, GROUPS[group]), **settings, name=group)
            for group, (kind, settings) in optimizers.items()
        }
        for program in programs:
            with self.tape.record(program):
                self.inputs = {
                    name: self.tape.input(name, start[STATE].shape, start[STATE].dtype, True) for name in INPUTS
                }
                for number, result in enumerate(self.run(program, self.inputs.values())):
                    self.output(str(number), result)

    def function(self, name, as_method):
        if name == "T":
            return operator.attrgetter(name)
        return getattr(tg.Tensor if name not in tg.__all__ or (as_method and hasattr(tg.Tensor, name)) else tg, name)

    def output(self, name, value):
        self.tape.output(f"{self.line}: {name}", value)

    def read(self, name):
        return self.tape.tensor(name)

    def write(self, name, value):
        self.read(name).copy_(value)

    def write_rows(self, *arguments):
        self.read(STATE).index_copy_(*arguments)

    def gradient(self, name):
        return (self.inputs[name] if name in INPUTS else self.read(name)).grad

    def differentiate(self, root):
        try:
            root.backward()
        except tg.TapeError as error:
            if "has since been overwritten" not in str(error):
                raise
            self.refused.add(self.place)

    def update(self, group, clipping):
        if clipping:
            getattr(tg, clipping)(map(self.read, GROUPS[group]), 1.5)
        self.optimizers[group].step()

    def zero_grad(self, cubes, seed):
        self.optimizers[list(GROUPS)[seed % 2]].zero_grad()

    def call(self, cubes, seed):
        results = self.tape.call(CALLED, dict(zip(INPUTS, cubes, strict=False)))
        for name, result in results.items():
            self.output(name, result)
        # Gradients that have been read are added to, and never replaced.
        self.output_gradients(PARAMETERS)
        return [results["end: 0"], results["end: 1"]]


class Frame:
    """A program's own gradients, and by name the nodes of PyTorch's graph that they are taken at."""

    def __init__(self, nodes, prefix=""):
        self.nodes, self.prefix, self.gradients = nodes, prefix, {}


class Oracle(Interpreter):
    """PyTorch in float64. Its tensors are never overwritten, so they have the values of their lines."""

    def __init__(self, torch, programs, start, optimizers, refused, margin):
        self.torch, self.m = torch, TorchFunctions(torch)
        self.programs, self.refused, self.margin = programs, refused, margin
        self.values = {name: torch.tensor(np.float64(value)) for name, value in start.items()}
        self.optimizers = {
            group: getattr(torch.optim, kind)([self.values[name] for name in GROUPS[group]], **settings)
            for group, (kind, settings) in optimizers.items()
        }

    def results(self, program, inputs, drawn):
        """The outputs, and whether those are all. Random numbers are taken from the outputs ``drawn``."""
        self.outputs, self.drawn = {}, drawn
        leaves = {name: self.values[name].clone() for name in PARAMETERS}
        leaves |= {name: self.torch.tensor(np.float64(value)) for name, value in inputs.items()}
        self.frames = [Frame({name: [leaf.requires_grad_()] for name, leaf in leaves.items()})]
        try:
            for number, result in enumerate(self.run(program, [leaves[name] for name in INPUTS])):
                self.output(str(number), result)
        except UnsettledError:
            return self.outputs, False
        return self.outputs, True

    def function(self, name, as_method):
        def drawn():
            return self.torch.tensor(np.float64(self.drawn[f"{self.frames[-1].prefix}{self.line}: result 0"]))

        functional = self.torch.nn.functional
        if name.startswith("rand"):
            return lambda *_, **__: drawn()
        if name.startswith("dropout"):
            return lambda x, p: x * (drawn() != 0) / (1 - p)
        special = {
            "T": operator.attrgetter("T"),
            "conv2d_multi_channel": lambda x, weight, bias, *_: functional.conv2d(x, weight, bias),
            # PyTorch rounds the slope to float32.
            "hardsigmoid": lambda x: functional.relu6(x + 3) / 6,
        }
        return special.get(name) or getattr(self.m if name in tg.__all__ else self.torch.Tensor, name)

    def whole(self, x):
        if (abs(x - x.round()) < self.margin).any():
            raise UnsettledError
        return x.long()

    def output(self, name, value):
        self.outputs[f"{self.frames[-1].prefix}{self.line}: {name}"] = value.detach().numpy().copy()

    def read(self, name):
        return self.values[name].clone() if name == STATE else self.frames[-1].nodes[name][-1]

    def write(self, name, value):
        node = self.values[name].copy_(value.detach()).clone().requires_grad_()
        for frame in self.frames if name != STATE else ():
            frame.nodes[name].append(node := node.clone())

    def write_rows(self, *arguments):
        self.write(STATE, self.read(STATE).index_copy(*arguments))

    def gradient(self, name):
        return self.frames[-1].gradients.get(name)

    def differentiate(self, root):
        if self.place not in self.refused:
            self.add_gradients([root], [None])

    def add_gradients(self, roots, seeds):
        frame = self.frames[-1]
        names, nodes = zip(*((name, node) for name, nodes in frame.nodes.items() for node in nodes), strict=True)
        found = self.torch.autograd.grad(roots, nodes, seeds, retain_graph=True, allow_unused=True)
        for name, gradient in zip(names, found, strict=True):
            if gradient is not None:
                frame.gradients[name] = frame.gradients.get(name, 0) + gradient

    def update(self, group, clipping):
        parameters = [self.values[name] for name in GROUPS[group]]
        for name, parameter in zip(GROUPS[group], parameters, strict=True):
            parameter.grad = self.frames[-1].gradients.pop(name, None)
            if parameter.grad is not None and not (abs(parameter.grad) < 1 / self.margin**0.5).all():
                raise UnsettledError
        if clipping:
            getattr(self.torch.nn.utils, clipping)(parameters, 1.5)
        self.optimizers[group].step()
        for name in GROUPS[group]:
            self.write(name, self.values[name])

    def zero_grad(self, cubes, seed):
        for name in GROUPS[list(GROUPS)[seed % 2]]:
            self.frames[-1].gradients.pop(name, None)

    def call(self, cubes, seed):
        passed = dict(zip(INPUTS, cubes, strict=False)) | {name: self.read(name) for name in PARAMETERS}
        nodes = {name: [value.clone().requires_grad_()] for name, value in passed.items()}
        line = self.line
        self.frames.append(frame := Frame(nodes, f"{line}: "))
        results = self.run(CALLED, [nodes[name][0] for name in INPUTS])
        for number, result in enumerate(results):
            self.output(str(number), result)
        self.frames.pop()
        if left := [name for name in frame.gradients if passed[name].requires_grad]:
            self.add_gradients([passed[name] for name in left], [frame.gradients[name] for name in left])
        self.line = line
        self.output_gradients(PARAMETERS)
        return results
