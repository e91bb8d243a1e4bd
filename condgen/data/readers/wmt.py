"""A reader for the test sets of WMT: SGML until 2020, and XML since."""

import html
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from condgen.data.readers.fields import References
from condgen.data.readers.markup import local_name, read_xml, root_tag
from condgen.errors import CondgenError
from condgen.interfaces.reader import Reader, Record
from condgen.textfile import extension, read_text

MAX_SGML = 200_000_000  # bytes
_SOURCE_SET = re.compile(r"<srcset\b", re.I)
_DOC_OR_SEGMENT = re.compile(r"<doc\b([^<>]*)>|<seg\b([^<>]*)>((?:(?!<seg\b).)*?)(</seg>|(?=<seg\b)|\Z)", re.I | re.S)


class WmtReader(Reader):
    """A row for each segment. In XML, `target` has all references and `hyp` any systems' outputs.

    An SGML file holds one side, so its text is both `source` and `target`.
    """

    @classmethod
    def recognizes(cls, path: Path) -> bool:
        return extension(path) == "sgm" or (root_tag(path) == "dataset" and any(True for _ in read_xml(path, "seg")))

    def read(self, path: Path, wanted: Sequence[str]) -> Iterator[Record]:
        if extension(path) == "xml":
            return _read_xml(path)
        if {"source", "target"} <= set(wanted):
            raise CondgenError(f"{path} holds one side. Give two such files, as the 'source' and the 'target'.")
        return self._read_sgml(path)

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
                own = re.sub(r"&#?\w+;", lambda entity: html.unescape(entity[0]), " ".join(match[3].split()))
                segments.setdefault(key, (line, []))[1].append(own)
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
