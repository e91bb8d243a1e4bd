"""Loads a configuration for training, with the defaults that follow from its data."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from condgen.config.choice import Module
from condgen.config.resolve import USUAL_METRICS, ConfigSource, load_config
from condgen.config.schema import Config, LlmTeacher, TaskConfig, TrainingPart, TrainingParts
from condgen.config.search import folder_and_task
from condgen.data.examples import RecordText
from condgen.data.readers.reading import read_examples
from condgen.data.readers.structured import read_json
from condgen.data.schemas import SCHEMA_FILE, record_tokenizer
from condgen.errors import CondgenError
from condgen.folder import ModelFolder
from condgen.registry import registry
from condgen.training.llm_teacher import endpoint_of

_LOOKED_AT = 100  # rows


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
    config = load_config(config, overrides=changes) if changes else config
    return config.model_copy(
        update={"tasks": {name: _with_llm_defaults(config, t) for name, t in config.tasks.items()}}
    )


def record_metrics() -> list[str]:
    """The usual metrics of records."""
    return list(registry.find("tokenizer", record_tokenizer()).load().default_metrics)


def _with_llm_defaults(config: Config, task: TaskConfig) -> TaskConfig:
    """The task, with a name for each LLM that it will ask, and the student's schema if the LLM is given none."""

    def completed(part: TrainingPart) -> TrainingPart:
        if not (isinstance(teacher := part.targets_from, LlmTeacher) and (endpoint := endpoint_of(teacher))):
            return part
        if any(config.encoders[name].load("encoder")[0].featurizer.extensions for name in task.encoders.values()):
            raise CondgenError("An LLM is sent only text, and this task reads files. Name a model as the teacher.")
        schema = teacher.json_schema or _students_schema(config.decoders[task.decoder])
        teacher = teacher.model_copy(update={"model": endpoint.named().model, "json_schema": schema})
        return part.model_copy(update={"targets_from": teacher})

    if not isinstance(task.data.train, TrainingParts):
        return task
    train = TrainingParts(parts=list(map(completed, task.data.parts)))
    return task.model_copy(update={"data": task.data.model_copy(update={"train": train})})


def _students_schema(decoder: Module) -> dict[str, Any] | None:
    if decoder.origin:
        return _stored_schema(ModelFolder(decoder.origin), lambda _: str(decoder.from_module))
    schema = ((decoder.model_extra or {}).get("tokenizer") or {}).get("schema")
    return read_json(Path(schema)) if isinstance(schema, str) else schema


def _teachers_schema(task: TaskConfig, name: str) -> dict[str, Any] | None:
    """That of the first model that writes the task's targets, if it writes records. No weights are read."""
    teacher = next((part.targets_from for part in task.data.parts if part.targets_from), None)
    if teacher is None:
        return None
    if isinstance(teacher, LlmTeacher):
        return teacher.json_schema
    path, chosen = folder_and_task(teacher.model[0])
    with suppress(CondgenError):  # it is reported once the teacher is opened in earnest
        return _stored_schema(
            ModelFolder(path), lambda tasks: (tasks.get(chosen or name) or next(iter(tasks.values()))).decoder
        )
    return None


def _stored_schema(folder: ModelFolder, choose: Callable[[Mapping[str, TaskConfig]], str]) -> dict[str, Any] | None:
    """That of a stored decoder, if it writes records. `choose` names it, given the model's tasks."""
    manifest = folder.read_export_manifest() if folder.is_exported else folder.read_manifest()
    decoder = choose(manifest.config.tasks)
    kind = ((manifest.config.decoders[decoder].model_extra or {}).get("tokenizer") or {}).get("type", "subwords")
    if not registry.find("tokenizer", kind).load().writes_records:
        return None
    return json.loads(folder.read_file(manifest, f"decoder.{decoder}.{SCHEMA_FILE}"))


def _has_objects(task: TaskConfig) -> bool:
    """What an LLM will write is told by the dev split."""
    for part in task.data.parts:
        files = task.data.dev if isinstance(part.targets_from, LlmTeacher) else None if part.targets_from else part
        with suppress(CondgenError):  # it is reported once the data is read in earnest
            for example in islice(read_examples(files, list(task.encoders)), _LOOKED_AT) if files else ():
                if example.references:
                    return isinstance(example.references[0], RecordText)
    return False
