"""Writes rows as a table for a spreadsheet or a document, or as JSON."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from condgen.atomic import write_atomically
from condgen.cli.printing import as_json, one_line

Row = Mapping[str, Any]
_LATEX = {letter: "\\" + letter for letter in "&%$#_{}"} | {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
    "<": "$<$", ">": "$>$", "|": "$|$", "±": r"$\pm$", "–": "--", "[": "{[}", "*": "{*}",
}  # fmt: skip
_FORMULA = re.compile(r"\s*[=+\-@]")


def write_rows(path: Path, rows: Sequence[Row]) -> None:
    """In the format that the extension names: .csv, .tsv, .json, or else JSON Lines."""
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        text = as_table(rows, "," if suffix == ".csv" else "\t")
    else:
        text = "".join(as_json(value) + "\n" for value in ([rows] if suffix == ".json" else rows))
    write_atomically(path, text.encode())


def format_table(rows: Sequence[Row], style: str) -> str:
    """As csv, markdown or latex. Whatever a cell holds stays text."""
    if style == "csv":
        return as_table(rows, ",")
    columns = list({name: None for row in rows for name in row})
    escape = _as_markdown if style == "markdown" else _as_latex
    head = [escape(name) for name in columns]
    body = [[escape(one_line(row.get(name))) for name in columns] for row in rows]
    if style == "markdown":
        return "".join(f"| {' | '.join(row)} |\n" for row in (head, ["---"] * len(head), *body))
    first, *rest = (" & ".join(row) + r" \\" for row in (head, *body))
    return "\n".join([rf"\begin{{tabular}}{{{'l' * len(head)}}}", first, r"\hline", *rest, r"\end{tabular}", ""])


def _as_markdown(text: str) -> str:
    return re.sub(r"[\\|*`<>\[\]&~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def _as_latex(text: str) -> str:
    return "".join(_LATEX.get(letter, letter) for letter in text)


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
