"""The built-in optimizers: Muon (Jordan et al., 2024) with AdamW, plain AdamW, and SGD."""

from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from condgen.interfaces.optimizer import Optimizer

Groups = list[dict[str, Any]]
MOMENTUM = 0.85
# The first three polynomials of Polar Express (Amsel et al., 2025) do the work of four of Muon's usual one.
_ITERATIONS = [(8.2051, -22.9019, 16.4607), (4.0669, -2.8612, 0.5184), (3.9096, -2.8234, 0.5250)]
_ADAMW_LR_SCALE = 1.5  # beside Muon, embeddings and vectors move this much faster


class Sgd(Optimizer):
    learning_rate = 1.0

    def build(self, groups: Groups) -> torch.optim.Optimizer:
        return torch.optim.SGD(_merged([group | {"weight_decay": 0} for group in groups]), fused=True)


class AdamW(Optimizer):
    learning_rate = 5e-3

    def build(self, groups: Groups) -> torch.optim.Optimizer:
        return torch.optim.AdamW(_merged(groups), betas=(MOMENTUM, 0.98), fused=True)


class MuonWithAdamW(Optimizer):
    learning_rate = 1e-2

    def build(self, groups: Groups) -> list[torch.optim.Optimizer]:
        matrices = [group for group in groups if group["role"] == "matrix"]
        scales = {"other": _ADAMW_LR_SCALE, "pretrained": 1}
        rest = [group | {"lr": group["lr"] * scales[group["role"]]} for group in groups if group["role"] in scales]
        return [*([Muon(_merged(matrices), {})] if matrices else []), *([AdamW(None).build(rest)] if rest else [])]


def _merged(groups: Groups) -> Groups:
    """Joins like groups. Checkpoints know a parameter by its index in this order: by rate, as those first appear."""
    rates = list(dict.fromkeys(group["lr"] for group in groups))
    ordered = sorted(groups, key=lambda group: rates.index(group["lr"]))
    alike = groupby(ordered, lambda group: group | {"params": None, "role": None})
    return [settings | {"params": [p for group in run for p in group["params"]]} for settings, run in alike]


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, orthogonalized, and scaled to the size of an AdamW update.

    torch's own Muon always iterates in bf16, which is several times slower where that is emulated.
    """

    _step_supports_amp_scaling = True
    grad_scale: Tensor | float = 1.0
    found_inf: Tensor = torch.tensor(0.0)

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for update in self.updates():
            update()

    def updates(self) -> list[Callable[[], None]]:
        """A step as one call for each matrix, the largest first. They may run side by side."""
        pairs = [(p, group) for group in self.param_groups for p in group["params"] if p.grad is not None]
        for parameter, _ in pairs:
            if not self.state[parameter]:
                self.state[parameter]["momentum"] = torch.zeros_like(parameter)
        return [partial(self._update, *pair) for pair in sorted(pairs, key=lambda pair: -pair[0].numel())]

    @torch.no_grad()
    def _update(self, parameter: Any, group: dict[str, Any]) -> None:
        gradient = parameter.grad.div_(self.grad_scale).nan_to_num_(0, 0, 0)
        momentum, applies = self.state[parameter]["momentum"], 1 - self.found_inf.to(parameter.device)
        momentum.lerp_(gradient, (1 - MOMENTUM) * applies)
        direction = gradient.lerp_(momentum, MOMENTUM).flatten(1)
        update = orthogonalize(direction.to(group["compute_dtype"])).reshape(parameter.shape)
        size = group["lr"] * 0.2 * max(direction.shape) ** 0.5
        parameter.mul_(1 - group["lr"] * group["weight_decay"] * applies)
        parameter.addcmul_(gradient.copy_(update), applies, value=-size)  # mixed types would be slower


def orthogonalize(x: Tensor) -> Tensor:
    """Newton-Schulz iterations, X ← (a + b XXᵀ + c (XXᵀ)²) X, which bring the singular values near 1.

    A tall X is multiplied from the right instead, by the smaller XᵀX.
    """
    is_tall, x = x.size(0) > x.size(1), x / x.norm().clamp(min=1e-7)
    if x.dtype != torch.bfloat16 and max(x.shape) >= 2 * min(x.shape):
        return x @ _factor_from_gram(x.T @ x) if is_tall else _factor_from_gram(x @ x.T) @ x
    for a, b, c in _ITERATIONS:
        gram = x.T @ x if is_tall else x @ x.T
        factor = torch.addmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.addmm(x, x, factor, beta=a) if is_tall else torch.addmm(x, factor, x, beta=a)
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
