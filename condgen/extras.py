"""Imports what only some users need."""

import importlib
from typing import Any

from condgen.errors import CondgenError


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise CondgenError(
            f"This needs the '{extra}' extra ({error}). In a clone of condgen, run: pip install \".[{extra}]\""
        ) from None
