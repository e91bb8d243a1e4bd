"""Generation, top to bottom: encode the inputs, build their constraints, search in batches, and rerank."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import repeat

import torch

from condgen.config.search import SearchOptions
from condgen.data.batching import in_chunks
from condgen.data.codec import Item
from condgen.data.examples import Example
from condgen.errors import at
from condgen.inference.batched import eval_mode, run_batched, weight_cache
from condgen.inference.constraints import ConstraintBuilder
from condgen.inference.ensemble import Ensemble
from condgen.inference.reranking import Reranker
from condgen.inference.results import EMPTY, IMPOSSIBLE, Generation
from condgen.inference.score import token_details, with_reference_scores
from condgen.interfaces.metric import Sample
from condgen.model.device import autocast
from condgen.search.methods import Constraints, run_search
from condgen.search.rules import ScoreRule

logger = logging.getLogger("condgen")

_BATCH_HYPOTHESES = 2560
_BATCH_TOKENS = 16_000  # shrinks the batches of very long sources


@dataclass(frozen=True)
class _Input:
    items: tuple[Item, ...]  # as each task of the ensemble reads it
    constraints: Constraints


@dataclass
class Generator:
    """Generates under one set of search settings, for a stream of inputs that may come in several calls."""

    lm: Ensemble  # often of one task
    options: SearchOptions
    constraints: ConstraintBuilder
    reranker: Reranker | None = None
    rule: ScoreRule | None = None

    def __post_init__(self) -> None:
        self.task = self.lm.tasks[0]
        self._weight_cache = weight_cache(self.lm.tasks, self.options.precision)

    def generate(self, examples: Sequence[Example], *, last: bool = True) -> list[Generation]:
        outputs = [output for chunk in in_chunks(examples) for output in self._generate_chunk(chunk)]
        if last:
            self.constraints.finish()
        return [replace(best[0], n_best=tuple(best)) if self.options.n_best > 1 else best[0] for best in outputs]

    def with_reference_scores(self, examples: Sequence[Example], samples: list[Sample]) -> list[Sample]:
        return with_reference_scores(self.task, examples, samples)

    def _generate_chunk(self, examples: list[Example]) -> list[list[Generation]]:
        filled = {index: example for index, example in enumerate(examples) if not self.task.codec.is_blank(example)}
        items = dict(zip(filled, self.lm.encode(list(filled.values())), strict=True))
        inputs = []
        for index, example in enumerate(examples):
            with at(example.place):
                constraints = self.constraints.build(example, items[index][0] if index in items else None)
            if index in items:
                inputs.append(_Input(items[index], constraints))
        candidates = self._search_free_first(inputs)
        if self.reranker:
            candidates = self.reranker(list(filled.values()), candidates)
        outputs = [[EMPTY]] * len(examples)
        for (index, example), found in zip(filled.items(), candidates, strict=True):
            if not found:
                logger.warning(f"{example.place}: no output was found that keeps the constraints, so it is blank.")
            outputs[index] = found[: self.options.n_best] or [IMPOSSIBLE]
        return outputs

    def _search_free_first(self, inputs: list[_Input]) -> list[list[Generation]]:
        """Steering towards phrases takes part of the beam, so it is done only where a free search misses one."""
        if self.options.method != "beam" or not any(each.constraints.required for each in inputs):
            return self._search(inputs)
        found = self._search([_Input(each.items, replace(each.constraints, required=())) for each in inputs])
        missed = [i for i, own in enumerate(found) if not inputs[i].constraints.are_met_by([g.tokens for g in own])]
        for index, own in zip(missed, self._search([inputs[index] for index in missed]), strict=True):
            found[index] = own
        return found

    def _search(self, inputs: list[_Input]) -> list[list[Generation]]:
        options = self.options
        width = max(options.beam * (options.method != "sample"), options.n_candidates)
        width *= max([1, *(len(each.constraints.required) for each in inputs)])
        rows = 1 if options.method == "exact" else max(1, min(options.batch_size, _BATCH_HYPOTHESES // width))

        def run(indices: list[int]) -> list[list[Generation]]:
            with torch.no_grad(), autocast(options.precision, self.task.device), self._weight_cache.active():
                return list(self._search_batch([inputs[index] for index in indices]))

        with eval_mode(*self.lm.tasks):
            items = [each.items[0] for each in inputs]
            return run_batched(self.task, items, run, _BATCH_TOKENS, rows, parallel=not self.rule)

    def _search_batch(self, inputs: list[_Input]) -> Iterator[list[Generation]]:
        codec, items = self.task.codec, [each.items[0] for each in inputs]
        batches, constraints = self.lm.collate([each.items for each in inputs]), [each.constraints for each in inputs]
        found = run_search(self.lm, batches, constraints, codec.tokenizer.stop, self.options, self.rule)
        ids = [[each.tokens for each in own] for own in found]
        details = token_details(self.task, self.lm, batches, items, ids) if self.options.details else repeat(())
        for item, own in zip(items, found, strict=True):
            yield [
                Generation(
                    codec.decode(item, each.tokens),
                    tokens=each.tokens,
                    log_prob=each.log_prob,
                    score=each.score,
                    finished=each.finished,
                    proved=each.proved,
                    details=next(details),
                )
                for each in own
            ]
