"""Folded shapes, slices and int8 weights, each beside the plain graph of the same trace."""

import numpy as np
import pytest
import torch
from torch import nn

from condgen.exporting.graph import FLOAT, Graph, Value
from condgen.exporting.quantization import Int8Graph
from condgen.exporting.shapes import FoldingGraph
from condgen.exporting.slices import encode_in_slices
from condgen.exporting.tracing import trace
from condgen.inference.onnx_backend import open_session
from condgen.nn import RecurrentLayers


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


@pytest.mark.parametrize(("activation", "levels"), [(torch.neg, 127), (torch.relu, 255)])
def test_an_int8_product_is_that_of_rounded_rows_and_rounded_columns(activation, levels):
    torch.manual_seed(0)
    layer, x = nn.Linear(256, 256), torch.randn(2, 3, 256) * torch.tensor([0.0, 1.0, 1000.0])[:, None]
    x[1, 1] = -x[1, 1].abs()  # a ReLU leaves nothing of this row

    def rounded(rows, limit):
        steps = rows.double().abs().amax(-1, keepdim=True).clamp(min=1e-30) / limit
        return (rows / steps).round() * steps

    with torch.no_grad():
        model = built(Int8Graph(), trace(layer, layer, lambda x: layer(activation(x)), [torch.randn(5, 2, 256)], [x]))
        wanted = rounded(activation(x), levels) @ rounded(layer.weight, 64).T + layer.bias
    errors = np.abs(run(model, x) - wanted.numpy()).max(-1) / wanted.abs().amax(-1).numpy()
    assert errors.max() < 1e-3


def test_an_int8_lstm_is_near_the_plain_one_and_the_same_in_any_batch():
    torch.manual_seed(0)
    network = nn.ModuleList([nn.Embedding(50, 128), RecurrentLayers("lstm", 128, 192, layers=2, bidirectional=True)])
    nn.init.uniform_(network[0].weight, -1, 1)
    network[0].weight.data[1] *= 0.01

    def encoded(ids):
        states, final = network[1](network[0](ids), mask=ids > 0)
        return torch.cat([states * (ids > 0)[..., None], torch.stack(final[-1], 1)], 1)

    ids = torch.tensor([[1, 1, 0, 0, 0, 0], [5, 9, 2, 7, 30, 4], [8, 0, 0, 0, 0, 0]])
    with torch.no_grad():
        traced = trace(network, network, encoded, [torch.randint(1, 50, (5, 4))], [ids])
    plain, small = (built(graph, traced) for graph in (Graph(), Int8Graph()))
    assert [node.op_type for node in small.graph.node if "LSTM" in node.op_type] == ["DynamicQuantizeLSTM"] * 4
    assert np.abs(run(small, ids) - run(plain, ids)).max() < 0.03 * np.abs(run(plain, ids)).max()
    assert np.abs(run(small, ids[:1]) - run(small, ids)[:1]).max() < 1e-6


@pytest.mark.parametrize("shape", [(1, 3), (7, 100), (4, 128), (2, 300)])
def test_slices_give_what_the_whole_batch_gives(shape):
    traced = trace(None, nn.Identity(), lambda x: x.cumsum(1), [torch.randn(5, 2)], [torch.randn(2, 4)])
    graph, x = Graph(), torch.randn(shape)
    (y,) = encode_in_slices(graph, traced, [Value(graph, "input0")], weights=10**8)
    sliced = graph.build({"y": (y, FLOAT, None)})
    sliced.graph.input.extend(traced.nodes.input)
    assert "Loop" in {node.op_type for node in sliced.graph.node}
    assert np.array_equal(run(sliced, x), run(built(Graph(), traced), x))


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
