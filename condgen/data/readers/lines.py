"""Reads files with an example on each line, side by side."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, zip_longest
from pathlib import Path

from condgen.data.examples import is_blank
from condgen.data.readers.wmt import WmtReader
from condgen.errors import CondgenError
from condgen.textfile import extension, read_lines

logger = logging.getLogger("condgen")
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


def plain_lines(path: Path, encoding: str) -> Iterator[str]:
    """A file's lines, with a warning if they look like markup."""
    lines = read_lines(path, encoding)
    head = list(islice(lines, _HEAD))
    text = "\n".join(line[:500] for line in head)
    if name := next((name for name, sign in _MARKUP.items() if re.search(sign, text, re.I | re.M)), None):
        logger.warning(
            f"{path} looks like {name}, but is read as plain lines, markup and all. Take its text out first."
        )
    yield from chain(head, lines)


def aligned_lines(paths: Sequence[Path], encoding: str = "utf-8", sources: int = 0) -> Iterator[tuple[str, ...]]:
    """Line N of every file, for each N. Blank lines at the end of the files do not count.

    A test set of WMT gives its segments: the source if it is among the first `sources`, and else all references.
    """

    def columns() -> list[tuple[Path, Iterable[str]]]:
        return [(path, lines) for n, path in enumerate(paths) for lines in columns_of(path, encoding, n < sources)]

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


def columns_of(path: Path, encoding: str, is_source: bool) -> list[Iterable[str]]:
    """The file's lines; or a WMT file's source, or each of its references."""
    if not (extension(path) == "sgml" or WmtReader.recognizes(path)):
        return [plain_lines(path, encoding)]
    rows = [record.fields for record in WmtReader(WmtReader.Options(encoding=encoding)).read(path, ())]
    return list(zip_longest(*([row["source"]] if is_source else row["target"] or [""] for row in rows), fillvalue=""))
