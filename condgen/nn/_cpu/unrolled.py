"""A weight that every step of a loop uses. Its gradient is one large product at the end, not a small one each step."""

from typing import Any

import torch
from torch import Tensor

from condgen.nn._cpu.kernels import Packed


class Unrolled:
    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self.kernels = (
            Packed(weight, dtype),
            Packed(weight.T, dtype),
            None if bias is None else bias.detach().to(dtype),
        )
        self.steps: list[tuple[Tensor, Tensor]] = []  # each step's input and its output's gradient
        self.anchor = _WeightGradient.apply(self.steps, weight, bias)

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return _StepProduct.apply(x.to(self.kernels[0].dtype), self.anchor, self.kernels, self.steps)


class _StepProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor, kernels: Any, steps: list[tuple[Tensor, Tensor]]) -> Tensor:
        forward, ctx.transposed, bias = kernels
        ctx.steps = steps
        ctx.save_for_backward(x)
        return forward(x, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ctx.steps.append((ctx.saved_tensors[0], gradient))
        return ctx.transposed(gradient, None) if ctx.needs_input_grad[0] else None, None, None, None


class _WeightGradient(torch.autograd.Function):
    """Every step depends on its output, so autograd comes to it after all of them."""

    @staticmethod
    def forward(ctx: Any, steps: list[tuple[Tensor, Tensor]], weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.steps, ctx.dtype = steps, weight.dtype
        return weight.new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        inputs, gradients = map(torch.cat, zip(*ctx.steps, strict=True))
        ctx.steps.clear()
        return (
            None,
            (gradients.T @ inputs).to(ctx.dtype),
            gradients.sum(0, dtype=ctx.dtype) if ctx.needs_input_grad[2] else None,
        )
