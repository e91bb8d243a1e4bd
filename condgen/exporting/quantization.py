"""int8 weights. Activations are quantized row by row, so that no output depends on its batch mates."""

import math
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from condgen.exporting.bounds import Bounds
from condgen.exporting.graph import FLOAT, Value
from condgen.exporting.shapes import FoldingGraph
from condgen.nn.cells import PADDING_WEIGHT

_MIN_STORED = 4096  # weights in a tensor; smaller ones stay as they are
_MIN_MULTIPLIED = 50_000  # under this, quantizing the activations costs what the int8 product saves
# Without VNNI, x86 adds two products of bytes in 16 bits, and saturates unless 2 · 255 · |weight| < 2¹⁵.
_MULTIPLIED_RANGE = 64
# Axes of a weight. A recurrent layer gets a scale for each input, since an LSTM's input for padding has huge weights.
_SHARING_A_SCALE = {"Conv": (1, 2, 3), "LSTM": (1,), "GRU": (1,), "RNN": (1,)}
_SATURATING = 20.0  # a bias that takes a sigmoid or a tanh to its limit
_Array = np.ndarray[Any, Any]


class Int8Graph(FoldingGraph):
    """Large matrix products run in int8. Other weights are only stored so, and widened when the graph is loaded."""

    def __init__(self) -> None:
        super().__init__()
        self._bounds = Bounds()
        self._matrices: dict[bytes, _Array] = {}  # the integers of `_columns`, by the signs of their weights

    def copy_node(self, node: onnx.NodeProto, inputs: list[Any], attributes: dict[str, Any]) -> list[Value]:
        results = self._in_int8(node, inputs, attributes)
        self._bounds.note(node, inputs, attributes, results[0])
        return results

    def _in_int8(self, node: onnx.NodeProto, inputs: list[Any], attributes: dict[str, Any]) -> list[Value]:
        weights = list(map(self._weight, inputs))
        if node.op_type == "Gemm" and weights[1] is not None and _is_plain_product(attributes):
            product = self._product(inputs[0], weights[1].T if attributes.get("transB") else weights[1])
            return [product + inputs[2] if inputs[2:] else product]
        if node.op_type == "MatMul" and weights[1] is not None and weights[1].ndim == 2:
            return [self._product(inputs[0], weights[1])]
        if node.op_type == "Gather" and weights[0] is not None and weights[0].ndim == 2 and not attributes.get("axis"):
            integers, scales = self._rows(weights[0])
            return [self.Cast(self.Gather(integers, inputs[1]), to=FLOAT) * self.Gather(scales, inputs[1])]
        if node.op_type == "LSTM" and (outputs := self._lstm(inputs, weights[1], weights[2])):
            return outputs
        if axes := _SHARING_A_SCALE.get(node.op_type):
            inputs = [
                value if w is None or w.ndim < 3 else self._stored(w, axes)
                for value, w in zip(inputs, weights, strict=True)
            ]
        return super().copy_node(node, inputs, attributes)

    def _weight(self, value: Value | None) -> _Array | None:
        stored = self.constants.get(value.name) if value else None
        if stored is None or stored.data_type != FLOAT or len(stored.dims) < 2 or np.prod(stored.dims) < _MIN_STORED:
            return None
        return numpy_helper.to_array(stored)

    def _stored(self, weight: _Array, axes: tuple[int, ...]) -> Value:
        integers, scales = _quantize(weight, axes[: weight.ndim - 1], 127)
        return self.Cast(integers, to=FLOAT) * scales

    def _product(self, x: Value, weight: _Array) -> Value:
        """x [..., I] @ weight [I, O]."""
        if weight.size < _MIN_MULTIPLIED or self.is_constant(x.name):
            if (constant := self._weight(x)) is not None and constant.ndim == 2:
                integers, scales = self._rows(constant)
                x = self.Cast(integers, to=FLOAT) * scales
            return self.MatMul(x, self._stored(weight, (0,)))
        integers, scales = self._columns(weight)
        if unrectified := self._bounds.before_relu(x):  # quantizing to 0..255 does the ReLU too
            x, ranges = unrectified, self.Relu(self.ReduceMax(unrectified, [-1]))
            step, zero = np.float32(1 / 255), np.uint8(0)
        else:
            ranges, step, zero = self.ReduceMax(self.Abs(x), [-1]), np.float32(1 / 127), np.uint8(128)
        rows = self.QuantizeLinear(x / ranges, step, zero)  # a range of 0 gives any integers, which are then times 0
        return self.MatMulIntegerToFloat(rows, integers, ranges, scales * step, zero, domain="com.microsoft")

    def _lstm(self, inputs: list[Any], weight: _Array | None, recurrent: _Array | None) -> list[Value] | None:
        """The outputs of a large `LstmCell` that reads a bounded, padded input from a zero state. None for any other.

        ONNX Runtime quantizes x and h by their extremes in the whole batch. So that those do not depend on the batch, x
        gets two more columns at ± its bound, and h two more units whose gates are wide open. No other unit passes them.
        """
        if weight is None or recurrent is None or weight.size + recurrent.size < _MIN_MULTIPLIED:
            return None
        (x, _, _, bias, _, *state), hidden = inputs, recurrent.shape[2]
        is_cell = np.array_equal(weight[..., -1], [np.repeat([-PADDING_WEIGHT, 0, PADDING_WEIGHT, 0], hidden)])
        if not (is_cell and math.isfinite(bound := self._bounds[x])) or any(self._bounds[part] for part in state):
            return None

        def widened(matrix: _Array, columns: int) -> tuple[_Array, _Array, _Array]:
            gates = np.pad(matrix.reshape(4, hidden, -1), [(0, 0), (0, 2), (0, columns)])
            integers, scales = _quantize(gates.reshape(4 * hidden + 8, -1).T, (0,), _MULTIPLIED_RANGE)
            return integers[None], scales, np.zeros_like(scales, np.int8)

        (w, *w_scaling), (r, *r_scaling) = widened(weight[..., :-1], 3), widened(recurrent, 2)
        biases = self.Reshape(bias or np.zeros(8 * hidden, np.float32), [2, 4, hidden])
        wide_open = np.array([[[1, 1], [1, 1], [1, 1], [1, -1]]] * 2, np.float32) * _SATURATING  # i, o, f, candidate
        extremes = self.Expand([bound, -bound], self.Concat(self.Shape(x, end=2), [2], axis=0))
        is_real = self.Cast(self.Equal(self.Gather(x, -1, axis=2), 0.0), to=onnx.TensorProto.INT32)
        outputs = self.DynamicQuantizeLSTM(
            self.Concat(x, extremes, axis=2),
            w,
            r,
            self.Reshape(self.Concat(biases, wide_open, axis=2), [1, -1]),
            self.ReduceSum(is_real, [0], keepdims=0),  # the lengths, since int8 cannot hold the padding's weights
            *[None] * 3,
            *w_scaling,
            *r_scaling,
            hidden_size=hidden + 2,
            domain="com.microsoft",
            outputs=3,
        )
        return [self.Slice(output, [0], [hidden], [-1]) for output in outputs]

    def _columns(self, weight: _Array) -> tuple[Value, _Array]:
        """The integers [I, O] of a matrix, and its scales [O]. A multiple of an earlier one shares its integers."""
        integers, scales = _quantize(weight, (0,), _MULTIPLIED_RANGE)
        earlier = self._matrices.setdefault(np.packbits(weight > 0).tobytes(), integers)
        is_multiple = earlier.shape == weight.shape and np.abs(weight / scales - earlier).max() < 0.501
        return self.value(earlier if is_multiple else integers), scales[0]

    def _rows(self, table: _Array) -> tuple[Value, _Array]:
        """The integers [V, E] of a table, and its scales [V, 1]. It is stored as an output layer, which may be tied."""
        integers, scales = self._columns(table.T)
        return self.Transpose(integers), scales[:, None]


def _quantize(weight: _Array, axes: tuple[int, ...], limit: int) -> tuple[Any, Any]:
    """Integers within ±limit, and the scales that they share along `axes`."""
    scales = np.maximum(np.abs(weight).max(axes, keepdims=True), 1e-30) / np.float32(limit)
    return np.round(weight / scales).astype(np.int8), scales


def _is_plain_product(attributes: dict[str, Any]) -> bool:
    return attributes.get("alpha", 1) == attributes.get("beta", 1) == 1 and not attributes.get("transA")
