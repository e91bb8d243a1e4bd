"""Folds the arithmetic on shapes in a trace, which spends three nodes on each size that a `Reshape` reads."""

from itertools import groupby
from typing import Any, NamedTuple

import onnx
from onnx import numpy_helper

from condgen.exporting.graph import INT, Graph, Value

_MAX_RANK = 32


class _Axes(NamedTuple):
    """The sizes `tensor.shape[start:end]`."""

    tensor: Value
    start: int = 0
    end: int = _MAX_RANK


_Size = int | _Axes | Value  # a Value holds any number of sizes, of which nothing is known


class FoldingGraph(Graph):
    """Follows where each inlined size comes from, and gives a `Reshape` its shape by the shortest way."""

    def __init__(self) -> None:
        super().__init__()
        self._sizes: dict[Value, list[_Size]] = {}

    def copy_node(self, node: onnx.NodeProto, inputs: list[Any], attributes: dict[str, Any]) -> list[Value]:
        if node.op_type == "Reshape" and inputs[1] in self._sizes and not attributes.get("allowzero"):
            inputs = [inputs[0], self._new_shape(inputs[0], self._sizes[inputs[1]])]
        results = super().copy_node(node, inputs, attributes)
        if sizes := self._follow(node.op_type, inputs, attributes):
            self._sizes[results[0]] = sizes
        return results

    def _follow(self, operator: str, inputs: list[Any], attributes: dict[str, Any]) -> list[_Size] | None:
        """The sizes that a node's output holds, if it only picks or joins known ones."""
        if operator == "Shape" and not attributes:
            return [_Axes(inputs[0])]
        if not any(value in self._sizes for value in inputs):
            return None
        if operator == "Concat":
            return [size for value in inputs for size in self._sizes.get(value) or self._integers(value) or [value]]
        match operator, self._sizes.get(inputs[0]), *map(self._integers, inputs[1:]):
            case "Gather", [_Axes(tensor, 0, end)], [int(axis)] if end == _MAX_RANK:
                return [_Axes(tensor, axis, axis + 1 or _MAX_RANK)]
            case "Slice", [_Axes(tensor, 0, end)], [int(start)], [int(stop)], [0] if end == _MAX_RANK:
                return [_Axes(tensor, start, min(stop, _MAX_RANK))]
            case "Unsqueeze", [_Axes(_, start, end) as size], [0] if (start, end) != (0, _MAX_RANK):
                return [size]
        return None

    def _new_shape(self, reshaped: Value, sizes: list[_Size]) -> Value:
        """Joins neighbouring axes, and writes 0 for the first axes if they stay as they are."""
        joined: list[_Size] = []
        for size in sizes:
            match joined[-1:], size:
                case [_Axes(tensor, start, end)], _Axes() if (size.tensor, size.start) == (tensor, end):
                    joined[-1] = _Axes(tensor, start, size.end)
                case _:
                    joined.append(size)
        match joined[0]:
            case _Axes(tensor, 0, end) if tensor == reshaped and 0 <= end < _MAX_RANK:
                joined[:1] = [0] * end
        parts: list[Value] = []
        for are_known, group in groupby(joined, lambda size: isinstance(size, int)):
            run = list(group)
            parts += [self.value(run)] if are_known else map(self._computed, run)
        return parts[0] if len(parts) == 1 else self.Concat(*parts, axis=0)

    def _computed(self, size: _Size) -> Value:
        return self.Shape(size.tensor, start=size.start, end=size.end) if isinstance(size, _Axes) else self.value(size)

    def _integers(self, value: Value | None) -> list[int] | None:
        stored = self.constants.get(value.name) if value else None
        if stored is None or stored.data_type != INT or len(stored.dims) > 1:
            return None
        return numpy_helper.to_array(stored).reshape(-1).tolist()
