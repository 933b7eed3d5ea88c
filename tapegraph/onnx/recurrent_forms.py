"""How ONNX's recurrent operators differ from the opcodes of the same names."""

from tapegraph.opcodes.native.recurrent import Gru, Lstm, RecurrentForward, Rnn

OPCODES: dict[str, type[RecurrentForward]] = {kind.name: kind for kind in (Rnn, Gru, Lstm)}
# For each of ONNX's gates, and each of its peepholes, its position among the opcode's.
GATE_ORDER = {"RNN": (0,), "GRU": (1, 0, 2), "LSTM": (0, 3, 1, 2)}
PEEPHOLE_ORDER = (0, 2, 1)
