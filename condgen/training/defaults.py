"""Loads a configuration for training, with the defaults that follow from its data."""

import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from condgen.config.resolve import USUAL_METRICS, ConfigSource, load_config
from condgen.config.schema import Config, TaskConfig
from condgen.config.search import folder_and_task
from condgen.data.examples import RecordText
from condgen.data.readers.reading import read_examples
from condgen.errors import CondgenError
from condgen.folder import ModelFolder
from condgen.interfaces.tokens import Tokenizer
from condgen.registry import registry

_LOOKED_AT = 100  # rows
_SCHEMA = "schema.json"  # among the files of a tokenizer that writes records


def load_for_training(
    source: ConfigSource, overrides: Mapping[str, Any] | None, plugins: Iterable[str | os.PathLike[str]]
) -> Config:
    """As `load_config`. Targets that are objects get a tokenizer of records in place of subwords, and its metrics.

    So do targets that a teacher of records writes. Its schema is the student's, unless that has one.
    """
    config, changes = load_config(source, overrides=overrides, plugins=plugins), dict[str, Any]()
    for name, task in config.tasks.items():
        decoder = config.decoders[task.decoder]
        tokenizer = (decoder.model_extra or {}).get("tokenizer") or {"type": "subwords"}
        key, taught = f"decoders.{task.decoder}.tokenizer", None if decoder.origin else _teachers_schema(task, name)
        if tokenizer["type"] == "subwords" and not decoder.origin and (taught or _has_objects(task)):
            tokenizer = changes[key] = {"type": record_tokenizer(), "inner": tokenizer}
        if taught and tokenizer["type"] == record_tokenizer() and not tokenizer.get("schema"):
            changes[key] = tokenizer | {"schema": taught}
        metrics = registry.find("tokenizer", tokenizer["type"]).load().default_metrics
        if metrics and [metric.type for metric in task.metrics] == USUAL_METRICS:
            changes[f"tasks.{name}.metrics"] = list(metrics)
    return load_config(config, overrides=changes) if changes else config


def record_tokenizer() -> str:
    """The name of the first tokenizer that writes records."""
    return next(name for name, tokenizer in registry.loadable("tokenizer") if tokenizer.writes_records)


def record_metrics() -> list[str]:
    """The usual metrics of records."""
    return list(registry.find("tokenizer", record_tokenizer()).load().default_metrics)


def schema_of(tokenizer: Tokenizer) -> dict[str, Any]:
    """The JSON Schema of a fitted tokenizer that writes records."""
    return json.loads(tokenizer.save()[_SCHEMA])


def _teachers_schema(task: TaskConfig, name: str) -> dict[str, Any] | None:
    """That of the first model that writes the task's targets, if it writes records. No weights are read."""
    teacher = next((part.targets_from for part in task.data.parts if part.targets_from), None)
    if teacher is None:
        return None
    with suppress(CondgenError):  # it is reported once the teacher is opened in earnest
        path, chosen = folder_and_task(teacher.model[0])
        folder = ModelFolder(path)
        manifest = folder.read_export_manifest() if folder.is_exported else folder.read_manifest()
        tasks = manifest.config.tasks
        decoder = (tasks.get(chosen or name) or next(iter(tasks.values()))).decoder
        module = manifest.config.decoders[decoder]
        kind = ((module.model_extra or {}).get("tokenizer") or {}).get("type", "subwords")
        if registry.find("tokenizer", kind).load().writes_records:
            return json.loads(folder.read_file(manifest, f"decoder.{decoder}.{_SCHEMA}"))
    return None


def _has_objects(task: TaskConfig) -> bool:
    for part in task.data.parts:
        with suppress(CondgenError):  # it is reported once the data is read in earnest
            for example in () if part.targets_from else islice(read_examples(part, list(task.encoders)), _LOOKED_AT):
                if example.references:
                    return isinstance(example.references[0], RecordText)
    return False
