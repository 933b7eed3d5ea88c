"""Tells a model's weights from its other constants, by how the graph uses them."""

from tapegraph.onnx.graph import Graph, Step

_NORMS = {
    "BatchNormalization",
    "GroupNormalization",
    "InstanceNormalization",
    "LayerNormalization",
    "RMSNormalization",
}
# The positions of the inputs that are weights if they are constant.
_WEIGHT_INPUTS = {
    "Conv": (1, 2),
    "ConvTranspose": (1, 2),
    "Einsum": (0, 1),
    "Gemm": (0, 1, 2),
    "MatMul": (0, 1),
    "PRelu": (1,),
    "Gather": (0,),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), (1, 2, 3, 7)),
    **dict.fromkeys(_NORMS, (1, 2)),
}
# These only rearrange their first input, which so stays one parameter however many forms it is used in.
_VIEWS = {"Expand", "Flatten", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"}


def find_weights(graph: Graph) -> set[str]:
    """The names of the constants that become parameters, if they are floats."""
    if graph.parameters is not None:
        return graph.parameters
    search = _Search(graph)
    for step in graph.steps:
        search.visit(step)
    said = {name: trainable for name, trainable in graph.trainable.items() if name in graph.initializers}
    return {name for name in (*search.weights, *said) if said.get(name, True)}


class _Search:
    def __init__(self, graph: Graph) -> None:
        self.weights: set[str] = set()
        self._graph, self._producers = graph, graph.producers
        self._constants = set(graph.initializers)
        # For each view, what it is a view of.
        self._sources: dict[str, str] = {}
        # A bias may be added to the first kind of result, and a scale may multiply the second.
        self._unbiased: set[str] = set()
        self._unscaled: set[str] = set()
        self._deviations: set[str] = set()
        # Flax and Keras multiply the scale into the inverse deviation, before that multiplies anything else.
        self._gains: set[str] = set()
        self._gained: set[str] = set()

    def visit(self, step: Step) -> None:
        inputs = [self._sources.get(name, name) for name in step.inputs]
        if self._constants.issuperset(filter(None, step.inputs)):
            self._constants.update(step.outputs)
        if not step.schema:
            return
        if step.operator in _VIEWS:
            self._sources |= dict.fromkeys(step.outputs, inputs[0])
        elif step.operator in _WEIGHT_INPUTS:
            self._visit_layer(step, inputs)
        elif step.operator in ("Add", "Mul"):
            self._visit_affine(step, inputs)
        self._follow_spelled_out_norm(step, inputs)
        self._follow_gain(step, inputs)

    def _visit_layer(self, step: Step, inputs: list[str]) -> None:
        if step.operator == "Gather":
            table = self._graph.literal(inputs[0], self._producers)
            if table is None or table.ndim < 2:
                return
        elif step.outputs[0] in self._constants:
            return
        taken = [self._take(name) for place, name in enumerate(inputs) if place in _WEIGHT_INPUTS[step.operator]]
        if step.operator in _NORMS:
            self._unscaled.add(step.outputs[0])
        if any(taken) and step.operator not in ("Gather", "PRelu"):
            self._unbiased.add(step.outputs[0])

    def _visit_affine(self, step: Step, inputs: list[str]) -> None:
        awaiting = self._unbiased if step.operator == "Add" else self._unscaled
        for result, other in (inputs, inputs[::-1]):
            value = self._graph.literal(other, self._producers)
            is_number = value is not None and value.ndim == 0
            if result in awaiting and not is_number and self._take(other) and step.operator == "Mul":
                self._unbiased.add(step.outputs[0])

    def _follow_spelled_out_norm(self, step: Step, inputs: list[str]) -> None:
        """Any division by a square root counts as a norm."""
        result, by_deviation = step.outputs[0], not self._deviations.isdisjoint(inputs)
        inverts = step.operator == "Reciprocal" or (step.operator == "Div" and inputs[0] in self._constants)
        exponent = self._graph.literal(inputs[1], self._producers) if step.operator == "Pow" else None
        is_root = step.operator == "Sqrt" or (exponent is not None and exponent.ravel().tolist() == [-0.5])
        if (is_root and result not in self._constants) or (inverts and by_deviation):
            self._deviations.add(result)
        elif (step.operator in ("Div", "Mul") and by_deviation) or (
            step.operator == "Cast" and inputs[0] in self._unscaled
        ):
            self._unscaled.add(result)

    def _follow_gain(self, step: Step, inputs: list[str]) -> None:
        result = step.outputs[0]
        for other, deviation in (inputs, inputs[::-1])[: {"Mul": 2, "Div": 1}.get(step.operator, 0)]:
            scale = self._graph.literal(other, self._producers)
            if deviation in self._deviations and scale is not None and scale.size > 1 and self._take(other):
                self._gains.add(result)
        if step.operator == "Mul" and not self._gains.isdisjoint(inputs):
            self._unbiased.add(result)
            self._gained.add(result)
        elif step.operator == "Sub" and inputs[1] in self._gained:  # Keras adds the bias less the scaled mean.
            self._take(inputs[0])

    def _take(self, name: str) -> bool:
        if not name or name not in self._constants:
            return False
        # A norm without weights is exported with Constant nodes of ones and zeros in their place,
        # and a recurrent layer's first state as an expanded zero.
        value = None if name in self._graph.initializers else self._graph.literal(name, self._producers)
        if value is not None and value.ndim <= 1 and ((value == 0).all() or (value == 1).all()):
            return False
        self.weights.add(name)
        return True
