"""Drives any optimizer plugin: its parameter groups, its schedule, its state. Also checkpoint averaging."""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from condgen.config.choice import Choice
from condgen.interfaces.module import ParameterGroup, TrainedModule
from condgen.model.network import Network
from condgen.training.optimizers import Muon
from condgen.training.workers import Workers

_FULL_BATCH = 400  # target tokens. Smaller ones come with small corpora, which a full rate soon overfits.
_GRAPH_CHECKS = ("_accelerator_graph_capture_health_check", "_cuda_graph_capture_health_check")  # by torch's version


class ScheduledOptimizer:
    """The torch optimizers that a plugin built for a network, as one."""

    def __init__(
        self, network: Network, dtype: torch.dtype, lr_scale: float = 1.0, batch_tokens: float = math.inf
    ) -> None:
        """`lr_scale` applies to the learning rates that the configuration does not give.

        Those that modules bring also fall in proportion to `batch_tokens`, where an update has only a few.
        """
        component, options = Choice.model_validate(network.config.train.optimizer).load("optimizer")
        self.parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        lr = network.config.train.learning_rate or component.learning_rate * lr_scale
        module_scale = lr_scale * min(batch_tokens / _FULL_BATCH, 1)
        groups: list[dict[str, Any]] = [
            group | {"compute_dtype": dtype} for group in _parameter_groups(network, lr, module_scale)
        ]
        all_pretrained = groups and all(group["role"] == "pretrained" for group in groups)
        self.reported_lr = max(group["lr"] for group in groups) if all_pretrained else lr
        built = component(options).build(groups) if groups else []
        self.parts: list[Any] = list(built) if isinstance(built, Sequence) else [built]
        self._peaks = [[group["lr"] for group in part.param_groups] for part in self.parts]
        for part in self.parts if self.parameters and self.parameters[0].is_cpu else ():
            vars(part).update(dict.fromkeys(_GRAPH_CHECKS, lambda: None))  # they initialize CUDA if there is a GPU

    def step(self, lr_factor: float, long_run_factor: float, divisor: Tensor, skip: Tensor, workers: Workers) -> None:
        """Steps along gradient / `divisor`, unless `skip` is 1. If it can, it leaves both on the device."""
        jobs: list[Callable[[], object]] = []
        for part, peaks in zip(self.parts, self._peaks, strict=True):
            for group, peak in zip(part.param_groups, peaks, strict=True):
                group["lr"] = peak * lr_factor * (long_run_factor if group.get("lr_is_default") else 1)
            # On MPS before torch 2.13, fused optimizers ignore grad_scale and found_inf.
            if getattr(part, "_step_supports_amp_scaling", False) and not divisor.is_mps:
                part.grad_scale, part.found_inf = divisor, skip
                jobs = [*part.updates(), *jobs] if isinstance(part, Muon) else [part.step, *jobs]
            elif not skip:
                _divide_and_step(part, divisor)
        workers.map(operator.call, jobs)

    def gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.parameters if parameter.grad is not None]

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def state(self) -> dict[str, Tensor]:
        return {f"{n}/{key}": tensor for n, part in enumerate(self.parts) for key, tensor in save_state(part).items()}

    def load_state(self, tensors: Mapping[str, Tensor]) -> None:
        for number, part in enumerate(self.parts):
            load_state(part, {k.partition("/")[2]: t for k, t in tensors.items() if k.startswith(f"{number}/")})


def _divide_and_step(optimizer: torch.optim.Optimizer, divisor: Tensor) -> None:
    for parameter in _parameters_of(optimizer):
        if parameter.grad is not None:
            parameter.grad.div_(divisor)
    optimizer.step()


def save_state(optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    """By the parameter's index and the value's name. A plain number's name ends in #."""
    tensors = {}
    for index, state in optimizer.state_dict()["state"].items():
        for name, value in state.items():
            if isinstance(value, int | float):
                name, value = f"{name}#", torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
            if value is not None:
                tensors[f"{index}/{name}"] = value
    return tensors


def load_state(optimizer: torch.optim.Optimizer, tensors: Mapping[str, Tensor]) -> None:
    parameters = _parameters_of(optimizer)
    states: dict[int, dict[str, Any]] = defaultdict(dict)
    for key, tensor in tensors.items():
        index, _, name = key.partition("/")
        parameter = parameters[int(index)]
        # A fused kernel walks a parameter and its moments in memory order, so their strides must agree.
        own = torch.empty_like(parameter).copy_(tensor) if tensor.shape == parameter.shape else tensor.clone()
        states[int(index)][name.removesuffix("#")] = tensor.item() if name.endswith("#") else own
    optimizer.load_state_dict({**optimizer.state_dict(), "state": dict(states)})


def _parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _parameter_groups(network: Network, lr: float, module_scale: float) -> list[dict[str, Any]]:
    """The trained parameters in order, with a group for each run of them that shares its settings."""
    options = network.config.train
    embeddings = {module.weight for module in network.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)}
    modules = [part for part in network.parts.values() if isinstance(part, TrainedModule)]
    pretrained = {p: group for module in modules for group in module.optimizer_groups() for p in group.parameters}
    module_lr = {
        parameter: module.learning_rate
        for kind, name, module in network.config.modules()
        if module.learning_rate
        for parameter in network.parts[f"{kind}.{name}"].parameters()
    }

    def settings(parameter: nn.Parameter) -> dict[str, Any]:
        given, own = module_lr.get(parameter, options.learning_rate), pretrained.get(parameter, ParameterGroup(()))
        is_matrix = parameter.ndim > 1 and parameter not in embeddings and min(parameter.flatten(1).shape) > 8
        return {
            "lr": (given or (own.learning_rate or 0) * module_scale or lr) * own.lr_scale,
            "lr_is_default": not given,  # so that a long run may lower it
            "weight_decay": options.weight_decay if own.weight_decay is None else own.weight_decay,
            "role": "pretrained" if parameter in pretrained else "matrix" if is_matrix else "other",
        }

    trained = (parameter for parameter in network.parameters() if parameter.requires_grad)
    return [shared | {"params": list(members)} for shared, members in groupby(trained, settings)]


class WeightAverage:
    """An exponential moving average of the weights over about `steps` updates. With None, it does nothing."""

    def __init__(self, network: Network, steps: int | None) -> None:
        self.steps = steps
        self._live = {name: w.detach() for name, w in network.weights().items() if steps and w.requires_grad}
        self.tensors = {name: weight.clone() for name, weight in self._live.items()}

    def update(self, step: int, workers: Workers) -> None:
        workers.map(lambda name: self.tensors[name].lerp_(self._live[name], 1 / min(step, self.steps or 1)), self._live)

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
