"""Reads files with an example on each line, side by side."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

from condgen.data.examples import is_blank
from condgen.data.readers.wmt import WmtReader
from condgen.errors import CondgenError
from condgen.textfile import extension, read_lines

_HEAD = 20  # lines in which markup would show
_MARKUP = {
    "WebVTT subtitles": r"\AWEBVTT",
    "SRT subtitles": r"^\d+:\d\d:\d\d[,.]\d+ +--> ",
    "SubStation subtitles": r"\A\[Script Info\]",
    "HTML": r"\A\s*(<\?xml[^>]*>\s*)?<(!doctype html|html|head|body|div|p|h1|table)\b",
    "XML or SGML": r"\A\s*<(\?xml|!doctype|\w+set\b|doc\b|seg\b)|\A\s*<[\w:-]+( [^<>]*)?>\s*\n\s*<",
    "a PO catalogue": r'^msgid "',
    "RTF": r"\A\{\\rtf",
    "LaTeX": r"^\\(documentclass|begin\{document\})",
}
_MARKUP_EXTENSIONS = {"srt", "vtt", "ass", "ssa", "sbv", "ttml", "html", "htm", "xhtml", "rtf"}


def plain_lines(path: Path, encoding: str, format: str | None = None) -> Iterator[str]:
    """A file's lines. Markup, such as subtitles, is refused unless the `format` asks for lines."""
    lines = read_lines(path, encoding)
    head = list(islice(lines, _HEAD))
    if format != "lines" and (name := _markup(path, head)):
        raise CondgenError(
            f"{path} looks like {name}, whose markup would be taken for text. Take its text out first; or, to read "
            "each line as it is, pass --format lines ('format: lines')."
        )
    yield from chain(head, lines)


def _markup(path: Path, head: list[str]) -> str | None:
    """The name of a file's markup. If each line is a document of its own, the file has none."""
    starts = [line[:500] for line in head if line.strip()]
    for name, sign in _MARKUP.items():
        search = re.compile(sign, re.I | re.M).search
        signs = {found and found[0] for found in map(search, starts)}
        is_on_each_line = len(starts) > 1 and len(signs) == 1 and None not in signs
        if search("\n".join(starts)) and not is_on_each_line:
            return name
    return extension(path).upper() if extension(path) in _MARKUP_EXTENSIONS else None


def aligned_lines(
    paths: Sequence[Path], encoding: str = "utf-8", sources: int = 0, format: str | None = None
) -> Iterator[tuple[str, ...]]:
    """Line N of every file, for each N. Blank lines at the end of the files do not count.

    A test set of WMT gives its segments: the source if it is among the first `sources`, and else all references.
    Several test sets are joined on their ids, in the order of the first.
    """
    test_sets = {path: _segments(path, encoding) for path in paths if _is_test_set(path, format)}
    test_sets = {path: _in_order_of(next(iter(test_sets)), path, test_sets) for path in test_sets}

    def columns() -> list[tuple[Path, Iterable[str]]]:
        return [
            (path, lines)
            for n, path in enumerate(paths)
            for lines in (
                _sides(test_sets[path], n < sources) if path in test_sets else [plain_lines(path, encoding, format)]
            )
        ]

    blanks = 0
    for row in zip_longest(*(lines for _, lines in columns())):
        if all(map(is_blank, row)):
            blanks += 1
            continue
        if None in row:
            counts = [(max((n for n, line in enumerate(own, 1) if line.strip()), default=0), p) for p, own in columns()]
            (most, longest), (least, shortest) = max(counts), counts[row.index(None)]
            raise CondgenError(
                f"{longest} has {most:,} lines but {shortest} has {least:,}. "
                "Line-aligned files must be the same length."
            )
        yield from [("",) * len(row)] * blanks
        blanks = 0
        yield row


def columns_of(path: Path, encoding: str, is_source: bool, format: str | None = None) -> list[Iterable[str]]:
    """The file's lines; or a WMT file's source, or each of its references."""
    if _is_test_set(path, format):
        return _sides(_segments(path, encoding), is_source)
    return [plain_lines(path, encoding, format)]


def _is_test_set(path: Path, format: str | None) -> bool:
    return format != "lines" and (extension(path) == "sgml" or WmtReader.recognizes(path))


def _segments(path: Path, encoding: str) -> list[Mapping[str, Any]]:
    return [record.fields for record in WmtReader(WmtReader.Options(encoding=encoding)).read(path, ())]


def _sides(rows: list[Mapping[str, Any]], is_source: bool) -> list[Iterable[str]]:
    return list(zip_longest(*([row["source"]] if is_source else row["target"] or [""] for row in rows), fillvalue=""))


def _in_order_of(first: Path, path: Path, test_sets: Mapping[Path, list[Mapping[str, Any]]]) -> list[Mapping[str, Any]]:
    order, ids = ([row["id"] for row in test_sets[file]] for file in (first, path))
    if ids == order:
        return test_sets[path]
    if unmatched := (Counter(order) - Counter(set(ids))) + (Counter(ids) - Counter(set(order))):
        raise CondgenError(
            f"{first} and {path} do not hold the same segments: '{next(iter(unmatched))}' is not once in each. "
            "Name two sides of one test set."
        )
    by_id = dict(zip(ids, test_sets[path], strict=True))
    return [by_id[id] for id in order]
