"""Exact match, word and character error rates, and perplexity."""

import math
from collections.abc import Sequence

import regex
from rapidfuzz.distance import Levenshtein

from condgen.data.language import lacks_spaces
from condgen.interfaces.metric import Metric, Sample
from condgen.interfaces.tokens import UNSPACED

_CHARACTER_OR_WORD = regex.compile(rf"{UNSPACED}\p{{M}}*|(?:(?!{UNSPACED})\S)+")


class _WordMetric(Metric):
    class Options(Metric.Options):
        lowercase: bool = False
        """Ignore case."""

    def words(self, text: str) -> list[str]:
        return (text.lower() if self.options.lowercase else text).split()


class ExactMatch(_WordMetric):
    """The percentage of outputs that equal one of their references, ignoring the amount of white space."""

    def statistics(self, samples: Sequence[Sample]) -> list[tuple[int, int]]:
        return [(self.words(sample.output) in map(self.words, sample.references), 1) for sample in samples]


class WordErrorRate(_WordMetric):
    """Insertions, deletions and substitutions per 100 words of the nearest reference.

    In a script without spaces, each character is a word.
    """

    higher_is_better = False
    _by_character: bool | None = None

    def units(self, text: str) -> Sequence[str]:
        words = self.words(text)
        return _CHARACTER_OR_WORD.findall(" ".join(words)) if self._by_character else words

    def signature(self) -> str:
        return "tok:char" if self._by_character else ""

    def statistics(self, samples: Sequence[Sample]) -> list[tuple[int, int]]:
        if self._by_character is None:
            self._by_character = lacks_spaces(sample.references[0] for sample in samples)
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
