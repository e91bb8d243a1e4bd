"""The entry points of training: `train`, its dry run `check`, and `prepare` for a custom training loop."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from condgen.config.calibration import ACCURACY, EXACT, Calibration
from condgen.config.resolve import ConfigSource
from condgen.config.schema import SMALL_DATA, SMALL_DATA_ADVICE
from condgen.errors import CondgenError
from condgen.folder import ModelFolder
from condgen.inference.calibration import Criterion, Rows, fit_calibration, store
from condgen.inference.model import Model
from condgen.interfaces.module import brings_pretrained_weights
from condgen.model.device import choose_device, isolated, out_of_memory
from condgen.model.task import Batch
from condgen.nn.layers import set_dropout
from condgen.training.callbacks import Callback, JsonLog
from condgen.training.checkpoint import as_resumed, find_resumable
from condgen.training.defaults import load_for_training
from condgen.training.distributed import init_distributed
from condgen.training.preparation import Corpora, prepare_run
from condgen.training.progress import ProgressDisplay
from condgen.training.stream import BatchStream, Position
from condgen.training.trainer import Trainer

logger = logging.getLogger("condgen")


def train(
    config: ConfigSource,
    out: str | os.PathLike[str],
    *,
    resume: bool = False,
    overwrite: bool = False,
    overrides: Mapping[str, Any] | None = None,
    plugins: Iterable[str | os.PathLike[str]] = (),
    callbacks: Iterable[Callback] = (),
    progress: bool = True,
    calibrate: bool = True,
) -> Model:
    """Trains into the folder `out`, and returns the model that did best on dev.

    `config`, `overrides` and `plugins` are as for `load_config`. `resume` goes on from the folder's
    checkpoint, if there is one. `overwrite` replaces an earlier model, which stays until the new one is saved.
    Unless `calibrate` is false, it ends by calibrating on dev each task whose first metric is exact_match.
    """
    resolved = load_for_training(config, overrides, plugins)
    callbacks = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise CondgenError(f"A callback must be an instance of a subclass of condgen.Callback, not {callback!r}.")
    with (
        init_distributed(resolved.train.device) as group,
        group.folder(out) as folder,
        folder.locked(),
        isolated(group.device),
        out_of_memory("Lower train.batch_tokens or data.max_length, or the model's widths."),
    ):
        resumed = find_resumable(folder, resolved, resume=resume, overwrite=overwrite) if group.is_main else None
        if group.broadcast(bool(resumed)):
            group.broadcast_folder(resumed := resumed or folder)
            resolved = as_resumed(resolved, resumed.read_manifest().config)
        display = ProgressDisplay() if progress and group.is_main else None
        try:
            model, corpora = prepare_run(resolved, group.device, folder.path, resumed=resumed, display=display)
        finally:
            if display:  # a teacher that fails would leave its bar on the terminal
                display.on_end()
        run = resumed or folder.staged()
        try:
            trainer = Trainer(model, corpora, run, group)
            _open_run(trainer, model, replaces=folder.holds_model, resumed=bool(resumed))
            first_step = trainer.state.step
            _run(trainer, [*([display] if display else []), *callbacks])
        finally:
            if not run.holds_model:
                run.discard()
        group.broadcast_folder(folder)
        model.network.load_weights(folder.read_weights())
        model.network.eval()
        model.folder = Path(out).absolute()
        if group.is_main:
            model.calibrations = earlier = folder.read_calibrations()
            if trainer.state.step > first_step:
                model.calibrations = {}
                folder.write_calibrations({})
            if calibrate:
                _calibrate(model, corpora, folder, earlier, display)
    return model


def _calibrate(
    model: Model,
    corpora: Corpora,
    folder: ModelFolder,
    earlier: Mapping[str, Calibration],
    display: ProgressDisplay | None,
) -> None:
    """Calibrates the tasks that call for it, for the accuracy that was `earlier` asked of them. It fails no run."""
    for name, task in model.config.tasks.items():
        if name in model.calibrations:
            continue
        prefix = f"Task {name}: " * (len(corpora) > 1)
        if task.metrics[0].type != EXACT or not task.encoders:
            if name in earlier:
                logger.warning(f"{prefix}Training has dropped the calibration. Run 'condgen calibrate' again.")
            continue
        accuracy, right = (earlier[name].accuracy, earlier[name].right) if name in earlier else (ACCURACY, EXACT)
        try:
            rows, criterion = Rows(corpora[name].held_out["dev"]), Criterion.parse(right, model, name)
            store(calibration := fit_calibration(model, name, rows, accuracy, criterion, {}), model, folder)
            message = str(calibration)
        except CondgenError as error:
            message = f"The model is not calibrated. {error}"
        if display:
            display.console.print(prefix + message)


def _open_run(trainer: Trainer, model: Model, *, replaces: bool, resumed: bool) -> None:
    """Writes the run's manifest. A new run stays staged only if it `replaces` a model, until it has weights."""
    folder = trainer.folder
    if resumed:
        trainer.resume()
        folder.write_manifest(folder.read_manifest().model_copy(update={"config": model.config}))
        return
    folder.discard()
    folder.create(model.network, model.facts)
    if not replaces:
        folder.commit()


def _run(trainer: Trainer, callbacks: list[Callback]) -> None:
    log = JsonLog(trainer.folder)
    log.rewind(trainer.state.step)
    callbacks = [log, *callbacks] if trainer.distributed.is_main else []
    try:
        trainer.run(callbacks)
    finally:
        for callback in callbacks:
            callback.on_end()


def check(
    config: ConfigSource,
    *,
    overrides: Mapping[str, Any] | None = None,
    plugins: Iterable[str | os.PathLike[str]] = (),
    progress: bool = True,
) -> dict[str, Any]:
    """Does all that `train` does before its first step.

    Returns the resolved `config`, the data's `sizes`, and any `advice`.
    """
    resolved = load_for_training(config, overrides, plugins)
    with isolated(device := choose_device(resolved.train.device)):
        model, corpora = prepare_run(resolved, device, dry_run=True, display=ProgressDisplay() if progress else None)
    sizes: dict[str, Any] = {"parameters": sum(parameter.numel() for parameter in model.network.parameters())}
    for name, corpus in corpora.items():
        sizes.setdefault("tasks", {})[name] = {
            "examples": {
                "train": sum(n for (part, _), n in zip(corpus.parts, corpus.given, strict=True) if not part.teacher)
            }
            | ({"unlabelled": corpus.unlabelled} if corpus.unlabelled else {})
            | {split: len(rows) for split, rows in corpus.held_out.items()},
            "unknown_tokens": {side: round(share, 5) for side, share in corpus.unknown.items()},
            "target_vocabulary": len(model.codec(name).tokenizer),
            **{
                f"{side}_length": {"median": int(np.median(lengths)), "longest": int(lengths.max())}
                for side, lengths in zip(("source", "target"), corpus.lengths.T, strict=True)
            },
        }
    report = {"config": model.config.model_dump(mode="json", exclude_none=True), "sizes": sizes}
    pairs = sum(sum(corpus.given) + corpus.unlabelled for corpus in corpora.values())
    return report | ({"advice": SMALL_DATA_ADVICE} if pairs < SMALL_DATA and _starts_from_scratch(model) else {})


def _starts_from_scratch(model: Model) -> bool:
    parts = model.network.components
    return not any(
        module.origin or brings_pretrained_weights(parts[f"{kind}.{name}"])
        for kind, name, module in model.config.modules()
    )


class Workbench:
    """An untrained `model` with its training data. Each of the model's tasks is an nn.Module from batch to `Loss`."""

    model: Model

    def __init__(self, model: Model, corpora: Corpora) -> None:
        self.model, self._corpora = model, corpora

    def batches(self, epoch: int = 0, *, task: str | None = None, tokens: int = 1000) -> Iterator[Batch]:
        """One shuffled pass over a task's training pairs, on the model's device. Each `epoch` has its own order."""
        chosen = self.model.task(task)
        stream = BatchStream(chosen, self._corpora[chosen.name], tokens, self.model.config.seed)
        stream.seek(Position(epoch))
        return (stream.batch(stream.draw()) for _ in range(len(stream)))


def prepare(
    config: ConfigSource,
    *,
    overrides: Mapping[str, Any] | None = None,
    plugins: Iterable[str | os.PathLike[str]] = (),
) -> Workbench:
    """Builds the model and featurizes the data, as `train` would. Dropout is `train.dropout`, or else none."""
    resolved = load_for_training(config, overrides, plugins)
    with isolated(device := choose_device(resolved.train.device)):
        model, corpora = prepare_run(resolved, device)
    set_dropout(model.network.train(), resolved.train.dropout or 0.0)
    return Workbench(model, corpora)
