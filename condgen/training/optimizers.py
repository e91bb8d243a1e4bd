"""How gradients become new weights: the driver of any optimizer plugin, the built-in ones, and checkpoint averaging.

The built-in ones are Muon (Jordan et al., 2024) with AdamW, plain AdamW, and SGD.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from condgen.interfaces.module import ParameterGroup
from condgen.interfaces.optimizer import Optimizer
from condgen.model.network import Network

Groups = list[dict[str, Any]]
Job = Callable[[], object]
_FULL_BATCH = 400  # target tokens. Smaller ones come with small corpora, which a full rate soon overfits.
_GRAPH_CHECKS = ("_accelerator_graph_capture_health_check", "_cuda_graph_capture_health_check")  # by torch's version
MOMENTUM = 0.85
# The first three polynomials of Polar Express (Amsel et al., 2025) do the work of four of Muon's usual one.
_ITERATIONS = [(8.2051, -22.9019, 16.4607), (4.0669, -2.8612, 0.5184), (3.9096, -2.8234, 0.5250)]
_ADAMW_LR_SCALE = 1.5  # beside Muon, embeddings and vectors move this much faster


class ScheduledOptimizer:
    """The torch optimizers that a plugin built for a network, as one."""

    def __init__(
        self, network: Network, dtype: torch.dtype, lr_scale: float = 1.0, batch_tokens: float = math.inf
    ) -> None:
        """`lr_scale` applies to the learning rates that the configuration does not give.

        Those that modules bring also fall in proportion to `batch_tokens`, where an update has only a few.
        """
        component, options = network.config.train.optimizer.load("optimizer")
        self.parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        lr = network.config.train.learning_rate or component.learning_rate * lr_scale
        module_scale = lr_scale * min(batch_tokens / _FULL_BATCH, 1)
        groups: Groups = [group | {"compute_dtype": dtype} for group in _parameter_groups(network, lr, module_scale)]
        all_pretrained = groups and all(group["role"] == "pretrained" for group in groups)
        self.reported_lr = max(group["lr"] for group in groups) if all_pretrained else lr
        built = component(options).build(groups) if groups else []
        self.parts: list[Any] = list(built) if isinstance(built, Sequence) else [built]
        self._peaks = [[group["lr"] for group in part.param_groups] for part in self.parts]
        for part in self.parts if self.parameters and self.parameters[0].is_cpu else ():
            vars(part).update(dict.fromkeys(_GRAPH_CHECKS, lambda: None))  # they initialize CUDA if there is a GPU

    def set_learning_rates(self, factor: float, long_run_factor: float) -> None:
        """Sets each group's rate to `factor` times its peak; and times `long_run_factor`, if that peak is a default."""
        for part, peaks in zip(self.parts, self._peaks, strict=True):
            for group, peak in zip(part.param_groups, peaks, strict=True):
                group["lr"] = peak * factor * (long_run_factor if group.get("lr_is_default") else 1)

    def step(self, divisor: Tensor, skip: Tensor, run: Callable[[list[Job]], object]) -> None:
        """Steps along gradient / `divisor`, unless `skip` is 1.

        A fused optimizer reads both on the device, and `run` does its jobs, perhaps side by side. One that has
        `step_jobs` is split into those; any other is one job, which goes first since it may be the longest.
        """
        jobs: list[Job] = []
        for part in self.parts:
            # On MPS before torch 2.13, fused optimizers ignore grad_scale and found_inf.
            if getattr(part, "_step_supports_amp_scaling", False) and not divisor.is_mps:
                part.grad_scale, part.found_inf = divisor, skip
                jobs = [*jobs, *part.step_jobs()] if hasattr(part, "step_jobs") else [part.step, *jobs]
            elif not skip:
                _divide_and_step(part, divisor)
        run(jobs)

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
        value = torch.empty_like(parameter).copy_(tensor) if tensor.shape == parameter.shape else tensor.clone()
        states[int(index)][name.removesuffix("#")] = tensor.item() if name.endswith("#") else value
    optimizer.load_state_dict({**optimizer.state_dict(), "state": dict(states)})


def _parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _parameter_groups(network: Network, lr: float, module_scale: float) -> Groups:
    """The trained parameters in order, with a group for each run of them that shares its settings."""
    options = network.config.train
    embeddings = {module.weight for module in network.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)}
    declared = [group for module in network.trained_modules for group in module.optimizer_groups()]
    pretrained = {parameter: group for group in declared for parameter in group.parameters}
    module_lr = {
        parameter: module.learning_rate
        for kind, name, module in network.config.modules()
        if module.learning_rate
        for parameter in network.components[f"{kind}.{name}"].parameters()
    }

    def settings(parameter: nn.Parameter) -> dict[str, Any]:
        given, group = module_lr.get(parameter, options.learning_rate), pretrained.get(parameter, ParameterGroup(()))
        is_matrix = parameter.ndim > 1 and parameter not in embeddings and min(parameter.flatten(1).shape) > 8
        return {
            "lr": (given or (group.learning_rate or 0) * module_scale or lr) * group.lr_scale,
            "lr_is_default": not given,  # so that a long run may lower it
            "weight_decay": options.weight_decay if group.weight_decay is None else group.weight_decay,
            "role": "pretrained" if parameter in pretrained else "matrix" if is_matrix else "other",
        }

    trained = (parameter for parameter in network.parameters() if parameter.requires_grad)
    return [shared | {"params": list(members)} for shared, members in groupby(trained, settings)]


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
        for job in self.step_jobs():
            job()

    def step_jobs(self) -> list[Job]:
        """A step as one job for each matrix, the largest first. They may run side by side."""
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


class WeightAverage:
    """An exponential moving average of the weights over about `steps` updates. With None, it does nothing."""

    def __init__(self, network: Network, steps: int | None) -> None:
        self.steps = steps
        self._live = {name: w.detach() for name, w in network.weights().items() if steps and w.requires_grad}
        self.tensors = {name: weight.clone() for name, weight in self._live.items()}

    def updates(self, step: int) -> list[Job]:
        """A job for each weight, which moves its average towards it."""
        rate = 1 / min(step, self.steps or 1)
        return [partial(self.tensors[name].lerp_, weight, rate) for name, weight in self._live.items()]

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside, the network holds the averaged weights."""
        unaveraged = {name: weight.clone() for name, weight in self._live.items()}
        for name, weight in self._live.items():
            weight.copy_(self.tensors[name])
        try:
            yield
        finally:
            for name, weight in self._live.items():
                weight.copy_(unaveraged[name])
