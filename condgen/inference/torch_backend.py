"""Runs a model in torch: encode the inputs, build their constraints, search in batches, and rerank."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from condgen.atomic import write_atomically
from condgen.config.calibration import Calibration, Setup
from condgen.config.facts import DataFacts
from condgen.config.schema import Config
from condgen.config.stored import override_stored
from condgen.data.codec import Codec, Item
from condgen.data.examples import Example
from condgen.errors import CondgenError, at
from condgen.folder import ModelFolder, tensor_file
from condgen.inference.backend import Backend, Search, Settings, Target
from condgen.inference.batched import eval_mode, run_batched, weight_cache, weights_digest
from condgen.inference.constraints import ConstraintBuilder
from condgen.inference.ensemble import Ensemble, Shortlisted
from condgen.inference.reranking import MinimumBayesRisk, NoisyChannel, Reranker
from condgen.inference.results import Generation, TokenDetail
from condgen.inference.score import score, token_details, with_reference_scores
from condgen.interfaces.featurizer import pad_arrays
from condgen.interfaces.metric import Sample
from condgen.model.device import autocast, choose_device, compute_dtype, isolated, out_of_memory
from condgen.model.network import Network, make_featurizers
from condgen.model.task import Task
from condgen.registry import registry
from condgen.search.grammar import Automaton, Spans
from condgen.search.methods import Constraints, run_search

_BATCH_HYPOTHESES = 2560
_BATCH_TOKENS = 16_000  # shrinks the batches of very long sources


def open_backend(
    folder: ModelFolder, device: str, overrides: Mapping[str, Any]
) -> tuple[Backend, Mapping[str, DataFacts]]:
    """The network in a folder that training wrote, and the facts of its tasks."""
    manifest = folder.read_manifest()
    config = override_stored(manifest.config, overrides, rebuilds=True)
    for kind, name, choice in config.modules():
        with at(folder.path):
            registry.require(kind, choice.type, manifest.origins[f"{kind}.{name}"])
    weights = folder.read_weights()
    featurizers = make_featurizers(config)
    for part, featurizer in featurizers.items():
        folder.load_featurizer(manifest, part, featurizer)
    with isolated(choose_device("cpu")), out_of_memory("The model does not fit. Free some, or use another device."):
        network = Network(config, featurizers)
        with at(folder.weights_path):
            network.load_weights(weights)
        return TorchBackend(network.to(choose_device(device)).eval()), manifest.data


class TorchBackend(Backend):
    follows = None

    def __init__(self, network: Network) -> None:
        self._network = network

    @property
    def network(self) -> Network:
        return self._network

    @property
    def config(self) -> Config:
        return self.network.config

    def codec(self, task: str) -> Codec:
        return self.network.tasks[task].codec

    def describe(self) -> str:
        return f"{sum(parameter.numel() for parameter in self.network.parameters()):,} parameters"

    def searcher(self, settings: Settings) -> Search:
        decoder = self.config.decoders[self.config.tasks[settings.task].decoder]
        changeable = set(self.network.tasks[settings.task].decoder.changeable_options)
        decoder_options = decoder.model_dump(mode="json", include=changeable, exclude_none=True) if changeable else {}
        return _Search(self._ensemble(settings, settings.options.shortlist), settings, decoder_options)

    def score(self, task: str, examples: Sequence[Example], targets: Sequence[Target]) -> list[float]:
        return score(self.network.tasks[task], examples, targets)

    def score_references(self, task: str, examples: Sequence[Example], samples: list[Sample]) -> list[Sample]:
        return with_reference_scores(self.network.tasks[task], examples, samples)

    def log_probs(self, task: str, examples: Sequence[Example], targets: Sequence[Target]) -> Tensor:
        module, distinct = self.network.tasks[task], {id(example): example for example in examples}
        items, row_of = module.codec.encode(list(distinct.values())), {key: row for row, key in enumerate(distinct)}
        rows, ids = [row_of[id(example)] for example in examples], []
        for example, row, target in zip(examples, rows, targets, strict=True):
            with at(example.place):
                ids.append(module.codec.with_target(items[row], target).target)
        return module.score_targets(module.collate(items), rows, ids) if items else module.anchor.new_zeros(0)

    def explain(self, settings: Settings, example: Example, tokens: tuple[int, ...]) -> tuple[TokenDetail, ...]:
        lm = self._ensemble(settings)
        (items,) = lm.encode([example])
        lm.tasks[0].codec.with_target(items[0], tokens)  # refuses another model's tokens
        with eval_mode(*lm.tasks):
            (details,) = token_details(lm.tasks[0], lm, lm.collate([items]), items[:1], [[tokens]])
        return details

    def save(
        self, out: Path, facts: Mapping[str, DataFacts], calibrations: Mapping[str, Calibration], overwrite: bool
    ) -> None:
        with ModelFolder(out).replacing(overwrite=overwrite) as folder:
            folder.create(self.network, facts)
            write_atomically(folder.weights_path, tensor_file(folder.unsaved(self.network.weights())))
            folder.write_calibrations(calibrations)

    def _ensemble(self, settings: Settings, shortlist: int | None = None) -> Ensemble:
        """The task, with any other models that decode together with it."""
        task, options = self.network.tasks[settings.task], settings.options
        members = [task, *(_other_task(settings, member, task.name) for member in options.ensemble)]
        fused = None if options.fusion is None else _other_task(settings, options.fusion, task.name)
        return Ensemble(Shortlisted(task, shortlist) if shortlist else task, members, fused, options.fusion_weight)


def _other_task(settings: Settings, other: Any, default: str | None) -> Task:
    if not isinstance(task := settings.open_task(other, default), Task):
        raise CondgenError(f"The search names {other!r:.40}, which is no model. Give a folder or a Model.")
    return task


@dataclass(frozen=True)
class _Input:
    items: tuple[Item, ...]  # as each task of the ensemble reads it
    constraints: Constraints


class _Search:
    """A `Search` under one call's settings."""

    def __init__(self, lm: Ensemble, settings: Settings, decoder_options: dict[str, Any]) -> None:
        self.lm, self.task, self.options, self.rule = lm, lm.tasks[0], settings.options, settings.rule
        self.constraints = ConstraintBuilder(self.task, self.options, settings.facts)
        self.reranker: Reranker | None = MinimumBayesRisk(self.options) if self.options.mbr else None
        if self.options.reverse is not None:
            self.reranker = NoisyChannel(_other_task(settings, self.options.reverse, None), self.options)
        self._all_tasks = [*lm.tasks, *([self.reranker.reverse] if isinstance(self.reranker, NoisyChannel) else [])]
        self._weight_cache = weight_cache(self._all_tasks, self.options.precision)
        self._decoder_options = decoder_options

    def __call__(self, examples: Sequence[Example], positions: Sequence[int]) -> list[list[Generation]]:
        inputs = []
        for example, position, items in zip(examples, positions, self.lm.encode(examples), strict=True):
            with at(example.place):
                inputs.append(_Input(items, self.constraints.build(example, position, items[0])))
        candidates = self._search_free_first(inputs)
        if self.reranker:
            candidates = self.reranker(examples, candidates)
        return [outputs[: self.options.n_best] for outputs in candidates]

    def setup(self) -> Setup:
        precision = self.options.precision
        if precision == "auto":
            precision = "bf16" if compute_dtype(precision, self.task.device) == torch.bfloat16 else "fp32"
        weights = weights_digest(self._all_tasks, self._weight_cache)
        return Setup(weights=weights, precision=precision, settings=self._decoder_options)

    def _search_free_first(self, inputs: list[_Input]) -> list[list[Generation]]:
        """Steering towards phrases takes part of the beam, so it is done only where a free search misses one."""
        if self.options.method != "beam" or not any(input.constraints.required for input in inputs):
            return self._search(inputs)
        found = self._search([_Input(input.items, replace(input.constraints, required=())) for input in inputs])
        missed = [
            index
            for index, outputs in enumerate(found)
            if not inputs[index].constraints.are_met_by([output.tokens for output in outputs])
        ]
        for index, outputs in zip(missed, self._search([inputs[index] for index in missed]), strict=True):
            found[index] = outputs
        return found

    def _search(self, inputs: list[_Input]) -> list[list[Generation]]:
        options = self.options
        width = max(options.beam * (options.method != "sample"), options.n_candidates)
        width *= max([1, *(len(input.constraints.required) for input in inputs)])
        rows = 1 if options.method == "exact" else max(1, min(options.batch_size, _BATCH_HYPOTHESES // width))

        def run(indices: list[int]) -> list[list[Generation]]:
            with torch.no_grad(), autocast(options.precision, self.task.device), self._weight_cache.active():
                return list(self._search_batch([inputs[index] for index in indices]))

        with eval_mode(*self.lm.tasks):
            items = [input.items[0] for input in inputs]
            parallel = not self.rule and not any(task.unsafe_modules for task in self.lm.tasks)
            return run_batched(self.task, items, run, _BATCH_TOKENS, rows, parallel=parallel)

    def _grammar(self, items: Sequence[Item]) -> tuple[Automaton, Spans] | None:
        if (automaton := self.task.automaton) is None:
            return None
        spans = pad_arrays([self.task.codec.spans(item) for item in items]).tensors
        return automaton, Spans(spans["tokens"].to(self.task.device), spans["boundaries"].to(self.task.device))

    def _search_batch(self, inputs: list[_Input]) -> Iterator[list[Generation]]:
        codec, items = self.task.codec, [input.items[0] for input in inputs]
        batches = self.lm.collate([input.items for input in inputs])
        constraints = [input.constraints for input in inputs]
        found = run_search(
            self.lm, batches, constraints, codec.tokenizer.stop, self.options, self.rule, self._grammar(items)
        )
        ids = [[hypothesis.tokens for hypothesis in hypotheses] for hypotheses in found]
        details = token_details(self.task, self.lm, batches, items, ids) if self.options.details else repeat(())
        for item, hypotheses in zip(items, found, strict=True):
            yield [
                Generation(
                    codec.decode(item, hypothesis.tokens),
                    tokens=hypothesis.tokens,
                    log_prob=hypothesis.log_prob,
                    score=hypothesis.score,
                    finished=hypothesis.finished,
                    proved=hypothesis.proved,
                    lead=hypothesis.lead,
                    details=next(details),
                )
                for hypothesis in hypotheses
            ]
