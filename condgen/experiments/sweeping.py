"""Trains a grid of settings under several seeds."""

import hashlib
import json
import logging
import math
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from condgen.atomic import write_atomically
from condgen.config.resolve import ConfigSource, load_config
from condgen.config.schema import Config, Module, Teacher
from condgen.config.search import folder_and_task
from condgen.data.examples import as_rows, fingerprint
from condgen.errors import CondgenError, Diverged, suggest
from condgen.evaluation.scores import make_metrics
from condgen.folder import ModelFolder
from condgen.inference.model import load
from condgen.training.defaults import load_for_training
from condgen.training.run import train

logger = logging.getLogger("condgen")
TaskScores = dict[str, dict[str, float]]


@dataclass(frozen=True, kw_only=True)
class SweepResult:
    """One task's metric at one point of a sweep's grid, over all seeds.

    Attributes:
        settings: The value of each key of the grid at this point.
        task: The task's name.
        metric: The metric's name.
        values: The score for each seed; NaN for a run that diverged.
        folders: The model folder for each seed.
    """

    settings: Mapping[str, Any]
    task: str
    metric: str
    values: tuple[float, ...]
    folders: tuple[Path, ...]

    @property
    def mean(self) -> float:
        """The mean score over the seeds."""
        return sum(self.values) / len(self.values)


def sweep(
    config: ConfigSource,
    out: str | os.PathLike[str],
    grid: Mapping[str, Sequence[Any]] | None = None,
    *,
    seeds: Sequence[int] | None = None,
    split: str = "dev",
    overrides: Mapping[str, Any] | None = None,
    plugins: Iterable[str | os.PathLike[str]] = (),
    progress: bool = True,
) -> list[SweepResult]:
    """Trains each combination of the values in `grid`, such as {"decoder.hidden": [128, 256]}, and scores it.

    Each run has a folder in `out`, named for its settings and data. Calling again skips finished runs and
    resumes the rest. `seeds` defaults to the configuration's. `overrides` and `plugins` are as for `load_config`.
    Returns a result for each combination, task and metric, on `split`.
    """
    grid = grid or {}
    if seeds is None:
        seeds = [load_config(config, overrides=overrides, plugins=plugins).seed]
    for key, values in {**grid, "seeds": seeds}.items():
        if isinstance(values, str) or not isinstance(values, Sequence) or not values or key == "seed":
            raise CondgenError(f"{key}: give a list of values to try, as in [128, 256]; and give seeds as 'seeds'.")
    seeds = list(dict.fromkeys(seeds))
    points = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
    configs = [  # all are checked before any is trained
        [load_for_training(config, {**(overrides or {}), **point, "seed": seed}, plugins) for seed in seeds]
        for point in points
    ]
    for splits in (task.data.splits for runs in configs for task in runs[0].tasks.values()):
        if split not in splits:
            raise CondgenError(f"The data has no split '{split}'. {suggest(split, splits)}")
    results = []
    for point, runs in zip(points, configs, strict=True):
        folders = tuple(Path(out) / _folder_name(point, run) for run in runs)
        scores = [_scores(run, folder, split, progress) for run, folder in zip(runs, folders, strict=True)]
        for task, metrics in scores[0].items():
            for metric in metrics:
                by_seed = tuple(run[task][metric] for run in scores)
                results.append(SweepResult(settings=point, task=task, metric=metric, values=by_seed, folders=folders))
    return results


def _scores(config: Config, folder: Path, split: str, progress: bool) -> TaskScores:
    """Trains and scores one run. Its `scores.json` caches the scores by split and search settings."""
    others = _digest(
        path for model in config.search.other_models for path in ModelFolder(folder_and_task(model)[0]).weight_files()
    )
    path, key = folder / "scores.json", f"{split} {config.search.model_dump_json(exclude_defaults=True)} {others[:8]}"
    try:
        cached: dict[str, TaskScores] = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        cached = {}
    if key not in cached:
        device = config.train.device
        if progress:
            print(f"{'Scoring' if cached else 'Training'} {folder}", file=sys.stderr)
        try:
            trained = load(folder, device=device) if cached else train(config, folder, resume=True, progress=progress)
        except Diverged:
            logger.warning(f"{folder} has no scores, because its loss was not finite. The sweep goes on.")
            return {name: dict.fromkeys(make_metrics(task.metrics), math.nan) for name, task in config.tasks.items()}
        trained.network.config = config  # with its data in memory, and its search
        cached[key] = {task: dict(trained.evaluate(split=split, task=task).scores) for task in config.tasks}
        write_atomically(path, json.dumps(cached).encode())
    return cached[key]


def _folder_name(point: Mapping[str, Any], config: Config) -> str:
    """Readable settings, and a digest of all that training depends on, so that no stale run is reported."""
    digest = hashlib.sha256(config.model_dump_json(exclude={"search"}).encode())
    for _, _, module in config.modules():
        starts = (*(ModelFolder(module.origin).weight_files() if module.origin else ()), module.vectors)
        digest.update(_digest([*filter(None, starts), *_tokenizer_files(module)]).encode())
    for task in config.tasks.values():
        models = [part.teacher.model for part in task.data.parts if isinstance(part.teacher, Teacher)]
        teachers = [folder_and_task(model)[0] for ensemble in models for model in ensemble]
        weights = [path for teacher in teachers for path in ModelFolder(teacher).weight_files()]
        digest.update(_digest([*task.data.files(), *weights]).encode())
        for files in task.data.split_files:
            for row in as_rows(files.records.rows) if files.records else ():
                digest.update(fingerprint(row).to_bytes(8))
    label = "".join(
        f"{key.rpartition('.')[2]}={value}," for key, value in point.items() if not key.startswith("search.")
    )
    return re.sub(r"[^\w=,.-]+", "_", label)[:80] + f"seed={config.seed},{digest.hexdigest()[:8]}"


def _tokenizer_files(module: Module) -> list[Path]:
    """Those that its options name, such as a schema."""
    options = (module.model_extra or {}).get("tokenizer")
    values = options.values() if isinstance(options, Mapping) else ()
    return [Path(value) for value in values if isinstance(value, str) and Path(value).is_absolute()]


def _digest(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in filter(Path.is_file, paths):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
