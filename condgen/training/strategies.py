"""The ways to compute a training step: alone, on several threads, or in several processes.

A strategy's `backward` sets the gradients of the loss on some pairs, and its `run` does the optimizer's jobs.
"""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from condgen.data.batching import Indices
from condgen.data.examples import Example
from condgen.interfaces.module import is_thread_safe
from condgen.model.device import autocast
from condgen.model.network import Network
from condgen.model.task import Batch
from condgen.nn.layers import dropout_generator
from condgen.training.checkpoint import RunState
from condgen.training.distributed import Distributed
from condgen.training.objectives import Objective
from condgen.training.stream import BatchStream

logger = logging.getLogger("condgen")
T = TypeVar("T")
Gradients = Sequence[Tensor | None]  # one for each parameter
_MAX_WORKERS = 4  # more would wait for Python's lock
_MIN_TOKENS = 200  # in a share; each pass has a fixed cost of about as many
_MAX_PARAMETERS = 30_000_000  # a larger model's products fill all cores anyway, and each worker has its own gradients


class TaskLosses(nn.Module):
    """All tasks' objectives behind one `forward`, which is what DistributedDataParallel must wrap."""

    def __init__(self, network: Network, objectives: Mapping[str, Objective]) -> None:
        super().__init__()
        self.network, self.objectives = network, objectives
        self.trained = [parameter for parameter in network.parameters() if parameter.requires_grad]

    def forward(self, name: str, batch: Batch, examples: Sequence[Example]) -> tuple[Tensor, list[str], Tensor]:
        """The weighted loss; the auxiliary losses' names; and the sums of the tokens, the NLL and each of those."""
        task, config = self.network.tasks[name], self.network.config
        with autocast(config.train.precision, task.device):
            loss = self.objectives[name].loss(batch, examples)
        weights = config.tasks[name].losses
        total = sum((weights.get(key, 1) * value for key, value in loss.auxiliary.items()), loss.total)
        sums = [value.detach().float() for value in (loss.tokens, loss.nll, *loss.auxiliary.values())]
        return total, list(loss.auxiliary), torch.stack(sums)


@dataclass(frozen=True)
class StepLoss:
    """The losses of a step, summed over its pairs, and the norm of their gradient. All are scalars on the device."""

    tokens: Tensor
    nll: Tensor
    auxiliary: Mapping[str, Tensor]
    grad_norm: Tensor

    @classmethod
    def of(cls, names: Sequence[str], sums: Tensor, grad_norm: Tensor) -> Self:
        """From names and sums as `TaskLosses` gives them."""
        tokens, nll, *auxiliary = sums
        return cls(tokens, nll, dict(zip(names, auxiliary, strict=True)), grad_norm)


class Strategy:
    """Computes a step alone, on the calling thread, accumulating the gradients of `train.accumulate` batches."""

    def __init__(self, losses: TaskLosses) -> None:
        self.losses, self.options = losses, losses.network.config.train

    def backward(self, stream: BatchStream, pairs: Indices, seed: int) -> StepLoss:
        """Sets the gradients of the summed loss on `pairs`. torch's own random numbers already follow from `seed`."""
        sums = []
        for part in filter(len, np.array_split(pairs, self.options.accumulate)):
            total, names, part_sums = self.losses(stream.task.name, stream.batch(part), stream.examples(part))
            total.backward()
            sums.append(part_sums)
        return StepLoss.of(names, torch.stack(sums).sum(0), self._grad_norm(total.device))

    def run(self, jobs: Iterable[Callable[[], T]]) -> list[T]:
        """Does jobs that are independent of one another, and returns their results in order."""
        return [job() for job in jobs]

    def close(self) -> None:
        """Ends any threads."""

    def _grad_norm(self, device: torch.device) -> Tensor:
        gradients = [parameter.grad for parameter in self.losses.trained if parameter.grad is not None]
        return nn.utils.get_total_norm(gradients, foreach=device.type != "mps").float()


class Processes(Strategy):
    """DistributedDataParallel: each process takes a slice of the pairs, and the gradient is their mean."""

    def __init__(self, losses: TaskLosses, group: Distributed) -> None:
        super().__init__(losses)
        self.group = group
        # A task may leave other tasks' weights unused.
        self.ddp = nn.parallel.DistributedDataParallel(losses, broadcast_buffers=False, find_unused_parameters=True)

    def backward(self, stream: BatchStream, pairs: Indices, seed: int) -> StepLoss:
        group, sums = self.group, []
        all_parts = np.array_split(pairs, group.world_size * self.options.accumulate)
        parts = list(filter(len, all_parts[group.rank :: group.world_size]))
        weight = bool(parts)  # a process with no pairs must still take part, so it runs one that counts for nothing
        for number, part in enumerate(parts or [pairs[:1]], 1):
            with self.ddp.no_sync() if number < len(parts) else nullcontext():
                total, names, part_sums = self.ddp(stream.task.name, stream.batch(part), stream.examples(part))
                (total * weight).backward()
            sums.append(part_sums)
        return StepLoss.of(names, group.all_reduce(torch.stack(sums).sum(0) * weight), self._grad_norm(group.device))


class _UnfitToShare(Exception):
    """A pass on several threads would differ from the pass on one. The message says why."""


class Threads(Strategy):
    """`count` worker threads, among which torch's are divided. Each takes a share of the pairs, and then some jobs.

    A small model's operations are too short for several threads to share one. torch releases Python's lock inside each,
    so threads that run whole passes side by side scale almost as processes would, with one copy of the model.

    A task is shared only if its modules declare `thread_safe`, and only until a step shows that it must not be. Its
    first step runs alone, as a trial. `shares_safely` has the verdict for each task, and is kept in checkpoints.
    """

    def __init__(self, losses: TaskLosses, count: int, shares_safely: dict[str, bool]) -> None:
        super().__init__(losses)
        self.count, self.shares_safely, self._torch_threads = count, shares_safely, torch.get_num_threads()
        self._pool = ThreadPoolExecutor(count, initializer=self._take_torch_threads)
        self._step_is_shared = False
        self._buffers: dict[Tensor, Tensor] = {}  # for each parameter's summed gradient
        for task in losses.objectives:
            if unsafe := losses.network.tasks[task].unsafe_modules:
                self._stop_sharing(task, f"{unsafe[0]} does not declare 'thread_safe = True'")

    def backward(self, stream: BatchStream, pairs: Indices, seed: int) -> StepLoss:
        task = stream.task.name
        self._step_is_shared = self.shares_safely.get(task, False)
        if task not in self.shares_safely:
            return self._trial_backward(stream, pairs, seed)
        if self._step_is_shared:
            try:
                return self._shared_backward(stream, pairs, seed)
            except _UnfitToShare as reason:
                self._stop_sharing(task, str(reason))
        return super().backward(stream, pairs, seed)

    def run(self, jobs: Iterable[Callable[[], T]]) -> list[T]:
        """In a shared step, free workers take the next job. An error in any is raised here, once all have ended."""
        if not self._step_is_shared:
            return super().run(jobs)
        futures = [self._pool.submit(job) for job in jobs]
        wait(futures)
        return [future.result() for future in futures]

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        torch.set_num_threads(self._torch_threads)  # new threads start from the last number that any has set

    def _trial_backward(self, stream: BatchStream, pairs: Indices, seed: int) -> StepLoss:
        before = _snapshot(self.losses.network)
        loss = super().backward(stream, pairs, seed)
        self.shares_safely[stream.task.name] = True
        if _snapshot(self.losses.network) != before:
            self._stop_sharing(stream.task.name, "a module changes its attributes or running statistics")
        return loss

    def _shared_backward(self, stream: BatchStream, pairs: Indices, seed: int) -> StepLoss:
        """`_UnfitToShare` leaves the gradients and torch's random numbers as they were."""
        count, global_state = min(self.count, len(pairs)), torch.get_rng_state()
        names = stream.task.per_pair_losses

        def differentiate(batch: Batch, examples: Sequence[Example], share_seed: int) -> tuple[Tensor, Gradients]:
            with dropout_generator(share_seed) as generator:
                total, auxiliary, sums = self.losses(stream.task.name, batch, examples)
                if auxiliary != names:
                    raise _UnfitToShare("it has an auxiliary loss, which may compare a batch's pairs")
                after_forward = generator.get_state()
                gradients = torch.autograd.grad(total, self.losses.trained, allow_unused=True)
            if not generator.get_state().equal(after_forward):
                raise _UnfitToShare("gradient checkpointing would not repeat its dropout")
            return sums, gradients

        # Pairs are dealt out in turn, so that the shares are alike in length. This thread makes each share's batch
        # while the workers begin on the earlier ones, so featurizers and tokenizers need not be safe on threads.
        shares = enumerate(pairs[first::count] for first in range(count))
        jobs = (partial(differentiate, stream.batch(share), stream.examples(share), seed + n) for n, share in shares)
        try:
            sums, gradients = zip(*self.run(jobs), strict=True)
            if not torch.get_rng_state().equal(global_state):
                raise _UnfitToShare("a module draws from torch's global random numbers")
        except RuntimeError as error:  # as from reentrant checkpointing; a real fault comes again on one thread
            raise _UnfitToShare(f"torch raised '{error}'") from error
        finally:
            torch.set_rng_state(global_state)
        return StepLoss.of(names, torch.stack(sums).sum(0), self._sum_gradients(gradients))

    def _sum_gradients(self, shares: Sequence[Gradients]) -> Tensor:
        """Sets each parameter's gradient to the sum of its shares, always in their order. Returns the total norm."""
        parameters = self.losses.trained

        def add_up(indices: Sequence[int]) -> list[Tensor]:
            norms = []
            for index in indices:
                parameter = parameters[index]
                if parts := [part for share in shares if (part := share[index]) is not None]:
                    if parameter not in self._buffers:
                        self._buffers[parameter] = torch.empty_like(parameter)
                    parameter.grad = total = self._buffers[parameter]
                    torch.add(parts[0], parts[1] if parts[1:] else 0, out=total)
                    for part in parts[2:]:
                        total += part
                    norms.append(torch.linalg.vector_norm(total))
            return norms

        largest_first = sorted(range(len(parameters)), key=lambda index: -parameters[index].numel())
        by_worker = self.run(partial(add_up, largest_first[first :: self.count]) for first in range(self.count))
        return torch.linalg.vector_norm(torch.stack([torch.zeros(()), *chain.from_iterable(by_worker)]))

    def _stop_sharing(self, task: str, reason: str) -> None:
        self.shares_safely[task] = self._step_is_shared = False
        log = logger.warning if self.options.workers else logger.info
        log(f"The steps of the task '{task}' are not shared among workers: {reason}.")

    def _take_torch_threads(self) -> None:
        torch.get_num_threads()  # a thread's first call sets its number, and would undo the next line later
        torch.set_num_threads(max(self._torch_threads // self.count, 1))


def choose_strategy(losses: TaskLosses, group: Distributed, state: RunState) -> Strategy:
    options = losses.network.config.train
    is_one_pass_on_a_cpu = group.device.type == "cpu" and group.world_size == options.accumulate == 1
    if is_one_pass_on_a_cpu and all(map(is_thread_safe, losses.objectives.values())):
        if (count := options.workers or state.workers) > 1:
            return Threads(losses, count, state.shares_safely)
    elif (options.workers or 1) > 1:
        logger.warning("train.workers has no effect with a GPU, torchrun, 'accumulate' or another objective.")
    return Processes(losses, group) if group.world_size > 1 and losses.trained else Strategy(losses)


def default_workers(network: Network, batch_tokens: int) -> int:
    if sum(parameter.numel() for parameter in network.parameters()) > _MAX_PARAMETERS:
        return 1
    return max(min(torch.get_num_threads(), batch_tokens // _MIN_TOKENS, _MAX_WORKERS), 1)


def _snapshot(network: nn.Module) -> object:
    """A value that differs after a pass that sets a module's attribute, or changes a buffer or a weight."""
    attributes = [[(name, id(value)) for name, value in vars(module).items()] for module in network.modules()]
    return attributes, [(id(tensor), tensor._version) for tensor in (*network.buffers(), *network.parameters())]
