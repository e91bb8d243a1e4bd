"""Runs one model for the server's coroutines: it estimates a request's work, and awaits the batcher."""

import asyncio
import json
import queue
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastapi import HTTPException
from fastapi.concurrency import run_in_threadpool

from condgen.config.search import SearchOptions
from condgen.data.codec import Codec
from condgen.data.examples import Example
from condgen.data.facts import check_splittable, pieces_of
from condgen.errors import CondgenError
from condgen.inference.results import Generation
from condgen.serving.batcher import MAX_WAITING, Batcher, Job
from condgen.serving.messages import MAX_PIECES

if TYPE_CHECKING:
    from condgen.inference.model import Model

_FILE_COST = 1000  # a picture is about as much work as a text of so many bytes


class Runner:
    """A model with threads of its own, which exist within `running`. Cancelling a call drops the rest of its work."""

    batcher: Batcher

    def __init__(self, model: "Model") -> None:
        self.model = model

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self.batcher = Batcher()
        try:
            yield
        finally:
            self.batcher.close()

    async def generate(
        self, task: str, examples: list[Example], sentences: bool | str | None = None, **search: Any
    ) -> Sequence[Generation]:
        model = self.model
        seeded = search.get("seed", model.config.search.seed) is not None  # a sample depends on its input's place
        key = object() if seeded else json.dumps([task, sentences, search])
        options = model.config.search.changed(search)
        costs = await run_in_threadpool(_search_costs, model, task, examples, sentences, options)
        return await self._run(
            Job(key, partial(model.stream, task=task, sentences=sentences, **search), examples, costs)
        )

    async def score(self, task: str, examples: Sequence[Example], targets: Sequence[str]) -> Sequence[float]:
        def score_pairs(slices: Iterable[list[Any]]) -> Iterator[list[float]]:
            return (self.model.score(*zip(*pairs, strict=True), task=task) for pairs in slices)

        pairs = list(zip(examples, targets, strict=True))
        costs = [_cost(self.model.codec(task), example, 1 + _bytes(target)) for example, target in pairs]
        return await self._run(Job(task, score_pairs, pairs, costs))

    async def _run(self, job: Job) -> Sequence[Any]:
        try:
            return await asyncio.wrap_future(self.batcher.submit(job))
        except queue.Full:
            message = f"{MAX_WAITING} requests are waiting. Try again shortly."
            raise HTTPException(503, message, {"Retry-After": "1"}) from None


def _search_costs(
    model: "Model", task: str, examples: Sequence[Example], sentences: bool | str | None, options: SearchOptions
) -> list[float]:
    """The most work that each input's search may be."""
    codec, facts, costs = model.codec(task), model.facts[task], []
    if sentences:
        check_splittable(codec)
    hypotheses = max(options.beam, options.n_candidates) * (1 + len(options.require) + len(options.require_fields))
    forced = len(options.prefix) + sum(map(len, options.require))
    for example in examples:
        pieces = sum(1 for _ in islice(pieces_of(example, codec, facts, sentences), MAX_PIECES + 1))
        if pieces > MAX_PIECES:
            raise CondgenError(f"{example.place}: it has over {MAX_PIECES} sentences or pieces. Send less at once.")
        usual_limit = facts.output_limit(_size(codec, example) // max(pieces, 1))
        length = options.max_length or max(usual_limit + forced, options.min_length)
        costs.append(_cost(codec, example, pieces * hypotheses * length))
    return costs


def _cost(codec: Codec, example: Example, steps: int) -> float:
    """The work for an input, in steps. Encoding a byte is about one, and attending to 400 doubles each later one."""
    files = sum(isinstance(value, Path) for _, value in codec.values(example))
    size = _size(codec, example) + files * _FILE_COST
    return size + steps * (1 + size / 400)


def _size(codec: Codec, example: Example) -> int:
    """An estimate of an input's positions that needs no featurizing: the bytes of a text, the kilobytes of a file."""
    values = (value for _, value in codec.values(example))
    return sum(value.stat().st_size // 1000 if isinstance(value, Path) else _bytes(str(value)) for value in values)


def _bytes(text: str) -> int:
    return len(text.encode(errors="replace"))
