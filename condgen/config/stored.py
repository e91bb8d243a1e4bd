"""Changes to the configuration of a saved model: a user's overrides, and the removal of local paths on export."""

from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from condgen.config.data_section import resolve_data
from condgen.config.document import Document
from condgen.config.schema import Config, TaskConfig
from condgen.errors import CondgenError
from condgen.options import validate


def override_stored(config: Config, settings: Mapping[str, Any], *, rebuilds: bool = False) -> Config:
    """`config` with dotted keys set. A model with one task also takes the short keys, such as "data.test.path".

    A caller that `rebuilds` the decoders from it may also set their `changeable_options`.
    """
    if not settings:
        return config
    document = Document(config.model_dump())
    changes = {_long_key(config, key, rebuilds): value for key, value in settings.items()}
    document.override(changes)
    for name in {key.split(".")[1] for key in changes if key.split(".")[2:3] == ["data"]} & config.tasks.keys():
        task = document.values["tasks"][name]
        task["data"] = resolve_data(document, task["data"], ("tasks", name, "data"))
    search = document.values["search"] or {}  # in it, None restores a default
    if isinstance(search, Mapping):
        document.values["search"] = {key: value for key, value in search.items() if value is not None}
    return validate(Config, document.values, describe=document.describe)


def _long_key(config: Config, key: str, rebuilds: bool) -> str:
    for name, decoder in config.decoders.items() if rebuilds and key.startswith("decoder") else ():
        section, _, option = key.rpartition(".")
        is_meant = section == f"decoders.{name}" or (section == "decoder" and len(config.decoders) == 1)
        if is_meant and option in decoder.load("decoder")[0].changeable_options:
            return f"decoders.{name}.{option}"
    if len(config.tasks) == 1 and key.partition(".")[0] in TaskConfig.model_fields:
        key = f"tasks.{next(iter(config.tasks))}.{key}"
    parts = key.split(".")
    if parts[0] != "search" and not (parts[0] == "tasks" and parts[2:3] in (["data"], ["metrics"])):
        raise CondgenError(f"{key} cannot be changed in a trained model. Only search, data and metrics can.")
    return key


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
                if "server" not in teacher:  # an LLM's name is no path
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
