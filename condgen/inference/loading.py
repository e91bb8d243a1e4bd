"""Opens a model folder of either kind. torch is imported only for one that needs it."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from condgen.config.manifest import is_exported, read_manifest

if TYPE_CHECKING:
    from condgen.inference.model import Model


def load(
    path: str | os.PathLike[str],
    *,
    plugins: Iterable[str | os.PathLike[str]] = (),
    device: str = "auto",
    overrides: Mapping[str, Any] | None = None,
) -> "Model":
    """Opens a model folder. It never runs code from there: pass any outside `plugins` that the model needs.

    `overrides` sets dotted keys of the stored configuration, as in {"search.beam": 10}. A folder that was exported
    to ONNX gives a model without torch, which generates and evaluates, and refuses all else by name.
    """
    if is_exported(Path(path)):
        from condgen.inference.exported import load_exported

        return cast("Model", load_exported(Path(path), plugins, device, overrides or {}))
    try:
        from condgen.inference.model import load_trained
    except ImportError:
        read_manifest(Path(path))  # so that a wrong path is named even where torch is not installed
        raise
    return load_trained(path, plugins=plugins, device=device, overrides=overrides)
