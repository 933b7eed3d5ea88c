"""A stand-in for libcudnn's backend API, which convolves with NumPy on the stand-in driver's streams.

Its numbers and rules are those of cudnn_graph.h.
"""

# ruff: noqa: N802 - the methods have the C functions' names.

import ctypes
import json
from ctypes import c_char, c_float, c_int, c_int64, c_uint64
from itertools import count
from typing import NamedTuple

import numpy as np

from tests.emulated.exports import RefusedError, put
from tests.emulated.state import require

NOT_INITIALIZED, BAD_PARAM, NOT_SUPPORTED, INTERNAL_ERROR, EXECUTION_FAILED = 1001, 2000, 3000, 4000, 5000
CONVOLUTION, ENGINE, CONFIGURATION, HEURISTICS, PLAN, GRAPH, VARIANT_PACK, TENSOR, DEVICE = (
    1,
    2,
    3,
    4,
    5,
    15,
    16,
    17,
    38,
)
TENSOR_CORE, DOWN_CONVERTS, REDUCED_PRECISION, FFT, NONDETERMINISTIC, WINOGRAD, STRICT_NAN = 0, 1, 2, 3, 4, 5, 9
_DESCRIPTOR = 15
# By cudnnBackendAttributeType_t.
_ELEMENTS = {0: c_uint64, 1: c_int, 3: c_int64, 4: c_float, 6: c_uint64, 7: c_int, 8: c_int, 11: c_int, 15: c_uint64}
_ELEMENTS[24] = c_char
# By an operation's descriptor type: what it computes, and its attributes for alpha, beta, the convolution, x, w and y.
_OPERATIONS = {
    10: ("y", 700, 701, 702, 704, 703, 705),
    12: ("x", 706, 707, 708, 710, 709, 711),
    11: ("w", 712, 713, 714, 716, 715, 717),
}


class Engine(NamedTuple):
    """``error`` is added to its results. With ``rounds`` it takes its operands as TF32, whatever its notes say."""

    notes: tuple = ()
    workspace: int = 1000
    status: int = 0
    error: float = 0
    rounds: bool = False


class Handle:
    stream = None


class Descriptor(dict):
    """Its elements by attribute."""

    def __init__(self, kind):
        self.kind, self.finalized, self.alive = kind, False, True

    def one(self, attribute):
        require(len(self.get(attribute, ())) == 1, BAD_PARAM, f"attribute {attribute} needs one element")
        return self[attribute][0]


class Cudnn:
    """A test may set ``engines`` (the heuristics' order) and ``failing`` (statuses by function).

    ``ran`` has the result's role and the engine of each convolution that has run.
    """

    def __init__(self, driver):
        self._driver, self._addresses, self._last_error = driver, count(0x1000), b""
        self.engines, self.failing, self.ran, self.descriptors = [Engine()], {}, [], {}

    def invoke(self, method, arguments):
        name = method.__name__
        try:
            require(name not in self.failing, self.failing.get(name), "the test asked for it")
            require(self._driver.contexts, NOT_INITIALIZED, "this thread has no context")
            method(*arguments)
        except Exception as error:  # An exception cannot cross the C frames.
            status, reason = error.args if isinstance(error, RefusedError) else (INTERNAL_ERROR, repr(error))
            self._driver.last_error, self._last_error = f"{name}: {reason}", reason.encode()
            return status
        return 0

    def cudnnGetLastErrorString(self, out, room):
        text = self._last_error[: room - 1] + b"\0"
        ctypes.memmove(out, text, len(text))

    def cudnnCreate(self, out):
        self._driver.create(out, Handle())

    def cudnnSetStream(self, handle, stream):
        self._driver.find(handle, Handle).stream = self._driver.stream(stream)

    def cudnnBackendCreateDescriptor(self, kind: c_int, out):
        self.descriptors[address := next(self._addresses)] = Descriptor(kind)
        put(out, address)

    def cudnnBackendDestroyDescriptor(self, address):
        self.descriptors.pop(address).alive = False

    def cudnnBackendSetAttribute(self, address, attribute: c_int, kind: c_int, length: c_int64, elements):
        descriptor, values = self.descriptors[address], (_ELEMENTS[kind] * length).from_address(elements)[:]
        require(not descriptor.finalized, NOT_INITIALIZED, "the descriptor is finalized")
        descriptor[attribute] = list(map(self._finalized, values)) if kind == _DESCRIPTOR else values

    def cudnnBackendGetAttribute(self, address, attribute: c_int, kind: c_int, room: c_int64, length, elements):
        values, out = self._finalized(address)[attribute][:room], (_ELEMENTS[kind] * room).from_address(elements)
        put(length, len(values), c_int64)
        if kind != _DESCRIPTOR:
            out[: len(values)] = values
            return
        for target, value in zip(map(self.descriptors.get, out), values, strict=False):
            require(target.kind == value.kind, BAD_PARAM, "a descriptor of another type")
            target.update(value)
            target.finalized = True

    def cudnnBackendFinalize(self, address):
        descriptor = self.descriptors[address]
        if descriptor.kind in _OPERATIONS:
            _check_operation(descriptor)
        elif descriptor.kind == GRAPH:
            self._driver.find(descriptor.one(800), Handle)
        elif descriptor.kind == HEURISTICS:
            require(descriptor.one(200) == 3, NOT_SUPPORTED, "only mode A is emulated")
            descriptor[202] = [_configuration(engine, descriptor.one(201)) for engine in self.engines]
        elif descriptor.kind == PLAN:
            self._driver.find(descriptor.one(400), Handle)
            engine = descriptor.one(401).one(300)["engine"]
            require(not engine.status, engine.status, "the engine refuses the problem")
            descriptor[402], descriptor["is warm"] = [engine.workspace], False
        elif descriptor.kind == DEVICE:
            self._driver.find(descriptor.one(2701), Handle)
            descriptor[2702] = json.dumps({"deviceName": self._driver.gpu(self._driver.ordinal).name}).encode() + b"\0"
        descriptor.finalized = True

    def cudnnBackendExecute(self, handle, plan_address, pack_address):
        stream, plan = self._driver.find(handle, Handle).stream, self._finalized(plan_address, PLAN)
        pack, chosen = self._finalized(pack_address, VARIANT_PACK), plan.one(401).one(300)
        require(stream, NOT_SUPPORTED, "a graph needs its own stream")
        require(not stream.invalidated, EXECUTION_FAILED, "the capture is invalid")
        if not plan["is warm"]:
            stream.refuse_capture("setting an engine up")
            plan["is warm"] = True
        engine, operation = chosen["engine"], chosen.one(1300).one(801)
        result, alpha, beta, convolution, *roles = _OPERATIONS[operation.kind]
        pointers = dict(zip(pack[1000], pack[1001], strict=True))
        tensors = [operation.one(role) for role in roles]
        arrays = {name: self._array(each, pointers[each.one(906)]) for name, each in zip("xwy", tensors, strict=True)}
        require(pack.one(1003) % 256 == 0, BAD_PARAM, "a misaligned workspace")
        workspace = self._memory(pack.one(1003), engine.workspace)

        def convolve():
            require(plan.alive, EXECUTION_FAILED, "the plan that owns the kernel was destroyed")
            self.ran.append((result, engine))
            workspace[:] = 0xFF
            operands = {name: _as_tf32(each) if engine.rounds else each for name, each in arrays.items()}
            with np.errstate(all="ignore"):
                total = operation.one(alpha) * _convolve(result, operation.one(convolution), **operands) + engine.error
                arrays[result][...] = total + (operation.one(beta) and operation.one(beta) * arrays[result])

        stream.put(convolve)

    def _finalized(self, address, kind=None):
        descriptor = self.descriptors[address]
        require(descriptor.finalized and kind in (None, descriptor.kind), BAD_PARAM, "not finalized, or another type")
        return descriptor

    def _memory(self, address, nbytes):
        self._driver.require_device(address, nbytes)
        return np.frombuffer((c_char * nbytes).from_address(address), np.uint8)

    def _array(self, tensor, address):
        require(address % tensor.one(900) == 0, BAD_PARAM, "a misaligned tensor")
        shape, strides = tensor[902], [4 * stride for stride in tensor[903]]
        nbytes = 4 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        return np.ndarray(shape, np.float32, self._memory(address, nbytes), 0, strides)


def _configuration(engine, graph):
    chosen, configuration = Descriptor(ENGINE), Descriptor(CONFIGURATION)
    chosen.update({1300: [graph], 1303: list(engine.notes), "engine": engine})
    configuration[300] = [chosen]
    return configuration


def _check_operation(operation):
    settings, *tensors = map(operation.one, _OPERATIONS[operation.kind][3:])
    require(settings.one(100) == 0 and settings.one(101) == 1, NOT_SUPPORTED, "only float32 cross-correlation")
    require(all(each.one(901) == 0 and min(each[902] + each[903]) > 0 for each in tensors), BAD_PARAM, "a bad tensor")
    require(len({each.one(906) for each in tensors}) == 3, BAD_PARAM, "equal ids")
    require(min(settings[104] + settings[105]) >= 0, BAD_PARAM, "negative padding")
    x, w, y = (each[902] for each in tensors)
    axes = zip(x[2:], w[2:], settings[102], settings[103], settings[104], settings[105], strict=True)
    windows = [(size + pre + post - gap * (taps - 1) - 1) // step + 1 for size, taps, gap, step, post, pre in axes]
    require(y == [x[0], w[0], *windows] and len(windows) == settings.one(106), BAD_PARAM, f"y is {y}")
    require(x[1] % w[1] == 0 and w[0] % (x[1] // w[1]) == 0, BAD_PARAM, "the channels make no groups")


def _as_tf32(array):
    return (array.view(np.uint32) & 0xFFFFE000).view(np.float32)


def _convolve(result, settings, x, w, y):
    """Tap by tap, on arrays whose first two axes are (batch, group), or (group, filter) for the weights."""
    groups, dilation, stride, pre = x.shape[1] // w.shape[1], settings[102], settings[103], settings[105]
    shape = {"x": x, "w": w, "y": y}[result].shape
    padded = np.pad(x, [(0, 0), (0, 0), *zip(pre, settings[104], strict=True)])
    images = padded.reshape(len(x), groups, -1, *padded.shape[2:])
    weights, answers = w.reshape(groups, -1, *w.shape[1:]), y.reshape(len(y), groups, len(w) // groups, -1)
    total = np.zeros({"x": images, "w": weights, "y": answers}[result].shape, np.float32)
    for tap in np.ndindex(w.shape[2:]):
        axes = zip(tap, dilation, stride, y.shape[2:], strict=True)
        cells = (..., *(slice(at * gap, at * gap + (windows - 1) * step + 1, step) for at, gap, step, windows in axes))
        patch, matrix = images[cells].reshape(*images.shape[:3], -1), weights[..., *tap]
        if result == "y":
            total += matrix.copy() @ patch
        elif result == "w":
            total[..., *tap] = (answers @ patch.mT).sum(0)
        else:
            total[cells] += (matrix.mT.copy() @ answers).reshape(total[cells].shape)
    if result == "x":
        total = total[..., *(slice(first, first + size) for first, size in zip(pre, x.shape[2:], strict=True))]
    return total.reshape(shape)
