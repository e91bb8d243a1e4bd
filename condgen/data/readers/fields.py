"""Finds the field that a user names in a record."""

import re
import unicodedata
from collections.abc import Mapping
from typing import Any

from condgen.errors import CondgenError


def fold(name: object) -> str:
    """A field's name without the differences that people do not mean: case, spaces and underscores."""
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFC", str(name))).strip().casefold()


def find_key(fields: Mapping[Any, Any], name: str) -> Any | None:
    """The key called `name`, exactly or loosely; failing that, the key at that position, counted from 1."""
    if name in fields:
        return name
    matches = [key for key in fields if fold(key) == fold(name)]
    if len(matches) > 1:
        raise CondgenError(f"'{name}' could mean any of the fields {matches}. Spell it exactly.")
    if matches:
        return matches[0]
    if name.isdecimal() and 1 <= int(name) <= len(fields):
        return list(fields)[int(name) - 1]
    return None


def pick(fields: Mapping[Any, Any], name: str) -> Any:
    """A field's value. A dot reaches into nested objects, as in "translation.de"."""
    key = find_key(fields, name)
    if key is not None:
        return fields[key]
    outer, dot, inner = name.partition(".")
    if dot and (key := find_key(fields, outer)) is not None and isinstance(fields[key], Mapping):
        return pick(fields[key], inner)
    found = ", ".join(f"'{key!s:.40}'" for key in list(fields)[:40])
    raise CondgenError(f"there is no field '{name}'. The fields found are: {found}. Name one of them.")


def has(fields: Mapping[Any, Any], name: str) -> bool:
    if find_key(fields, name) is not None:
        return True
    outer, dot, inner = name.partition(".")
    key = find_key(fields, outer) if dot else None
    return key is not None and isinstance(fields[key], Mapping) and has(fields[key], inner)


def without(fields: Mapping[Any, Any], name: str) -> dict[Any, Any]:
    """All but the field that `pick` would find."""
    if (key := find_key(fields, name)) is not None:
        return {other: value for other, value in fields.items() if other != key}
    outer, dot, inner = name.partition(".")
    if dot and (key := find_key(fields, outer)) is not None and isinstance(fields[key], Mapping):
        return {**fields, key: without(fields[key], inner)}
    return dict(fields)
