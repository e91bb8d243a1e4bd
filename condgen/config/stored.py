"""Changes to the configuration of a saved model."""

from collections.abc import Mapping
from typing import Any

from condgen.config.data_section import resolve_data
from condgen.config.document import Document
from condgen.config.schema import Config, TaskConfig
from condgen.errors import CondgenError
from condgen.options import validate


def override_stored(config: Config, settings: Mapping[str, Any]) -> Config:
    """`config` with dotted keys set. A model with one task also takes the short keys, such as "data.test.path"."""
    if not settings:
        return config
    document = Document(config.model_dump())
    changes = {_long_key(config, key): value for key, value in settings.items()}
    document.override(changes)
    for name in {key.split(".")[1] for key in changes if key.split(".")[2:3] == ["data"]} & config.tasks.keys():
        task = document.values["tasks"][name]
        task["data"] = resolve_data(document, task["data"], ("tasks", name, "data"))
    search = document.values["search"] or {}  # in it, None restores a default
    if isinstance(search, Mapping):
        document.values["search"] = {key: value for key, value in search.items() if value is not None}
    return validate(Config, document.values, describe=document.describe)


def _long_key(config: Config, key: str) -> str:
    if len(config.tasks) == 1 and key.partition(".")[0] in TaskConfig.model_fields:
        key = f"tasks.{next(iter(config.tasks))}.{key}"
    parts = key.split(".")
    if parts[0] != "search" and not (parts[0] == "tasks" and parts[2:3] in (["data"], ["metrics"])):
        raise CondgenError(f"{key} cannot be changed in a trained model. Only search, data and metrics can.")
    return key
