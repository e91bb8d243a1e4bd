"""An example: a raw source with its references, and the place that it came from."""

import hashlib
import json
import math
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any

from condgen.errors import CondgenError


@dataclass(frozen=True)
class Example:
    """One input with its references.

    Attributes:
        source: What the featurizer takes: a dict by name for several sources, and None under `encoder: none`.
        references: Its correct outputs, if any are known.
        place: The file and line that it was read from, for messages.
        folder: Where a file that the source names lies. By default the current folder.
        group: Its value of the field that the data's `group_by` names.
        prefix: What its output must begin with.
        require: Phrases that its output must hold.
    """

    source: Any
    references: tuple[str, ...] = ()
    _: KW_ONLY
    place: str = ""
    folder: Path | None = None
    group: str | None = None
    prefix: str = ""
    require: tuple[str, ...] = ()


@dataclass(frozen=True)
class AdaptedExample(Example):
    """An example whose source was made like the training data's. `given` is the source as it came."""

    given: Any = None


def bare_references(example: Example) -> tuple[str, ...]:
    """Without white space around them, which is how stored digests know them."""
    return tuple(map(str.strip, example.references))


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, Mapping):
        return all(map(is_blank, value.values()))
    if isinstance(value, list):
        return all(map(is_blank, value))
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_text(value: Any, *, strip: bool = True) -> str:
    """A text, a number or a list of words as text, in NFC. White space alone is always the empty text."""
    if not isinstance(value, str):
        if is_blank(value):
            return ""
        if isinstance(value, list | tuple) and all(isinstance(item, str | int | float) for item in value):
            value = " ".join(map(str, value))
        elif isinstance(value, int | float):
            value = str(value)
        else:
            raise CondgenError(f"expected text, not {value!r:.60}. Name a field that holds text.")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise CondgenError("the text holds half of a surrogate pair, as a cut emoji does. Remove it.") from None
    return unicodedata.normalize("NFC", value.strip() if strip or value.isspace() else value)


class RecordText(str):
    """The JSON of a target that was given as an object."""


def as_target(value: Any, *, strip: bool = True) -> str:
    """As `as_text`; but an object, or an instance of a pydantic class, becomes JSON with its keys in order."""
    value = value.model_dump(mode="json", by_alias=True) if hasattr(value, "model_dump") else value
    if not isinstance(value, Mapping):
        return as_text(value, strip=strip)
    try:
        text = json.dumps(value, ensure_ascii=False, sort_keys=True, allow_nan=False, default=_plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise CondgenError(f"the target cannot be written as JSON ({error}). Give only JSON's types.") from None
    # Where NFC would change a string, or join a mark to the n of \n, it is left to what parses the JSON.
    return RecordText(text if as_text(text) == text else json.dumps(json.loads(text)))


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"it holds a {type(value).__name__}")
    return value.tolist()


def as_rows(rows: Any) -> Iterable[Any]:
    """The rows of a list, a dataset or a DataFrame, which would otherwise iterate over its column names."""
    return rows.astype(object).where(rows.notna(), None).to_dict("records") if hasattr(rows, "itertuples") else rows


def fingerprint(value: Any) -> int:
    """A 64-bit hash, equal for values that differ only in key order or in white space around a text."""
    if isinstance(value, str):
        text = unicodedata.normalize("NFC", value).strip()
    else:
        text = json.dumps(_with_sortable_keys(value), sort_keys=True, default=_content)
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest())


def _with_sortable_keys(value: Any) -> Any:
    if isinstance(value, dict):
        as_is = all(isinstance(key, int | float) for key in value)  # stored digests depend on their numeric order
        return {key if as_is else str(key): _with_sortable_keys(item) for key, item in value.items()}
    return list(map(_with_sortable_keys, value)) if isinstance(value, list | tuple) else value


def _content(value: Any) -> str:
    """Arrays and pictures in memory are known by their bytes."""
    value = value.numpy(force=True) if hasattr(value, "numpy") else value  # a tensor prints only its corners
    return hashlib.blake2b(value.tobytes()).hexdigest() if hasattr(value, "tobytes") else str(value)


def group_by_source(examples: Iterable[Example]) -> list[Example]:
    """Joins examples with the same source into one with several references, in first-seen order."""
    groups: dict[int, tuple[Example, list[str]]] = {}
    for number, example in enumerate(examples):
        key = -1 - number if is_blank(example.source) else fingerprint(example.source)  # blanks are not alike
        groups.setdefault(key, (example, []))[1].extend(example.references)
    return [replace(first, references=tuple(references)) for first, references in groups.values()]
