"""ROUGE, by rouge-score, with a tokenizer that keeps every script."""

from collections.abc import Sequence
from functools import lru_cache
from typing import ClassVar

import regex
from nltk.stem.porter import PorterStemmer
from rouge_score.rouge_scorer import RougeScorer

from condgen.data.language import split_sentences
from condgen.interfaces.metric import Metric, Sample
from condgen.interfaces.tokens import UNSPACED

_WORD = regex.compile(rf"{UNSPACED}\p{{M}}*|(?:(?!{UNSPACED})[\p{{L}}\p{{N}}\p{{M}}])+")
_stem = lru_cache(2**16)(PorterStemmer().stem)


class _Rouge(Metric):
    """The mean F1 against each example's best reference. On ASCII text it equals rouge-score's own."""

    class Options(Metric.Options):
        stem: bool = True
        """Reduce English words to their stems, by Porter's rules."""

    name: ClassVar[str]

    def tokenize(self, text: str) -> list[str]:
        """Lowercased runs of letters and digits; in a script without spaces, single characters."""
        words = _WORD.findall(text.lower())
        return [_stem(word) if self.options.stem and len(word) > 3 and word.isascii() else word for word in words]

    def statistics(self, samples: Sequence[Sample]) -> list[tuple[float, int]]:
        scorer = RougeScorer([self.name], tokenizer=self)
        return [(scorer.score_multi(sample.references, sample.output)[self.name].fmeasure, 1) for sample in samples]

    def signature(self) -> str:
        return f"f1|stem:{'yes' if self.options.stem else 'no'}"


class Rouge1(_Rouge):
    name = "rouge1"


class Rouge2(_Rouge):
    name = "rouge2"


class RougeL(_Rouge):
    name = "rougeL"


class RougeLsum(_Rouge):
    """Summary-level ROUGE-L. As in rouge-score, each line is a sentence; a text on one line is split into them."""

    class Options(_Rouge.Options):
        split_sentences: bool = False
        """Find the sentences even in texts that have line breaks."""

    name = "rougeLsum"

    def statistics(self, samples: Sequence[Sample]) -> list[tuple[float, int]]:
        return super().statistics(
            [Sample(self._on_lines(sample.output), tuple(map(self._on_lines, sample.references))) for sample in samples]
        )

    def signature(self) -> str:
        return f"{super().signature()}|sentences:{'split' if self.options.split_sentences else 'lines-or-split'}"

    def _on_lines(self, text: str) -> str:
        if "\n" in text and not self.options.split_sentences:
            return text
        return "\n".join(map(str.strip, split_sentences(text)))
