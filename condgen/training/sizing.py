"""Sizes a model that starts from scratch to its data and its budget: width, vocabulary, dropout and epochs together."""

import math
from array import array
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from condgen.config.choice import Module, width_option
from condgen.config.schema import Config, TrainOptions
from condgen.data.splits import Splits
from condgen.data.tokenizers.subwords import SubwordTokenizer
from condgen.errors import CondgenError
from condgen.hookspecs import Kind
from condgen.model.device import compute_dtype
from condgen.registry import registry
from condgen.training.schedule import DROPOUT_GROWTH, MAX_DEFAULT_EPOCHS

FULL_WIDTH = 256
# For each width, the pairs that a run must read, repeats included, to be given it.
_PAIRS_NEEDED = {FULL_WIDTH: 250_000, 192: 120_000, 160: 0}
_MOST_EPOCHS_COUNTED = 9  # further repeats give a wider model nothing more to learn
_FEWEST_PAIRS_READ = 60_000
_AMPLE_PAIRS = 30_000
_CHARACTERS_A_SECOND = {torch.bfloat16: 65_000, torch.float32: 25_000}  # that one core trains on, at the full width
_CHARACTERS_A_TOKEN = 4
_USUAL_BATCH = 1000  # target tokens


@dataclass(frozen=True)
class _DataSize:
    """One epoch over all tasks."""

    pairs: float
    source_characters: float
    target_characters: float
    references: float  # for each distinct input


def with_sizes(config: Config, splits: Mapping[str, Splits], device: torch.device) -> Config:
    """`config` with a value for each size that it leaves open.

    The rule holds for a model whose modules all have a `Width` and start from scratch. Any other keeps its defaults.
    """
    if not _follows_rule(config):
        return _with_width(config, None)
    data, train = _measure(splits), config.train
    if not _has_budget(train):
        train = train.model_copy(update={"epochs": _default_epochs(config, data)})
    width = next(width for width, need in _PAIRS_NEEDED.items() if _pairs_read(data, train, width, device) >= need)
    any_is_given = any(width_option(kind, module) in dict(module) for kind, _, module in config.modules())
    config = _with_width(config, None if any_is_given else width)

    capacities = {name: _capacity(decoder, data) for name, decoder in config.decoders.items()}
    if train.dropout_growth is None:
        train = train.model_copy(update={"dropout_growth": round(DROPOUT_GROWTH * max(capacities.values()), 3)})
    decoders = {}
    for name, decoder in config.decoders.items():
        tasks = [splits[task] for task in splits if config.tasks[task].decoder == name]
        decoders[name] = _with_vocabulary(decoder, tasks, math.sqrt(capacities[name]))
    return config.model_copy(update={"train": train, "decoders": decoders})


def with_stored_sizes(config: Config, stored: Config) -> Config:
    """`config` with the `stored` run's value for each size that it leaves open."""
    modules: dict[str, dict[str, Module]] = {"encoders": {}, "decoders": {}}
    for kind, name, module in config.modules():
        old, new = dict(getattr(stored, f"{kind}s").get(name, module)), dict(module)
        if (key := width_option(kind, module)) and key not in new and key in old:
            new[key] = old[key]
        if key and _leaves_size_open(new) and old.get("tokenizer"):
            new["tokenizer"] = new["tokenizer"] | {"size": old["tokenizer"].get("size")}
        modules[f"{kind}s"][name] = module.model_copy(update=new)
    train = config.train
    if train.dropout_growth is None:
        train = train.model_copy(update={"dropout_growth": stored.train.dropout_growth})
    if not _has_budget(train) and stored.train.dropout_growth is not None:
        train = train.model_copy(update={"epochs": stored.train.epochs})
    return config.model_copy(update={"train": train, **modules})


def _default_epochs(config: Config, data: _DataSize) -> int:
    """Records get more, since only a whole one counts as right. So does a small corpus, whose epochs cost little.

    Several references for an input mean fewer, since one epoch reads that input several times.
    """
    has_records = any(map(_writes_records, config.decoders.values()))
    epochs = (1400 if has_records else 800) / math.sqrt(data.pairs * data.references)
    return min(round(max(epochs, _FEWEST_PAIRS_READ / data.pairs, 2)), MAX_DEFAULT_EPOCHS)


def _writes_records(decoder: Module) -> bool:
    tokenizer = dict(decoder).get("tokenizer")
    return bool(tokenizer and registry.find("tokenizer", tokenizer["type"]).load().writes_records)


def _has_budget(train: TrainOptions) -> bool:
    return bool(train.epochs or train.minutes or train.steps)


def _leaves_size_open(options: Mapping[str, Any]) -> bool:
    tokenizer = options.get("tokenizer") or {}
    return tokenizer.get("type") == "subwords" and not tokenizer["size"]


def _follows_rule(config: Config) -> bool:
    return (
        config.train.steps != 0
        and all(task.encoders for task in config.tasks.values())
        and all(
            width_option(kind, module) and not (module.origin or module.vectors) for kind, _, module in config.modules()
        )
    )


def _measure(splits: Mapping[str, Splits]) -> _DataSize:
    pairs = sources = targets = 0.0
    inputs = array("q")  # a hash for each pair
    for name, task in splits.items():
        for part, row in task.train_with_parts():
            inputs.extend([hash((name, str(row.source)))] * len(row.references))
            pairs += part.weight * len(row.references)
            sources += part.weight * len(row.references) * len(str(row.source))
            targets += part.weight * sum(map(len, row.references))
    references = len(inputs) / len(np.unique(inputs)) if inputs else 1
    return _DataSize(max(pairs, 1), max(sources, 1), max(targets, 1), references)


def _pairs_read(data: _DataSize, train: TrainOptions, width: int, device: torch.device) -> float:
    """About how many pairs a model of `width` reads before the first of its budgets ends."""
    epochs = [train.epochs or math.inf, _MOST_EPOCHS_COUNTED]
    if train.steps:
        tokens = train.steps * train.accumulate * (train.batch_tokens or _USUAL_BATCH)
        epochs.append(tokens * _CHARACTERS_A_TOKEN / data.target_characters)
    if train.minutes and device.type == "cpu" and not torch.distributed.is_initialized():
        speed = _CHARACTERS_A_SECOND[compute_dtype(train.precision, device)] * FULL_WIDTH / width
        characters = 60 * train.minutes * torch.get_num_threads() * speed
        epochs.append(characters / (data.source_characters + data.target_characters))
    return min(epochs) * data.pairs


def _with_width(config: Config, width: int | None) -> Config:
    """Gives `width` to each module that leaves its own open; or its default, if `width` is None or does not fit."""

    def filled(kind: Kind, module: Module) -> Module:
        key = width_option(kind, module)
        if key is None or key in dict(module):
            return module
        chosen = module.model_copy(update={key: width or getattr(module.load(kind)[1], key)})
        chosen.load(kind)
        return chosen

    try:
        encoders = {name: filled("encoder", module) for name, module in config.encoders.items()}
        decoders = {name: filled("decoder", module) for name, module in config.decoders.items()}
    except CondgenError:  # another option rests on the default, as a number of heads may
        return _with_width(config, None)
    return config.model_copy(update={"encoders": encoders, "decoders": decoders})


def _capacity(decoder: Module, data: _DataSize) -> float:
    """Its weights for each pair, against those of the full width on an ample corpus; at most 1, as for records."""
    if _writes_records(decoder):
        return 1
    width = dict(decoder)[str(width_option("decoder", decoder))]
    return min((width / FULL_WIDTH) ** 2 * max(_AMPLE_PAIRS / data.pairs, 1), 1)


def _with_vocabulary(decoder: Module, splits: list[Splits], share: float) -> Module:
    """Gives the decoder this `share` of the usual merges. Fewer subwords are learnt sooner, and cost less."""
    if share == 1 or not _leaves_size_open(dict(decoder)):
        return decoder
    targets = (text for task in splits for row in task.train() for text in row.references)
    size = SubwordTokenizer(decoder.load("decoder")[1].tokenizer).default_size(targets, share)
    return decoder.model_copy(update={"tokenizer": dict(decoder)["tokenizer"] | {"size": size}})
