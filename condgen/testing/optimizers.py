"""The contract of an optimizer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from condgen.interfaces.optimizer import Optimizer
from condgen.testing.expectations import expect, expect_same
from condgen.training.optimizers import load_state, save_state

_SHAPES = {"matrix": (12, 10), "other": (10,), "pretrained": (10, 12)}


def check_optimizer(plugin: Optimizer) -> None:
    weights = [nn.Parameter(torch.randn(shape)) for shape in _SHAPES.values()]
    optimizers = _build(plugin, weights)
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    expect(
        sorted(id(weight) for group in groups for weight in group["params"]) == sorted(map(id, weights)),
        "Every parameter must be in exactly one group of one optimizer.",
    )
    expect(all("lr_is_default" in group for group in groups), "A group that is split or copied must keep its keys.")
    before = _copies(weights)
    _descend(optimizers, weights)
    expect(
        all(weight.norm() < old.norm() for weight, old in zip(weights, before, strict=True)),
        "Steps do not lower the loss of every parameter. Move each against its gradient.",
    )
    states = list(map(save_state, optimizers))
    expect(
        all(isinstance(value, Tensor) for state in states for value in state.values()),
        "The optimizer's state may hold only tensors and numbers, since a checkpoint holds no pickle.",
    )
    copies = _copies(weights)
    resumed = _build(plugin, copies)
    for optimizer, state in zip(resumed, states, strict=True):
        load_state(optimizer, state)
    _descend(optimizers, weights)
    _descend(resumed, copies)
    expect(
        all(map(torch.equal, weights, copies)),
        "A resumed optimizer takes other steps. Keep all that changes in 'self.state[parameter]'.",
    )
    for group in groups:
        group["lr"] = 0.0
    _descend(optimizers, weights)
    expect_same(weights, copies, "The weights move at a rate of 0. Read each group's 'lr' at each step.")


def _build(plugin: Optimizer, weights: Sequence[Tensor]) -> list[Any]:
    shared = {"lr": min(plugin.learning_rate, 0.1), "weight_decay": 0.0, "lr_is_default": True}
    groups = [{"params": [weight], "role": role, **shared} for role, weight in zip(_SHAPES, weights, strict=True)]
    built = plugin.build([group | {"compute_dtype": torch.float32} for group in groups])
    return list(built) if isinstance(built, Sequence) else [built]


def _descend(optimizers: Sequence[Any], weights: Sequence[Tensor]) -> None:
    """Three steps down the sum of the weights' squares."""
    for _ in range(3):
        for weight in weights:
            weight.grad = weight.detach().clone()
        for optimizer in optimizers:
            optimizer.step()


def _copies(weights: Sequence[Tensor]) -> list[Tensor]:
    return [nn.Parameter(weight.detach().clone()) for weight in weights]
