"""Knowledge distillation in one call: writes the student's configuration, from a model's or from an LLM's answers."""

import logging
import os
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from condgen.atomic import write_atomically
from condgen.config.choice import Choice
from condgen.config.resolve import load_config
from condgen.config.schema import IN_MEMORY, Sources, SplitFiles
from condgen.data.examples import Example, fingerprint
from condgen.data.readers.inputs import describe_inputs, read_files
from condgen.data.schemas import schema_of
from condgen.data.splits import Splits
from condgen.datasets.draft import SAMPLE, guess_encoder, should_copy
from condgen.datasets.llm_lesson import LlmLesson
from condgen.errors import CondgenError
from condgen.evaluation.scores import MetricSpec, compute_metrics
from condgen.folder import ModelFolder
from condgen.inference.endpoint import Endpoint, as_endpoint
from condgen.inference.model import Model, load
from condgen.interfaces.module import brings_pretrained_weights
from condgen.model.task import Task
from condgen.registry import registry
from condgen.training.run import train
from condgen.training.sizing import FULL_WIDTH

logger = logging.getLogger("condgen")
_SUBWORD_DROPOUT = 0.1
_NOTHING_CUT = "0"  # the digest of no rows
_KEPT_SEARCH = {"beam", "length_penalty", "no_repeat_ngram", "ban", "require_fields"}  # they hold for any tokenizer


@dataclass(frozen=True, kw_only=True)
class Distillation:
    """The result of `distill`.

    Attributes:
        student: The trained model.
        comparison: A row for the teacher and one for the student: its dev score, parameters and inputs a second.
            An LLM has only a score; and without `dev` no row, since the student's is then its agreement with the LLM.
    """

    student: Model
    comparison: list[dict[str, Any]]


def distill(
    teacher: str | os.PathLike[str] | Endpoint,
    unlabelled: Iterable[str | os.PathLike[str]] = (),
    *,
    out: str | os.PathLike[str],
    task: str | None = None,
    dev: str | os.PathLike[str] | None = None,
    reading: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    overrides: Mapping[str, Any] | None = None,
    plugins: Iterable[str | os.PathLike[str]] = (),
    progress: bool = True,
) -> Distillation:
    """Trains a small model into `out`, on the teacher's pairs and on its outputs for their sources and `unlabelled`.

    `teacher` is a model's folder, or an LLM's address or `Endpoint`. `unlabelled` are files or folders of inputs, as
    `generate` reads them. `overrides` changes the student's configuration. Called again, it goes on where it stopped,
    unless `overwrite` starts the student afresh. For an LLM, `dev` is a record file with true targets, and `reading`
    has keys of a split, such as `source`, for all the files.
    """
    paths = list(map(Path, [unlabelled] if isinstance(unlabelled, str | os.PathLike) else unlabelled))
    registry.load_plugins(plugins)
    teach = partial(train, out=out, resume=not overwrite, overwrite=overwrite, overrides=overrides, progress=progress)
    if endpoint := as_endpoint(teacher):
        if task:
            raise CondgenError("An LLM has no tasks. Leave --task out, and say what it is to do in a --prompt.")
        dev_file = Path(dev) if dev else None
        lesson = LlmLesson(endpoint, paths, dev_file, reading or {}, overrides or {}, progress=progress)
        student = teach(lesson.student_config(ModelFolder(out), overwrite=overwrite))
        return Distillation(student=student, comparison=_beside_llm(student, lesson))
    assert not isinstance(teacher, Endpoint)
    if dev or reading:
        raise CondgenError("A model brings its own dev split and way of reading files. To change them, use --set.")
    if Path(out).resolve() == Path(teacher).resolve():
        raise CondgenError(f"{out} is the teacher. Choose another --out.")
    model = load(teacher)
    taught = model.task(task)
    with ModelFolder(out).locked():  # it may list unlabelled files there
        config = _student_config(model, taught, paths, Path(out))
    cut = Splits(load_config(config, overrides=overrides).tasks["main"]).cut_digest
    if cut not in (model.facts[taught.name].cut, _NOTHING_CUT):
        raise CondgenError(
            f"The data that dev and test are cut from has changed since {teacher} was trained, or is cut otherwise, so "
            "the student would be tested on rows that its teacher learnt. Restore it, or train the teacher again."
        )
    student = teach(config)
    rows = [
        {"model": "teacher", **_measure(model, taught.name, student)},
        {"model": "student", **_measure(student, "main", student)},
    ]
    return Distillation(student=student, comparison=rows)


def _beside_llm(student: Model, lesson: LlmLesson) -> list[dict[str, Any]]:
    measured = _measure(student, "main", student)
    if lesson.dev:
        score = _dev_score(student, lesson.dev, lesson.dev_outputs())
        return [{"model": "teacher", **score}, {"model": "student", **measured}]
    (name, score), *others = measured.items()
    logger.warning("With no --dev, the teacher labelled the dev rows too. Scores and confidence are agreement with it.")
    return [{"model": "student", f"{name} (agreement with the teacher)": score, **dict(others)}]


def _measure(model: Model, task: str, student: Model) -> dict[str, Any]:
    """A model's score on the student's dev split, its size and its speed."""
    dev, began = student.examples("dev"), time.perf_counter()
    outputs = model.generate(dev, task=task)
    speed = len(dev) / (time.perf_counter() - began)
    size = sum(weight.numel() for weight in model.task(task).parameters())
    score = _dev_score(student, dev, [output.text for output in outputs])
    return score | {"parameters": size, "inputs/s": round(speed, 1)}


def _dev_score(student: Model, dev: list[Example], outputs: list[str]) -> dict[str, Any]:
    """By the student's first metric that scores outputs."""
    specs = student.config.tasks["main"].metrics
    metric: MetricSpec = next((spec for spec in specs if not spec.load("metric")[0].needs_model), "chrf")
    references, sources = [example.references for example in dev], [example.source for example in dev]
    ((name, score),) = compute_metrics(outputs, references, [metric], sources=sources).items()
    return {f"dev {name}": round(score, 2)}


def _student_config(model: Model, task: Task, unlabelled: list[Path], out: Path) -> dict[str, Any]:
    config = model.config.tasks[task.name]
    if not task.encoders:
        raise CondgenError("The teacher reads no input, so there is nothing for it to label.")
    if any(files.format == IN_MEMORY for files in config.data.split_files):
        raise CondgenError("The teacher's data was given in memory. Train on parts with 'targets_from' instead.")
    real = [part for part in config.data.parts if not part.teacher]
    inputs = [*map(_without_targets, real), *(_unlabelled(model, task, path, out) for path in unlabelled)]
    labeller = {"model": f"{model.folder}:{task.name}", "precision": "auto"}
    parts = [part.model_dump() for part in real] + [files | {"targets_from": labeller} for files in inputs]

    examples = [row for row in islice(Splits(config).train(), SAMPLE) if row.references] or model.examples("dev")
    encoders = {}
    for index, (source, name) in enumerate(config.encoders.items()):
        module = model.config.encoders[name]
        values = [task.codec.values(example)[index][1] for example in examples]
        guess = guess_encoder([str(value) if isinstance(value, Path) else value for value in values])
        is_large = brings_pretrained_weights(task.encoders[index]) and module.type != guess
        encoders[source] = _new_encoder(guess) if is_large else {"type": module.type, **(module.model_extra or {})}
    tokenizer = (model.config.decoders[config.decoder].model_extra or {}).get("tokenizer") or {"type": "subwords"}
    copies, width = task.codec.copies or should_copy(examples), max(task.decoder.memory_width // 4 * 4, 16)
    if task.codec.tokenizer.writes_records:  # the schema's file may be gone, or changed
        tokenizer = tokenizer | {"schema": schema_of(task.codec.tokenizer)}
        copies = task.codec.copies or not task.codec.reads_files
    return {
        "data": config.data.model_dump(exclude={"drop_overlap"}) | {"train": {"parts": parts}},
        "encoder": {"sources": encoders} if isinstance(config.encoder, Sources) else encoders[""],
        "decoder": {"type": "lstm", "tokenizer": tokenizer, "copy": copies}
        | ({"hidden": width} if width < FULL_WIDTH else {}),
        "metrics": [metric.model_dump() for metric in config.metrics],
        "search": model.config.search.model_dump(include=_KEPT_SEARCH),
    }


def _new_encoder(name: str) -> dict[str, Any]:
    """The encoder that replaces a pretrained one. Subword dropout readies it for words it never saw."""
    _, options = Choice.model_validate(name).load("encoder")
    has_subwords = getattr(getattr(options, "tokenizer", None), "type", None) == "subwords"
    return {"type": name, "tokenizer": {"dropout": _SUBWORD_DROPOUT}} if has_subwords else {"type": name}


def _unlabelled(model: Model, task: Task, path: Path, out: Path) -> dict[str, Any]:
    """The keys of a part that reads a file or a folder of inputs."""
    if task.codec.reads_files and (files := read_files(path, task.codec.extensions)):
        listing = out / f"unlabelled-{fingerprint(str(path.absolute())):x}.txt"
        names = (Path(example.folder or "", example.source).absolute() for example in files)
        write_atomically(listing, "".join(f"{name}\n" for name in names).encode())
        return {"source": listing.absolute()}
    records = describe_inputs(model.config.tasks[task.name], path, {})
    return _without_targets(records) if records else {"source": path.absolute()}


def _without_targets(files: SplitFiles) -> dict[str, Any]:
    return files.model_dump(exclude={"target", "weight"} if files.line_aligned else {"weight"})
