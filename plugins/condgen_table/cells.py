"""Parses any form of table into cells, in a canonical order that does not depend on the order of its fields."""

import json
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import condgen
from condgen_table.triples import FIELDS, as_triples

MAX_DEPTH = 32
CELLS = Path(__file__).with_suffix(".js")  # the same in JavaScript
_ATTRIBUTE = re.compile(r"\s*([^\[\],;\s][^\[\],;]{0,99})\[([^\[\]]*)\][\s,;]*")
_NUMBER = re.compile(
    r"""(?P<minus> (?<!\w) [-\u2212] [$€£]? )? (?<![\d.])
    (?: (?P<dotted> [1-9]\d{0,2} (?:\.\d{3})+ (?: \.\d{3} | ,\d+ ) (?!\d) )
      | (?P<grouped> [1-9]\d{0,2} (?:,\d{3}(?!\d))+ (?:\.\d+)? )
      | (?P<plain> \d+ (?:[.,]\d+)? | (?<!\w) \.\d+ ) )
    (?P<power> [eE][-+]?\d\d?\b )?""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class Cell:
    entity: tuple[str | int, ...]
    """The path to the record that holds it."""
    field: str
    """The names along the path, as in "box score.pts"."""
    value: str
    row: int = 0
    """Its place in a list of plain values."""

    @property
    def name(self) -> str:
        return self.field.rpartition(".")[2]

    def is_in(self, fields: Iterable[str]) -> bool:
        return any(normalize_field(field) in (self.field, self.name) for field in fields)


def normalize_field(name: object) -> str:
    """A field's name, or a key of any type, as text: casefolded, with single spaces for white space and underscores."""
    return " ".join(unicodedata.normalize("NFC", str(name)).replace("_", " ").casefold().split())


def numbers_in(text: str) -> list[float]:
    """The numbers in a text. 1,234 and 1.234.567 and 1.234,5 have thousands separators; other marks are decimal."""
    numbers = []
    for minus, dotted, grouped, plain, power in _NUMBER.findall(text):
        digits = (dotted.replace(".", "") + grouped.replace(",", "") + plain).replace(",", ".")
        numbers.append(float("-" * bool(minus) + digits + power))
    return numbers


def read_cells(table: Any) -> list[Cell]:
    """The cells of a dict, a list, JSON or field[value] pairs. An empty value, None or NaN gives no cell."""
    if isinstance(table, list) and table and isinstance(table[0], Cell):
        return table
    if isinstance(table, str) and table.lstrip().startswith(("{", "[")):
        try:
            table = json.loads(table, parse_float=str)
        except (ValueError, RecursionError) as error:
            message = f"the table begins like JSON but is not valid JSON ({error}). Mend it."
            raise condgen.CondgenError(message) from None
    return sorted(_walk(table, (), 0), key=lambda cell: (_sortable(cell.entity), cell.field, cell.row, cell.value))


def _sortable(path: tuple[str | int, ...]) -> list[tuple[bool, Any]]:
    return [(isinstance(key, str), key) for key in path]


def _walk(value: Any, path: tuple[str | int, ...], depth: int) -> Iterator[Cell]:
    if depth > MAX_DEPTH:
        raise condgen.CondgenError(f"the table is nested more than {MAX_DEPTH} deep. Flatten it.")
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping) and (rows := _as_rows(value)) is not None:
        value = rows
    elif triples := as_triples(value):
        value = [dict(zip(FIELDS, triple, strict=True)) for triple in triples]
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _walk(item, (*path, normalize_field(key)), depth + 1)
    elif isinstance(value, list | tuple):
        for row, item in enumerate(value):
            yield from _walk(item, (*path, row), depth + 1)
    elif isinstance(value, str) and len(attributes := _attributes(value)) > bool(path):  # "Paris[1]" in a cell is text
        yield from (cell for name, text in attributes for cell in _cell(text, (*path[:-1], normalize_field(name))))
    else:
        yield from _cell(value, path)


def _cell(value: Any, path: tuple[str | int, ...]) -> Iterator[Cell]:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return
    text = str(value).lower() if isinstance(value, bool) else " ".join(unicodedata.normalize("NFC", str(value)).split())
    field = ".".join(key for key in path if isinstance(key, str)) or "value"
    if text and path and isinstance(path[-1], int):
        yield Cell(path[:-2], field, text, path[-1])
    elif text:
        yield Cell(path[:-1], field, text)


def _attributes(text: str) -> list[tuple[str, str]]:
    """The pairs of "name[The Eagle], food[French]", if the whole text has that form."""
    pairs, position = [], 0
    while match := _ATTRIBUTE.match(text, position):
        pairs.append((match[1], match[2]))
        position = match.end()
    return pairs if position == len(text) else []


def _as_rows(table: Mapping[Any, Any]) -> list[Any] | None:
    """The records of a table that is stored by column, as {column: {row number: value}}."""
    columns = table.values()
    if not table or not all(isinstance(c, Mapping) and c and all(str(row).isdecimal() for row in c) for c in columns):
        return None
    rows: dict[int, dict[Any, Any]] = {}
    for name, column in table.items():
        for row, value in column.items():
            rows.setdefault(int(row), {})[name] = value
    # Row numbers run from 0 or 1. Other numbers, such as years, are names of fields.
    return [rows[row] for row in sorted(rows)] if max(rows) <= len(rows) else None
