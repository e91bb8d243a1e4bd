"""Checkpoints: all that a run needs to go on exactly as it would have, and the rules for resuming from one."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import pydantic
from torch import Tensor

from condgen.atomic import Contents
from condgen.config.schema import Config
from condgen.errors import CondgenError, at
from condgen.folder import ModelFolder, read_tensors, tensor_file
from condgen.registry import registry
from condgen.training.sizing import with_stored_sizes
from condgen.training.stream import Position

# What a resumed run may change: none of it touches the weights' shapes or the order of the data.
_FREE_KEYS = (
    "epochs",
    "steps",
    "minutes",
    "patience",
    "validate_every",
    "save_every",
    "device",
    "precision",
    "workers",
)


class RunState(pydantic.BaseModel):
    """A run's counters. No random state is kept: each step is seeded by its number."""

    model_config = pydantic.ConfigDict(ser_json_inf_nan="constants")

    step: int = 0
    seconds: float = 0.0
    tokens: int = 0
    batch_tokens: dict[str, int] = {}
    positions: dict[str, Position] = {}
    digests: dict[str, str] = {}
    best: tuple[float, float] | None = None  # the rank of the saved model
    validated_at: int | None = None
    validation_seconds: float | None = None
    validations_since_best: int = 0
    max_default_epochs: float = 60  # a run keeps the default budget that it began with; this was format 1's
    workers: int = 1  # the default where the run began, so that it shares its batches as before on any machine
    shares_safely: dict[str, bool] = {}  # by task, as its steps have shown
    bad_steps: int = 0  # in a row, whose gradient was not finite


def checkpoint_file(state: RunState, groups: Mapping[str, Mapping[str, Tensor]]) -> Contents:
    tensors = {f"{group}:{name}": tensor for group, members in groups.items() for name, tensor in members.items()}
    return tensor_file(tensors, {"state": state.model_dump_json()})


def read_checkpoint(path: Path) -> tuple[RunState, dict[str, dict[str, Tensor]]]:
    tensors, metadata = read_tensors(path)
    try:
        state = RunState.model_validate_json(metadata.get("state", ""))
    except pydantic.ValidationError:
        raise CondgenError(f"{path} is not a checkpoint. Start again with --overwrite.") from None
    groups: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        group, _, name = key.partition(":")
        groups.setdefault(group, {})[name] = tensor
    return state, groups


def find_resumable(folder: ModelFolder, config: Config, *, resume: bool, overwrite: bool) -> ModelFolder | None:
    """The folder whose checkpoint the run goes on from, if any. Raises where a run would destroy something unasked."""
    if resume and overwrite:
        raise CondgenError("Choose one of --resume and --overwrite.")
    if any(module.origin and module.origin.resolve() == folder.path.resolve() for _, _, module in config.modules()):
        raise CondgenError(f"{folder.path} is the model that this run starts from. Choose another --out.")
    folder.check_replaceable()
    if overwrite or not folder.holds_model:
        return None
    if not resume:
        raise CondgenError(f"{folder.path} holds an earlier run. Pass --resume to go on, or --overwrite to replace it.")
    runs = [run for run in (folder.staged(), folder) if run.checkpoint_path.exists()]  # a replacement comes first
    if not runs:
        raise CondgenError(f"{folder.path} holds a model but no checkpoint to resume. Pass --overwrite to replace it.")
    for run in runs:
        stored = run.read_manifest().config
        before, now = _fixed_settings(stored), _fixed_settings(as_resumed(config, stored))
        # A vocabulary that was stored with every word is the one that the default `min_count` is resumed with.
        before |= {
            key: None for key in before if key.endswith(".min_count") and (before[key], now.get(key)) == (1, None)
        }
        key = min((key for key in before.keys() | now.keys() if before.get(key) != now.get(key)), default=None)
        if key is None:
            for kind, name, module in stored.modules():
                with at(f"{folder.path} cannot be resumed"):
                    registry.require(kind, module.type, run.read_manifest().origins[f"{kind}.{name}"])
            return run
    assert key is not None
    raise CondgenError(
        f"{folder.path} cannot be resumed: {key} was {before.get(key)} and is now {now.get(key)}. "
        "Change it back, or start again with --overwrite."
    )


def as_resumed(config: Config, stored: Config) -> Config:
    """`config` with the `stored` run's value for what it leaves open: sizes, `drop_overlap`, a metric's options."""
    tasks = dict(config.tasks)
    for name in tasks.keys() & stored.tasks.keys():
        task, before = tasks[name], stored.tasks[name]
        metrics, data = list(task.metrics), task.data
        for index, (new, old) in enumerate(zip(metrics, before.metrics, strict=False)):
            left_open = [key for key, value in new if value is None]
            metrics[index] = new.model_copy(update={key: dict(old).get(key) for key in left_open})
        if data.drop_overlap == type(data).model_fields["drop_overlap"].default:
            data = data.model_copy(update={"drop_overlap": before.data.drop_overlap})
        tasks[name] = task.model_copy(update={"metrics": metrics, "data": data})
    return with_stored_sizes(config, stored).model_copy(update={"tasks": tasks})


def _fixed_settings(config: Config) -> dict[str, Any]:
    """The settings that a resumed run must keep. Data is compared by its contents instead, so its files may move."""
    free: Any = {"plugins": True, "search": True, "train": set(_FREE_KEYS), "tasks": {"__all__": {"data"}}}
    values = config.model_dump(mode="json", exclude=free)
    for kind, name, module in config.modules():
        with suppress(CondgenError):  # an option that the module has gained since the run began has its default
            values[f"{kind}s"][name] |= module.load(kind)[1].model_dump(
                mode="json", by_alias=True, serialize_as_any=True
            )
    return dict(_flatten(values, ""))


def _flatten(values: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
