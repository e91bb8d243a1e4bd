import pytest
import torch

from condgen.nn import RecurrentLayers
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
