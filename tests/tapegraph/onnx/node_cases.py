"""ONNX's own node tests, which the onnx package generates."""

import warnings
from functools import cache

import numpy as np
import onnx
from onnx.backend.test.case import node as generators

import tapegraph as tg
from tapegraph.onnx import translation  # noqa: F401  Importing it registers the operators.
from tapegraph.onnx.importer import from_onnx
from tapegraph.onnx.narrow_types import QUANTIZING
from tapegraph.onnx.node import OPERATORS
from tapegraph.opcodes.dtypes import DTYPES

# The inputs that give a shape or a mode, by their names in the standard.
SETTINGS = {
    *("K", "axes", "axis", "block_shape", "delta", "depth", "ends", "image_shape", "k", "limit", "output_shape"),
    *("pads", "ratio", "repeats", "roi", "scales", "shape", "size", "sizes", "split", "start", "starts", "steps"),
    "training_mode",
}


NARROW = tuple(map(np.dtype, ("int8", "uint8", "int16", "uint16")))
QUANTIZED = {*QUANTIZING, "ConvInteger", "DequantizeLinear", "MatMulInteger"}


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def has_our_types(case):
    """The operators of quantized models may also have integers of 8 and 16 bits."""
    quantized = NARROW if operator_of(case) in QUANTIZED else ()
    values = [as_array(value) for values in case.data_sets[0] for value in values]
    return all(isinstance(value, np.ndarray | np.generic) and value.dtype in (*DTYPES, *quantized) for value in values)


@cache
def node_cases():
    """Those of one supported operator, in the types that tapes have."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The generators of other operators overflow on purpose.
        cases = generators.collect_testcases(None)
    single = [case for case in cases if len(case.model.graph.node) == 1 and "_expanded" not in case.name]
    return {case.name: case for case in single if operator_of(case) in OPERATORS and has_our_types(case)}


def operator_of(case):
    node = case.model.graph.node[0]
    return f"{node.domain}.{node.op_type}".lstrip(".")


def with_constant_settings(case):
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    feeds = {value.name: as_array(array) for value, array in zip(model.graph.input, case.data_sets[0][0], strict=True)}
    (node,) = model.graph.node
    for formal, name in zip(onnx.defs.get_schema(node.op_type, domain=node.domain).inputs, node.input, strict=False):
        if name in feeds and (formal.name in SETTINGS or node.op_type == "ConstantOfShape"):
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(feeds.pop(name)), name))
    return model, feeds


def outcome(case, device):
    """``"right"``, or why the case was refused. A wrong result fails."""
    model, feeds = with_constant_settings(case)
    try:
        tape = from_onnx(model)
    except tg.TapeError as error:
        return str(error)
    with tg.Session(tape, device) as session:
        results = session.run("predict", feeds)
    for output, expected in zip(model.graph.output, map(as_array, case.data_sets[0][1]), strict=True):
        actual, expected = results[output.name], np.int32(expected) if expected.dtype in NARROW else expected
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), case.name
        np.testing.assert_allclose(actual, expected, rtol=case.rtol, atol=case.atol, err_msg=case.name)
    return "right"
