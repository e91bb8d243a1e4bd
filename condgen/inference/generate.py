"""From examples to outputs, under one set of search settings."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count, repeat
from typing import Any

import torch

from condgen.config.search import SearchOptions
from condgen.data.batching import in_chunks
from condgen.data.codec import Item
from condgen.data.examples import Example, as_text
from condgen.errors import CondgenError, at
from condgen.evaluation.scores import make_metrics
from condgen.inference.batched import in_batches, inference
from condgen.inference.constraints import Constraints, Demands, Request
from condgen.inference.details import token_details
from condgen.inference.ensemble import Panel
from condgen.inference.reranking import by_expected_utility, by_reverse_model
from condgen.inference.results import Generation
from condgen.model.device import autocast
from condgen.model.task import Task
from condgen.search.beam import search
from condgen.search.exact import exact_search
from condgen.search.rules import ScoreRule

logger = logging.getLogger("condgen")

_HYPOTHESES = 2560  # in a batch
_TOKENS = 16_000  # shrinks the batches of very long sources
_EMPTY = Generation("", tokens=(), log_prob=0.0, score=0.0, finished=True)
_IMPOSSIBLE = Generation("", tokens=(), log_prob=-math.inf, score=-math.inf, finished=False)
_MISSING: Any = object()


class Generator:
    """Takes a stream of inputs in as many calls as the caller likes. A blank source gives the empty output.

    `prefixes` and `phrases` have an entry for each input of the stream. `open_task(model, name)` opens another
    model's task, where `name` is the one to take if it has several and none is named.
    """

    def __init__(
        self,
        task: Task,
        options: SearchOptions,
        longest: int,
        open_task: Callable[[Any, str | None], Task],
        *,
        prefixes: Iterable[str] | None = None,
        phrases: Iterable[Sequence[str]] | None = None,
        rule: ScoreRule | None = None,
    ) -> None:
        self.task, self.options = task, options
        fused = None if options.fusion is None else open_task(options.fusion, task.name)
        members = [open_task(member, task.name) for member in options.ensemble]
        self.panel = Panel(task, members, fused, options.fusion_weight)
        self.constraints = Constraints(task, options, longest, rule)
        self._reverse = None if options.reverse is None else open_task(options.reverse, None)
        self._utility = next(iter(make_metrics([options.mbr]).values())) if options.mbr else None
        if self._utility and self._utility.needs_model:
            raise CondgenError("mbr needs a metric that compares two texts, such as chrf.")
        self._numbers, self._prepared = count(), self.panel.prepared(options.precision)
        self._own: dict[str, Iterator[Any]] = {
            name: iter(values) for name, values in (("prefix", prefixes), ("require", phrases)) if values is not None
        }

    def all(self, examples: Sequence[Example]) -> list[Generation]:
        """For the whole stream at once."""
        outputs = self.next(examples)
        self.finish()
        return outputs

    def next(self, examples: Sequence[Example]) -> list[Generation]:
        outputs = []
        for chunk in in_chunks(map(self._request, examples)):
            found = iter(self._generate([request for request in chunk if not self.task.is_blank(request.example)]))
            for request in chunk:
                best = [_EMPTY] if self.task.is_blank(request.example) else next(found)
                outputs.append(replace(best[0], n_best=tuple(best)) if self.options.n_best > 1 else best[0])
        return outputs

    def finish(self) -> None:
        for name, values in self._own.items():
            if any(values):
                raise CondgenError(f"{name} has more entries than the {next(self._numbers):,} inputs. They must match.")

    def _request(self, example: Example) -> Request:
        number = next(self._numbers)
        own = {name: next(values, _MISSING) for name, values in self._own.items()}
        for name in (name for name, value in own.items() if value is _MISSING):
            raise CondgenError(f"{name} has only {number:,} entries, and there are more inputs. They must match.")
        phrases = own.get("require") or ()
        return Request(
            example,
            number,
            as_text(own.get("prefix", self.options.prefix)),
            [phrases] if isinstance(phrases, str) else phrases,
        )

    def _generate(self, requests: list[Request]) -> list[list[Generation]]:
        options, examples = self.options, [request.example for request in requests]
        items, demands = self.panel.encode(examples), []
        for request, (item, *_) in zip(requests, items, strict=True):
            with at(request.example.place):
                demands.append(self.constraints.demands(request, item))
        # Steering towards phrases takes part of the beam, so it is spent only where a free search misses one.
        steers = options.method == "beam"
        lists = self._search_all(items, [replace(each, phrases=()) if steers else each for each in demands])
        missed = [
            index
            for index, (each, own) in enumerate(zip(demands, lists, strict=True))
            if steers and each.phrases and not self.constraints.are_met(each, [output.tokens for output in own])
        ]
        again = self._search_all([items[index] for index in missed], [demands[index] for index in missed])
        for index, own in zip(missed, again, strict=True):
            lists[index] = own
        if self._reverse:
            lists = by_reverse_model(self._reverse, examples, lists, options)
        for index, example in enumerate(examples):
            if not lists[index]:
                logger.warning(f"{example.place}: no output was found that keeps the constraints, so it is blank.")
            elif self._utility:
                lists[index] = by_expected_utility(self._utility, example, lists[index])
        return [own[: options.n_best] or [_IMPOSSIBLE] for own in lists]

    def _search_all(self, items: list[tuple[Item, ...]], demands: list[Demands]) -> list[list[Generation]]:
        options = self.options
        load = max(options.beam * (options.method != "sample"), options.wanted) * max(
            [1, *(len(each.phrases) for each in demands)]
        )
        rows = 1 if options.method == "exact" else max(1, min(options.batch_size, _HYPOTHESES // load))

        def run(indices: list[int]) -> list[list[Generation]]:
            with torch.no_grad(), autocast(options.precision, self.task.device), self._prepared.in_force():
                return list(self._search([items[index] for index in indices], [demands[index] for index in indices]))

        with inference(*self.panel.tasks):
            return in_batches(
                self.task, [own[0] for own in items], run, _TOKENS, rows, side_by_side=not self.constraints.rule
            )

    def _search(self, items: list[tuple[Item, ...]], batch: list[Demands]) -> Iterator[list[Generation]]:
        lm, inputs, limits, proved = (
            self.panel.lm,
            self.panel.collate(items, self.options.shortlist),
            [each.limit for each in batch],
            None,
        )
        found = search(lm, inputs, limits, *self.constraints.build(batch))
        if self.options.method == "exact":
            found[0], proved = exact_search(
                lm, inputs, limits[0], self.options, found[0], self.constraints.build(batch)[1]
            )
        wanted, outputs = self.options.details and any(found), [[each.tokens for each in own] for own in found]
        details = token_details(self.task, lm, inputs, [own[0] for own in items], outputs) if wanted else repeat(())
        for (item, *_), own in zip(items, found, strict=True):
            yield [
                Generation(
                    self.task.codec.decode(item, each.tokens),
                    tokens=each.tokens,
                    log_prob=each.log_prob,
                    score=each.score,
                    finished=each.finished,
                    proved=proved,
                    details=next(details),
                )
                for each in own
            ]
