"""Continual learning in one call: writes the data and the configuration of a model that also knows new rows."""

import hashlib
import math
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from condgen.atomic import writing
from condgen.config.address import read_prompt_file
from condgen.config.calibration import ACCURACY, EXACT
from condgen.config.schema import IN_MEMORY
from condgen.data.chat import as_system_prompt
from condgen.data.examples import Example, as_rows, group_by_source
from condgen.data.facts import conform
from condgen.data.overlap import HeldOut, source_key
from condgen.data.readers.reading import join_sources
from condgen.data.readers.snapshot import SNAPSHOT, snapshot_keys, snapshot_lines
from condgen.data.splits import Rereadable, Splits
from condgen.datasets.new_rows import NewRows, compare_with_old, hold_out, like_the_traffic, read_new_rows
from condgen.errors import CondgenError
from condgen.folder import ModelFolder
from condgen.inference.calibration import calibrate
from condgen.inference.model import Model, load
from condgen.inference.results import Evaluation
from condgen.interfaces.module import brings_pretrained_weights
from condgen.training.run import train
from condgen.training.schedule import MAX_DEFAULT_EPOCHS
from condgen.training.teachers import label_parts, training_rows

_ROWS_FOLDER = re.compile(r"rows-[0-9a-f]{12}")
_WEIGHT = re.compile(r"train-x([\d.e+-]+)\.jsonl$")
_NEW = "new.jsonl"
_HELD_OUT = "new, held out"
_MOST_TESTED = 200  # of the new rows that are trained on, if none is held out
_BUDGET = 800  # pairs that a run reads, times the root of the number of new ones
_FEWEST_NEW = 50  # that the budget is set for
_NEW_FOR_EACH_OLD = 1 / 3  # pairs in a run, which few new rows are repeated to reach
_FEW = 0.1  # of all pairs
_MOST_REPEATS = 40  # of a new row, in the whole run
_GENTLE_RATE = 0.5  # of the optimizer's usual one
_GENTLE_DROPOUT = 0.1  # the schedule would start from none, as if the old pairs were new
_KEPT_OPTIONS = {"optimizer", "batch_tokens", "accumulate", "temperature", "weight_decay", "clip"}
_KEPT_OPTIONS |= {"label_smoothing", "dropout_growth"}
_DATA_KEY = re.compile(r"(tasks\.[^.]+\.)?data(\..*)?")
Weighted = tuple[float, Example]  # a training row, with the weight of its part


@dataclass(frozen=True, kw_only=True)
class UpdateResult:
    """The result of `update`.

    Attributes:
        model: The updated model.
        comparison: A row for the old dev split and one for the new rows, with their scores before and after.
    """

    model: Model
    comparison: list[dict[str, Any]]


def update(
    model: str | os.PathLike[str],
    new: str | os.PathLike[str] | Iterable[Any],
    *,
    out: str | os.PathLike[str],
    task: str | None = None,
    schema: str | os.PathLike[str] | None = None,
    prompt: str | os.PathLike[str] | None = None,
    calibrate_on: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    overrides: Mapping[str, Any] | None = None,
    plugins: Iterable[str | os.PathLike[str]] = (),
    progress: bool = True,
    **reading: Any,
) -> UpdateResult:
    """Trains the model in the folder `model` on `new` rows among its old ones, into `out`, and calibrates it anew.

    `new` are logs, or files like the model's data, which further arguments say how to read; or (source, target) pairs.
    `schema` and `prompt` are files that replace the model's. `calibrate_on` is a file of rows like the whole traffic.
    Of the `overrides`, those under `data` say where the old data is, and the others change the new configuration.
    Called again, it goes on where it stopped, unless `overwrite` starts afresh.
    """
    if Path(out).resolve() == Path(model).resolve():
        raise CondgenError(f"{out} is the model to update, which stays as it is. Choose another --out.")
    on_data = {key: value for key, value in (overrides or {}).items() if _DATA_KEY.fullmatch(key)}
    on_training = {key: value for key, value in (overrides or {}).items() if key not in on_data}
    old = load(model, plugins=plugins, overrides=_moved_snapshots(ModelFolder(model)) | on_data)
    name, schema = old.task_name(task), Path(schema).absolute() if schema else None
    if not old.task(name).is_trainable:
        raise CondgenError("The model has no weights that training could change. Train it again on all the rows.")
    system = as_system_prompt(read_prompt_file(Path(prompt))) if prompt else None
    listed = [new] if isinstance(new, str | os.PathLike) else list(as_rows(new))

    data = {other: _old_data(old, other) for other in old.config.tasks}
    rows = read_new_rows(old, name, listed, system, schema, reading)
    plan = _with_new_rows(old, name, data[name], rows, calibrate_on)
    if progress:
        print(plan.summary, file=sys.stderr)
    folder = ModelFolder(Path(out).absolute())
    try:
        with folder.locked():
            config = _write_config(old, name, data | {name: plan.data}, schema, folder.path)
        updated = train(
            config,
            out,
            resume=not overwrite,
            overwrite=overwrite,
            overrides=on_training,
            progress=progress,
            calibrate=False,
        )
    finally:
        _remove_unused_rows(folder)
    _calibrate(updated, old, progress)
    return UpdateResult(model=updated, comparison=[_compare(updated, name, *test) for test in plan.tests.items()])


@dataclass(frozen=True)
class _Data:
    """All that one task is trained and tested on."""

    old: Iterable[Weighted]
    held_out: Mapping[str, Sequence[Example]]
    system_prompt: str | None
    new: Sequence[Example] = ()


@dataclass(frozen=True)
class _Plan:
    """The updated task's data, what became of its new rows, and the rows to compare on with the old model's scores."""

    data: _Data
    summary: str
    tests: Mapping[str, tuple[Sequence[Example], Evaluation]]


def _old_data(model: Model, task: str) -> _Data:
    """A teacher's outputs come from its cache. Back-translated pairs are left out, since they are no real inputs."""
    config, facts = model.config.tasks[task], model.facts[task]
    remedy = "An update needs it, so as not to forget it. Say where it is, as in --set data.train.path=FILE."
    if any(files.format == IN_MEMORY and files.records is None for files in config.data.split_files):
        raise CondgenError(f"The model's data was given in memory, and is not saved with it. {remedy}")
    if missing := next((path for path in config.data.files() if not path.exists()), None):
        raise CondgenError(f"The model's data is no longer in {missing}. {remedy}")
    held_out = {split: model.examples(split, task=task) for split in config.data.splits[1:]}
    given = {task: Splits(config, keep_spaces=facts.keeps_spaces)}
    labelled = label_parts(given, HeldOut(given), "auto", lambda *_: None, dry_run=False, resumed=False)
    rows = training_rows(task, given[task], labelled)

    def weighted() -> Iterator[Weighted]:
        for part, row in rows:
            if given[task].is_pair(row) and not part.sources_from:
                yield _weight_of(part.path.name) if part.format == SNAPSHOT and part.path else part.weight, row

    return _Data(Rereadable(weighted), held_out, facts.system_prompt)


def _with_new_rows(
    model: Model, task: str, data: _Data, new: NewRows, calibrate_on: str | os.PathLike[str] | None
) -> _Plan:
    """A row whose source is known stays in that source's split, so that no update is tested on what it learnt."""
    trained = {source_key(row) for _, row in data.old}
    held_out = {**data.held_out, "traffic": _traffic(model, task, calibrate_on, trained)}
    may_clash = (row for _, row in data.old) if trained & new.examples.keys() else ()
    known, changed = compare_with_old(new.examples, chain(may_clash, *held_out.values()))
    unseen = {key: row for key, row in new.examples.items() if key not in known}
    if not unseen and not changed.keys() & trained:
        raise CondgenError(
            f"There is nothing new to learn: of the {len(new.examples):,} usable rows, the model has "
            f"{len(known & trained):,} in its training data, and {len(known - trained):,} are held out to test it."
        )
    held_out = {split: [_corrected(row, changed) for row in rows] for split, rows in held_out.items()}
    traffic, dev = held_out.pop("traffic"), held_out["dev"]

    tests = {"old dev": (dev, _evaluate(model, task, dev))}
    accepted = _accepted(_evaluate(model, task, traffic) if traffic else tests["old dev"][1])
    has_threshold = task in model.calibrations and model.calibrations[task].proof.threshold is not None
    chosen = hold_out(unseen, accepted, are_all_traffic=new.are_logged and not has_threshold)
    fresh = [unseen.pop(key) for key in chosen if _can_read(model, task, unseen[key])]
    learnt = [*unseen.values(), *(row for key, row in changed.items() if key in trained)]
    if tested := fresh or [row for row in learnt[:_MOST_TESTED] if _can_read(model, task, row)]:
        tests[_HELD_OUT if fresh else "new, trained on"] = tested, _evaluate(model, task, tested)
    verdicts = list(zip(fresh, _accepted(tests[_HELD_OUT][1]), strict=True)) if fresh else []
    held_out["dev"] = like_the_traffic(list(zip(traffic or dev, accepted, strict=True)), verdicts)

    # Inputs reach the model in the old data's letter case and punctuation, so it must learn the new ones like that.
    facts = model.facts[task].model_copy(update={"required": {}})
    learnt = [conform(row, model.codec(task), facts) for row in learnt]
    old = Rereadable(lambda: (row for row in data.old if not changed or source_key(row[1]) not in changed))
    summary = (
        f"New rows: {len(unseen):,} to learn, {len(fresh):,} held out, {len(changed.keys() & trained):,} that correct "
        f"training rows, {len(changed.keys() - trained):,} that correct dev or test rows, "
        f"and {len(known) - len(changed):,} already known."
    )
    return _Plan(_Data(old, held_out, new.system_prompt, learnt), summary, tests)


def _traffic(model: Model, task: str, file: str | os.PathLike[str] | None, trained: set[int]) -> list[Example]:
    """The rows to calibrate on, if they are not dev: those of `file`, or those that the model was calibrated on."""
    earlier = model.calibrations[task].path if task in model.calibrations else None
    if not (path := file or (earlier if earlier and earlier.exists() else None)):
        return []
    rows = group_by_source(model.read(path, references=True, task=task))
    if not (unseen := [row for row in rows if source_key(row) not in trained]):
        raise CondgenError(f"{path} has no row that the model was not trained on. Calibrate on others.")
    return unseen


def _can_read(model: Model, task: str, row: Example) -> bool:
    """A log also holds the inputs that the model refused, such as those that are too long."""
    try:
        model.codec(task).encode([conform(row, model.codec(task), model.facts[task])])
    except CondgenError:
        return False
    return True


def _corrected(row: Example, changed: Mapping[int, Example]) -> Example:
    return replace(row, references=changed[key].references) if (key := source_key(row)) in changed else row


def _evaluate(model: Model, task: str, rows: Sequence[Example]) -> Evaluation:
    metrics = model.config.tasks[task].metrics
    return model.evaluate(rows, metrics=metrics[:1], task=task)


def _accepted(evaluation: Evaluation) -> list[bool]:
    return [bool(output.accepted) for output in evaluation.generations] or [False] * len(evaluation.samples)


def _compare(model: Model, task: str, name: str, test: tuple[Sequence[Example], Evaluation]) -> dict[str, Any]:
    rows, before = test
    after = _evaluate(model, task, rows)
    metric, result = next(iter(before.scores)), {"rows": name, "count": len(rows)}
    result |= {f"{metric} before": round(before.scores[metric], 2), f"{metric} after": round(after.scores[metric], 2)}
    if task in model.calibrations:
        for when, evaluation in {"before": before, "after": after}.items():
            result[f"% accepted {when}"] = round(100 * sum(_accepted(evaluation)) / len(rows), 1)
    return result


def _write_config(model: Model, task: str, data: Mapping[str, _Data], schema: Path | None, out: Path) -> dict[str, Any]:
    """Writes a snapshot of every task's rows into `out`, and returns the configuration that trains on it."""
    counts, rows = _write_rows(model, data, out)
    new = sum(count for (_, file), count in counts.items() if file == _NEW)
    old = sum(_weight_of(file) * count for (_, file), count in counts.items() if file.startswith("train"))
    budget = _Budget.of(model, old, new)
    tasks = {}
    for name, config in model.config.tasks.items():
        paths = {file: rows / f"{name}.{file}" for owner, file in counts if owner == name}
        parts = [
            {"path": path, "weight": budget.new_weight if file == _NEW else budget.old_weight * _weight_of(file)}
            for file, path in paths.items()
            if file.startswith(("train", _NEW))
        ]
        section = snapshot_keys(config.data, list(config.encoders), data[name].system_prompt)
        section |= config.data.model_dump(include={"max_length", "skip_unreadable", "drop_overlap"})
        for split, examples in data[name].held_out.items():
            group_by = "group" if all(row.group is not None for row in examples) else None
            section[split] = {"path": paths[f"{split}.jsonl"], "group_by": group_by}
        tasks[name] = {
            "data": section | {"train": {"parts": parts}},
            "weight": config.weight,
            "selects": config.selects,
        }

    modules: dict[str, dict[str, Any]] = {"encoders": {}, "decoders": {}}
    for kind, name, module in model.config.modules():
        if changes := module.model_dump(include={"freeze", "learning_rate"}, exclude_defaults=True):
            modules[f"{kind}s"][name] = changes
    if schema:
        name = model.config.tasks[task].decoder
        tokenizer = (model.config.decoders[name].model_extra or {})["tokenizer"] | {"schema": schema}
        modules["decoders"].setdefault(name, {})["tokenizer"] = tokenizer
    options = _train_options(model, budget.epochs, are_few=new < _FEW * (old + new))
    return {"from": model.folder, "seed": model.config.seed, "tasks": tasks, **modules, "train": options}


@dataclass(frozen=True)
class _Budget:
    """The epochs of a run, and how often each of them holds an old pair and a new one."""

    epochs: float
    old_weight: float
    new_weight: float

    @classmethod
    def of(cls, model: Model, old: float, new: int) -> "_Budget":
        """It grows with the new pairs alone. Where it does not reach to all the old ones, it takes a sample of them."""
        most = min(module.max_default_epochs or MAX_DEFAULT_EPOCHS for module in model.network.trained_modules)
        passes = min(_BUDGET * math.sqrt(max(new, _FEWEST_NEW)) / (old + new), most)
        repeats = max(min(_NEW_FOR_EACH_OLD * passes * old / new, _MOST_REPEATS), passes)
        epochs = max(passes, 1)
        return cls(*(float(f"{value:.2g}") for value in (epochs, passes / epochs, repeats / epochs)))


def _train_options(model: Model, epochs: float, *, are_few: bool) -> dict[str, Any]:
    """If the new pairs `are_few`, the learning rate is lower, as a pretrained model's always is."""
    earlier = model.config.train
    options = earlier.model_dump(include=_KEPT_OPTIONS) | {"epochs": epochs}
    options["validate_every"] = 10**9  # so that dev chooses no checkpoint, and can prove a lower threshold
    if any(map(brings_pretrained_weights, model.network.trained_modules)):
        return options | earlier.model_dump(include={"learning_rate", "dropout"})
    if are_few:
        rate = _GENTLE_RATE * earlier.optimizer.load("optimizer")[0].learning_rate
        return options | {"learning_rate": rate, "dropout": _GENTLE_DROPOUT}
    return options


def _weight_of(file: str) -> float:
    """The weight that the rows of a snapshot's file had before any update."""
    return float(found[1]) if (found := _WEIGHT.search(file)) else 1.0


def _write_rows(model: Model, data: Mapping[str, _Data], out: Path) -> tuple[dict[tuple[str, str], int], Path]:
    """The lines of each task's files, and their folder. That is named for its contents, so it replaces no other."""
    counts: dict[tuple[str, str], int] = {}
    digest, files = hashlib.sha256(), {}
    with writing(out), tempfile.TemporaryDirectory(dir=out, prefix=".rows-") as scratch:
        with ExitStack() as stack:
            for task, file, row in _rows_by_file(model, data):
                if (task, file) not in files:
                    files[task, file] = stack.enter_context(Path(scratch, f"{task}.{file}").open("wb"))
                for line in snapshot_lines([row]):
                    files[task, file].write(line)
                    digest.update(f"{task}.{file}".encode() + line)
                    counts[task, file] = counts.get((task, file), 0) + 1
        (folder := out / f"rows-{digest.hexdigest()[:12]}").mkdir(0o700, exist_ok=True)  # it may hold users' texts
        for path in Path(scratch).iterdir():
            path.replace(folder / path.name)
    return counts, folder


def _rows_by_file(model: Model, data: Mapping[str, _Data]) -> Iterator[tuple[str, str, Example]]:
    for task, splits in data.items():
        codec = model.codec(task)
        for file, row in chain(
            (("train.jsonl" if weight == 1 else f"train-x{weight}.jsonl", row) for weight, row in splits.old),
            ((_NEW, row) for row in splits.new),
            ((f"{split}.jsonl", row) for split, rows in splits.held_out.items() for row in rows),
        ):
            if (codec.reads_files or len(codec.sources) > 1) and not codec.is_blank(row):
                values = [value.absolute() if isinstance(value, Path) else value for _, value in codec.values(row)]
                row = replace(row, source=join_sources(list(codec.sources), values))
            yield task, file, row


def _snapshot_folders(folder: ModelFolder) -> set[Path]:
    splits = (files for task in folder.read_manifest().config.tasks.values() for files in task.data.split_files)
    return {files.path.parent for files in splits if files.format == SNAPSHOT and files.path}


def _moved_snapshots(folder: ModelFolder) -> dict[str, Any]:
    """Overrides that lead to the snapshot inside the folder, which may have been moved or renamed since."""
    overrides = {}
    for name, task in folder.read_manifest().config.tasks.items():
        data = task.data.model_dump()
        for split in filter(None, (*data["train"].get("parts", ()), data["dev"], data["test"])):
            inside = split["path"] and folder.path.absolute().joinpath(*split["path"].parts[-2:])
            if split["format"] == SNAPSHOT and inside != split["path"] and inside.exists():
                split["path"], overrides[f"tasks.{name}.data"] = inside, data
    return overrides


def _remove_unused_rows(folder: ModelFolder) -> None:
    """Removes the snapshots of a model that was replaced, or of a run that failed."""
    with suppress(CondgenError), folder.locked():
        runs = [run for run in (folder, folder.staged()) if run.manifest_path.exists()]
        used = {path.name for run in runs for path in _snapshot_folders(run)}
        for path in folder.path.iterdir():
            if _ROWS_FOLDER.fullmatch(path.name) and path.name not in used:
                shutil.rmtree(path, ignore_errors=True)


def _calibrate(model: Model, old: Model, progress: bool) -> None:
    """Calibrates each task for what was asked of it before, or as `train` would."""
    for name, task in model.config.tasks.items():
        earlier = old.calibrations.get(name)
        if earlier or (task.metrics[0].type == EXACT and task.encoders):
            accuracy, right = (earlier.accuracy, earlier.right) if earlier else (ACCURACY, EXACT)
            try:
                message = str(calibrate(model, accuracy=accuracy, right=right, task=name))
            except CondgenError as error:
                message = f"The model is not calibrated. {error}"
            if progress:
                print(f"Task {name}: " * (len(model.config.tasks) > 1) + message, file=sys.stderr)
