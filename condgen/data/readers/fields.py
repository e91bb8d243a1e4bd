"""Finds the field that a user names in a record."""

from collections.abc import Mapping
from typing import Any

from condgen.errors import CondgenError
from condgen.interfaces.reader import normalize_name


class References(list[str]):
    """A field's value that is known to be several references, and not the words of one."""


def find_key(fields: Mapping[Any, Any], name: str) -> Any | None:
    """The key called `name`, exactly or once normalized; failing that, the key at that position, counted from 1."""
    if name in fields:
        return name
    matches = [key for key in fields if normalize_name(key) == normalize_name(name)]
    if len(matches) > 1:
        raise CondgenError(f"'{name}' could mean any of the fields {matches}. Spell it exactly.")
    if matches:
        return matches[0]
    if name.isdecimal() and 1 <= int(name) <= len(fields):
        return list(fields)[int(name) - 1]
    return None


def pick(fields: Mapping[Any, Any], name: str) -> Any:
    """A field's value. A dot reaches into nested objects, as in "translation.de"."""
    if (key := find_key(fields, name)) is not None:
        return fields[key]
    if (key := _parent_key(fields, name)) is not None:
        return pick(fields[key], name.partition(".")[2])
    found = ", ".join(f"'{key!s:.40}'" for key in list(fields)[:40])
    raise CondgenError(f"there is no field '{name}'. The fields found are: {found}. Name one of them.")


def has(fields: Mapping[Any, Any], name: str) -> bool:
    """Whether `pick` would find the field."""
    if find_key(fields, name) is not None:
        return True
    return (key := _parent_key(fields, name)) is not None and has(fields[key], name.partition(".")[2])


def without(fields: Mapping[Any, Any], name: str) -> dict[Any, Any]:
    """A copy without the field that `pick` would find."""
    if (key := find_key(fields, name)) is not None:
        return {other: value for other, value in fields.items() if other != key}
    key = _parent_key(fields, name)
    return dict(fields) if key is None else {**fields, key: without(fields[key], name.partition(".")[2])}


def _parent_key(fields: Mapping[Any, Any], name: str) -> Any | None:
    """The key of the nested object that a dotted name points into, if there is one."""
    key = find_key(fields, name.partition(".")[0]) if "." in name else None
    return key if key is not None and isinstance(fields[key], Mapping) else None
