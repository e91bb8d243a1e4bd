"""Perplexity."""

import math
from collections.abc import Sequence

from condgen.interfaces.metric import Metric, Sample


class Perplexity(Metric):
    """exp(−Σ log p / tokens) over all references, counting STOP. Comparable only under one tokenizer."""

    higher_is_better = False
    needs_model = True

    def statistics(self, samples: Sequence[Sample]) -> list[tuple[float, int]]:
        return [(sample.reference_log_prob, sample.reference_tokens) for sample in samples]

    def score(self, totals: Sequence[float]) -> float:
        return math.exp(min(-totals[0] / max(totals[1], 1), 700))
