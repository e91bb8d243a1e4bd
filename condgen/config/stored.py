"""Changes to the configuration of a saved model."""

from collections.abc import Mapping
from typing import Any

from condgen.config.document import Document
from condgen.config.schema import Config, TaskConfig
from condgen.options import validate


def override_stored(config: Config, settings: Mapping[str, Any]) -> Config:
    """`config` with dotted keys set. A model with one task also takes the short keys, such as "data.test.path"."""
    if not settings:
        return config
    document = Document(config.model_dump())
    document.override({_long_key(config, key): value for key, value in settings.items()})
    return validate(Config, document.values, describe=document.describe)


def _long_key(config: Config, key: str) -> str:
    head, _, rest = key.partition(".")
    if len(config.tasks) > 1 or head not in TaskConfig.model_fields:
        return key
    ((name, task),) = config.tasks.items()
    module = getattr(task, head)
    return f"{head}s.{module}.{rest}" if rest and isinstance(module, str) else f"tasks.{name}.{key}"
