"""Muon for matrices with AdamW for the rest, or plain AdamW or SGD, behind one interface."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from condgen.config.schema import TrainOptions

_PEAK_RATES = {"muon": 1e-2, "adamw": 5e-3, "sgd": 1.0}
_ADAM_SHARE = 1.5  # beside Muon, embeddings and vectors move this much faster
_MOMENTUM = 0.85
# The first three polynomials of Polar Express (Amsel et al., 2025) do the work of four of Muon's usual one.
_ITERATIONS = [(8.2051, -22.9019, 16.4607), (4.0669, -2.8612, 0.5184), (3.9096, -2.8234, 0.5250)]


class Optimizer:
    """A module may set `pretrained_rate`, such as 0.01, to have its weights moved gently: by AdamW, at that share."""

    def __init__(self, network: nn.Module, options: TrainOptions, dtype: torch.dtype) -> None:
        self.peak = options.learning_rate or _PEAK_RATES[options.optimizer]
        self.parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        tables = {id(m.weight) for m in network.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)}
        gentle = {
            id(p): m.pretrained_rate for m in network.modules() if hasattr(m, "pretrained_rate") for p in m.parameters()
        }
        matrices: dict[Any, list[Tensor]] = defaultdict(list)  # by their share of the rate
        rest: dict[Any, list[Tensor]] = defaultdict(list)
        for parameter in self.parameters:
            is_matrix = parameter.ndim > 1 and id(parameter) not in tables and min(parameter.flatten(1).shape) > 8
            if options.optimizer != "muon" or id(parameter) in gentle:
                rest[gentle.get(id(parameter), 1.0)].append(parameter)
            elif is_matrix:
                matrices[1.0].append(parameter)
            else:
                rest[_ADAM_SHARE].append(parameter)
        self.parts: list[torch.optim.Optimizer] = []
        if matrices:
            self.parts.append(Muon(_groups(matrices), options.weight_decay, dtype))
        if rest and options.optimizer == "sgd":
            self.parts.append(torch.optim.SGD(_groups(rest)))
        elif rest:
            betas = (_MOMENTUM, 0.98)
            self.parts.append(
                torch.optim.AdamW(_groups(rest), betas=betas, weight_decay=options.weight_decay, fused=True)
            )

    def step(self, rate: float) -> None:
        for part in self.parts:
            for group in part.param_groups:
                group["lr"] = rate * group["share"]
            part.step()

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def state(self) -> dict[str, Tensor]:
        return {
            f"{number}/{index}/{name}": tensor
            for number, part in enumerate(self.parts)
            for index, state in part.state_dict()["state"].items()
            for name, tensor in state.items()
        }

    def load_state(self, tensors: Mapping[str, Tensor]) -> None:
        states: list[dict[int, dict[str, Tensor]]] = [defaultdict(dict) for _ in self.parts]
        for key, tensor in tensors.items():
            number, index, name = key.split("/")
            states[int(number)][int(index)][name] = tensor
        for part, state in zip(self.parts, states, strict=True):
            part.load_state_dict({**part.state_dict(), "state": dict(state)})


def _groups(by_share: Mapping[float, list[Tensor]]) -> list[dict[str, Any]]:
    return [{"params": parameters, "share": share} for share, parameters in by_share.items()]


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, orthogonalized, and scaled to the size of an AdamW update.

    torch's own Muon always iterates in bf16, which is several times slower where that is emulated.
    """

    def __init__(self, groups: Iterable[dict[str, Any]], weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__(groups, {"lr": 0.0, "weight_decay": weight_decay})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                state = self.state[parameter]
                if not state:
                    state["momentum"] = torch.zeros_like(parameter)
                state["momentum"].lerp_(parameter.grad, 1 - _MOMENTUM)
                direction = parameter.grad.lerp(state["momentum"], _MOMENTUM).flatten(1)
                update = orthogonalize(direction.to(self.dtype)).reshape(parameter.shape)
                parameter.mul_(1 - group["lr"] * group["weight_decay"])
                parameter.add_(update, alpha=-group["lr"] * 0.2 * max(direction.shape) ** 0.5)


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
