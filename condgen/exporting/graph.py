"""Writes ONNX graphs as expressions: `graph.TopK(scores + totals, [5], outputs=2)` adds two nodes."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET = 20
FLOAT, INT, BOOL = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64, onnx.TensorProto.BOOL


@dataclass(frozen=True)
class Value:
    """A tensor of a graph. An operator adds its node to the innermost graph that is being written."""

    graph: "Graph"
    name: str

    def __add__(self, other: Any) -> "Value":
        return self.graph.Add(self, other)

    def __sub__(self, other: Any) -> "Value":
        return self.graph.Sub(self, other)

    def __mul__(self, other: Any) -> "Value":
        return self.graph.Mul(self, other)

    def __truediv__(self, other: Any) -> "Value":
        return self.graph.Div(self, other)

    def __gt__(self, other: Any) -> "Value":
        return self.graph.Greater(self, other)

    def __ge__(self, other: Any) -> "Value":
        return self.graph.GreaterOrEqual(self, other)

    def __and__(self, other: Any) -> "Value":
        return self.graph.And(self, other)

    def __or__(self, other: Any) -> "Value":
        return self.graph.Or(self, other)


class Graph:
    """Any ONNX operator is a method. Its arguments may be Values, or numbers and arrays, which become constants."""

    def __init__(self) -> None:
        self.constants: dict[str, onnx.TensorProto] = {}  # by their contents, so that tied weights stand once
        self.nodes: list[onnx.NodeProto] = []  # of the innermost graph
        # Nodes that read only constants stand first and once, and ONNX Runtime computes them as it loads the graph.
        self._constant_nodes: list[onnx.NodeProto] = []
        self._folded: dict[str, list[Value]] = {}
        self._folded_names: set[str] = set()
        self._inputs: list[onnx.ValueInfoProto] = []
        self._numbers = count()

    def __getattr__(self, operator: str) -> Callable[..., Any]:
        return partial(self.node, operator)

    def node(self, operator: str, *inputs: Any, outputs: int | None = None, **attributes: Any) -> Any:
        """Adds a node, and returns its Value; or a list of so many `outputs`."""
        names = ["" if given is None else self.value(given).name for given in inputs]
        is_constant = operator not in ("If", "Loop", "Identity") and all(
            self.is_constant(name) for name in names if name
        )
        key = repr((operator, names, attributes)) if is_constant else ""
        if not (results := self._folded.get(key)):
            results = [self._new_value() for _ in range(outputs or 1)]
            node = helper.make_node(operator, names, [result.name for result in results], **attributes)
            (self._constant_nodes if is_constant else self.nodes).append(node)
        if is_constant:
            self._folded[key] = results
            self._folded_names.update(result.name for result in results)
        return results if outputs else results[0]

    def is_constant(self, name: str) -> bool:
        return name in self.constants or name in self._folded_names

    def value(self, given: Any) -> Value:
        """`given` itself, or a constant of it. Python's floats become float32."""
        if isinstance(given, Value):
            return given
        array = np.asarray(given)
        array = array.astype(np.float32) if array.dtype == np.float64 and array is not given else array
        name = "c" + hashlib.sha256(f"{array.dtype}{array.shape}".encode() + array.tobytes()).hexdigest()[:12]
        if name not in self.constants:
            self.constants[name] = numpy_helper.from_array(array, name)
        return Value(self, name)

    def input(self, name: str, like: np.ndarray[Any, Any], shape: Sequence[int | str]) -> Value:
        """An input of the whole graph."""
        self._inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(like.dtype), shape))
        return Value(self, name)

    def optional_input(self, name: str, default: np.ndarray[Any, Any], shape: Sequence[int | str]) -> Value:
        """An input of ONNX's optional type. A default in an initializer would be ignored by some runtimes."""
        tensor = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(default.dtype), shape)
        self._inputs.append(helper.make_value_info(name, helper.make_optional_type_proto(tensor)))
        given = Value(self, name)
        return self.branch(
            self.OptionalHasElement(given), lambda: [self.OptionalGetElement(given)], lambda: [self.value(default)]
        )[0]

    def branch(self, condition: Value, then: Callable[[], list[Value]], otherwise: Callable[[], list[Value]]) -> Any:
        """Runs only one of two functions' nodes."""
        first, second = self._subgraph(then, []), self._subgraph(otherwise, [])
        return self.If(condition, then_branch=first, else_branch=second, outputs=len(first.output))

    def loop(self, body: Callable[..., list[Value]], limit: Value, condition: Value, carried: list[Value]) -> Any:
        """Repeats `condition, *carried = body(iteration, *carried)`, at most `limit` times. Returns `carried`."""
        iteration, going, *inner = (self._new_value() for _ in range(2 + len(carried)))
        inputs = [
            helper.make_tensor_value_info(iteration.name, INT, []),
            helper.make_tensor_value_info(going.name, BOOL, []),
        ]
        inputs += [helper.make_empty_tensor_value_info(value.name) for value in inner]
        graph = self._subgraph(lambda: body(iteration, *inner), inputs)
        return self.Loop(limit, condition, *carried, body=graph, outputs=len(carried))

    def inline(self, other: onnx.GraphProto, inputs: Mapping[str, Value]) -> list[Value]:
        """Copies another graph's nodes into this one, and returns its outputs."""
        return self._copy(other, dict(inputs))

    def build(self, outputs: Mapping[str, tuple[Value, int, list[str]]]) -> onnx.ModelProto:
        """The model with these outputs, each with its type and shape, and without all that they do not need."""
        renamed = [helper.make_node("Identity", [value.name], [name]) for name, (value, _, _) in outputs.items()]
        described = [helper.make_tensor_value_info(name, kind, shape) for name, (_, kind, shape) in outputs.items()]
        graph = helper.make_graph([*self._constant_nodes, *self.nodes, *renamed], "condgen", [], described)
        needed = prune(graph)
        graph.input.extend(info for info in self._inputs if info.name in needed)
        graph.initializer.extend(tensor for tensor in self.constants.values() if tensor.name in needed)
        opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=9, producer_name="condgen")

    def _new_value(self) -> Value:
        return Value(self, f"v{next(self._numbers)}")

    def _subgraph(self, write: Callable[[], list[Value]], inputs: list[onnx.ValueInfoProto]) -> onnx.GraphProto:
        outer, self.nodes = self.nodes, []
        results: list[Value] = []
        for result in write():  # each output needs a node of its own, inside
            has_node = result not in results and any(result.name in node.output for node in self.nodes)
            results.append(result if has_node else self.Identity(result))
        nodes, self.nodes = self.nodes, outer
        return helper.make_graph(nodes, "body", inputs, [helper.make_empty_tensor_value_info(r.name) for r in results])

    def _copy(self, other: onnx.GraphProto, known: dict[str, Value]) -> list[Value]:
        known |= {tensor.name: self.value(numpy_helper.to_array(tensor)) for tensor in other.initializer}
        for node in other.node:
            attributes = {field.name: helper.get_attribute_value(field) for field in node.attribute}
            inputs = [known[name] if name else None for name in node.input]
            if node.op_type == "Constant" and "value" in attributes:
                results = [self.value(numpy_helper.to_array(attributes["value"]))]
            elif node.op_type == "Identity":
                results = [self.value(inputs[0])]
            else:
                attributes |= {
                    k: self._copy_inner(v, known) for k, v in attributes.items() if isinstance(v, onnx.GraphProto)
                }
                results = self.copy_node(node, inputs, attributes)
            known |= zip(node.output, results, strict=True)
        return [known[info.name] for info in other.output]

    def copy_node(self, node: onnx.NodeProto, inputs: list[Any], attributes: dict[str, Any]) -> list[Value]:
        """Adds a node of a graph that is being inlined. A subclass may add others in its place."""
        return self.node(node.op_type, *inputs, outputs=len(node.output), domain=node.domain or None, **attributes)

    def _copy_inner(self, other: onnx.GraphProto, outer: Mapping[str, Value]) -> onnx.GraphProto:
        inner = {info.name: self._new_value() for info in other.input}
        inputs = [helper.make_value_info(inner[info.name].name, info.type) for info in other.input]
        return self._subgraph(lambda: self._copy(other, {**outer, **inner}), inputs)


def prune(graph: onnx.GraphProto) -> set[str]:
    """Removes the nodes that no output depends on, and returns the names that the others read."""
    needed = {info.name for info in graph.output}
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if needed.isdisjoint(node.output):
            del graph.node[index]
        else:
            needed.update(node.input, *map(prune, _inner_graphs(node)))
    return needed


def _inner_graphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (field.g for field in node.attribute if field.type == onnx.AttributeProto.GRAPH)
