"""Muon (Jordan et al., 2024): an optimizer for matrices."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.85
# The first three polynomials of Polar Express (Amsel et al., 2025) do the work of four of Muon's usual one.
_ITERATIONS = [(8.2051, -22.9019, 16.4607), (4.0669, -2.8612, 0.5184), (3.9096, -2.8234, 0.5250)]


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, orthogonalized, and scaled to the size of an AdamW update.

    torch's own Muon always iterates in bf16, which is several times slower where that is emulated.
    """

    grad_scale: Tensor
    found_inf: Tensor

    def __init__(self, groups: Iterable[dict[str, Any]], weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__(groups, {"lr": 0.0, "weight_decay": weight_decay})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        go = 1 - self.found_inf
        for group in self.param_groups:
            shrink = 1 - group["lr"] * group["weight_decay"] * go
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                state = self.state[parameter]
                if not state:
                    state["momentum"] = torch.zeros_like(parameter)
                gradient = parameter.grad.div_(self.grad_scale).nan_to_num_(0, 0, 0)
                state["momentum"].lerp_(gradient, (1 - MOMENTUM) * go)
                direction = gradient.lerp_(state["momentum"], MOMENTUM).flatten(1)
                update = orthogonalize(direction.to(self.dtype)).reshape(parameter.shape)
                parameter.mul_(shrink).addcmul_(update, go, value=-group["lr"] * 0.2 * max(direction.shape) ** 0.5)


def orthogonalize(x: Tensor) -> Tensor:
    """Newton-Schulz iterations, X ← (a + b XXᵀ + c (XXᵀ)²) X, which bring the singular values near 1."""
    if x.size(0) > x.size(1):
        return orthogonalize(x.T).T
    x = x / x.norm().clamp(min=1e-7)
    if x.dtype != torch.bfloat16 and x.size(1) >= 2 * x.size(0):
        return _factor_from_gram(x @ x.T) @ x
    for a, b, c in _ITERATIONS:
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _factor_from_gram(gram: Tensor) -> Tensor:
    """The product of all iterations' factors, from the small square XXᵀ alone. Too delicate for bf16."""
    product = None
    for left, (a, b, c) in zip(range(len(_ITERATIONS) - 1, -1, -1), _ITERATIONS, strict=True):
        factor = torch.addmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal().add_(a)
        product = factor if product is None else factor @ product
        if left:
            gram = factor @ gram @ factor
    assert product is not None
    return product
