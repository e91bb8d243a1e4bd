"""Runs the model for requests, on two threads: short ones in shared batches, and long ones a slice at a time."""

import queue
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from condgen.errors import CondgenError

MAX_WAITING = 256
MAX_SECONDS = 120  # of work for one request
# Work is counted in steps of one hypothesis over a short source. A sentence in a beam of 5 may take about 400.
_SHORT = 5000
_SLICE = 25_000


@dataclass
class Job:
    """A request's work. Cancel its `future` to drop what is left of it.

    Attributes:
        key: Jobs with one key may share a call of `run`.
        run: Takes slices of the values, and yields the results of each before it takes the next.
        costs: The most work that each value may be.
    """

    key: Hashable
    run: Callable[[Iterable[list[Any]]], Iterable[Sequence[Any]]]
    values: list[Any]
    costs: list[float]
    future: Future[Sequence[Any]] = field(default_factory=Future)

    def finish(self, result: Sequence[Any] | Exception) -> None:
        with suppress(InvalidStateError):  # it was cancelled
            if isinstance(result, Exception):
                self.future.set_exception(result)
            else:
                self.future.set_result(result)


class Batcher:
    """Two queues of jobs, for short and for long ones, each with a thread that runs them."""

    def __init__(self) -> None:
        self._short: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._long: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._begun: list[_SlicedJob] = []
        self._torch = sys.modules.get("torch")  # an exported model has none
        self._threads = self._torch.get_num_threads() if self._torch else 0
        self._workers = [threading.Thread(target=work, daemon=True) for work in (self._run_short, self._run_long)]
        for worker in self._workers:
            worker.start()

    @property
    def waiting(self) -> int:
        return self._short.qsize() + self._long.qsize() + max(len(self._begun) - 1, 0)

    def submit(self, job: Job) -> Future[Sequence[Any]]:
        """Queues a job, or raises queue.Full."""
        if self.waiting >= MAX_WAITING:
            raise queue.Full
        (self._short if sum(job.costs) <= _SHORT else self._long).put(job)
        return job.future

    def close(self) -> None:
        for jobs, worker in zip((self._short, self._long), self._workers, strict=True):
            jobs.put(None)
            worker.join()
        if self._torch:
            self._torch.set_num_threads(self._threads)

    def _run_short(self) -> None:
        """Requests that arrive during one batch form the next, so a single request never waits for others."""
        self._leave_a_core()
        while True:
            jobs, groups = _take_all(self._short, wait=True), defaultdict(list)
            for job in jobs:
                if job and not job.future.cancelled():
                    groups[job.key].append(job)
            for group in groups.values():
                _run_together(group)
            if None in jobs:
                return

    def _run_long(self) -> None:
        """The request that has had the least time goes next, so a moderate one passes a heavy one."""
        self._leave_a_core()
        while None not in (jobs := _take_all(self._long, wait=not self._begun)):
            self._begun += map(_SlicedJob, filter(None, jobs))
            min(self._begun, key=lambda sliced: sliced.seconds).advance()
            self._begun = [sliced for sliced in self._begun if not sliced.job.future.done()]

    def _leave_a_core(self) -> None:
        if self._torch:
            self._torch.set_num_threads(max(self._threads - 1, 1))


class _SlicedJob:
    """A long job in progress, with the seconds that it has had."""

    def __init__(self, job: Job) -> None:
        self.job, self.seconds = job, 0.0
        self._results: list[Any] = []
        self._running: Iterator[Sequence[Any]] = iter(job.run(self._slices()))

    def advance(self) -> None:
        """Runs the next slice. The job fails as soon as its pace says that it would pass the limit."""
        job, began = self.job, time.monotonic()
        try:
            self._results += () if job.future.cancelled() else next(self._running)
        except Exception as error:
            return job.finish(error)
        self.seconds += time.monotonic() - began
        done = len(self._results)
        if done == len(job.values):
            job.finish(self._results)
        elif self.seconds * sum(job.costs) > MAX_SECONDS * sum(job.costs[:done]):
            advice = "Send fewer or shorter inputs, or narrow the search."
            job.finish(CondgenError(f"This request would pass the limit of {MAX_SECONDS} seconds of work. {advice}"))

    def _slices(self) -> Iterator[list[Any]]:
        values: list[Any] = []
        total = 0.0
        for value, cost in zip(self.job.values, self.job.costs, strict=True):
            if values and total + cost > _SLICE:
                yield values
                values, total = [], 0.0
            values.append(value)
            total += cost
        yield values


def _take_all(jobs: queue.SimpleQueue[Job | None], *, wait: bool) -> list[Job | None]:
    first = [jobs.get()] if wait else []
    return first + [jobs.get() for _ in range(jobs.qsize())]


def _run_together(jobs: list[Job]) -> None:
    """Runs jobs as one batch. A batch that fails is bisected, so that only the bad request gets the error."""
    try:
        (found,) = jobs[0].run([[value for job in jobs for value in job.values]])
    except Exception as error:
        if len(jobs) == 1:
            jobs[0].finish(error)
        else:
            _run_together(jobs[::2])
            _run_together(jobs[1::2])
    else:
        results = iter(found)
        for job in jobs:
            job.finish([next(results) for _ in job.values])
