"""What the trainer reports as it goes, and the callbacks that log it: to JSON Lines, and to TensorBoard."""

import json
import math
import os
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from condgen.atomic import writing
from condgen.evaluation.scores import Scores
from condgen.extras import import_extra
from condgen.folder import ModelFolder

_LOG_EVERY = 50  # steps


@dataclass(frozen=True, kw_only=True)
class Update:
    """One step of the optimizer.

    Attributes:
        task: The task that it trained.
        seconds: The time spent on training and validation, across resumes.
        progress: The fraction of the budget that is used.
        learning_rate: That of the modules without one of their own.
        tokens: The target tokens in the step.
        loss: Negative log-likelihood per token.
        auxiliary: Each auxiliary loss per token, before weighting.
    """

    step: int
    task: str
    epoch: float
    seconds: float
    progress: float
    learning_rate: float
    tokens: int
    loss: float
    auxiliary: Mapping[str, float]


@dataclass(frozen=True, kw_only=True)
class Validation:
    """One scoring of the dev splits.

    Attributes:
        scores: By task, its metrics under greedy search, and its perplexity.
        best: Whether these weights were saved as the model.
    """

    step: int
    epoch: float
    seconds: float
    scores: Mapping[str, Scores]
    best: bool


class Callback:
    """The base class of training callbacks. Override what you need."""

    def on_update(self, update: Update) -> bool | None:
        """Called after each step. Return True to end the run."""
        return None

    def on_validation(self, validation: Validation) -> bool | None:
        """Called after each validation. Return True to end the run."""
        return None

    def on_end(self) -> None:
        """Called once, however the run ends."""


class JsonLog(Callback):
    """A line for each validation, and for each task's mean losses over every 50 steps."""

    def __init__(self, folder: ModelFolder) -> None:
        self.folder = folder
        self._sums: dict[str, Counter[str]] = defaultdict(Counter)
        self._last: Update | None = None

    def rewind(self, step: int) -> None:
        """Forgets what came after `step`, and any line that a crash cut short."""
        path, kept = self.folder.log_path, 0
        for line in path.read_bytes().splitlines(keepends=True) if path.exists() else ():
            try:
                if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                    break
            except (ValueError, KeyError, TypeError):
                break
            kept += len(line)
        with writing(path), path.open("ab") as file:
            file.truncate(kept)

    def on_update(self, update: Update) -> None:
        self._last = update
        if math.isfinite(update.loss):
            losses = {"loss": update.loss, **update.auxiliary}
            self._sums[update.task].update({name: value * update.tokens for name, value in losses.items()})
            self._sums[update.task]["tokens"] += update.tokens
        if update.step % _LOG_EVERY == 0:
            self._flush()

    def on_validation(self, validation: Validation) -> None:
        self._flush()
        signatures = {task: scores.signatures for task, scores in validation.scores.items()}
        self._write({"event": "validation", **vars(validation), "signatures": signatures})

    def _flush(self) -> None:
        for task, sums in self._sums.items():
            assert self._last is not None
            tokens = sums.pop("tokens")
            means = {name: total / tokens for name, total in sums.items()}
            totals = {"task": task, "tokens": tokens, "loss": means.pop("loss"), "auxiliary": means}
            self._write({"event": "train", **asdict(self._last), **totals})
        self._sums.clear()

    def _write(self, line: dict[str, Any]) -> None:
        with writing(self.folder.log_path), self.folder.log_path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line, ensure_ascii=False) + "\n")


class TensorBoard(Callback):
    """A callback that writes TensorBoard's event files to `folder`. Needs the `tensorboard` extra."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._open = import_extra("torch.utils.tensorboard", "tensorboard").SummaryWriter
        self._folder, self._writer = os.fspath(folder), None

    def on_update(self, update: Update) -> None:
        values = {"loss": update.loss, "learning rate": update.learning_rate, **update.auxiliary}
        for name, value in values.items():
            self._at(update.step).add_scalar(f"{update.task}/{name}", value, update.step)

    def on_validation(self, validation: Validation) -> None:
        for task, scores in validation.scores.items():
            for name, value in scores.items():
                self._at(validation.step).add_scalar(f"{task}/dev {name}", value, validation.step)

    def on_end(self) -> None:
        if self._writer is not None:
            self._writer.close()
        self._writer = None

    def _at(self, step: int) -> Any:
        self._writer = self._writer or self._open(self._folder, purge_step=step)  # hides what a resume repeats
        return self._writer
