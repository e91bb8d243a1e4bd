"""One update of the weights, from one or more batches."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from condgen.config.schema import Config
from condgen.data.codec import Batch
from condgen.errors import CondgenError, suggest
from condgen.model.hardware import autocast
from condgen.model.task import Task
from condgen.training.optimizer import Optimizer


@dataclass(frozen=True)
class Outcome:
    tokens: int
    loss: float
    auxiliary: dict[str, float]
    applied: bool


def update_weights(task: Task, batches: Iterable[Batch], optimizer: Optimizer, rate: float, config: Config) -> Outcome:
    """Steps down the mean loss per token over all `batches`, unless its gradient is not finite."""
    options, weights = config.train, config.tasks[task.name].losses
    tokens, nll = 0, 0.0
    auxiliary: Counter[str] = Counter()
    for batch in batches:
        with autocast(options.precision, task.device):
            loss = task(batch.to(task.device), options.label_smoothing)
        for name in weights.keys() - loss.auxiliary.keys():
            raise CondgenError(f"losses.{name}: the task has no such loss. {suggest(name, loss.auxiliary)}")
        sum((weights.get(name, 1) * value for name, value in loss.auxiliary.items()), loss.total).backward()
        tokens, nll = tokens + int(loss.tokens), nll + loss.nll.item()
        auxiliary.update({name: value.item() for name, value in loss.auxiliary.items()})

    gradients = [parameter.grad for parameter in optimizer.parameters if parameter.grad is not None]
    norm = torch.nn.utils.get_total_norm(gradients, foreach=task.device.type != "mps").item() / tokens
    applied = math.isfinite(norm) and math.isfinite(nll)
    if applied:
        clipping = options.clip / norm if 0 < options.clip < norm else 1.0
        for gradient in gradients:
            gradient.mul_(clipping / tokens)
        optimizer.step(rate)
    optimizer.zero_grad()
    return Outcome(tokens, nll / tokens, {name: total / tokens for name, total in auxiliary.items()}, applied)
