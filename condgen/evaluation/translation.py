"""BLEU and chrF, by sacrebleu."""

import logging
import math
from collections.abc import Sequence
from itertools import islice, zip_longest
from typing import Any, Literal

import regex
import sacrebleu
from pydantic import NonNegativeInt

from condgen.data.batching import in_chunks
from condgen.data.language import SAMPLE, lacks_spaces
from condgen.errors import CondgenError
from condgen.interfaces.metric import Metric, Sample

logger = logging.getLogger("condgen")
_CHUNK = 1000  # sacrebleu holds the n-grams of all the references that it is given


class _Sacrebleu(Metric):
    """sacrebleu offers statistics for each example only under private names; a test checks them against its API."""

    scorer: Any

    def statistics(self, samples: Sequence[Sample]) -> Sequence[Sequence[float]]:
        rows = []
        for chunk in in_chunks(samples, _CHUNK):
            references = list(zip_longest(*(sample.references for sample in chunk)))  # padded with None
            rows += self.scorer._extract_corpus_statistics([sample.output for sample in chunk], references)
        counts = {len(sample.references) for sample in samples}
        self.scorer.num_refs = counts.pop() if len(counts) == 1 else -1  # for the signature
        return rows

    def score(self, totals: Sequence[float]) -> float:
        return self.scorer._compute_score_from_stats([round(total) for total in totals]).score

    def signature(self) -> str:
        return self.scorer.get_signature().format()


class Bleu(_Sacrebleu):
    """Corpus BLEU on detokenized text: what the sacrebleu command prints."""

    class Options(Metric.Options):
        lowercase: bool = False
        """Ignore case."""
        tokenize: Literal["13a", "none", "intl", "char", "zh", "ja-mecab", "ko-mecab"] | None = None
        """sacrebleu's tokenizer; none is for text that is already tokenized. By default 13a, but zh for Chinese
        references and char for other scripts without spaces."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._has_seen_the_script = self._has_warned_of_tokens = False
        self._sentence_scorer = sacrebleu.BLEU(effective_order=True)
        self._use(options.tokenize or "13a")

    def statistics(self, samples: Sequence[Sample]) -> Sequence[Sequence[float]]:
        if not self._has_seen_the_script and self.options.tokenize in (None, "13a"):
            self._has_seen_the_script = True
            self._suit_the_script([sample.references[0] for sample in islice(samples, SAMPLE)])
        if not self._has_warned_of_tokens and self.options.tokenize != "none":
            tokenized = sum(sample.output.endswith(" .") for sample in samples)
            if tokenized >= min(100, len(samples) // 2 + 1):
                self._has_warned_of_tokens = True
                logger.warning(
                    "Many outputs end in ' .', so they look tokenized, and this BLEU cannot be compared with "
                    "published ones. Detokenize outputs and references, or set BLEU's 'tokenize' to none."
                )
        return super().statistics(samples)

    def sentence_score(self, row: Sequence[float]) -> float:
        """Over the n-gram orders that the output is long enough to have, as sacrebleu's `sentence_bleu`."""
        return self._sentence_scorer._compute_score_from_stats(list(map(round, row))).score

    def _suit_the_script(self, references: list[str]) -> None:
        if not lacks_spaces(references):
            return
        if self.options.tokenize:
            logger.warning("BLEU's 13a counts words, and this script has no spaces. Leave 'tokenize' out, or set char.")
            return
        text = "".join(references)
        han, others = (len(regex.findall(script, text)) for script in (r"\p{Han}", r"[^\P{L}\p{Han}\p{Latin}]"))
        self._use("zh" if han > 20 * others else "char")

    def _use(self, tokenize: str) -> None:
        try:
            self.scorer = sacrebleu.BLEU(lowercase=self.options.lowercase, tokenize=tokenize, force=True)
        except RuntimeError as error:  # a tokenizer whose extra is not installed
            raise CondgenError(" ".join(str(error).split())) from None


class LinearBleu(Bleu):
    """min(1, |hyp| / |ref|) · (p1 p2 p3 p4)^¼, without smoothing."""

    def score(self, totals: Sequence[float]) -> float:
        return self._up_to(4, totals)

    def sentence_score(self, row: Sequence[float]) -> float:
        return self._up_to(min(max(round(row[0]), 1), 4), row)

    def _up_to(self, order: int, totals: Sequence[float]) -> float:
        length, reference_length, *counts = totals
        matches, ngrams = counts[:order], counts[4 : 4 + order]
        if not all(matches):
            return 0.0
        return 100 * min(1, length / reference_length) * (math.prod(matches) / math.prod(ngrams)) ** (1 / order)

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
