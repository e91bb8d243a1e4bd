"""Muon for matrices with AdamW for the rest, or plain AdamW or SGD, behind one interface."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from condgen.model.network import Network
from condgen.training.muon import MOMENTUM, Muon

_PEAK_RATES = {"muon": 1e-2, "adamw": 5e-3, "sgd": 1.0}
_ADAM_SHARE = 1.5  # beside Muon, embeddings and vectors move this much faster


class Optimizer:
    """A module may set `pretrained_rate`, such as 0.01, to have its weights moved gently: by AdamW, at that share."""

    def __init__(self, network: Network, dtype: torch.dtype) -> None:
        options = network.config.train
        self.peak = options.learning_rate or _PEAK_RATES[options.optimizer]
        self.parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        tables = {id(m.weight) for m in network.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)}
        gentle = {
            id(p): m.pretrained_rate for m in network.modules() if hasattr(m, "pretrained_rate") for p in m.parameters()
        }
        own = {
            id(parameter): module.learning_rate / self.peak
            for kind, name, module in network.config.modules()
            if module.learning_rate
            for parameter in network.parts[f"{kind}.{name}"].parameters()
        }
        matrices: dict[float, list[Tensor]] = defaultdict(list)  # by their share of the rate
        rest: dict[float, list[Tensor]] = defaultdict(list)
        for parameter in self.parameters:
            share = own.get(id(parameter), 1.0)
            is_matrix = parameter.ndim > 1 and id(parameter) not in tables and min(parameter.flatten(1).shape) > 8
            if options.optimizer != "muon" or id(parameter) in gentle:
                rest[share * cast(float, gentle.get(id(parameter), 1.0))].append(parameter)
            elif is_matrix:
                matrices[share].append(parameter)
            else:
                rest[share * _ADAM_SHARE].append(parameter)
        self.parts: list[Any] = []
        if matrices:
            self.parts.append(Muon(_groups(matrices), options.weight_decay, dtype))
        if rest and options.optimizer == "sgd":
            self.parts.append(torch.optim.SGD(_groups(rest), fused=True))
        elif rest:
            betas = (MOMENTUM, 0.98)
            self.parts.append(
                torch.optim.AdamW(_groups(rest), betas=betas, weight_decay=options.weight_decay, fused=True)
            )

    def step(self, rate: float, divisor: Tensor, skip: Tensor) -> None:
        """Steps along gradient / `divisor`, unless `skip` is 1. Both stay on the device, as for torch's GradScaler."""
        for part in self.parts:
            for group in part.param_groups:
                group["lr"] = rate * group["share"]
            part.grad_scale, part.found_inf = divisor, skip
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
