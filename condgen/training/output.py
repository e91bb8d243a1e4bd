"""Claims the folder that a run writes to, and decides whether the run starts afresh or goes on."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import filelock

from condgen.config.schema import Config
from condgen.errors import CondgenError
from condgen.model.folder import ModelFolder

# What a resumed run may change: none of it touches the weights' shapes or the order of the data.
_FREE_KEYS = ("epochs", "steps", "minutes", "patience", "validate_every", "save_every", "device", "precision")


@contextmanager
def claim(folder: ModelFolder) -> Iterator[None]:
    """Holds the folder against other runs. A folder made here is removed if nothing comes to be in it."""
    is_new = not folder.path.exists()
    lock = filelock.FileLock(folder.path / ".lock")
    try:
        folder.path.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise CondgenError(f"Another run is training in {folder.path}. Wait for it, or choose another --out.") from None
    except OSError as error:
        raise CondgenError(
            f"{folder.path} cannot be used as a folder: {error.strerror}. Choose another --out."
        ) from None
    try:
        yield
    finally:
        lock.release()
        if is_new and not folder.occupied():
            with suppress(OSError):
                (folder.path / ".lock").unlink(missing_ok=True)
                folder.path.rmdir()


def continues(folder: ModelFolder, config: Config, *, resume: bool, overwrite: bool) -> bool:
    """Whether the run goes on from a checkpoint. Raises where starting it would destroy something unasked."""
    if resume and overwrite:
        raise CondgenError("Choose one of --resume and --overwrite.")
    if any(module.origin and module.origin.resolve() == folder.path.resolve() for _, _, module in config.modules()):
        raise CondgenError(f"{folder.path} is the model that this run starts from. Choose another --out.")
    occupied = folder.occupied()
    if not occupied:
        return False
    if not folder.manifest_path.exists():
        raise CondgenError(f"{occupied[0]} exists, and condgen did not write it. Move it, or choose another --out.")
    try:
        saved = folder.read_manifest().config
    except CondgenError as error:
        raise CondgenError(f"{error} To train here, delete the folder's files yourself first.") from None
    if overwrite:
        return False
    if not resume:
        raise CondgenError(f"{folder.path} holds an earlier run. Pass --resume to go on, or --overwrite to replace it.")
    if not folder.checkpoint_path.exists():
        if folder.weights_path.exists():
            raise CondgenError(
                f"{folder.path} holds a model but no checkpoint to resume. Pass --overwrite to replace it."
            )
        return False
    before, now = _fixed_settings(saved), _fixed_settings(config)
    for key in sorted(before.keys() | now.keys()):
        if before.get(key) != now.get(key):
            raise CondgenError(
                f"{folder.path} cannot be resumed: {key} was {before.get(key)} and is now {now.get(key)}. "
                "Change it back, or start again with --overwrite."
            )
    return True


def _fixed_settings(config: Config) -> dict[str, Any]:
    """Data is compared by its contents instead, so its files may move."""
    free: Any = {"plugins": True, "search": True, "train": set(_FREE_KEYS), "tasks": {"__all__": {"data"}}}
    return dict(_flatten(config.model_dump(mode="json", exclude=free), ""))


def _flatten(values: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
