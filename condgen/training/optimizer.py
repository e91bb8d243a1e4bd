"""The optimizer: Muon for matrices with AdamW for the rest, or plain AdamW or SGD. Also checkpoint averaging."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from condgen.interfaces.module import TrainedModule
from condgen.model.network import Network
from condgen.training.muon import MOMENTUM, Muon

_DEFAULT_LR = {"muon": 1e-2, "adamw": 5e-3, "sgd": 1.0}
_BETAS = (MOMENTUM, 0.98)
_ADAMW_LR_SCALE = 1.5  # beside Muon, embeddings and vectors move this much faster
_GRAPH_CHECKS = ("_accelerator_graph_capture_health_check", "_cuda_graph_capture_health_check")  # by torch's version


class _Setting(NamedTuple):
    lr_scale: float  # of the optimizer's peak learning rate
    lr_is_default: bool  # whether the user gave none, so that a long run may lower it


class Optimizer:
    """One or two torch optimizers, whose parameter groups follow from the modules and the configuration."""

    def __init__(self, network: Network, dtype: torch.dtype) -> None:
        options = network.config.train
        self.lr = options.learning_rate or _DEFAULT_LR[options.optimizer]
        self.parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        matrices, rest = _settings(network, self.lr)
        self.parts: list[Any] = [Muon(_groups(matrices), options.weight_decay, dtype)] if matrices else []
        if rest and options.optimizer == "sgd":
            self.parts.append(torch.optim.SGD(_groups(rest), fused=True))
        elif rest:
            adamw = torch.optim.AdamW(
                _groups(rest), betas=(MOMENTUM, 0.98), weight_decay=options.weight_decay, fused=True
            )
            if next(iter(rest)).is_cpu:  # this check would initialize CUDA wherever there is a GPU
                vars(adamw).update(dict.fromkeys(_GRAPH_CHECKS, lambda: None))
            self.parts.append(adamw)

    def step(self, lr_factor: float, long_run_factor: float, divisor: Tensor, skip: Tensor) -> None:
        """Steps along gradient / `divisor`, unless `skip` is 1. Both stay on the device, as for torch's GradScaler."""
        if divisor.is_mps:  # before torch 2.13, its fused optimizers ignore grad_scale and found_inf
            if skip:
                return
            for gradient in self.gradients():
                gradient.div_(divisor)
            divisor = torch.ones_like(divisor)
        for part in self.parts:
            for group in part.param_groups:
                lr_scale, lr_is_default = group["setting"]
                group["lr"] = self.lr * (lr_factor * (long_run_factor if lr_is_default else 1)) * lr_scale
            part.grad_scale, part.found_inf = divisor, skip
            part.step()

    def gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.parameters if parameter.grad is not None]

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
        parameters = [[each for group in part.param_groups for each in group["params"]] for part in self.parts]
        for key, tensor in tensors.items():
            number, index, name = key.split("/")
            parameter = parameters[int(number)][int(index)]
            # A fused kernel walks a parameter and its moments in memory order, so their strides must agree.
            restored = torch.empty_like(parameter).copy_(tensor) if tensor.shape == parameter.shape else tensor
            states[int(number)][int(index)][name] = restored
        for part, state in zip(self.parts, states, strict=True):
            part.load_state_dict({**part.state_dict(), "state": dict(state)})


def _settings(network: Network, lr: float) -> tuple[dict[Tensor, _Setting], dict[Tensor, _Setting]]:
    """The trained parameters with their settings: those for Muon, and the rest."""
    options = network.config.train
    embeddings = {module.weight for module in network.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)}
    modules = [part for part in network.parts.values() if isinstance(part, TrainedModule)]
    pretrained = {p: group for module in modules for group in module.optimizer_groups() for p in group.parameters}
    own_lr = {
        parameter: module.learning_rate
        for kind, name, module in network.config.modules()
        if module.learning_rate
        for parameter in network.parts[f"{kind}.{name}"].parameters()
    }
    matrices: dict[Tensor, _Setting] = {}
    rest: dict[Tensor, _Setting] = {}
    for parameter in (parameter for parameter in network.parameters() if parameter.requires_grad):
        scale, is_default = own_lr.get(parameter, lr) / lr, not (options.learning_rate or parameter in own_lr)
        if parameter in pretrained:
            rest[parameter] = _Setting(scale * pretrained[parameter].lr_scale, is_default)
        elif options.optimizer != "muon":
            rest[parameter] = _Setting(scale, is_default)
        elif parameter.ndim > 1 and parameter not in embeddings and min(parameter.flatten(1).shape) > 8:
            matrices[parameter] = _Setting(scale, is_default)
        else:
            rest[parameter] = _Setting(scale * _ADAMW_LR_SCALE, is_default)
    return matrices, rest


def _groups(settings: Mapping[Tensor, _Setting]) -> list[dict[str, Any]]:
    """Checkpoints know a parameter by its index in this order: by `lr_scale`, as those first appear."""
    scales = list(dict.fromkeys(setting.lr_scale for setting in settings.values()))
    ordered = sorted(settings, key=lambda parameter: scales.index(settings[parameter].lr_scale))
    return [{"params": list(members), "setting": setting} for setting, members in groupby(ordered, settings.get)]


class WeightAverage:
    """An exponential moving average of the weights over about `steps` updates. With None, it does nothing."""

    def __init__(self, network: Network, steps: int | None) -> None:
        self.steps = steps
        self._live = {name: w.detach() for name, w in network.weights().items() if steps and w.requires_grad}
        self.tensors = {name: weight.clone() for name, weight in self._live.items()}

    def update(self, step: int) -> None:
        for name, weight in self._live.items():
            self.tensors[name].lerp_(weight, 1 / min(step, self.steps or 1))

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside, the network holds the averaged weights."""
        own = {name: weight.clone() for name, weight in self._live.items()}
        for name, weight in self._live.items():
            weight.copy_(self.tensors[name])
        try:
            yield
        finally:
            for name, weight in self._live.items():
                weight.copy_(own[name])
