"""Files that hold one side of the data, and are read side by side: plain lines, and WMT's test sets."""

import html
import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from condgen.config.data_section import guess_format
from condgen.data.readers.fields import References
from condgen.data.readers.markup import local_name, read_xml, root_tag
from condgen.errors import CondgenError
from condgen.interfaces.reader import Reader, Record
from condgen.registry import registry
from condgen.textfile import extension, read_lines, read_text

MAX_SGML = 200_000_000  # bytes
_SOURCE_SET = re.compile(r"<srcset\b", re.I)
_DOC_OR_SEGMENT = re.compile(r"<doc\b([^<>]*)>|<seg\b([^<>]*)>((?:(?!<seg\b).)*?)(</seg>|(?=<seg\b)|\Z)", re.I | re.S)
HEAD = 20  # lines in which markup would show
_MARKUP = {
    "WebVTT subtitles": r"\AWEBVTT",
    "SRT subtitles": r"^\d+:\d\d:\d\d[,.]\d+ +--> ",
    "SubStation subtitles": r"\A\[Script Info\]",
    "HTML": r"\A\s*(<\?xml[^>]*>\s*)?<(!doctype html|html|head|body)\b",
    "XML or SGML": r"\A\s*<(\?xml|!doctype|\w+set\b|doc\b|seg\b)|\A\s*<[\w:-]+( [^<>]*)?>\s*\n\s*<",
    "a PO catalogue": r'^msgid "',
    "RTF": r"\A\{\\rtf",
    "LaTeX": r"^\\(documentclass|begin\{document\})",
}
_MARKUP_EXTENSIONS = {"srt", "vtt", "ass", "ssa", "sbv", "ttml", "html", "htm", "xhtml", "rtf"}


class Column(NamedTuple):
    """One side of a line-aligned split: the texts of each example, and the examples' ids if the file has any."""

    texts: Iterable[Sequence[str]]
    ids: list[str] | None = None


class SideReader(Reader):
    """A format whose files can be the `source` or the `target` of a line-aligned split."""

    @classmethod
    def holds_one_side(cls, path: Path) -> bool:
        """Whether the file has one text for each example, which is then both its `source` and its `target`."""
        return True

    def read(self, path: Path, wanted: Sequence[str]) -> Iterator[Record]:
        if self.holds_one_side(path) and {"source", "target"} <= set(wanted):
            raise CondgenError(f"{path} holds one side. Give two such files, as the 'source' and the 'target'.")
        return self._records(path)

    @abstractmethod
    def column(self, path: Path, is_source: bool) -> Column: ...

    @abstractmethod
    def _records(self, path: Path) -> Iterator[Record]: ...


class LinesReader(SideReader):
    """An example on each line."""

    def lines(self, path: Path) -> Iterator[str]:
        return read_lines(path, self.options.encoding)

    def column(self, path: Path, is_source: bool) -> Column:
        return Column(zip(self.lines(path)))

    def _records(self, path: Path) -> Iterator[Record]:
        return (Record({"source": line, "target": line}, number) for number, line in enumerate(self.lines(path), 1))


class _GuessedLinesReader(LinesReader):
    """For a file whose format nobody named. It refuses markup, such as subtitles."""

    def lines(self, path: Path) -> Iterator[str]:
        lines = super().lines(path)
        head = list(islice(lines, HEAD))
        refuse_markup(path, head)
        return chain(head, lines)


def side_reader(format: str | None) -> type[SideReader] | None:
    """The reader of that name, if it is a `SideReader`."""
    reader: Any = registry.find("reader", format).load() if format else Reader
    return reader if issubclass(reader, SideReader) else None


def open_side(path: Path, encoding: str, format: str | None = None) -> SideReader:
    """The reader for one line-aligned file: of plain lines if `format` is "lines", and else by the file's name."""
    reader = LinesReader if format == "lines" else side_reader(guess_format(path)) or _GuessedLinesReader
    return reader(reader.Options(encoding=encoding))


def aligned_lines(
    paths: Sequence[Path], encoding: str = "utf-8", sources: int = 0, format: str | None = None
) -> Iterator[tuple[str, ...]]:
    """Line N of every file, for each N. Blank lines at the end of the files do not count.

    A test set of WMT gives its source if it is among the first `sources` files, and else all its references.
    """

    def columns() -> list[Iterable[Sequence[str]]]:
        sides = [open_side(path, encoding, format).column(path, index < sources) for index, path in enumerate(paths)]
        return list(_joined_on_ids(paths, sides))

    blanks = 0
    for row in zip_longest(*columns(), fillvalue=()):
        texts = tuple(chain.from_iterable(row))
        if not any(map(str.strip, texts)):
            blanks += 1
            continue
        if () in row:
            counts = list(zip(map(_filled_length, columns()), paths, strict=True))
            (most, longest), (least, shortest) = max(counts), counts[row.index(())]
            raise CondgenError(
                f"{longest} has {most:,} lines but {shortest} has {least:,}. "
                "Line-aligned files must be the same length."
            )
        yield from [("",) * len(row)] * blanks
        blanks = 0
        yield texts


def columns_of(path: Path, encoding: str, is_source: bool, format: str | None = None) -> list[Iterable[str]]:
    """The file's lines; or a WMT file's source, or each of its references."""
    texts = open_side(path, encoding, format).column(path, is_source).texts
    return list(zip_longest(*texts, fillvalue="")) or [()]


def _filled_length(column: Iterable[Sequence[str]]) -> int:
    return max((number for number, texts in enumerate(column, 1) if any(map(str.strip, texts))), default=0)


def _joined_on_ids(paths: Sequence[Path], columns: Sequence[Column]) -> Iterator[Iterable[Sequence[str]]]:
    """Each column's texts. Those that have ids are put in the order of the first such column."""
    leader, order = next(((path, ids) for path, (_, ids) in zip(paths, columns, strict=True) if ids), (None, []))
    for path, (texts, ids) in zip(paths, columns, strict=True):
        if ids is None or ids == order:
            yield texts
        elif unmatched := (Counter(order) - Counter(set(ids))) + (Counter(ids) - Counter(set(order))):
            raise CondgenError(
                f"{leader} and {path} do not hold the same segments: '{next(iter(unmatched))}' is not once in each. "
                "Name two sides of one test set."
            )
        else:
            by_id = dict(zip(ids, texts, strict=True))
            yield [by_id[id] for id in order]


def refuse_markup(path: Path, head: list[str]) -> None:
    """Refuses a file whose name or first lines show markup, such as that of subtitles."""
    if name := _markup(path, head):
        raise CondgenError(
            f"{path} looks like {name}, whose markup would be taken for text. Take its text out first; or, to "
            "read each line as it is, pass --format lines ('format: lines')."
        )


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


class WmtReader(SideReader):
    """WMT's test sets, with a row for each segment: SGML until 2020, which holds one side, and XML since.

    In XML, `target` has all references and `hyp` any systems' outputs.
    """

    @classmethod
    def recognizes(cls, path: Path) -> bool:
        return extension(path) == "sgm" or (root_tag(path) == "dataset" and any(True for _ in read_xml(path, "seg")))

    @classmethod
    def holds_one_side(cls, path: Path) -> bool:
        return extension(path) != "xml"

    def column(self, path: Path, is_source: bool) -> Column:
        rows = [record.fields for record in self._records(path)]
        texts = [[row["source"]] if is_source else row["target"] or [""] for row in rows]
        return Column(texts, [row["id"] for row in rows])

    def _records(self, path: Path) -> Iterator[Record]:
        return self._read_sgml(path) if self.holds_one_side(path) else _read_xml(path)

    def _read_sgml(self, path: Path) -> Iterator[Record]:
        """It is no XML: a bare & or < is text. Several references are several documents with one id."""
        text = read_text(path, self.options.encoding, limit=MAX_SGML, advice="Split it.")
        segments: dict[tuple[str, str], tuple[int, list[str]]] = {}
        document, line, counted = "", 1, 0
        taken: set[tuple[str, str]] = set()  # ids that may not come again
        is_source = bool(_SOURCE_SET.search(text))
        for match in _DOC_OR_SEGMENT.finditer(text):
            line, counted = line + text.count("\n", counted, match.start()), match.start()
            if match[1] is not None:
                document = _attribute(match[1], "docid") or f"#{len(segments)}"
                taken = taken if is_source else set()
            elif not match[4]:
                raise CondgenError(f"{path}:{line}: the segment has no </seg>. Add it.")
            else:
                key = document, _attribute(match[2], "id") or f"#{len(segments)}"
                if key in taken:
                    raise CondgenError(
                        f"{path}:{line}: another segment has the id '{' '.join(key)}'. Give each its own."
                    )
                taken.add(key)
                segment = re.sub(r"&#?\w+;", lambda entity: html.unescape(entity[0]), " ".join(match[3].split()))
                segments.setdefault(key, (line, []))[1].append(segment)
        if not segments:
            raise CondgenError(f"{path} has no <seg>, so it is no test set of WMT. For plain text, rename it.")
        for key, (line, texts) in segments.items():
            yield Record({"source": texts[0], "target": References(texts), "id": " ".join(key)}, line)


def _attribute(attributes: str, name: str) -> str | None:
    match = re.search(rf"""\b{name}\s*=\s*("[^"]*"|'[^']*'|\S+)""", attributes, re.I)
    return match[1].strip("\"'") if match else None


def _read_xml(path: Path) -> Iterator[Record]:
    count = 0
    for document in read_xml(path, "doc"):
        name = document.get("id") or f"#{count}"
        if len(languages := sorted({side.get("lang", "") for side in document.iterfind("{*}ref")})) > 1:
            raise CondgenError(f"{path}:{document.sourceline}: the references are in {languages}. Keep one language.")
        texts: dict[tuple[str, str], list[str]] = {}  # by side and segment
        for side in document:
            for segment in side.iter("{*}seg"):
                texts.setdefault((local_name(side), segment.get("id")), []).append("".join(segment.itertext()).strip())
        for segment in document.iterfind("{*}src//{*}seg"):
            sources, references, outputs = (texts.get((side, segment.get("id")), []) for side in ("src", "ref", "hyp"))
            count, id = count + 1, f"{name} {segment.get('id')}"
            if len(sources) > 1:
                raise CondgenError(
                    f"{path}:{segment.sourceline}: another segment has the id '{id}'. Give each its own."
                )
            fields = {"source": sources[0], "target": References(references), "id": id}
            yield Record(fields | ({"hyp": References(outputs)} if outputs else {}), segment.sourceline)
