"""BLEU and chrF, by sacrebleu."""

import logging
import math
import re
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, Literal

import sacrebleu
from pydantic import NonNegativeInt

from condgen.errors import CondgenError
from condgen.interfaces.metric import Metric, Sample

logger = logging.getLogger("condgen")
_UNSPACED = re.compile("[\u0e00-\u0e7f\u3040-\u30ff\u4e00-\u9fff]")  # Thai, kana, Han


class _Sacrebleu(Metric):
    """sacrebleu offers statistics for each example only under private names; a test checks them against its API."""

    scorer: Any

    def statistics(self, samples: Sequence[Sample]) -> Sequence[Sequence[float]]:
        references = list(zip_longest(*(sample.references for sample in samples)))  # padded with None
        return self.scorer._extract_corpus_statistics([sample.output for sample in samples], references)

    def score(self, totals: Sequence[float]) -> float:
        return self.scorer._compute_score_from_stats([round(total) for total in totals]).score

    def signature(self) -> str:
        return self.scorer.get_signature().format()


class Bleu(_Sacrebleu):
    """Corpus BLEU on detokenized text: what the sacrebleu command prints."""

    class Options(Metric.Options):
        lowercase: bool = False
        """Ignore case."""
        tokenize: Literal["13a", "none", "intl", "char", "zh", "ja-mecab", "ko-mecab"] = "13a"
        """sacrebleu's tokenizer: none for text that is already tokenized, zh or char for text without spaces."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._script_checked = options.tokenize != "13a"
        try:
            self.scorer = sacrebleu.BLEU(lowercase=options.lowercase, tokenize=options.tokenize, force=True)
        except RuntimeError as error:  # a tokenizer whose extra is not installed
            raise CondgenError(" ".join(str(error).split())) from None

    def statistics(self, samples: Sequence[Sample]) -> Sequence[Sequence[float]]:
        if not self._script_checked:
            self._script_checked = True
            text = "".join(sample.references[0] for sample in samples[:100])
            if len(_UNSPACED.findall(text)) > len(text) / 2:
                logger.warning("BLEU counts words, and this script has no spaces. Set its 'tokenize' to zh or char.")
        return super().statistics(samples)


class LinearBleu(Bleu):
    """min(1, |hyp| / |ref|) · (p1 p2 p3 p4)^¼, without smoothing."""

    def score(self, totals: Sequence[float]) -> float:
        length, reference_length, *counts = totals
        matches, ngrams = counts[:4], counts[4:]
        if not all(matches):
            return 0.0
        return 100 * min(1, length / reference_length) * (math.prod(matches) / math.prod(ngrams)) ** 0.25

    def signature(self) -> str:
        return ""


class Chrf(_Sacrebleu):
    """chrF2: what the sacrebleu command prints."""

    class Options(Metric.Options):
        lowercase: bool = False
        """Ignore case."""
        word_order: NonNegativeInt = 0
        """Word n-grams to count as well; 2 gives chrF++."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.scorer = sacrebleu.CHRF(lowercase=options.lowercase, word_order=options.word_order)
