"""The cells' equations, one vector at a time, with none of the library's code."""

import torch
from torch import sigmoid, tanh


def cell_step(name, cell, x, h, c):
    """The next (h, c), from the weights of `cell`."""
    width = len(h)
    U, V = cell.input.weight.split(width), cell.recurrent.weight.split(width)
    zeros = [0] * len(U)
    a = zeros if cell.input.bias is None else cell.input.bias.split(width)
    b = zeros if cell.recurrent.bias is None else cell.recurrent.bias.split(width)

    def affine(gate):
        return U[gate] @ x + a[gate] + V[gate] @ h + b[gate]

    if name in ("simple", "stacked"):
        return tanh(affine(0)), c
    if name == "gru":
        r, z = sigmoid(affine(0)), sigmoid(affine(1))
        return (1 - z) * tanh(U[2] @ x + a[2] + r * (V[2] @ h + b[2])) + z * h, c
    if name == "lstm":
        c = sigmoid(affine(1)) * c + sigmoid(affine(0)) * tanh(affine(2))
        return sigmoid(affine(3)) * tanh(c), c
    i = sigmoid(affine(0) + cell.write_peephole.weight @ c)
    c = (1 - i) * c + i * tanh(affine(1))
    return sigmoid(affine(2) + cell.show_peephole.weight @ c) * tanh(c), c


def run_cell(name, cell, inputs, state=None):
    """Every h, and the last (h, c)."""
    h, c = state or (torch.zeros(cell.hidden, dtype=torch.float64),) * 2
    outputs = []
    for x in inputs:
        h, c = cell_step(name, cell, x, h, c)
        outputs.append(h)
    return outputs, (h, c)


def assert_same_values_and_gradients(found, expected, parameters):
    parameters = list(parameters)
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-10)
    weights = torch.linspace(0.5, 1.5, found.numel(), dtype=found.dtype).view_as(found)
    ours, theirs = (torch.autograd.grad((value * weights).sum(), parameters) for value in (found, expected))
    assert all(gradient.abs().sum() > 0 for gradient in theirs)
    torch.testing.assert_close(ours, theirs, rtol=1e-8, atol=1e-9)
