"""Metrics as the COCO caption evaluation defines them (Chen et al., 2015), on a scale of 100."""

import logging
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import ClassVar

import regex
from rapidfuzz.distance import LCSseq

import condgen

logger = logging.getLogger("condgen")
Ngrams = Counter[tuple[str, ...]]
TfIdf = dict[tuple[str, ...], float]
_BRACKETS = {"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"}
_TOKEN = regex.compile(
    r"""
    -[lr][rsc]b-                                            # a bracket that is already tokenized
    | (?:\p{L}\.){2,} | (?:st|mr|mrs|ms|dr|mt|jr|vs|etc)\.  # an abbreviation
    | \w+?(?=n't\b) | n't\b | '(?:s|m|d|re|ve|ll)\b | can(?=not\b)
    | \w+(?:(?:[-/&.]|(?<=\d)[,:](?=\d)|'(?!(?:s|m|d|re|ve|ll)\b))\w+)*
    | [^\w\s'"`“”.,;:?!…–—-]                                # any symbol but the punctuation that is dropped
    """,
    regex.VERBOSE,
)
_CHARACTER = regex.compile(r"[\p{Latin}\d]+|[\p{L}\p{N}]\p{M}*")


def tokenize(text: str) -> list[str]:
    """Lowercased, split after the Penn Treebank's rules, and without punctuation."""
    return [_BRACKETS.get(token, token) for token in _TOKEN.findall(text.lower().replace("’", "'"))]


def _ngrams(words: Sequence[str], size: int) -> Ngrams:
    return Counter(zip(*(words[start:] for start in range(size)), strict=False))


class _CaptionMetric(condgen.Metric):
    """The base of the captioning metrics. It counts words, or characters in a script without spaces."""

    _by_character: bool | None = None

    def words(self, text: str) -> list[str]:
        return _CHARACTER.findall(text.lower()) if self._by_character else tokenize(text)

    def signature(self) -> str:
        return "tok:char" if self._by_character else ""

    def _detect_script(self, samples: Sequence[condgen.Sample]) -> None:
        if self._by_character is None:
            self._by_character = condgen.lacks_spaces(sample.references[0] for sample in samples)

    def _tokenized(self, samples: Sequence[condgen.Sample]) -> Iterator[tuple[list[str], list[list[str]]]]:
        self._detect_script(samples)
        return ((self.words(sample.output), list(map(self.words, sample.references))) for sample in samples)


class _Bleu(_CaptionMetric):
    """BLEU, unsmoothed, with the brevity penalty against the reference closest in length."""

    order: ClassVar[int]

    def statistics(self, samples: Sequence[condgen.Sample]) -> list[list[int]]:
        rows = []
        for output, references in self._tokenized(samples):
            row = [len(output), min((abs(len(words) - len(output)), len(words)) for words in references)[1]]
            for size in range(1, self.order + 1):
                allowed: Ngrams = Counter()
                for words in references:
                    allowed |= _ngrams(words, size)
                found = _ngrams(output, size)
                row += [(found & allowed).total(), found.total()]
            rows.append(row)
        return rows

    def sentence_score(self, row: Sequence[float]) -> float:
        return self.score(row[: 2 + 2 * max(int(row[0]), 1)])  # the orders that the output is long enough to have

    def score(self, totals: Sequence[float]) -> float:
        length, reference_length, *counts = totals
        if not all(counts):
            return 0.0
        precision = (math.prod(counts[::2]) / math.prod(counts[1::2])) ** (2 / len(counts))
        return 100 * precision * min(1, math.exp(1 - reference_length / length))


class Bleu1(_Bleu):
    order = 1


class Bleu2(_Bleu):
    order = 2


class Bleu3(_Bleu):
    order = 3


class Bleu4(_Bleu):
    order = 4


class CocoRouge(_CaptionMetric):
    """ROUGE-L: the F-score (β = 1.2) of the best precision and the best recall of the longest common subsequence."""

    def statistics(self, samples: Sequence[condgen.Sample]) -> list[tuple[float, int]]:
        rows = []
        for output, references in self._tokenized(samples):
            common = [LCSseq.similarity(output, words) for words in references]
            precision = max(common) / max(len(output), 1)
            recall = max(count / max(len(words), 1) for count, words in zip(common, references, strict=True))
            rows.append((2.44 * precision * recall / (recall + 1.44 * precision) if recall else 0.0, 1))
        return rows


class Cider(_CaptionMetric):
    """CIDEr-D (Vedantam et al., 2015): the mean clipped cosine of TF-IDF n-gram vectors, with a length penalty.

    Document frequencies come from the references that are being scored, so a single example scores 0.
    """

    def statistics(self, samples: Sequence[condgen.Sample]) -> list[tuple[float, int]]:
        counts = Counter(tuple(sample.references) for sample in samples)  # several outputs may share theirs
        if len(counts) == 1:
            logger.warning("CIDEr weighs words by their rarity among the pictures, so one alone scores 0. Score more.")
        self._detect_script(samples)
        tokenized = {references: list(map(self.words, references)) for references in counts}
        frequency: Ngrams = Counter()
        for references, count in counts.items():
            grams = {gram for words in tokenized[references] for size in range(1, 5) for gram in _ngrams(words, size)}
            frequency.update(dict.fromkeys(grams, count))

        def idf(gram: tuple[str, ...]) -> float:
            return math.log(len(samples) / max(frequency[gram], 1))

        def vectors(words: list[str]) -> list[TfIdf]:
            return [{gram: tf * idf(gram) for gram, tf in _ngrams(words, size).items()} for size in range(1, 5)]

        rows = []
        for references, group in groupby(samples, lambda sample: tuple(sample.references)):
            reference_vectors = [(len(words), vectors(words)) for words in tokenized[references]]
            for output in (self.words(sample.output) for sample in group):
                output_vectors, total = vectors(output), 0.0
                for length, by_order in reference_vectors:
                    penalty = math.exp(-((len(output) - length) ** 2) / (2 * 6**2))
                    total += penalty * sum(map(_clipped_cosine, output_vectors, by_order)) / 4
                rows.append((10 * total / len(references), 1))
        return rows


def _clipped_cosine(output: TfIdf, reference: TfIdf) -> float:
    product = sum(min(output[gram], reference[gram]) * reference[gram] for gram in output if gram in reference)
    return product / (math.hypot(*output.values()) * math.hypot(*reference.values())) if product else 0.0
