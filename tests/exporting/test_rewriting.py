"""Folded shapes and int8 weights, each beside the plain graph of the same trace."""

import numpy as np
import pytest
import torch
from torch import nn

from condgen.exporting.graph import FLOAT, Graph, Value
from condgen.exporting.quantization import Int8Graph
from condgen.exporting.shapes import FoldingGraph
from condgen.exporting.tracing import trace
from condgen.inference.onnx_backend import open_session


def built(graph, traced):
    model = graph.build({"y": (*traced(graph, [Value(graph, "input0")]), FLOAT, None)})
    model.graph.input.extend(traced.nodes.input)
    return model


def run(model, x):
    return open_session(model.SerializeToString()).run(None, {"input0": x.numpy()})[0]


def test_folded_shapes_give_the_same_in_fewer_nodes():
    def reshaped(x):
        y = x.unflatten(3, (2, -1)).transpose(1, 3).flatten(0, 1).unflatten(0, (x.size(0), -1)).flatten(2, 3)
        y = y.reshape(x.size(2), x.size(1), -1).cumsum(1)  # another tensor's sizes, in another order
        return y.reshape(y.size(0), x.size(-1), x.size(0) * x.size(1)).cumsum(2).reshape(*x.shape[:-1], -1)

    first, second, other = (torch.randn(*sizes, 6) for sizes in [(5, 2, 3), (2, 4, 7), (3, 1, 5)])
    traced = trace(None, nn.Identity(), reshaped, [first], [second])
    plain, folded = (built(graph, traced) for graph in (Graph(), FoldingGraph()))
    assert np.array_equal(run(folded, other), run(plain, other))
    assert len(folded.graph.node) < 0.7 * len(plain.graph.node)


def test_an_int8_product_is_that_of_rounded_rows_and_rounded_columns():
    layer, x = nn.Linear(256, 256), torch.randn(2, 3, 256) * torch.tensor([0.0, 1.0, 1000.0])[:, None]

    def rounded(rows, limit):
        steps = rows.double().abs().amax(-1, keepdim=True).clamp(min=1e-30) / limit
        return (rows / steps).round() * steps

    with torch.no_grad():
        model = built(Int8Graph(), trace(layer, layer, layer, [torch.randn(5, 2, 256)], [x]))
        wanted = rounded(x, 127) @ rounded(layer.weight, 64).T + layer.bias
    errors = np.abs(run(model, x) - wanted.numpy()).max(-1) / wanted.abs().amax(-1).numpy()
    assert errors.max() < 1e-3


def test_a_tied_embedding_is_stored_once():
    table, ids = nn.Embedding(2000, 64), torch.arange(6).view(2, 3)

    def tied(ids):
        scaled = (5.3 * table.weight) @ torch.eye(64)  # as a decoder's table of projected inputs
        return (table(ids) + scaled[ids]) @ table.weight.T

    with torch.no_grad():
        traced = trace(table, table, tied, [torch.arange(10).view(5, 2)], [ids])
    plain, small = (built(graph, traced) for graph in (Graph(), Int8Graph()))
    assert small.ByteSize() < 1.5 * table.weight.numel()
    assert run(small, ids) == pytest.approx(run(plain, ids), abs=0.02 * float(np.abs(run(plain, ids)).max()))
