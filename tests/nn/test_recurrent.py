import pytest
import torch

from condgen.nn import RecurrentLayers, make_cell
from equations import assert_same_values_and_gradients, run_cell

CELLS = ["simple", "stacked", "lstm", "peephole_lstm", "gru"]
LENGTHS = [5, 1, 3]
MASK = torch.arange(5) < torch.tensor(LENGTHS)[:, None]


def by_the_equations(name, layers, inputs):
    finals = []
    for depth, cell in enumerate(layers.rightward):
        outputs, last = run_cell(name, cell, inputs)
        if layers.leftward:
            backwards, other = run_cell(name, layers.leftward[depth], inputs[::-1])
            outputs = [torch.cat(pair) for pair in zip(outputs, backwards[::-1], strict=True)]
            last = [torch.cat(pair) for pair in zip(last, other, strict=True)]
        inputs = outputs
        finals += last[: cell.parts]
    return [*inputs, *finals]


@pytest.mark.parametrize("name", CELLS)
@pytest.mark.parametrize(("depth", "bidirectional", "bias"), [(None, False, False), (3, False, True), (2, True, True)])
def test_layers_equal_their_equations_in_values_and_gradients(name, depth, bidirectional, bias):
    torch.manual_seed(0)
    layers = RecurrentLayers(name, 3, 6, layers=depth, bidirectional=bidirectional, bias=bias).double()
    x = torch.randn(3, 5, 3, dtype=torch.float64, requires_grad=True)
    outputs, final = layers(x, mask=MASK)
    found, expected = [], []
    for row, length in enumerate(LENGTHS):
        found += [*outputs[row, :length], *(part[row] for state in final for part in state)]
        expected += by_the_equations(name, layers, list(x[row, :length]))
    assert_same_values_and_gradients(torch.stack(found), torch.stack(expected), [x, *layers.parameters()])


@pytest.mark.parametrize("name", CELLS)
def test_fp32_kernels_agree_with_float64(name):
    torch.manual_seed(0)
    layers, x, results = RecurrentLayers(name, 8, 16, bidirectional=True), torch.randn(3, 5, 8), []
    for dtype in (torch.float32, torch.float64):
        outputs, final = layers.to(dtype)(x.to(dtype), mask=MASK)
        total = outputs[MASK].sum() + final[-1][-1].square().sum()
        results.append([value.float() for value in (total, *torch.autograd.grad(total, list(layers.parameters())))])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_stacked_has_two_layers_unless_told_otherwise():
    assert [len(RecurrentLayers(name, 2, 2).rightward) for name in ("simple", "stacked")] == [1, 2]


def values_and_gradients(layers, x):
    outputs, final = layers(x, mask=MASK.to(x.device))
    total = outputs[MASK].float().sum() + final[-1][-1].float().square().sum()
    return [value.float().cpu() for value in (outputs[MASK], *torch.autograd.grad(total, list(layers.parameters())))]


@pytest.fixture
def as_if_on_cuda(monkeypatch):
    return lambda: monkeypatch.setattr(torch.Tensor, "is_cuda", True)


@pytest.mark.parametrize(("name", "gates"), [("lstm", 4), ("gru", 3)])
@pytest.mark.parametrize("bias", [False, True])
def test_cudnn_gets_flat_bf16_weights_with_autocast_off(name, gates, bias, as_if_on_cuda, monkeypatch):
    calls = []

    def kernel(x, state, weights, *settings):
        calls.append((torch.is_autocast_enabled("cpu"), {tensor.dtype for tensor in (x, *state, *weights)}, weights))
        return (x.new_zeros(3, 5, 6), *state) if name == "lstm" else (x.new_zeros(3, 5, 6), state)

    monkeypatch.setattr(torch, name, kernel)
    cell = make_cell(name, 2, 6, bias=bias)
    as_if_on_cuda()
    with torch.autocast("cpu", torch.bfloat16):
        cell(torch.randn(3, 5, 2))
    ((autocast, dtypes, weights),) = calls
    assert (autocast, dtypes) == (False, {torch.bfloat16})
    rows = 6 * gates  # cuDNN's buffer is U [rows, 2], V [rows, 6] and two biases [rows], which are always there
    offsets = [0, 2 * rows, 8 * rows, 9 * rows][: 4 if bias else 2]
    buffer = weights[0].new_empty(0).set_(weights[0].untyped_storage())
    assert [weight.data_ptr() for weight in weights] == [buffer[offset:].data_ptr() for offset in offsets]
    biases = [cell.input.bias, cell.recurrent.bias] if bias else [torch.zeros(2 * rows)]
    assert buffer.equal(torch.cat([cell.input.weight.flatten(), cell.recurrent.weight.flatten(), *biases]).bfloat16())


@pytest.mark.parametrize("name", ["lstm", "gru"])
@pytest.mark.parametrize("bias", [False, True])
def test_flat_weights_give_the_same_values_and_gradients(name, bias, as_if_on_cuda):
    layers, x = RecurrentLayers(name, 3, 6, bidirectional=True, bias=bias), torch.randn(3, 5, 3)
    expected = values_and_gradients(layers, x)
    as_if_on_cuda()
    torch.testing.assert_close(values_and_gradients(layers, x), expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.filterwarnings("error:RNN module weights are not part of single contiguous chunk")
@pytest.mark.parametrize("name", ["lstm", "gru"])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 0.01), (torch.bfloat16, 0.1)])
def test_cuda_computes_in_the_asked_dtype_and_agrees_with_the_cpu(name, bias, dtype, tolerance):
    torch.manual_seed(0)
    layers, x = RecurrentLayers(name, 8, 16, bidirectional=True, bias=bias), torch.randn(3, 5, 8)
    expected = values_and_gradients(layers, x)
    with torch.autocast("cuda", torch.bfloat16, enabled=dtype == torch.bfloat16):
        assert layers.cuda()(x.cuda())[0].dtype == dtype
        found = values_and_gradients(layers, x.cuda())
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)
