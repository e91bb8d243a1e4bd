"""Readers for translators' files: TMX, XLIFF and PO. They give `source`, `target`, and a field for each language."""

import gettext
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
from condgen.textfile import extension, read_text

logger = logging.getLogger("condgen")
MAX_PO = 200_000_000  # bytes; such a file is parsed whole
_XML = "{http://www.w3.org/XML/1998/namespace}"
_INLINE_CODES = {"bpt", "ept", "it", "ph", "ut", "x", "bx", "ex", "sc", "ec"}  # what they hold is not the text's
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
        self._reported: set[Path] = set()

    @abstractmethod
    def _units(self, path: Path) -> Iterator[_Unit]: ...

    def read(self, path: Path, wanted: Sequence[str]) -> Iterator[Record]:
        """A unit that lacks a wanted side is skipped. If only the source is wanted, its translation may be flawed."""
        skipped: Counter[str] = Counter()
        chosen, languages, count, self._inline_codes = _Choices(path), set[str](), 0, 0
        previous = None
        for unit in self._units(path):
            languages |= unit.texts.keys()
            sides = chosen.languages(wanted or ("source", "target"), unit)
            fields = {name: unit.texts.get(language, "") for name, language in sides.items()}
            needs_translation = any(language != unit.source for language in sides.values())
            if not all(map(str.strip, fields.values())):
                skipped[unit.flaw or _UNTRANSLATED] += 1
            elif unit.flaw == "obsolete" or (unit.flaw and needs_translation):
                skipped[unit.flaw] += 1
            elif not (unit.is_alternative and fields == previous):  # it may differ only in a side that is not wanted
                count, previous = count + 1, fields
                yield Record(fields | {key: text for key, text in unit.texts.items() if key not in fields}, unit.line)
        counts = ", ".join(f"{number:,} {reason}" for reason, number in skipped.items())
        if not count:
            found = f"Skipped: {counts}. Its languages are: {', '.join(sorted(languages))}." if skipped else ""
            raise CondgenError(f"{path} has no unit with {' and '.join(wanted) or 'a translation'}. {found}".strip())
        if path not in self._reported:
            self._reported.add(path)
            if skipped:
                logger.warning(f"{path}: these units are skipped: {counts}. That leaves {count:,}.")
            if self._inline_codes:
                logger.warning(
                    f"{path}: inline codes, such as formatting, are left out: {self._inline_codes:,} in all."
                )
            chosen.warn_of_variants()

    def _text(self, segment: Any) -> str:
        """An XML segment's text. An inline code is left out, unless it states an equivalent in plain text."""
        text = ""
        for piece in self._pieces(segment) if segment is not None else ():
            text += piece.lstrip(" ") if text.endswith(" ") else piece
        return text

    def _pieces(self, element: Any) -> Iterator[str]:
        yield element.text or ""
        for child in element:
            if (tag := local_name(child)) == "cp":
                yield chr(int(code, 16)) if re.fullmatch("[0-9A-Fa-f]{1,5}", code := child.get("hex", "")) else ""
            elif tag not in _INLINE_CODES:
                yield from self._pieces(child)
            elif equivalent := child.get("equiv-text") or child.get("equiv"):
                yield equivalent
            else:
                self._inline_codes += 1
                yield " " * bool(_BREAK.search(" ".join([child.text or "", *child.attrib.values()])))
            yield child.tail or ""


class _Choices:
    """Which of a unit's languages a field's name means. It must mean one language throughout a file."""

    def __init__(self, path: Path) -> None:
        self.path, self.found = path, defaultdict[str, set[str]](set)

    def languages(self, names: Sequence[str], unit: _Unit) -> dict[str, str]:
        """`source` and `target` take what the named languages leave. A language that the unit lacks is ""."""
        named = [_normalize(name) for name in names if name not in ("source", "target")]
        free = [each for each in unit.texts if not any(each in _variants(code, unit.texts) for code in named)]
        source_is_named = any(_base(code) == _base(unit.source) for code in named) and unit.source not in free
        source = free if source_is_named else _variants(unit.source, unit.texts)
        is_reversed = named and not source_is_named and "source" not in names
        roles = {"source": source, "target": [each for each in free if each != unit.source or is_reversed]}
        return {
            name: self._only(name, roles.get(name, _variants(_normalize(name), unit.texts)), unit) for name in names
        }

    def warn_of_variants(self) -> None:
        for name, variants in self.found.items():
            if len(regional := sorted(each for each in variants if "-" in each)) > 1:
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
    return [code] if code in languages else [each for each in languages if each.startswith(f"{code}-")]


def _pair(line: int, languages: tuple[str | None, str | None], texts: tuple[str, str], flaw: str | None) -> _Unit:
    source, target = _normalize(languages[0] or "source"), _normalize(languages[1] or "target")
    return _Unit(line, {source: texts[0], "target" if target == source else target: texts[1]}, source, flaw)


class TmxReader(_UnitReader):
    """A unit may have any number of languages. The source is the one that the file names, or else its first."""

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
            for variant in element.iterfind("{*}tuv"):
                language = _normalize(variant.get(f"{_XML}lang") or variant.get("lang") or "")
                text = self._text(variant.find("{*}seg"))
                others += [{language: text}] if texts.setdefault(language, text) != text else []
            source = source or next(iter(texts), "")
            own = [*_variants(source, texts), *_variants(_base(source), texts), source][0]
            for other in [{}, *others]:
                yield _Unit(element.sourceline, texts | other, own, is_alternative=bool(other))


class XliffReader(_UnitReader):
    """A unit is a trans-unit of XLIFF 1.2, or a segment of XLIFF 2."""

    @classmethod
    def recognizes(cls, path: Path) -> bool:
        return extension(path) in ("xlf", "sdlxliff", "mqxliff") or root_tag(path) == "xliff"

    def _units(self, path: Path) -> Iterator[_Unit]:
        for unit in read_xml(path, "trans-unit", "segment"):
            source, target = unit.find("{*}source"), unit.find("{*}target")
            languages = (
                _inherited(source if source is not None else unit, f"{_XML}lang", "source-language", "srcLang"),
                _inherited(target if target is not None else unit, f"{_XML}lang", "target-language", "trgLang"),
            )
            texts = self._text(source), self._text(target)
            if _inherited(unit, f"{_XML}space") != "preserve":  # so line breaks only wrap the XML
                texts = re.sub(r"[ \t]*\n\s*", " ", texts[0]), re.sub(r"[ \t]*\n\s*", " ", texts[1])
            yield _pair(unit.sourceline, languages, texts, _xliff_flaw(unit, target))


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
        (each.get(name) for each in (element, *element.iterancestors()) for name in names if each.get(name)), None
    )


class PoReader(_UnitReader):
    """A message with plurals gives a unit for each form: that for one goes with its msgid, others with its plural."""

    @classmethod
    def recognizes(cls, path: Path) -> bool:
        return extension(path) == "pot"

    def _units(self, path: Path) -> Iterator[_Unit]:
        text = read_text(path, self.options.encoding, limit=MAX_PO, advice="Split it.")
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


def _form_for_one(plural_forms: str) -> int:
    """The index of the form that goes with a count of 1: in Arabic, not the first."""
    try:
        return gettext.c2py(plural_forms.partition("plural=")[2].partition(";")[0])(1)  # it parses only arithmetic
    except (ValueError, ArithmeticError):
        return 0
