"""Shares a training step among a CPU's cores: each worker thread takes a share of the batch, and then some weights.

A small model's operations are too short for several threads to share one. torch releases Python's lock inside each,
so threads that run whole passes side by side scale almost as processes would, with one copy of the model and the data.
"""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

import torch
from torch import Tensor, nn

from condgen.model.task import Batch
from condgen.nn._cpu.randomness import own_generator

T = TypeVar("T")
R = TypeVar("R")
Gradients = Sequence[Tensor | None]  # one for each parameter
_MAX_WORKERS = 4  # more would wait for Python's lock
_MIN_TOKENS = 200  # in a share; each pass has a fixed cost of about as many
_MAX_PARAMETERS = 30_000_000  # a larger model's products fill all cores anyway, and each worker has its own gradients


class UnfitToShare(Exception):
    """A pass on several threads would differ from the pass on one. The message says why."""


def default_workers(batch_tokens: int, parameters: int) -> int:
    if parameters > _MAX_PARAMETERS:
        return 1
    return max(min(torch.get_num_threads(), batch_tokens // _MIN_TOKENS, _MAX_WORKERS), 1)


class Workers:
    """`count` threads, among which torch's are divided. A single worker is the calling thread."""

    def __init__(self, count: int) -> None:
        self.count, self._threads = count, torch.get_num_threads()
        self._pool = ThreadPoolExecutor(count, initializer=self._take_threads) if count > 1 else None
        self._sums: dict[Tensor, Tensor] = {}

    def map(self, function: Callable[[T], R], values: Iterable[T]) -> list[R]:
        """Free workers take the next value. An error in any is raised here, once all have ended."""
        if not self._pool:
            return list(map(function, values))
        futures = [self._pool.submit(function, value) for value in values]
        wait(futures)
        return [future.result() for future in futures]

    def backward(
        self,
        forward: Callable[[Batch], tuple[Tensor, Tensor]],
        batches: Iterable[Batch],
        parameters: Sequence[nn.Parameter],
        seed: int,
    ) -> tuple[Tensor, Tensor]:
        """Sets the gradients of the loss on `batches`, which the calling thread makes: one share for each worker.

        `forward` gives a share's summed loss and its statistics. Returns their sum, and the gradients' norm.
        `UnfitToShare` leaves the gradients and torch's random numbers as they were.
        """
        global_state = torch.get_rng_state()

        def run(numbered: tuple[int, Batch]) -> tuple[Tensor, Gradients]:
            share, batch = numbered
            with own_generator(seed + share) as generator:
                loss, statistics = forward(batch)
                drawn, gradients = generator.get_state(), torch.autograd.grad(loss, parameters, allow_unused=True)
            if not generator.get_state().equal(drawn):
                raise UnfitToShare("gradient checkpointing would not repeat its dropout")
            return statistics, gradients

        try:
            statistics, gradients = zip(*self.map(run, enumerate(batches)), strict=True)
            if not torch.get_rng_state().equal(global_state):
                raise UnfitToShare("a module draws from torch's global random numbers")
        except RuntimeError as error:  # as from reentrant checkpointing; a real fault comes again on one thread
            raise UnfitToShare(f"torch raised '{error}'") from error
        finally:
            torch.set_rng_state(global_state)
        return torch.stack(statistics).sum(0), self._sum_gradients(parameters, gradients)

    def _sum_gradients(self, parameters: Sequence[nn.Parameter], shares: Sequence[Gradients]) -> Tensor:
        """Sets each parameter's gradient to the sum of its shares, always in their order. Returns the total norm."""

        def add(index: int) -> list[Tensor]:
            parameter, parts = parameters[index], [share[index] for share in shares]
            if not (given := [part for part in parts if part is not None]):
                return []
            if parameter not in self._sums:
                self._sums[parameter] = torch.empty_like(parameter)
            parameter.grad = total = self._sums[parameter]
            torch.add(given[0], given[1] if given[1:] else 0, out=total)
            for part in given[2:]:
                total += part
            return [torch.linalg.vector_norm(total)]

        order = sorted(range(len(parameters)), key=lambda index: -parameters[index].numel())
        dealt = self.map(lambda first: [n for i in order[first :: self.count] for n in add(i)], range(self.count))
        return torch.linalg.vector_norm(torch.stack([torch.zeros(()), *(norm for own in dealt for norm in own)]))

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
            torch.set_num_threads(self._threads)  # new threads start from the last number that any has set

    def _take_threads(self) -> None:
        torch.get_num_threads()  # a thread's first call sets its number, and would undo the next line later
        torch.set_num_threads(max(self._threads // self.count, 1))


def module_state(network: nn.Module) -> object:
    """A snapshot. It differs after a pass that sets a module's attribute, or changes a buffer or a weight."""
    attributes = [[(name, id(value)) for name, value in vars(module).items()] for module in network.modules()]
    return attributes, [(id(tensor), tensor._version) for tensor in (*network.buffers(), *network.parameters())]
