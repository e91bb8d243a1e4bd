"""The two things to do with a configuration: check it, and train it."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from condgen.config.resolve import ConfigSource, load_config
from condgen.errors import CondgenError
from condgen.inference.model import Model
from condgen.training.callbacks import Callback
from condgen.training.distributed import join_team
from condgen.training.log import JsonLog
from condgen.training.output import claim, continues
from condgen.training.preparation import own_random_state, prepare_run, rehearse
from condgen.training.progress import ProgressDisplay
from condgen.training.trainer import Trainer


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
) -> Model:
    """Trains into the folder `out`, and returns the model that did best on dev.

    `config`, `overrides` and `plugins` are as for `load_config`. `resume` goes on from the folder's
    checkpoint, if there is one. `overwrite` replaces an earlier run, once the new data has been read.
    """
    resolved = load_config(config, overrides=overrides, plugins=plugins)
    callbacks = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise CondgenError(f"A callback must be an instance of a subclass of condgen.Callback, not {callback!r}.")
    with join_team(resolved.train.device) as team, team.folder(out) as folder, claim(folder), own_random_state():
        going_on = team.from_leader(team.leads and continues(folder, resolved, resume=resume, overwrite=overwrite))
        if going_on:
            team.share(folder)
        display = ProgressDisplay() if progress and team.leads else None
        shown = display.on_preparing if display else lambda _: None
        model, corpora = prepare_run(resolved, folder.path, saved=folder if going_on else None, progress=shown)
        trainer = Trainer(model, corpora, folder, team)
        if going_on:
            trainer.resume()
            folder.write_manifest(folder.read_manifest().model_copy(update={"config": resolved}))
        else:
            if folder.occupied():
                folder.clear()
            folder.create(resolved, model.network.featurizers, model.facts)
        log = JsonLog(folder.log_path)
        log.rewind(trainer.state.step)
        listeners = [log, *([display] if display else []), *callbacks] if team.leads else []
        try:
            trainer.run(listeners)
        finally:
            for listener in listeners:
                listener.on_end()
        team.share(folder)
        model.network.load_weights(folder.read_weights())
    model.network.eval()
    model.folder = Path(out).absolute()
    return model


def check(
    config: ConfigSource,
    *,
    overrides: Mapping[str, Any] | None = None,
    plugins: Iterable[str | os.PathLike[str]] = (),
) -> dict[str, Any]:
    """Does all that `train` does before its first step. Returns the resolved `config` and the data's `sizes`."""
    resolved = load_config(config, overrides=overrides, plugins=plugins)
    with own_random_state():
        model, corpora = rehearse(resolved)
    sizes: dict[str, Any] = {"parameters": sum(parameter.numel() for parameter in model.network.parameters())}
    for name, corpus in corpora.items():
        sizes.setdefault("tasks", {})[name] = {
            "examples": {"train": len(corpus.items)} | {split: len(rows) for split, rows in corpus.held_out.items()},
            "target_vocabulary": model.task(name).codec.target.vocabulary_size,
            **{
                f"{side}_length": {"median": int(np.median(lengths)), "longest": int(lengths.max())}
                for side, lengths in zip(("source", "target"), corpus.lengths.T, strict=True)
            },
        }
    return {"config": resolved.model_dump(mode="json", exclude_none=True), "sizes": sizes}
