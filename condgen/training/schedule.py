"""How long a run lasts, how the learning rate and dropout move over it, and the clock that times it."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from condgen.config.schema import TrainOptions
from condgen.training.distributed import Distributed

_SHORT_RUN = 800  # steps. Past this, the best peak rate falls with the root of the run's length.
DROPOUT_GROWTH = 0.15
MAX_DEFAULT_EPOCHS = 40  # on 500 pairs more gain nothing, and their small batches are slow


def default_batch_tokens(tokens: int) -> int:
    """1,000, unless the corpus is so small that an epoch would be only a few updates."""
    return min(max(tokens // 40, 100), 1000)


@dataclass(frozen=True)
class Schedule:
    """The budget of a run over `pairs` training pairs, and its schedules for the learning rate and for dropout."""

    options: TrainOptions
    pairs: int
    max_default_epochs: float = MAX_DEFAULT_EPOCHS

    @property
    def epochs(self) -> float | None:
        """With no budget, a small corpus gets many epochs and a large one few: 8 for 30,000 pairs, 2 for 500,000."""
        options = self.options
        if options.epochs or options.minutes or options.steps is not None:
            return options.epochs
        return min(max(round(1400 / math.sqrt(self.pairs)), 2), self.max_default_epochs)

    def progress(self, step: int, epochs: float, seconds: float, reserve: float) -> float:
        """The fraction used of whichever budget is nearest its end. `reserve` seconds are kept for validating."""
        fractions = [
            epochs / self.epochs if self.epochs else 0,
            step / self.options.steps if self.options.steps else 0,
        ]
        if self.options.minutes:
            allowed = 60 * self.options.minutes
            fractions.append(seconds / max(allowed - reserve, allowed / 2))
        return min(max(fractions), 1.0)

    def lr_factor(self, step: int, progress: float) -> float:
        """Linear warmup, a plateau, then a linear decay that reaches zero as the budget ends."""
        warmup = (step + 1) / max(self.options.warmup, 1)
        decay = (1 - progress) / self.options.decay if self.options.decay else 1.0
        return min(warmup, decay, 1.0)

    def long_run_factor(self, step: int, progress: float) -> float:
        """√(800 / the run's expected steps), at most 1. It lowers default learning rates, and no given one."""
        if self.options.learning_rate or step <= self.options.warmup:
            return 1.0
        return math.sqrt(min(_SHORT_RUN * progress / step, 1.0))

    def dropout(self, epochs: float) -> float:
        """Unless it is given: 0 while every example is new, then more with each doubling of a task's epochs."""
        if self.options.dropout is not None:
            return self.options.dropout
        growth = DROPOUT_GROWTH if self.options.dropout_growth is None else self.options.dropout_growth
        return min(growth * math.log2(max(epochs, 1)), 0.4)


class Clock:
    """A run's elapsed time and the requests to stop it, on which all processes agree.

    Its values change only at a `tick`, which every process must make at the same points.
    """

    def __init__(self, distributed: Distributed, seconds: float) -> None:
        self.distributed, self.seconds = distributed, seconds
        self.interrupted = self.stopped = self._signalled = False
        self._origin = time.monotonic() - seconds

    def tick(self, *, stopped: bool = False) -> None:
        seconds = (time.monotonic() - self._origin) * self.distributed.is_main
        readings = [seconds, float(self._signalled), float(stopped)]
        if self.distributed.world_size > 1:
            readings = self.distributed.all_reduce(torch.tensor(readings, dtype=torch.float64)).tolist()
        self.seconds = readings[0]
        self.interrupted |= bool(readings[1])
        self.stopped |= bool(readings[2])

    @contextmanager
    def deferring_signals(self) -> Iterator[None]:
        """Inside, a first Ctrl-C or SIGTERM only sets `interrupted` at the next tick. A second acts at once."""
        numbers = [signal.SIGINT, signal.SIGTERM] if threading.current_thread() is threading.main_thread() else []

        def restore() -> None:
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

        def request_stop(*_: object) -> None:
            self._signalled = True
            restore()

        previous = {number: signal.signal(number, request_stop) for number in numbers}
        try:
            yield
        finally:
            restore()
