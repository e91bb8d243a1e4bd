"""Writes a run's log, as JSON Lines."""

import json
import math
from collections import Counter, defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import Any

from condgen.errors import CondgenError
from condgen.training.callbacks import Callback, Update, Validation

_LOG_EVERY = 50  # steps


class JsonLog(Callback):
    """A line for each validation, and for each task's mean losses over every 50 steps."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._sums: dict[str, Counter[str]] = defaultdict(Counter)
        self._last: Update | None = None

    def rewind(self, step: int) -> None:
        """Forgets what came after `step`, and any line that a crash cut short."""
        kept = 0
        for line in self.path.read_bytes().splitlines(keepends=True) if self.path.exists() else ():
            try:
                if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                    break
            except (ValueError, KeyError, TypeError):
                break
            kept += len(line)
        with self.path.open("ab") as file:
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
            line = asdict(self._last) | {
                "task": task,
                "tokens": tokens,
                "loss": means.pop("loss"),
                "auxiliary": means,
            }
            self._write({"event": "train", **line})
        self._sums.clear()

    def _write(self, line: dict[str, Any]) -> None:
        try:
            with self.path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(line, ensure_ascii=False) + "\n")
        except OSError as error:
            raise CondgenError(f"{self.path} could not be written: {error.strerror}.") from None
