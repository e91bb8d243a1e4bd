"""Readers for translators' files: TMX, XLIFF and PO. They give `source`, `target`, and a field for each language."""

import gettext
import logging
import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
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
_UNTRANSLATED = "untranslated"


@dataclass(frozen=True)
class _Unit:
    line: int
    texts: Mapping[str, str]  # by language, as in "pt-br"
    source: str  # the source's language
    flaw: str | None = None  # why its translation is unfit to learn from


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
        for unit in self._units(path):
            languages |= unit.texts.keys()
            sides = {name: chosen.language(name, unit) for name in wanted or ("source", "target")}
            needs_translation = any(language != unit.source for language in sides.values())
            if not all(unit.texts.get(language or "", "").strip() for language in sides.values()):
                skipped[unit.flaw or _UNTRANSLATED] += 1
            elif unit.flaw == "obsolete" or (unit.flaw and needs_translation):
                skipped[unit.flaw] += 1
            else:
                count += 1
                fields = {name: unit.texts[str(language)] for name, language in sides.items()}
                yield Record(fields | {key: text for key, text in unit.texts.items() if key not in fields}, unit.line)
        counts = ", ".join(f"{number:,} {reason}" for reason, number in skipped.items())
        if not count:
            found = f"Skipped: {counts}. Its languages are: {', '.join(sorted(languages))}." if skipped else ""
            raise CondgenError(f"{path} has no unit with {' and '.join(wanted) or 'a translation'}. {found}".strip())
        if path not in self._reported and skipped:
            logger.warning(f"{path}: {count:,} units are read, and these are skipped: {counts}.")
        if path not in self._reported and self._inline_codes:
            logger.warning(f"{path}: {self._inline_codes:,} inline codes, such as formatting, are left out of texts.")
        self._reported.add(path)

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
            yield child.tail or ""


class _Choices:
    """Which of a unit's languages a field's name means. It must mean one language throughout a file."""

    def __init__(self, path: Path) -> None:
        self.path, self.earlier = path, dict[str, str]()

    def language(self, name: str, unit: _Unit) -> str | None:
        if name == "source":
            found = _variants(unit.source, unit.texts)
        elif name == "target":
            found = [language for language in unit.texts if language not in _variants(unit.source, unit.texts)[:1]]
        else:
            found = _variants(_normalize(name), unit.texts)
        first = self.earlier.setdefault(name, found[0]) if found else None
        if first and (len(found) > 1 or _base(first) != _base(found[0])):
            choices = sorted({first, *found})
            raise CondgenError(
                f"{self.path}:{unit.line}: '{name}' could be any of {', '.join(choices)}. Name one in its place, as "
                f"in 'target: {choices[-1]}' (--target-field {choices[-1]})."
            )
        return found[0] if found else None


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
            yield from (_Unit(element.sourceline, texts | other, own) for other in [{}, *others])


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
            state = unit.get("state") or (target is not None and target.get("state")) or ""
            flaw = _UNTRANSLATED if state in ("new", "needs-translation", "initial") else None
            flaw = "fuzzy" if state.startswith(("needs-review", "needs-adaptation", "needs-l10n")) else flaw
            flaw = "not to be translated" if _inherited(unit, "translate") == "no" else flaw
            yield _pair(unit.sourceline, languages, texts, flaw)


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
        try:
            catalogue = polib.pofile(text + "\n")  # with a line break, no text is taken for a file's name
        except (OSError, ValueError) as error:
            raise CondgenError(f"{path} is not a valid PO file: {error}. Mend it.") from None
        languages = catalogue.metadata.get("X-Source-Language") or "en", catalogue.metadata.get("Language")
        singular = _form_for_one(catalogue.metadata.get("Plural-Forms", ""))
        for entry in catalogue:
            flaw, forms = "obsolete" if entry.obsolete else "fuzzy" if entry.fuzzy else None, entry.msgstr_plural
            pairs = [(entry.msgid, forms.get(singular, "") if forms else entry.msgstr)]
            pairs += [
                (entry.msgid_plural, form) for index, form in forms.items() if index != singular or len(forms) == 1
            ]
            yield from (_pair(max(entry.linenum, 1), languages, pair, flaw) for pair in dict.fromkeys(pairs))


def _form_for_one(plural_forms: str) -> int:
    """The index of the form that goes with a count of 1: in Arabic, not the first."""
    try:
        return gettext.c2py(plural_forms.partition("plural=")[2].partition(";")[0])(1)  # it parses only arithmetic
    except (ValueError, ArithmeticError):
        return 0
