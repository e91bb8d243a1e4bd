"""Readers for translators' files: TMX, XLIFF and PO. They give `source`, `target`, and a field for each language."""

import gettext
import html
import logging
import re
import tempfile
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import polib

from condgen.data.readers.markup import local_name, read_xml, root_tag
from condgen.errors import CondgenError
from condgen.interfaces.reader import Reader, Record
from condgen.textfile import extension, open_bytes, read_text

logger = logging.getLogger("condgen")
MAX_PO = 200_000_000  # bytes; such a file is parsed whole
MAX_PO_LINES = 10_000  # of one text or comment, which polib joins in quadratic time
MAX_NESTING = 256  # of the elements in a segment
_XML = "{http://www.w3.org/XML/1998/namespace}"
_PLACEHOLDERS = {"ph", "ut", "x"}  # inline codes that may stand for a variable
_INLINE_CODES = {"bpt", "ept", "it", "bx", "ex", "sc", "ec", *_PLACEHOLDERS}
_FORMATTING = re.compile(r"<[^<>]*>|\A\s*\{?\\.*", re.DOTALL)  # in a code's original: a tag, or RTF
_MEMOQ_VALUE = re.compile(r'<mq:(?:rxt|rxt-req|ch)\b[^<>]*?\bval="([^"]*)"[^<>]*>')
_WRAP = re.compile(r"(?<![ \t])[ \t]*\n\s*")
_BREAK = re.compile(r"\b(br|lb|pb|par|line|tab)\b|\\n", re.IGNORECASE)  # in a code that stands between words
_UNTRANSLATED = "untranslated"


@dataclass(frozen=True)
class _Unit:
    line: int
    texts: Mapping[str, str]  # by language, as in "pt-br"
    source: str  # the source's language
    flaw: str | None = None  # why its translation is unfit to learn from
    is_alternative: bool = False  # another translation of the unit before it


class _UnitReader(Reader):
    def __init__(self, options: Reader.Options) -> None:
        super().__init__(options)
        self._inline_codes = 0
        self._originals: dict[tuple[str, str], str] = {}  # codes' texts that stand elsewhere, by tag and id
        self._reported: set[Path] = set()

    @abstractmethod
    def _units(self, path: Path) -> Iterator[_Unit]: ...

    def read(self, path: Path, wanted: Sequence[str]) -> Iterator[Record]:
        """A unit that lacks a wanted side is skipped; but inputs alone give a row for each, even if it is empty."""
        is_input = len(wanted) == 1 and "target" not in wanted
        skipped: Counter[str] = Counter()
        chosen, languages, count, self._inline_codes = _Choices(path), set[str](), 0, 0
        previous = None
        for unit in self._units(path):
            languages |= unit.texts.keys()
            sides = chosen.languages(wanted or ("source", "target"), unit)
            fields = {name: unit.texts.get(language, "") for name, language in sides.items()}
            needs_translation = any(language != unit.source for language in sides.values())
            is_whole = all(map(str.strip, fields.values()))
            if not (is_whole or is_input):
                skipped[unit.flaw or _UNTRANSLATED] += 1
            elif unit.flaw == "obsolete" or (unit.flaw and needs_translation):
                skipped[unit.flaw] += 1
            elif not (unit.is_alternative and fields == previous):  # it may differ only in a side that is not wanted
                count, previous = count + is_whole, fields
                yield Record(fields | {key: text for key, text in unit.texts.items() if key not in fields}, unit.line)
        counts = ", ".join(f"{number:,} {reason}" for reason, number in skipped.items())
        if not count:
            causes = [f"{path} has no unit with {' and '.join(wanted) or 'a translation'}."]
            causes += [f"Skipped: {counts}."] if skipped else []
            causes += [f"Its languages are: {', '.join(sorted(languages))}."] if languages else []
            raise CondgenError(" ".join(causes))
        if path not in self._reported:
            self._reported.add(path)
            if skipped:
                logger.warning(f"{path}: these units are skipped: {counts}. That leaves {count:,}.")
            if self._inline_codes:
                logger.warning(
                    f"{path}: codes for formatting or with no text are left out: {self._inline_codes:,} in all."
                )
            chosen.warn_of_variants()

    def _text(self, segment: Any) -> str:
        """An XML segment's text, with its variables, and without formatting and tracked deletions."""
        pieces = [""]
        for piece in self._pieces(segment) if segment is not None else ():
            if piece := piece.lstrip(" ") if pieces[-1].endswith(" ") else piece:
                pieces.append(piece)
        return "".join(pieces)

    def _pieces(self, element: Any, depth: int = 0) -> Iterator[str]:
        if depth > MAX_NESTING:
            raise CondgenError(f"{element.base}:{element.sourceline}: tags are nested too deeply. Remove some.")
        yield element.text or ""
        for child in element:
            if (tag := local_name(child)) == "cp":
                yield chr(int(code, 16)) if re.fullmatch("[0-9A-Fa-f]{1,5}", code := child.get("hex", "")) else ""
            elif tag in _INLINE_CODES:
                yield self._code(child, tag)
            elif child.get("mtype") != "x-sdl-deleted" and child.get("{MQXliff}tctype") != "del":
                yield from self._pieces(child, depth + 1)
            yield child.tail or ""

    def _code(self, code: Any, tag: str) -> str:
        """What an inline code leaves in the text: a variable, a space for a break, or nothing."""
        if equivalent := code.get("equiv-text") or code.get("equiv"):
            return equivalent
        key = ("tag", code.get("id")) if tag == "x" else ("data", code.get("dataRef"))
        original = _outside_children(code) or self._originals.get(key) or code.get("disp", "")
        text = _MEMOQ_VALUE.sub(lambda match: html.unescape(match[1]), original)
        if tag in _PLACEHOLDERS and (variable := _FORMATTING.sub("", text)).strip():
            return html.unescape(variable) if re.fullmatch(r"&#?\w+;", variable) else variable
        self._inline_codes += 1
        return " " * bool(text.isspace() or _BREAK.search(" ".join([original, *code.attrib.values()])))


def _outside_children(element: Any) -> str:
    """An element's text without that of its children, such as a footnote in a code."""
    return "".join(filter(None, [element.text, *(child.tail for child in element)]))


class _Choices:
    """Which of a unit's languages a field's name means. It must mean one language throughout a file."""

    def __init__(self, path: Path) -> None:
        self.path, self.found = path, defaultdict[str, set[str]](set)

    def languages(self, names: Sequence[str], unit: _Unit) -> dict[str, str]:
        """`source` and `target` take what the named languages leave. A language that the unit lacks is ""."""
        named = [_normalize(name) for name in names if name not in ("source", "target")]
        free = [
            language for language in unit.texts if not any(language in _variants(code, unit.texts) for code in named)
        ]
        source_is_named = any(_base(code) == _base(unit.source) for code in named) and unit.source not in free
        source = free if source_is_named else _variants(unit.source, unit.texts)
        is_reversed = named and not source_is_named and "source" not in names
        roles = {"source": source, "target": [language for language in free if language != unit.source or is_reversed]}
        return {
            name: self._only(name, roles.get(name, _variants(_normalize(name), unit.texts)), unit) for name in names
        }

    def warn_of_variants(self) -> None:
        for name, variants in self.found.items():
            if len(regional := sorted(language for language in variants if "-" in language)) > 1:
                logger.warning(f"{self.path}: '{name}' mixes {' and '.join(regional)}. To keep to one, name it.")

    def _only(self, name: str, candidates: list[str], unit: _Unit) -> str:
        self.found[name].update(candidates)
        if len(candidates) > 1 or len(set(map(_base, self.found[name]))) > 1:
            choices, side = sorted(self.found[name]), "source" if name == "source" else "target"
            raise CondgenError(
                f"{self.path}:{unit.line}: '{name}' could be any of {', '.join(choices)}. Name one in its place, as "
                f"in '{side}: {choices[-1]}' (--{side}-field {choices[-1]})."
            )
        return candidates[0] if candidates else ""


def _normalize(code: str) -> str:
    return code.strip().lower().replace("_", "-")


def _base(code: str) -> str:
    return code.partition("-")[0]


def _variants(code: str, languages: Mapping[str, str]) -> list[str]:
    """The language itself if it is there, and else those such as "pt-br" for "pt"."""
    return [code] if code in languages else [language for language in languages if language.startswith(f"{code}-")]


def _pair(line: int, languages: tuple[str | None, str | None], texts: tuple[str, str], flaw: str | None) -> _Unit:
    source, target = _normalize(languages[0] or "source"), _normalize(languages[1] or "target")
    return _Unit(line, {source: texts[0], "target" if target == source else target: texts[1]}, source, flaw)


class TmxReader(_UnitReader):
    """A unit may have any number of languages. The source is the one that it or the file names, or else the first."""

    @classmethod
    def recognizes(cls, path: Path) -> bool:
        return root_tag(path) == "tmx"

    def _units(self, path: Path) -> Iterator[_Unit]:
        source = ""
        for element in read_xml(path, "header", "tu"):
            if local_name(element) == "header":
                source = _normalize(element.get("srclang", "")).replace("*all*", "")
                continue
            texts: dict[str, str] = {}
            others: list[dict[str, str]] = []  # further translations into one language
            for side in element.iterfind("{*}tuv"):
                language = _normalize(side.get(f"{_XML}lang") or side.get("lang") or "")
                text = self._text(side.find("{*}seg"))
                others += [{language: text}] if texts.setdefault(language, text) != text else []
            source = source or next(iter(texts), "")
            stated = _normalize(element.get("srclang", "")).replace("*all*", "") or source
            variant = [*_variants(stated, texts), *_variants(_base(stated), texts), stated][0]
            for other in [{}, *others]:
                yield _Unit(element.sourceline, texts | other, variant, is_alternative=bool(other))


class XliffReader(_UnitReader):
    """A unit is a trans-unit of XLIFF 1.2, or a segment of XLIFF 2."""

    @classmethod
    def recognizes(cls, path: Path) -> bool:
        return extension(path) in ("xlf", "sdlxliff", "mqxliff") or root_tag(path) == "xliff"

    def _units(self, path: Path) -> Iterator[_Unit]:
        for unit in read_xml(path, "trans-unit", "segment", "data", "tag"):
            if (tag := local_name(unit)) in ("data", "tag"):  # a code's original, in XLIFF 2 and in Trados' header
                self._originals[tag, unit.get("id")] = unit.findtext("{*}ph") or _outside_children(unit)
                continue
            source, target = unit.find("{*}source"), unit.find("{*}target")
            languages = (
                _inherited(source if source is not None else unit, f"{_XML}lang", "source-language", "srcLang"),
                _inherited(target if target is not None else unit, f"{_XML}lang", "target-language", "trgLang"),
            )
            yield _pair(unit.sourceline, languages, (self._side(source), self._side(target)), _xliff_flaw(unit, target))

    def _side(self, side: Any) -> str:
        """Unless white space is to be preserved, line breaks only wrap the XML."""
        text = self._text(side)
        return text if not text or _inherited(side, f"{_XML}space") == "preserve" else _WRAP.sub(" ", text)


def _xliff_flaw(unit: Any, target: Any) -> str | None:
    if _inherited(unit, "translate") == "no":
        return "not to be translated"
    if target is None:
        return _UNTRANSLATED
    state = unit.get("state") or target.get("state") or ""
    lacks_a_segment = any(not "".join(part.itertext()).strip() for part in target.iterfind(".//{*}mrk[@mtype='seg']"))
    if state in ("new", "needs-translation", "initial") or lacks_a_segment:
        return _UNTRANSLATED
    return "fuzzy" if state.startswith(("needs-review", "needs-adaptation", "needs-l10n")) else None


def _inherited(element: Any, *names: str) -> str | None:
    """The nearest of these attributes, from the element outwards."""
    return next(
        (node.get(name) for node in (element, *element.iterancestors()) for name in names if node.get(name)), None
    )


class PoReader(_UnitReader):
    """A message with plurals gives a unit for each form: that for one goes with its msgid, others with its plural."""

    @classmethod
    def recognizes(cls, path: Path) -> bool:
        return extension(path) == "pot"

    def _units(self, path: Path) -> Iterator[_Unit]:
        text = self._decode(path)
        _check_lengths(text, path)
        with tempfile.TemporaryDirectory() as scratch:  # given a text, polib would also end its lines at U+2028
            (copy := Path(scratch, "file")).write_bytes(text.encode())
            try:
                catalogue = polib.pofile(str(copy), encoding="utf-8")
            except (OSError, ValueError) as error:
                cause = str(error).replace(f"{copy} ", "")
                raise CondgenError(f"{path}: {cause}. Mend it; or, for plain text, pass --format lines.") from None
        languages = catalogue.metadata.get("X-Source-Language") or "en", catalogue.metadata.get("Language")
        singular = _form_for_one(catalogue.metadata.get("Plural-Forms", ""))
        for entry in catalogue:
            flaw, forms = "obsolete" if entry.obsolete else "fuzzy" if entry.fuzzy else None, entry.msgstr_plural
            pairs = [(entry.msgid, forms.get(singular, "") if forms else entry.msgstr)]
            pairs += [
                (entry.msgid_plural, form) for index, form in forms.items() if index != singular or len(forms) == 1
            ]
            for number, pair in enumerate(dict.fromkeys(pairs)):
                yield replace(_pair(max(entry.linenum, 1), languages, pair, flaw), is_alternative=number > 0)

    def _decode(self, path: Path) -> str:
        """The header's charset comes second, since an editor that saves a file as UTF-8 leaves the header as it is."""
        try:
            return read_text(path, self.options.encoding, limit=MAX_PO, advice="Split it.")
        except CondgenError:
            with open_bytes(path) as stream:
                charset = polib.detect_encoding(stream.read(100_000))
            if self.options.encoding != "utf-8" or charset.lower() == "utf-8":
                raise
            return read_text(path, charset, limit=MAX_PO, advice="Split it.")


def _check_lengths(catalogue: str, path: Path) -> None:
    run = 0
    for number, line in enumerate(catalogue.split("\n"), 1):
        run = 0 if line.lstrip("#~ \t").startswith("msg") else run + (not line.startswith("#:"))
        if run > MAX_PO_LINES:
            raise CondgenError(
                f"{path}:{number}: a text or comment is over the limit of {MAX_PO_LINES:,} lines. Split it."
            )


def _form_for_one(plural_forms: str) -> int:
    """The index of the form that goes with a count of 1: in Arabic, not the first."""
    try:
        return gettext.c2py(plural_forms.partition("plural=")[2].partition(";")[0])(1)  # it parses only arithmetic
    except (ValueError, ArithmeticError):
        return 0
