import pytest
import torch

import condgen
from condgen.nn import Dropout, make_attention


def test_dropout_drops_its_share_and_keeps_the_mean():
    torch.manual_seed(0)
    dropped = Dropout(0.3)(torch.ones(301, 333))
    assert (dropped == 0).float().mean() == pytest.approx(0.3, abs=0.01)
    assert dropped.mean() == pytest.approx(1, abs=0.01)
    assert torch.equal(Dropout(0.3).eval()(dropped), dropped)


@pytest.mark.parametrize("name", ["dot", "bilinear", "additive", "multihead"])
def test_attention_equals_its_equation(name):
    torch.manual_seed(0)
    attention = make_attention(name, 6, heads=2).double()
    states, h = torch.randn(4, 6, dtype=torch.float64), torch.randn(6, dtype=torch.float64)
    memory = condgen.Memory(states[None], torch.tensor([[True, True, True, False]]))
    m = states[:3]
    if name == "multihead":
        q, k = attention.query.weight @ h, m @ attention.key.weight.T
        expected = torch.cat([(k[:, s] @ q[s] / 3**0.5).softmax(0) @ m[:, s] for s in (slice(3), slice(3, 6))])
    elif name == "additive":
        query = attention.query.weight @ h + attention.query.bias
        expected = (torch.tanh(query + m @ attention.key.weight.T) @ attention.v).softmax(0) @ m
    else:
        keys = m if name == "dot" else m @ attention.key.weight.T
        expected = (keys @ h / 6**0.5).softmax(0) @ m
    torch.testing.assert_close(attention(h[None, None], attention.prepare(memory))[0][0, 0], expected)


def test_a_look_ahead_without_gradients_costs_none_later():
    layer, x = condgen.nn.Linear(4, 3), torch.ones(2, 4)
    with condgen.nn.steady_weights():
        with torch.no_grad():
            layer(x)
        layer(x).sum().backward()
    torch.testing.assert_close(layer.weight.grad, torch.full((3, 4), 2.0))


@pytest.mark.parametrize("shape", [(3, 20), (5, 9, 20)])
def test_linear_in_bf16_equals_the_plain_one_with_its_gradients(shape):
    torch.manual_seed(0)
    layer, x = condgen.nn.Linear(20, 7), torch.randn(shape, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        outputs = layer(x).relu_(), torch.nn.functional.linear(x, layer.weight, layer.bias).relu()
    fast, plain = ([y, *torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])] for y in outputs)
    torch.testing.assert_close(fast, plain, atol=0.02, rtol=0.02)
