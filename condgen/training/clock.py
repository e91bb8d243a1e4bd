"""A run's time and its requests to stop, as the whole team agrees on them."""

import time

import torch

from condgen.training.distributed import Team


class Clock:
    """Its values change only at a `tick`, which every process must make at the same points."""

    def __init__(self, team: Team, seconds: float) -> None:
        self.team, self.seconds = team, seconds
        self.interrupted = self.stopped = False
        self._origin = time.monotonic() - seconds

    def tick(self, *, interrupted: bool = False, stopped: bool = False) -> None:
        own = [(time.monotonic() - self._origin) * self.team.leads, float(interrupted), float(stopped)]
        if self.team.size > 1:
            own = self.team.total(torch.tensor(own, dtype=torch.float64)).tolist()
        self.seconds = own[0]
        self.interrupted |= bool(own[1])
        self.stopped |= bool(own[2])
