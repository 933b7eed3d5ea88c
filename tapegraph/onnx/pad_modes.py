"""ONNX's names for the ways to pad, which import and export share."""

from tapegraph.opcodes.native.padding import PadMode

PAD_MODES = {
    "constant": PadMode.CONSTANT,
    "reflect": PadMode.REFLECT,
    "edge": PadMode.REPLICATE,
    "wrap": PadMode.CIRCULAR,
}
