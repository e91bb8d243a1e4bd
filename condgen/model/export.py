"""Copies a model for someone else."""

import os
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

from condgen.atomic import write_atomically
from condgen.config.manifest import Manifest
from condgen.model.folder import ModelFolder, write_tensors


def export(model: str | os.PathLike[str], out: str | os.PathLike[str]) -> None:
    """Copies the folder `model` to the new folder `out`, without training state. Paths are cut to file names."""
    source, copy = ModelFolder(model), ModelFolder(out)
    manifest, weights = source.read_manifest(), source.read_weights()
    files = {name: source.read_file(manifest, name) for name in manifest.files}
    copy.make_new()
    copy.write_manifest(Manifest.model_validate(_without_paths(manifest.model_dump(mode="json"))))
    for name, data in files.items():
        write_atomically(copy.path / name, data)
    write_tensors(copy.weights_path, weights)


def _without_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_paths(item) for item in value]
    for path in (PurePosixPath(value), PureWindowsPath(value)) if isinstance(value, str) else ():
        if path.is_absolute() and path.name:  # a lone "/" may be a separator
            return path.name
    return value
