"""Proves bounds on a graph's values from its weights alone, so that they can be quantized with a fixed scale."""

import math
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from condgen.exporting.graph import Value

_REARRANGING = {"Cast", "Expand", "Flatten", "Gather", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}


class Bounds:
    """For each value, a bound on the magnitude of its elements, whatever the inputs; ∞ if none is known."""

    def __init__(self) -> None:
        self._nodes: dict[Value, tuple[str, list[Value], dict[str, Any]]] = {}

    def note(self, node: onnx.NodeProto, inputs: list[Value], attributes: dict[str, Any], result: Value) -> None:
        """Notes that `result` is the first output of `node`."""
        self._nodes[result] = node.op_type, inputs, attributes

    def before_relu(self, value: Value) -> Value | None:
        """x, if the value is ReLU(x)."""
        match self._nodes.get(value):
            case "Relu", [x], _:
                return x
        return None

    def __getitem__(self, value: Value) -> float:
        if (stored := value.graph.constants.get(value.name)) is not None:
            return _largest(stored)
        match self._nodes.get(value):
            case operator, inputs, _ if operator in _REARRANGING:
                return self[inputs[0]]
            case "Concat", inputs, _:
                return max(self[part] for part in inputs)
            case "Mul", [left, right], _ if math.isfinite(bound := self[left]):
                return bound * self[right]
            case "ConstantOfShape", _, {"value": stored}:
                return _largest(stored)
            case "LSTM" | "Not" | "Tanh", _, _:
                return 1.0
        return math.inf


def _largest(stored: onnx.TensorProto) -> float:
    return float(np.abs(numpy_helper.to_array(stored)).max(initial=0))
