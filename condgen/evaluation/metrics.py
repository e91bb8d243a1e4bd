"""Exact match, word and character error rates, and perplexity."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal

import regex
from rapidfuzz.distance import Levenshtein

from condgen.data.language import lacks_spaces
from condgen.interfaces.metric import Metric, Sample
from condgen.interfaces.tokens import UNSPACED

_CHARACTER_OR_WORD = regex.compile(rf"{UNSPACED}\p{{M}}*|(?:(?!{UNSPACED})\S)+")
# Punctuation that is not spoken. An apostrophe is part of its word, and the point in 3.5 of its number.
_MARK = regex.compile(r"(?!['’]|(?<=\d)[.,:]\d)[\p{Terminal_Punctuation}\p{Quotation_Mark}¿¡…]")
_DASH = regex.compile(r"[–—]|(?<!\S)-+(?!\S)")


class _WordMetric(Metric):
    class Options(Metric.Options):
        lowercase: bool = False
        """Ignore case."""

    def words(self, text: str) -> list[str]:
        return (text.lower() if self.options.lowercase else text).split()


class ExactMatch(_WordMetric):
    """The percentage of outputs that equal one of their references, ignoring the amount of white space.

    JSON objects are compared as records, so the order of their keys does not count.
    """

    def statistics(self, samples: Sequence[Sample]) -> list[tuple[int, int]]:
        return [(self._content(sample.output) in map(self._content, sample.references), 1) for sample in samples]

    def _content(self, text: str) -> object:
        if text.lstrip().startswith("{"):
            with suppress(ValueError, RecursionError, ArithmeticError):
                return json.loads(
                    text.lower() if self.options.lowercase else text, parse_int=_number, parse_float=_number
                )
        return self.words(text)


def _number(text: str) -> tuple[Decimal]:
    """In a tuple, since Python takes 1 for true."""
    return (Decimal(text),)


class WordErrorRate(_WordMetric):
    """Insertions, deletions and substitutions per 100 words of the nearest reference.

    In a script without spaces, each character is a word. If the references are bare transcripts, all in one case and
    without punctuation, the outputs' case and punctuation are no errors.
    """

    higher_is_better = False
    _by_character: bool | None = None
    _is_bare: bool | None = None

    def words(self, text: str) -> list[str]:
        if self._is_bare:
            text = _MARK.sub("", _DASH.sub(" ", text)).replace("’", "'").lower()
        return super().words(text)

    def units(self, text: str) -> Sequence[str]:
        words = self.words(text)
        return _CHARACTER_OR_WORD.findall(" ".join(words)) if self._by_character else words

    def signature(self) -> str:
        settings = {
            "tok:char": self._by_character,
            "case:lc": self._is_bare or self.options.lowercase,
            "punct:no": self._is_bare,
        }
        return "|".join(name for name, holds in settings.items() if holds)

    def statistics(self, samples: Sequence[Sample]) -> list[tuple[int, int]]:
        if self._by_character is None:
            self._by_character = lacks_spaces(sample.references[0] for sample in samples)
        if self._is_bare is None:
            text = "\n".join(reference for sample in samples for reference in sample.references)
            self._is_bare = text in (text.lower(), text.upper()) and not (_MARK.search(text) or _DASH.search(text))
        return [
            min(
                (Levenshtein.distance(self.units(sample.output), reference), len(reference))
                for reference in map(self.units, sample.references)
            )
            for sample in samples
        ]

    def score(self, totals: Sequence[float]) -> float:
        return 100 * totals[0] / max(totals[1], 1)


class CharacterErrorRate(WordErrorRate):
    """Insertions, deletions and substitutions per 100 characters of the nearest reference."""

    _by_character = False  # it needs no words

    def units(self, text: str) -> Sequence[str]:
        return " ".join(self.words(text))


class Perplexity(Metric):
    """exp(−Σ log p / tokens) over all references, counting STOP. Comparable only under one tokenizer."""

    higher_is_better = False
    needs_model = True

    def statistics(self, samples: Sequence[Sample]) -> list[tuple[float, int]]:
        return [(sample.reference_log_prob, sample.reference_tokens) for sample in samples]

    def score(self, totals: Sequence[float]) -> float:
        return math.exp(min(-totals[0] / max(totals[1], 1), 700))
