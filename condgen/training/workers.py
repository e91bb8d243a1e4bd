"""Shares a training step among a CPU's cores: each worker thread takes a share of the batch, and then some weights.

A small model's operations are too short for several threads to share one. torch releases Python's lock inside each,
so threads that run whole passes side by side scale almost as processes would, with one copy of the model and the data.
"""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")
R = TypeVar("R")
Gradients = Sequence[Tensor | None]  # one for each parameter
_MAX_WORKERS = 4  # more would wait for Python's lock
_MIN_TOKENS = 200  # in a share; each pass has a fixed cost of about as many
_MAX_PARAMETERS = 30_000_000  # a larger model's products fill all cores anyway, and each worker has its own gradients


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
        """Free workers take the next value. An error in any is raised here."""
        return list((self._pool.map if self._pool else map)(function, values))

    def sum_gradients(self, parameters: Sequence[nn.Parameter], shares: Sequence[Gradients]) -> Tensor:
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


def shared_state(network: nn.Module) -> object:
    """A snapshot of all that passes on several threads could race for. It differs after a pass that touches any.

    That is torch's global random numbers, tensors such as running statistics, and the modules' attributes.
    """
    attributes = [[(name, id(value)) for name, value in vars(module).items()] for module in network.modules()]
    tensors = [(id(tensor), tensor._version) for tensor in (*network.buffers(), *network.parameters())]
    return torch.get_rng_state().numpy().tobytes(), tensors, attributes
