"""Loads a configuration for training, with the defaults that follow from its data."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from condgen.config.resolve import USUAL_METRICS, ConfigSource, load_config
from condgen.config.schema import Config, TaskConfig
from condgen.data.examples import RecordText
from condgen.data.readers.reading import read_examples
from condgen.errors import CondgenError
from condgen.registry import registry

_LOOKED_AT = 100  # rows


def load_for_training(
    source: ConfigSource, overrides: Mapping[str, Any] | None, plugins: Iterable[str | os.PathLike[str]]
) -> Config:
    """As `load_config`. Targets that are objects get a tokenizer of records in place of subwords, and its metrics."""
    config, changes = load_config(source, overrides=overrides, plugins=plugins), dict[str, Any]()
    for name, task in config.tasks.items():
        decoder = config.decoders[task.decoder]
        tokenizer = (decoder.model_extra or {}).get("tokenizer") or {"type": "subwords"}
        if tokenizer["type"] == "subwords" and not decoder.origin and _has_objects(task):
            tokenizer = changes[f"decoders.{task.decoder}.tokenizer"] = {"type": record_tokenizer(), "inner": tokenizer}
        metrics = registry.find("tokenizer", tokenizer["type"]).load().default_metrics
        if metrics and [metric.type for metric in task.metrics] == USUAL_METRICS:
            changes[f"tasks.{name}.metrics"] = list(metrics)
    return load_config(config, overrides=changes) if changes else config


def record_tokenizer() -> str:
    """The name of the first tokenizer that writes records."""
    return next(name for name, tokenizer in registry.loadable("tokenizer") if tokenizer.writes_records)


def _has_objects(task: TaskConfig) -> bool:
    for part in task.data.parts:
        with suppress(CondgenError):  # it is reported once the data is read in earnest
            for example in () if part.targets_from else islice(read_examples(part, list(task.encoders)), _LOOKED_AT):
                if example.references:
                    return isinstance(example.references[0], RecordText)
    return False
