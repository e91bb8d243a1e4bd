"""Copies a model without its training state, and a configuration without its local paths."""

import os
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from condgen.atomic import write_atomically
from condgen.config.schema import Config
from condgen.config.stored import override_stored
from condgen.errors import CondgenError
from condgen.model.folder import ModelFolder, tensor_file


def copy_model(model: str | os.PathLike[str], out: str | os.PathLike[str], overrides: Mapping[str, Any]) -> None:
    source = ModelFolder(model)
    manifest, weights = source.read_manifest(), source.read_weights()
    config = override_stored(manifest.config, overrides)
    if names := [name for name in ("ensemble", "reverse", "fusion") if getattr(config.search, name)]:
        raise CondgenError(
            f"The model's search names other models, which a copy would lack. To search without them, export it with "
            f"{' '.join(f'--set search.{name}=null' for name in names)}."
        )
    with ModelFolder(out).replacing(overwrite=False) as copy:
        copy.write_manifest(manifest.model_copy(update={"config": portable(config), "frozen": False}))
        for name in manifest.files:
            write_atomically(copy.path / name, source.read_file(manifest, name))
        write_atomically(copy.weights_path, tensor_file(weights))


def portable(config: Config) -> Config:
    """`config` with its paths cut to file names."""
    values = config.model_dump(mode="json")
    values["plugins"] = _file_names(values["plugins"])
    for kind, name, _ in config.modules():
        cut_paths(values[f"{kind}s"][name], "from", "vectors")
    for name, task in config.tasks.items():
        for metric in values["tasks"][name]["metrics"]:
            cut_paths(metric)
        data = values["tasks"][name]["data"]
        sections = [*data["train"].get("parts", [data["train"]]), *filter(None, (data["dev"], data["test"]))]
        for files, section in zip(task.data.split_files, sections, strict=True):
            cut_paths(section, "path", "root", "only", *(("source", "target") if files.line_aligned else ()))
            for teacher in filter(None, map(section.get, ("targets_from", "sources_from"))):
                cut_paths(teacher, "model")
    return Config.model_validate(values)


def cut_paths(section: dict[str, Any], *paths: str) -> None:
    """Cuts the keys that are known to be `paths`, and any plugin's option that leads into a folder here."""
    for key, value in section.items():
        if key == "tokenizer" and isinstance(value, dict):
            cut_paths(value)
        folder = Path(value).parent if isinstance(value, str) else Path()
        if key in paths or (folder.is_absolute() and folder.name and folder.is_dir()):
            section[key] = _file_names(value)


def _file_names(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _file_names(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_file_names, value))
    return value and PureWindowsPath(value).name  # which splits at either kind of slash
