"""Bootstrap confidence intervals and a paired significance test, from any metric's per-example statistics.

A system's statistics are [runs, examples, columns], and its score is the mean over its runs.
"""

import math

import numpy as np
from numpy.typing import NDArray

from condgen.interfaces.metric import Metric

Statistics = NDArray[np.float64]
TRIALS = 1000


def mean_score(metric: Metric, totals: Statistics) -> float:
    """The mean over runs of the corpus score, from each run's summed statistics, [runs, columns]."""
    return sum(metric.score(row) for row in totals.tolist()) / len(totals)


def interval(metric: Metric, system: Statistics, trials: int = TRIALS) -> tuple[float, float]:
    """The 95% percentile bootstrap interval of the score, by resampling the examples."""
    rng, count = np.random.default_rng(0), system.shape[1]
    draws = (np.bincount(rng.integers(count, size=count), minlength=count).astype(float) for _ in range(trials))
    low, high = np.percentile([mean_score(metric, counts @ system) for counts in draws], [2.5, 97.5])
    return float(low), float(high)


def p_value(metric: Metric, first: Statistics, second: Statistics, trials: int = TRIALS) -> float:
    """The two-sided p-value of the difference in score, by paired approximate randomization.

    Each trial swaps the systems' outputs on a random half of the examples. All runs of a system swap together,
    because seeds err on the same examples: shuffling runs one by one would count them as independent evidence.
    """
    runs = math.lcm(len(first), len(second))  # repeating every run equally often leaves a system's mean as it is
    first, second = (np.tile(system, (runs // len(system), 1, 1)) for system in (first, second))
    rng, count, difference = np.random.default_rng(0), first.shape[1], second - first
    first_totals, second_totals = first.sum(1), second.sum(1)

    def gap(swapped: Statistics) -> float:
        moved = swapped @ difference  # [runs, columns]
        return abs(mean_score(metric, first_totals + moved) - mean_score(metric, second_totals - moved))

    observed = gap(np.zeros(count)) - 1e-9
    as_extreme = sum(gap(rng.integers(2, size=count).astype(float)) >= observed for _ in range(trials))
    return (as_extreme + 1) / (trials + 1)
