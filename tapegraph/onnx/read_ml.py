"""The operators of the domain ai.onnx.ml that scikit-learn's networks are exported with."""

import numpy as np

from tapegraph.importing.values import StaticValue
from tapegraph.onnx.node import Node, Results, reads
from tapegraph.opcodes.dtypes import FLOAT32, FLOATS
from tapegraph.opcodes.native.lookups import IndexSelect
from tapegraph.opcodes.rules import require_rank, require_shape
from tapegraph.tensor import emitted


@reads("ai.onnx.ml.ArrayFeatureExtractor")
def extract_features(node: Node) -> Results:
    x = node.tensor()
    rows = x.unsqueeze(0) if x.ndim == 1 else x
    return emitted(IndexSelect, x=rows, index=node.tensor(1).flatten(), axis=rows.ndim - 1)


@reads("ai.onnx.ml.Scaler")
def scale_features(node: Node) -> Results:
    x = node.tensor()
    dtype = x.dtype if x.dtype in FLOATS else FLOAT32
    offset, scale = (
        node.constants.tensor(
            StaticValue(np.array(node[name] or [default], dtype), dtype, f"{node.step.outputs[0]}.{name}")
        )
        for name, default in (("offset", 0), ("scale", 1))
    )
    y = (x - offset) * scale
    return y if dtype == FLOAT32 else y.to(FLOAT32)


@reads("ai.onnx.ml.ZipMap", folds=False)
def label_columns(node: Node) -> Results:
    """A tape has no maps, so the values stay a tensor, in the order of the labels."""
    x, labels = node.tensor(), node["classlabels_int64s"] or node["classlabels_strings"] or ()
    require_rank("the input", x._ref, 1, 2)
    require_shape("the input", x._ref, (*x.shape[:-1], len(labels)))
    return x
