"""A copy of a split's examples that depends on no other file, as `condgen update` keeps in a model's folder."""

import json
import math
from collections.abc import Iterable, Iterator
from datetime import date, time
from decimal import Decimal
from pathlib import Path
from typing import Any

from condgen.config.schema import DataConfig, SplitFiles
from condgen.data.examples import Example, RecordText
from condgen.data.readers.structured import JsonLinesReader
from condgen.errors import CondgenError

SNAPSHOT = "snapshot"


class SnapshotReader(JsonLinesReader):
    """JSON Lines with a `source` and a `target`, and what is known of the data that they were taken from."""

    class Options(JsonLinesReader.Options):
        like: dict[str, Any] | None = None
        """The keys of the split that the rows were taken from. Files given to the model are read likewise."""
        system: str | None = None
        """The system prompt of the logs that the rows were taken from."""

    @classmethod
    def recognizes(cls, path: Path) -> bool:
        return False


def snapshot_keys(data: DataConfig, sources: list[str], system: str | None) -> dict[str, Any]:
    """All but the path of a split that holds a snapshot of some of `data`."""
    like = first_record_file(data)
    keys = like and like.model_dump(include={"format", "source", "target", "lists", *(like.model_extra or {})})
    return {
        "format": SNAPSHOT,
        "source": {name: f"source.{name}" for name in sources if name} or None,
        "like": like and keys and keys | {"path": like.path and like.path.name},
        "system": system,
    }


def snapshot_lines(examples: Iterable[Example]) -> Iterator[bytes]:
    """A line for each reference. A source must name its files by their whole paths."""
    for example in examples:
        for reference in example.references or [""]:
            target = json.loads(reference) if isinstance(reference, RecordText) else reference
            row = {"source": example.source, "target": target, "group": example.group}
            try:
                yield _as_json(row).encode() + b"\n"
            except (TypeError, ValueError):
                raise CondgenError(f"{example.place}: the source cannot be saved as JSON. Give it in a file.") from None


def _as_json(value: Any) -> str:
    """Numbers stay as they were written, and dates become the text that a featurizer reads them as."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_as_json(str(key))}: {_as_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_as_json, value)) + "]"
    if isinstance(value, float) and math.isfinite(value):
        return str(value)
    if hasattr(value, "tolist"):
        return _as_json(value.tolist())
    if isinstance(value, Path | date | time | Decimal):
        value = str(value)
    return json.dumps(value, ensure_ascii=False)


def first_record_file(data: DataConfig) -> SplitFiles | None:
    """The first split that is not line-aligned; for a snapshot, the one that it was taken from."""
    first = next((files for files in data.split_files if not files.line_aligned), None)
    if first is None or first.format != SNAPSHOT:
        return first
    like = (first.model_extra or {}).get("like")
    return SplitFiles.model_validate(like) if like else None
