"""A run's losses and dev scores, for TensorBoard."""

import os
from typing import Any

from condgen.extras import import_extra
from condgen.training.callbacks import Callback, Update, Validation


class TensorBoard(Callback):
    """Writes event files to `folder`. Needs the `tensorboard` extra."""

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
