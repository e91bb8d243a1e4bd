"""When a run must stop: its elapsed time and the requests to stop, which all processes agree on."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from condgen.training.distributed import Distributed


class Clock:
    """Its values change only at a `tick`, which every process must make at the same points."""

    def __init__(self, distributed: Distributed, seconds: float) -> None:
        self.distributed, self.seconds = distributed, seconds
        self.interrupted = self.stopped = self._signalled = False
        self._origin = time.monotonic() - seconds

    def tick(self, *, stopped: bool = False) -> None:
        own = [(time.monotonic() - self._origin) * self.distributed.is_main, float(self._signalled), float(stopped)]
        if self.distributed.world_size > 1:
            own = self.distributed.all_reduce(torch.tensor(own, dtype=torch.float64)).tolist()
        self.seconds = own[0]
        self.interrupted |= bool(own[1])
        self.stopped |= bool(own[2])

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
