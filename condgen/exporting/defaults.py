"""Changes the beam and the margin that a finished graph takes by default, which spares tracing it again."""

import onnx
from onnx import helper, numpy_helper

from condgen.config.search import SearchOptions
from condgen.exporting.graph import prune
from condgen.inference.onnx_backend import graph_settings


def set_defaults(model: onnx.ModelProto, options: SearchOptions) -> None:
    graph, values = model.graph, graph_settings(options, [])
    settings = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "OptionalHasElement"}
    for node in graph.node:
        if node.op_type == "If" and (name := settings.get(node.input[0])) in ("beam", "margin"):
            (default,) = helper.get_node_attr_value(node, "else_branch").node
            default.CopyFrom(
                helper.make_node("Constant", [], default.output, value=numpy_helper.from_array(values[name]))
            )
    needed = prune(graph)
    for tensor in [tensor for tensor in graph.initializer if tensor.name not in needed]:
        graph.initializer.remove(tensor)
