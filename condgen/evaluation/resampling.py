"""Confidence intervals and a paired test, for any metric, from its statistics for each example.

A system's statistics are [runs, examples, columns], and its score is the mean over its runs.
"""

import numpy as np
from numpy.typing import NDArray

from condgen.interfaces.metric import Metric

Statistics = NDArray[np.float64]
TRIALS = 1000


def mean_score(metric: Metric, totals: Statistics) -> float:
    """From each run's summed statistics, [runs, columns]."""
    return sum(metric.score(row) for row in totals.tolist()) / len(totals)


def interval(metric: Metric, system: Statistics, trials: int = TRIALS) -> tuple[float, float]:
    """The middle 95% of the scores of corpora that are drawn from this one with replacement."""
    rng, count = np.random.default_rng(0), system.shape[1]
    draws = (np.bincount(rng.integers(count, size=count), minlength=count).astype(float) for _ in range(trials))
    low, high = np.percentile([mean_score(metric, times @ system) for times in draws], [2.5, 97.5])
    return float(low), float(high)


def p_value(metric: Metric, first: Statistics, second: Statistics, trials: int = TRIALS) -> float:
    """How often swapping the two systems' outputs at random, example by example, parts their scores as far."""
    rng, difference = np.random.default_rng(0), second - first
    ours, theirs = first.sum(1), second.sum(1)

    def gap(swapped: Statistics) -> float:
        moved = swapped @ difference
        return abs(mean_score(metric, ours + moved) - mean_score(metric, theirs - moved))

    seen = gap(np.zeros(first.shape[1])) - 1e-9
    as_far = sum(gap(rng.integers(2, size=first.shape[1]).astype(float)) >= seen for _ in range(trials))
    return (as_far + 1) / (trials + 1)
