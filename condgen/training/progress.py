"""Shows a run's progress: as a bar on a terminal, and else as a line now and then."""

import math
import sys
import time
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from condgen.training.callbacks import Callback, Update, Validation

_PRINT_EVERY = 15  # seconds, where no bar can be drawn


class ProgressDisplay(Callback):
    """A bar in a terminal, and a line now and then anywhere else. All on standard error."""

    def __init__(self) -> None:
        terminal = None if sys.stderr.isatty() else False  # a notebook sets FORCE_COLOR, yet has no cursor to move
        self.console = Console(
            stderr=True, force_terminal=terminal, force_jupyter=False, highlight=False, markup=False, soft_wrap=True
        )
        self.bar = Progress(
            BarColumn(bar_width=20),
            TaskProgressColumn(),
            TextColumn("{task.description}", markup=False),
            console=self.console,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=2,
        )
        self._row = self.bar.add_task("", total=1.0)
        self._first: Update | None = None
        self._printed, self._pause = time.monotonic(), 2.0  # the pauses grow, so that a long wait fills no screen
        self._tokens, self._loss = 0, math.nan

    def on_preparing(self, done: str) -> None:
        if time.monotonic() - self._printed > self._pause:
            self._printed, self._pause = time.monotonic(), min(self._pause + 0.5, _PRINT_EVERY)
            self.console.print(f"preparing: {done}")

    def on_labelling(self, path: str, done: int, total: int) -> None:
        status = f"the teacher has written {done:,} of {total:,}"
        self.bar.update(self._row, completed=done / max(total, 1), description=status)
        if done == total:
            self.on_end()
            self.console.print(f"The teacher's {total:,} outputs are in {path}.")
        elif self.console.is_terminal:
            self.bar.start()
        else:
            self.on_preparing(status)

    def on_update(self, update: Update) -> None:
        self._loss = 0.95 * self._loss + 0.05 * update.loss if math.isfinite(self._loss) else update.loss
        if self._first is None:
            self._first = update
            if self.console.is_terminal:
                self.bar.start()
            return
        self._tokens += update.tokens
        seconds = max(update.seconds - self._first.seconds, 1e-9)
        left = (1 - update.progress) * seconds / max(update.progress - self._first.progress, 1e-6)
        status = (
            f"epoch {update.epoch:.2f}  loss {self._loss:.2f}  {self._tokens / seconds:,.0f} tokens/s  "
            f"{timedelta(seconds=round(left))} left"
        )
        self.bar.update(self._row, completed=update.progress, description=status)
        if not self.console.is_terminal and time.monotonic() - self._printed > _PRINT_EVERY:
            self._printed = time.monotonic()
            self.console.print(f"{update.progress:4.0%}  {status}")

    def on_validation(self, validation: Validation) -> None:
        for task, scores in validation.scores.items():
            name = f" {task}" if len(validation.scores) > 1 else ""
            figures = "  ".join(f"{metric} {value:.2f}" for metric, value in scores.items())
            saved = "  (best so far, saved)" * validation.best
            self.console.print(f"step {validation.step:,}  epoch {validation.epoch:.2f}  dev{name}: {figures}{saved}")

    def on_end(self) -> None:
        if self.bar.live.is_started:
            self.bar.stop()
