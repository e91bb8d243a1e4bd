"""ROUGE, by rouge-score, with a tokenizer that keeps every script."""

import logging
from collections.abc import Sequence
from functools import lru_cache
from typing import ClassVar

import regex
from nltk.stem.porter import PorterStemmer
from rouge_score.rouge_scorer import RougeScorer

from condgen.data.language import SAMPLE, split_sentences
from condgen.interfaces.metric import Metric, Sample
from condgen.interfaces.tokens import UNSPACED

logger = logging.getLogger("condgen")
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
    """Summary-level ROUGE-L. As in rouge-score, only a line break ends a sentence, unless `split_sentences` is set."""

    class Options(_Rouge.Options):
        split_sentences: bool = False
        """Find the sentences, for texts that do not have each on a line."""

    name = "rougeLsum"
    _has_warned = False

    def statistics(self, samples: Sequence[Sample]) -> list[tuple[float, int]]:
        if self.options.split_sentences:
            samples = [Sample(_on_lines(each.output), tuple(map(_on_lines, each.references))) for each in samples]
        elif not self._has_warned and not any("\n" in text for each in samples for text in each.references):
            self._has_warned = any("\n" in _on_lines(each.references[0]) for each in samples[:SAMPLE])
            if self._has_warned:
                logger.warning("rougeLsum needs a line for each sentence, and has none. Set its 'split_sentences'.")
        return super().statistics(samples)

    def signature(self) -> str:
        return f"{super().signature()}|sentences:{'split' if self.options.split_sentences else 'lines'}"


def _on_lines(text: str) -> str:
    return "\n".join(map(str.strip, split_sentences(text)))
