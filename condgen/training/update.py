"""One update of the weights, from one or more batches in each process."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from condgen.data.batching import Indices
from condgen.data.codec import Batch
from condgen.model.device import autocast, compute_dtype
from condgen.model.network import Network
from condgen.training.distributed import Team
from condgen.training.optimizer import Optimizer
from condgen.training.stream import BatchStream


@dataclass(frozen=True)
class Outcome:
    tokens: int
    loss: float
    auxiliary: dict[str, float]
    applied: bool


class _Objective(nn.Module):
    """All tasks behind one `forward`, which is what DistributedDataParallel must wrap."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, name: str, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """The weighted loss, and the sums to report."""
        task, config = self.network.tasks[name], self.network.config
        with autocast(config.train.precision, task.device):
            loss = task(batch, config.train.label_smoothing)
        weights = config.tasks[name].losses
        total = sum((weights.get(key, 1) * value for key, value in loss.auxiliary.items()), loss.total)
        sums = {" tokens": loss.tokens, " nll": loss.nll, **loss.auxiliary}
        return total, {key: value.detach().float() for key, value in sums.items()}


class Updater:
    def __init__(self, network: Network, team: Team) -> None:
        self.options, self.team = network.config.train, team
        self.optimizer = Optimizer(network, compute_dtype(self.options.precision, team.device))
        self._objective = team.wrap(_Objective(network)) if self.optimizer.parameters else _Objective(network)

    def update(self, name: str, stream: BatchStream, rate: float) -> Outcome:
        """Steps down the mean loss per token of the stream's next pairs, unless its gradient is not finite."""
        names, sums = self.queue(name, stream, rate)
        tokens, nll, *auxiliary, norm = sums.tolist()  # the step's one wait for the device, after all its work
        means = {key: total / tokens for key, total in zip(names[2:], auxiliary, strict=True)}
        return Outcome(int(tokens), nll / tokens, means, math.isfinite(norm + nll))

    def queue(self, name: str, stream: BatchStream, rate: float) -> tuple[list[str], Tensor]:
        """Hands the device all the work of an update. Returns the names of its sums, and those with the norm."""
        team, clip = self.team, self.options.clip
        parts = np.array_split(stream.draw(), team.size * self.options.accumulate)
        names, sums = self._backward(name, stream, parts[team.rank :: team.size], parts[0][:1])
        sums = team.total(sums)
        gradients = [parameter.grad for parameter in self.optimizer.parameters if parameter.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients, foreach=team.device.type != "mps").float()
        divisor = sums[0] / team.size  # the team's gradient is a mean over its processes
        divisor = torch.maximum(divisor, norm / clip) if clip else divisor
        self.optimizer.step(rate, divisor, skip=(~(norm + sums[1]).isfinite()).float())
        self.optimizer.zero_grad()
        return names, torch.cat([sums, norm[None]])

    def _backward(
        self, name: str, stream: BatchStream, parts: Sequence[Indices], spare: Indices
    ) -> tuple[list[str], Tensor]:
        """A process with no pairs of its own must still take part, so it runs a `spare` one that counts for nothing."""
        own = [part for part in parts if len(part)]
        rows = []
        for number, part in enumerate(own or [spare], 1):
            waits = number < len(own) and isinstance(self._objective, nn.parallel.DistributedDataParallel)
            with self._objective.no_sync() if waits else nullcontext():  # type: ignore[operator]
                total, sums = self._objective(name, stream.batch(part).to(self.team.device))
                (total * bool(own)).backward()
            rows.append(torch.stack(list(sums.values())))
        return list(sums), torch.stack(rows).sum(0) * bool(own)
