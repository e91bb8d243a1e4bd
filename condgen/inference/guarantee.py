"""The statistics of calibration: fits the confidence on some rows, and proves a threshold on the others.

The proof is Learn then Test (Angelopoulos and others, 2021). The fitting rows alone decide how outputs are ranked,
which thresholds are tested, and in what order. Each threshold then gets an exact binomial test on the proving rows.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from condgen.config.calibration import CERTAINTY, Formula, Proof

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
RISK = 1 - CERTAINTY
FEWEST_ROWS = 20  # to fit any confidence
_FITTING = 5  # one row in so many fits; the others prove
_SHARES = np.linspace(0.025, 1, 40)  # of the inputs that the tested thresholds are meant to accept
_BELOW_ALL = 2.0  # log-odds by which the loosest threshold lies under the fitting rows; strange inputs still miss it
_LOWEST = -1e9  # a threshold that only a blank or cut-off output misses
# A Gaussian prior on the coefficients of the standardized features, so that a few rows can rank well.
_PRIOR_MEAN, _PRIOR_PRECISION = np.array([0.8, 1.2, 0, 0, 0]), np.array([10, 10, 30, 10, 0.1])
# Calibration rows hold no strange inputs, so no fit can learn their cost. An output loses log-odds once this blend of
# its features is more than _USUAL standard deviations below the mean, at _STRANGE_COST for each further one.
_FAMILIAR, _USUAL, _STRANGE_COST = np.array([0.5, 0, 1, 0]), 0.5, 1.5
_LEAST_SPREAD = 0.1  # of a feature, so that a few rows which happen to be alike make no other look extreme
_LEAST_SLOPE = 0.05


def risk_after_choosing(checkpoints: int, kept: int) -> float:
    """The part of RISK that is left for one of several checkpoints, if the same rows chose it: a union bound.

    `kept` is its index. A falling learning rate favours late ones, so the n-th from the end gets a part of 1 / n².
    """
    parts = [1 / rank**2 for rank in range(checkpoints, 0, -1)]
    return RISK * parts[kept] / sum(parts)


def fit_and_prove(
    features: Sequence[Floats], right: Flags, accuracy: float, risk: float = RISK
) -> tuple[Formula, Proof]:
    """`features` has [pieces, features] for each row, in random order; with no piece if it may not be accepted."""
    fitting = len(right) // _FITTING
    weights, familiar = _fit_ranking(features[:fitting], right[:fitting])
    scores = np.array([_score(row, weights, familiar) for row in features])
    thresholds, budgets = plan_tests(scores[:fitting], len(right) - fitting, accuracy, risk)
    threshold = prove(scores[fitting:], right[fitting:], thresholds, budgets, accuracy)
    accepted = right[fitting:][scores[fitting:] >= (math.inf if threshold is None else threshold)]
    # All rows set the scale. It keeps the order of the scores, and so changes nothing about which are accepted.
    knee, slopes, shift = _fit_scale(scores, right)
    formula = Formula(right=(*weights[:-1], weights[-1] - knee), familiar=tuple(familiar), slopes=slopes, shift=shift)
    best_accuracy, rows_needed = _outlook(scores, right, accuracy, risk)
    return formula, Proof(
        threshold=None if threshold is None else formula.confidence(threshold - knee),
        risk=risk,
        rows=len(right) - fitting,
        accepted=len(accepted),
        right=int(accepted.sum()),
        best_accuracy=best_accuracy,
        rows_needed=rows_needed if threshold is None else None,
    )


def plan_tests(scores: Floats, proving_rows: int, accuracy: float, risk: float = RISK) -> tuple[Floats, Floats]:
    """From the fitting rows' log-odds: the thresholds to test, strictest first, and the part of `risk` that each gets.

    Most goes to the one that is likeliest to pass. A stricter and a looser one get a tenth each, in case it fails.
    """
    usable = scores[np.isfinite(scores)]
    if not len(usable):
        return np.array([_LOWEST]), np.array([risk])
    thresholds = np.quantile(usable, 1 - _SHARES) - 1e-6  # clear of ties, and of rounding
    thresholds[-1] -= _BELOW_ALL
    expected = np.array([_sigmoid(usable[usable >= threshold]).mean() for threshold in thresholds])
    counts = _SHARES * proving_rows * len(usable) / len(scores)
    last = len(thresholds) - 1

    def first_that_can_pass(level: float) -> int:
        return min(int(np.sum(accuracy**counts > level)), last)

    first = first_that_can_pass(risk / 2)
    best = first + int(np.argmax(((expected - accuracy) * np.sqrt(counts))[first:]))
    stricter = min(max(best // 2, first_that_can_pass(risk / 10)), best)
    starts = [stricter, best, min(best + len(thresholds) // 5, last)]
    return thresholds, risk * np.bincount(starts, [0.1, 0.8, 0.1], len(thresholds)).astype(np.float64)


def prove(scores: Floats, right: Flags, thresholds: Floats, budgets: Floats, accuracy: float) -> float | None:
    """The loosest threshold that is proved, by fixed-sequence testing with several starts.

    A test that passes hands its level on to the next, and one that fails loses it. So the chance that any threshold
    passes which is truly below `accuracy` is at most the sum of the `budgets`.
    """
    proved, level = None, 0.0
    for threshold, budget in zip(thresholds, budgets, strict=True):
        accepted, level = right[scores >= threshold], level + budget
        if level and p_value(int(np.sum(~accepted)), len(accepted), accuracy) <= level:
            proved = float(threshold)
        else:
            level = 0.0
    return proved


def p_value(errors: int, count: int, accuracy: float) -> float:
    """The chance of at most so many errors among `count` outputs, if each is right with the chance `accuracy`."""
    k = np.arange(1, errors + 1)
    steps = np.log((count - k + 1) / k * (1 - accuracy) / accuracy)  # from the chance of k − 1 errors to that of k
    return float(np.exp(count * math.log(accuracy) + np.append(0, steps.cumsum())).sum())


def rows_to_prove(accuracy: float, error_rate: float = 0, share: float = 1, risk: float = RISK) -> int | None:
    """How many rows prove `accuracy`, if a `share` is accepted at that `error_rate`; None if a million would not."""
    count = 1
    while p_value(round(error_rate * count), count, accuracy) > risk:
        count += 1 + count // 50
        if count > 1e6 * share:
            return None
    return math.ceil(count / share * _FITTING / (_FITTING - 1))


def _outlook(scores: Floats, right: Flags, accuracy: float, risk: float) -> tuple[float, int | None]:
    """The best accuracy among the surest rows, and about how many rows would prove `accuracy`."""
    ranked = (right & np.isfinite(scores))[np.argsort(-scores, kind="stable")]
    shares = [share for share in (0.05, 0.1) if share * len(ranked) >= FEWEST_ROWS]
    found = {share: float(ranked[: math.ceil(share * len(ranked))].mean()) for share in (*shares, 0.25, 0.5, 1)}
    counts = [rows_to_prove(accuracy, 1 - rate, share, risk) for share, rate in found.items() if rate > accuracy]
    fewest = min(filter(None, counts), default=None)
    return max(found.values()), fewest and math.ceil(max(fewest, 1.25 * len(right)) / 10) * 10


def _score(pieces: Floats, weights: Floats, familiar: Floats) -> float:
    """The log-odds of a row's weakest piece."""
    if not len(pieces):
        return -math.inf
    x = _with_ones(pieces)
    return float(np.min(x @ weights + np.minimum(0, x @ familiar)))


def _fit_ranking(features: Sequence[Floats], right: Flags) -> tuple[Floats, Floats]:
    """The two sets of coefficients of a `Formula`. A row of several pieces is fitted by its least probable one."""
    usable = [index for index, pieces in enumerate(features) if len(pieces)]
    if not usable:
        return _PRIOR_MEAN, np.zeros_like(_PRIOR_MEAN)
    x = np.array([features[index][features[index][:, 0].argmin()] for index in usable])
    mean, spread = (
        x.mean(0),
        np.where(x.std(0) > 1e-6, x.std(0).clip(_LEAST_SPREAD), np.inf),
    )  # a constant feature gets no weight
    standard = (x - mean) / spread

    def unstandardized(coefficients: Floats) -> Floats:
        return np.append(coefficients[:-1] / spread, coefficients[-1] - coefficients[:-1] @ (mean / spread))

    weights = _logistic_regression(_with_ones(standard), right[usable].astype(float), _PRIOR_MEAN, _PRIOR_PRECISION)
    cost = _STRANGE_COST if np.isfinite(spread[2]) else 0.0  # an input without tokens has no familiarity
    familiar = cost * np.append(_FAMILIAR / max((standard @ _FAMILIAR).std(), 1), _USUAL)
    return unstandardized(weights), unstandardized(familiar)


def _fit_scale(scores: Floats, right: Flags) -> tuple[float, tuple[float, float], float]:
    """Platt scaling with a knee at the lowest quarter: the knee, the positive slopes below and above, and the shift."""
    usable = np.isfinite(scores)
    knee = float(np.quantile(scores[usable], 0.25)) if usable.any() else 0.0
    beyond = scores[usable] - knee
    x, y = _with_ones(np.column_stack([beyond.clip(max=0), beyond.clip(min=0)])), right[usable].astype(float)
    mean, precision = np.array([1.0, 1, 0]), np.array([1, 1, 0.1])
    fitted = _logistic_regression(x, y, mean, precision)
    while (is_flat := np.append(fitted[:2] < _LEAST_SLOPE / 2, False)).any():  # pin those, and fit the others again
        mean, precision = np.where(is_flat, _LEAST_SLOPE, mean), np.where(is_flat, 1e12, precision)
        fitted = _logistic_regression(x, y, mean, precision)
    return knee, (float(fitted[0]), float(fitted[1])), float(fitted[2])


def _logistic_regression(x: Floats, y: Floats, prior_mean: Floats, prior_precision: Floats) -> Floats:
    """The most probable coefficients under a Gaussian prior, by Newton's method with steps that lower the loss."""

    def loss(weights: Floats) -> float:
        log_odds = x @ weights
        return float(
            np.sum(np.logaddexp(0, log_odds) - y * log_odds) + prior_precision @ (weights - prior_mean) ** 2 / 2
        )

    weights = prior_mean
    for _ in range(100):
        p = _sigmoid(x @ weights)
        gradient = x.T @ (p - y) + prior_precision * (weights - prior_mean)
        step = np.linalg.solve((x.T * p * (1 - p)) @ x + np.diag(prior_precision), gradient)
        if gradient @ step < 1e-9:
            break
        while loss(weights - step) > loss(weights):
            step /= 2
        weights = weights - step
    return weights


def _with_ones(x: Floats) -> Floats:
    return np.column_stack([x, np.ones(len(x))])


def _sigmoid(log_odds: Floats) -> Floats:
    return (1 + np.tanh(log_odds / 2)) / 2
