"""Readers for JSON, JSON Lines and Parquet."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from condgen.data.readers.fields import has
from condgen.errors import CondgenError
from condgen.extras import import_extra
from condgen.interfaces.reader import Reader, Record
from condgen.textfile import extension, read_lines, read_text

MAX_JSON = 200_000_000  # bytes; such a file is parsed whole
MAX_DEPTH = 64


class _WrittenFloat(float):
    """A number that prints as it was written: 1.50 stays "1.50"."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


def parse_json(text: str, name: object, first_line: int = 1) -> Any:
    """Parses JSON that begins on `first_line` of the file `name`."""
    try:
        value = json.loads(text, parse_float=_WrittenFloat, object_pairs_hook=_without_repeats, strict=False)
        if text.count("[") + text.count("{") > MAX_DEPTH and _is_too_deep(value):
            raise RecursionError
        return value
    except json.JSONDecodeError as error:
        hint = " For one object on each line, use 'format: jsonl'." if error.msg == "Extra data" else ""
        if text.strip() == "[":
            hint = " For one array of objects, use 'format: json'."
        raise CondgenError(
            f"{name}:{first_line + error.lineno - 1}: not valid JSON: {error.msg} at column {error.colno}.{hint}"
        ) from None
    except RecursionError:
        raise CondgenError(f"{name}:{first_line}: the JSON is nested more than {MAX_DEPTH} deep. Flatten it.") from None
    except ValueError as error:
        raise CondgenError(f"{name}:{first_line}: {error}") from None


def read_json(path: Path, encoding: str = "utf-8") -> Any:
    """Parses a JSON file, plain or compressed. Bad JSON or a repeated key raises a `CondgenError` with the place."""
    return parse_json(read_text(path, encoding, limit=MAX_JSON, advice="Save it as JSON Lines."), path)


class JsonReader(Reader):
    """An array of objects, or an object that holds such an array. Messages count rows, not lines.

    An object whose values are all lists of texts gives the fields `key` and `target`.
    """

    keeps_spaces = True

    def read(self, path: Path, wanted: Sequence[str]) -> Iterator[Record]:
        rows = read_json(path, self.options.encoding)
        if isinstance(rows, dict) and _is_by_column(rows, wanted):
            raise CondgenError(
                f"{path} holds a list for each field, so it could be one row or a table stored by column. "
                'Save an array of objects: in pandas, to_json(orient="records").'
            )
        if isinstance(rows, dict):
            named, inner = any(has(rows, name) for name in wanted if not name.isdecimal()), _rows_in(rows, wanted)
            if named and inner[0] is not rows and all(has(inner[0], name) for name in wanted) and len(inner) > 1:
                raise CondgenError(
                    f"{path} has the wanted fields at its top, and also in a list, so either could be the rows. "
                    "Save an array of objects."
                )
            rows = [rows] if named else inner
        for number, row in enumerate(rows if isinstance(rows, list) else [rows], 1):
            yield _record(row, path, number)


class JsonLinesReader(Reader):
    """One object on each line. Blank lines are skipped."""

    keeps_spaces = True

    @classmethod
    def recognizes(cls, path: Path) -> bool:
        return extension(path) == "ndjson"

    def read(self, path: Path, wanted: Sequence[str]) -> Iterator[Record]:
        for number, line in enumerate(read_lines(path, self.options.encoding), 1):
            if line.strip():
                yield _record(parse_json(line, path, number), path, number)


class ParquetReader(Reader):
    """A Parquet table, read in batches of rows."""

    keeps_spaces = True

    def read(self, path: Path, wanted: Sequence[str]) -> Iterator[Record]:
        pyarrow, parquet = (import_extra(name, "parquet") for name in ("pyarrow", "pyarrow.parquet"))
        try:
            parts = parquet.ParquetFile(path).iter_batches(batch_size=1024)
            for number, row in enumerate((row for part in parts for row in _parquet_rows(part, wanted)), 1):
                yield Record(row, number)
        except (OSError, pyarrow.ArrowException) as error:
            raise CondgenError(f"{path} cannot be read as Parquet: {error}") from None


def _parquet_rows(batch: Any, wanted: Sequence[str]) -> Iterator[dict[str, Any]]:
    """A column with a value that Python has no type for, such as a date in the year 0, is given as text."""
    columns = []
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        try:
            columns.append(column.to_pylist())
        except (OverflowError, ValueError):
            is_unused = column.type.num_fields and not any(has({name: 0}, key.partition(".")[0]) for key in wanted)
            columns.append([None] * len(column) if is_unused else column.cast("string").to_pylist())
    return (dict(zip(batch.schema.names, row, strict=True)) for row in zip(*columns, strict=True))


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        level = [
            inner
            for outer in level
            if isinstance(outer, dict | list)
            for inner in (outer.values() if isinstance(outer, dict) else outer)
            if isinstance(inner, dict | list)
        ]
    return bool(level)


def _is_by_column(whole: dict[str, Any], wanted: Sequence[str]) -> bool:
    def is_column(value: Any) -> bool:
        return isinstance(value, list) or (isinstance(value, dict) and all(map(str.isdecimal, value)))

    named = any(has(whole, name) for name in wanted if not name.isdecimal())
    return named and all(is_column(value) and len(value) > 1 for value in whole.values())


def _rows_in(whole: dict[str, Any], wanted: Sequence[str]) -> list[Any]:
    lists = [value for value in whole.values() if isinstance(value, list) and value]
    if len(lists) == len(whole) and all(isinstance(value[0], str) for value in lists):
        return [{"key": key, "target": texts} for key, texts in whole.items()]
    tables = [value for value in lists if isinstance(value[0], dict)]
    if len(tables) > 1:
        tables = [table for table in tables if all(has(table[0], name) for name in wanted)]
    return tables[0] if len(tables) == 1 else [whole]


def _record(row: Any, path: Path, number: int) -> Record:
    if isinstance(row, list):
        return Record({str(column): value for column, value in enumerate(row, 1)}, number)
    if not isinstance(row, dict):
        raise CondgenError(f'{path}:{number}: expected an object such as {{"source": ...}}, not {row!r:.40}.')
    return Record(row, number)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise ValueError(f"the key '{key}' appears twice in one object. Keep one.")
            seen.add(key)
    return fields
