"""Lion (Chen et al., 2023): every weight moves by the learning rate, in the direction of its momentum."""

from typing import Any

import torch

import condgen


class Lion(condgen.Optimizer):
    class Options(condgen.Options):
        betas: tuple[float, float] = (0.9, 0.99)
        """How much of the momentum goes into a step, and how much of it is kept."""

    learning_rate = 1e-3

    def build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        return _Lion(groups, {"betas": self.options.betas})


class _Lion(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                direction = weight.grad.lerp(momentum, group["betas"][0]).sign()
                weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=group["lr"])
                momentum.lerp_(weight.grad, 1 - group["betas"][1])
