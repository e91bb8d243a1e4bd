"""Formats the results of commands: as JSON, as lines of text, and as tables."""

import csv
import io
import json
import logging
import math
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import condgen
from condgen.atomic import write_atomically

Row = Mapping[str, Any]
TABLES = ".csv", ".tsv"
_LATEX = {letter: "\\" + letter for letter in "&%$#_{}"} | {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
    "<": "$<$", ">": "$>$", "|": "$|$", "±": r"$\pm$", "–": "--", "[": "{[}", "*": "{*}",
}  # fmt: skip
_FORMULA = re.compile(r"\s*[=+\-@]")
_BREAKS = re.compile("[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")  # the line breaks of str.splitlines


def as_json(value: Any) -> str:
    """Strict JSON on one line: a number that is not finite becomes null."""
    text = json.dumps(_finite(value), ensure_ascii=False, default=_jsonable)
    return _BREAKS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def one_line(value: Any) -> str:
    """Text with spaces for its line breaks. Other values become JSON, and None the empty string."""
    return _BREAKS.sub(" ", str(value)) if isinstance(value, str | Path) else "" if value is None else as_json(value)


def generation_fields(output: "condgen.Generation") -> dict[str, Any]:
    """The fields of a `Generation` for JSON, without the empty ones."""
    fields = vars(output) | {
        "lead": None,
        "details": list(map(vars, output.details)),
        "n_best": list(map(generation_fields, output.n_best)),
        "pieces": list(map(generation_fields, output.pieces)),
    }
    return {name: value for name, value in fields.items() if value is not None and value != []}


class CutOff:
    """Counts the outputs that reached the length limit, which their text alone does not show."""

    def __init__(self) -> None:
        self.count, self.first, self.has_records = 0, "", False

    def add(self, place: str, output: "condgen.Generation") -> None:
        if not output.finished and output.tokens:
            self.count, self.first = self.count + 1, self.first or place
            self.has_records |= output.record is not None

    def warn(self) -> None:
        if self.count:
            other_remedy = "" if self.has_records else ", or try --no-repeat-ngram if the model repeats itself"
            logging.getLogger("condgen").warning(
                f"{self.count:,} output{'s were' if self.count > 1 else ' was'} cut off at the length limit; the first "
                f"is for {self.first}. Raise --max-length{other_remedy}."
            )


def with_groups(scores: "condgen.Scores") -> dict[str, float]:
    """The scores, and then those of each group, as in "bleu/unseen"."""
    return scores | {
        f"{name}/{one_line(group)}": score for group, values in scores.groups.items() for name, score in values.items()
    }


def with_fields(scores: "condgen.Scores") -> dict[str, Any]:
    """The scores for JSON: as `with_groups`, and for records each field's under "fields"."""
    fields = {path: vars(score) for path, score in scores.fields.items()}
    return with_groups(scores) | ({"fields": fields} if fields else {})


def print_scores(scores: Mapping[str, "condgen.Scores"], *, signatures_only: bool = False) -> None:
    """Prints a line for each metric and each field. With `signatures_only`, only the signatures, on standard error."""
    for task, values in scores.items():
        prefix = f"{task}  " if len(scores) > 1 else ""
        listed = with_groups(values)
        width = max(map(len, listed))
        for name, value in listed.items():
            signature = values.signatures.get(name, "")
            if not signatures_only:
                print(f"{prefix}{name:{width}}  {value:6.2f}  {signature}".rstrip())
            elif signature:
                print(f"{prefix}{name}: {signature}", file=sys.stderr)
        if values.fields and not signatures_only:
            print("", *(prefix + line for line in _field_table(values.fields)), sep="\n")


def print_parts(parts: Mapping[str, "condgen.Part"], prefix: str = "") -> None:
    """Prints a table of each part's share and scores, if there are any parts."""
    metrics = list({name: None for part in parts.values() for name in part.scores})
    rows = [("", "share", *metrics)] + [
        (name, f"{part.share:.1f}%", *(f"{part.scores[metric]:.2f}" if part.scores else "-" for metric in metrics))
        for name, part in parts.items()
    ]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows)
    if parts:
        print("", *(prefix + line for line in lines), sep="\n")


def _field_table(fields: Mapping[str, "condgen.FieldScore"]) -> list[str]:
    def percent(value: float | None) -> str:
        return "-" if value is None else f"{value:.2f}"

    rows = [("field", "precision", "recall", "support")] + [
        (one_line(path), percent(score.precision), percent(score.recall), str(score.support))
        for path, score in fields.items()
    ]
    width = max(len(path) for path, *_ in rows)
    return [f"{path:{width}}  {precision:>9}  {recall:>6}  {support:>7}" for path, precision, recall, support in rows]


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _jsonable(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def write_rows(path: Path, rows: Sequence[Row]) -> None:
    """Writes a file in the format that its extension names: .csv, .tsv, .json, or else JSON Lines."""
    suffix = path.suffix.lower()
    if suffix in TABLES:
        text = _as_csv(rows, "," if suffix == ".csv" else "\t")
    else:
        text = "".join(as_json(value) + "\n" for value in ([rows] if suffix == ".json" else rows))
    write_atomically(path, text.encode())


def format_table(rows: Sequence[Row], style: str) -> str:
    """A table in csv, markdown or latex, with the special characters of that format escaped."""
    if style == "csv":
        return _as_csv(rows, ",")
    columns = list({name: None for row in rows for name in row})
    escape = _escape_markdown if style == "markdown" else _escape_latex
    head = [escape(name) for name in columns]
    body = [[escape(one_line(row.get(name))) for name in columns] for row in rows]
    if style == "markdown":
        return "".join(f"| {' | '.join(row)} |\n" for row in (head, ["---"] * len(head), *body))
    first, *rest = (" & ".join(row) + r" \\" for row in (head, *body))
    return "\n".join([rf"\begin{{tabular}}{{{'l' * len(head)}}}", first, r"\hline", *rest, r"\end{tabular}", ""])


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\|*`<>\[\]&~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def _escape_latex(text: str) -> str:
    return "".join(_LATEX.get(letter, letter) for letter in text)


def _as_csv(rows: Sequence[Row], delimiter: str) -> str:
    """Each reference gets a column. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    flat = [dict(_cells(row)) for row in rows]
    text = io.StringIO()
    columns = list({name: None for row in flat for name in row})
    writer = csv.DictWriter(text, columns, delimiter=delimiter, lineterminator="\n")
    writer.writerows([{name: _escape_formula(name) for name in columns}, *flat])
    return text.getvalue()


def _cells(row: Row) -> Iterator[tuple[str, Any]]:
    for name, value in row.items():
        if name == "references":
            yield from ((f"reference {number}", _escape_formula(text)) for number, text in enumerate(value, 1))
        else:
            yield name, _escape_formula(value)


def _escape_formula(value: Any) -> Any:
    if isinstance(value, int | float):
        return value
    text = one_line(value)
    return "'" + text if _FORMULA.match(text) else text


def print_usage(fallback: "condgen.Endpoint | str | None") -> None:
    """What an LLM was asked for, which may cost money."""
    if isinstance(fallback, condgen.Endpoint):
        print(f"The fallback gave {fallback.usage}.", file=sys.stderr)
