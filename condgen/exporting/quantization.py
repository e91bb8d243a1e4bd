"""int8 weights. Activations are quantized row by row, so that no output depends on its batch mates."""

from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from condgen.exporting.graph import FLOAT, Graph, Value

_MIN_STORED = 4096  # weights in a tensor; smaller ones stay as they are
_MIN_MULTIPLIED = 100_000  # under this, quantizing the activations costs what the int8 product saves
# Without VNNI, x86 adds two products of bytes in 16 bits, and saturates unless 2 · 255 · |weight| < 2¹⁵.
_MULTIPLIED_RANGE = 64
# Axes of a weight. A recurrent layer gets a scale for each input, since an LSTM's input for padding has huge weights.
_SHARING_A_SCALE = {"Conv": (1, 2, 3), "LSTM": (1,), "GRU": (1,), "RNN": (1,)}


class Int8Graph(Graph):
    """Large matrix products run in int8. Other weights are only stored so, and widened when the graph is loaded."""

    def copy_node(self, node: onnx.NodeProto, inputs: list[Any], attributes: dict[str, Any]) -> list[Value]:
        weights = list(map(self._weight, inputs))
        if node.op_type == "Gemm" and weights[1] is not None and _is_plain_product(attributes):
            product = self._product(inputs[0], weights[1].T if attributes.get("transB") else weights[1])
            return [product + inputs[2] if inputs[2:] else product]
        if node.op_type == "MatMul" and weights[1] is not None and weights[1].ndim == 2:
            return [self._product(inputs[0], weights[1])]
        if node.op_type == "Gather" and weights[0] is not None and not attributes.get("axis"):
            integers, scales = _quantize(weights[0], tuple(range(1, weights[0].ndim)), 127)
            return [self.Cast(self.Gather(integers, inputs[1]), to=FLOAT) * self.Gather(scales, inputs[1])]
        if axes := _SHARING_A_SCALE.get(node.op_type):
            inputs = [
                value if w is None or w.ndim < 3 else self._stored(w, axes)
                for value, w in zip(inputs, weights, strict=True)
            ]
        return super().copy_node(node, inputs, attributes)

    def _weight(self, value: Value | None) -> np.ndarray[Any, Any] | None:
        stored = self.constants.get(value.name) if value else None
        if stored is None or stored.data_type != FLOAT or len(stored.dims) < 2 or np.prod(stored.dims) < _MIN_STORED:
            return None
        return numpy_helper.to_array(stored)

    def _stored(self, weight: np.ndarray[Any, Any], axes: tuple[int, ...]) -> Value:
        integers, scales = _quantize(weight, axes[: weight.ndim - 1], 127)
        return self.Cast(integers, to=FLOAT) * scales

    def _product(self, x: Value, weight: np.ndarray[Any, Any]) -> Value:
        """x [..., I] @ weight [I, O]."""
        if weight.size < _MIN_MULTIPLIED or self.is_constant(x.name):
            if (constant := self._weight(x)) is not None:
                x = self._stored(constant, (1,))
            return self.MatMul(x, self._stored(weight, (0,)))
        integers, scales = _quantize(weight, (0,), _MULTIPLIED_RANGE)
        step, zero = np.float32(1 / 127), np.uint8(128)
        ranges = self.ReduceMax(self.Abs(x), [-1])  # a row of zeros gives 0 / 0, which is quantized and then times 0
        rows = self.QuantizeLinear(x / ranges, step, zero)
        return self.MatMulIntegerToFloat(rows, integers, step, scales[0], zero, domain="com.microsoft") * ranges


def _quantize(weight: np.ndarray[Any, Any], axes: tuple[int, ...], limit: int) -> tuple[Any, Any]:
    """Integers within ±limit, and the scales that they share along `axes`."""
    scales = np.maximum(np.abs(weight).max(axes, keepdims=True), 1e-30) / np.float32(limit)
    return np.round(weight / scales).astype(np.int8), scales


def _is_plain_product(attributes: dict[str, Any]) -> bool:
    return attributes.get("alpha", 1) == attributes.get("beta", 1) == 1 and not attributes.get("transA")
