"""Dynamic batching: one worker thread runs the model for many requests at once."""

import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import torch

MAX_WAITING = 256


@dataclass(frozen=True)
class Job:
    key: Hashable
    """Jobs with one key may share a call of `run`."""
    run: Callable[[list[Any]], Sequence[Any]]
    values: list[Any]
    future: Future[Sequence[Any]] = field(default_factory=Future)


class Batcher:
    """Requests that arrive during one batch form the next, so a single request never waits for others."""

    def __init__(self) -> None:
        self._waiting: queue.Queue[Job | None] = queue.Queue(MAX_WAITING)
        self._threads = torch.get_num_threads()
        self._worker = threading.Thread(target=self._work, daemon=True)
        self._worker.start()

    @property
    def waiting(self) -> int:
        return self._waiting.qsize()

    def submit(self, job: Job) -> Future[Sequence[Any]]:
        """Queues a job, or raises queue.Full."""
        self._waiting.put_nowait(job)
        return job.future

    def close(self) -> None:
        self._waiting.put(None)
        self._worker.join()
        torch.set_num_threads(self._threads)

    def _work(self) -> None:
        torch.set_num_threads(max(self._threads - 1, 1))  # a core is left for HTTP
        while True:
            jobs = [self._waiting.get(), *(self._waiting.get() for _ in range(self.waiting))]
            groups = defaultdict(list)
            for job in filter(None, jobs):
                if job.future.set_running_or_notify_cancel():
                    groups[job.key].append(job)
            for group in groups.values():
                _run(group)
            if None in jobs:
                return


def _run(jobs: list[Job]) -> None:
    """Runs jobs as one batch. A batch that fails is bisected, so that only the bad request gets the error."""
    try:
        results = iter(jobs[0].run([value for job in jobs for value in job.values]))
    except Exception as error:
        if len(jobs) == 1:
            jobs[0].future.set_exception(error)
        else:
            _run(jobs[::2])
            _run(jobs[1::2])
    else:
        for job in jobs:
            job.future.set_result([next(results) for _ in job.values])
