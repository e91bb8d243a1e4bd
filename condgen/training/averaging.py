"""An exponential moving average of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager

from condgen.model.network import Network


class WeightAverage:
    """Over about the last `steps` updates. With None, it leaves the weights as they are."""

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
