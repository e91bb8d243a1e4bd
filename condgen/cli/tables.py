"""Writes rows as a table for a spreadsheet, or as JSON."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from condgen.atomic import write_atomically
from condgen.cli.printing import as_json, one_line

Row = Mapping[str, Any]
_FORMULA = re.compile(r"\s*[=+\-@]")


def write_rows(path: Path, rows: Sequence[Row]) -> None:
    """In the format that the extension names: .csv, .tsv, .json, or else JSON Lines."""
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        text = as_table(rows, "," if suffix == ".csv" else "\t")
    else:
        text = "".join(as_json(value) + "\n" for value in ([rows] if suffix == ".json" else rows))
    write_atomically(path, text.encode())


def as_table(rows: Sequence[Row], delimiter: str) -> str:
    """Each reference gets a column. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    flat = [dict(_cells(row)) for row in rows]
    text = io.StringIO()
    columns = list({name: None for row in flat for name in row})
    writer = csv.DictWriter(text, columns, delimiter=delimiter, lineterminator="\n")
    writer.writerows([{name: _inert(name) for name in columns}, *flat])
    return text.getvalue()


def _cells(row: Row) -> Iterator[tuple[str, Any]]:
    for name, value in row.items():
        if name == "references":
            yield from ((f"reference {number}", _inert(text)) for number, text in enumerate(value, 1))
        else:
            yield name, _inert(value)


def _inert(value: Any) -> Any:
    if isinstance(value, int | float):
        return value
    text = one_line(value)
    return "'" + text if _FORMULA.match(text) else text
