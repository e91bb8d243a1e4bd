"""The statistics behind a calibration, on synthetic rows whose truth is known."""

from fractions import Fraction
from math import comb

import numpy as np
import pytest

from condgen.inference.guarantee import RISK, fit_and_prove, p_value, plan_tests, prove


def draw(seed, count, ease=3):
    """Features [rows, 1 piece, 4], each row's true chance to be right, and whether it is."""
    x = (rng := np.random.default_rng(seed)).normal(size=(count, 1, 4))
    chance = 1 / (1 + np.exp(-(ease + x[:, 0, 0] + 1.5 * x[:, 0, 1])))
    return x, chance, rng.random(count) < chance


def confidences(formula, x):
    return np.array([formula.confidence(formula.score(row)) for row in x[:, 0].tolist()])


@pytest.mark.parametrize(("errors", "count"), [(0, 0), (0, 45), (5, 184), (30, 400), (7, 7)])
def test_p_value_is_the_binomial_tail(errors, count):
    wrong = Fraction(1, 20)
    exact = sum(comb(count, k) * wrong**k * (1 - wrong) ** (count - k) for k in range(errors + 1))
    assert p_value(errors, count, 0.95) == pytest.approx(float(exact))


def test_a_model_that_falls_just_short_is_promised_no_more_often_than_the_risk():
    """Every threshold is false here. Trying them all, each at the full risk, is fooled far more often."""
    proved = fooled = 0
    for seed in range(200):
        scores, right = (rng := np.random.default_rng(seed)).normal(3, 1, 700), rng.random(700) < 0.949
        thresholds, budgets = plan_tests(scores[:140], 560, 0.95)
        assert budgets.sum() == pytest.approx(RISK)
        proved += prove(scores[140:], right[140:], thresholds, budgets, 0.95) is not None
        fooled += prove(scores[140:], right[140:], thresholds, np.full(len(thresholds), RISK), 0.95) is not None
    assert proved <= 200 * RISK < fooled / 1.5


def test_promises_hold_and_accept_most_of_what_could_be():
    x, chance, _ = draw(999, 3000, ease=4)
    possible, results = np.mean(np.sort(chance)[::-1].cumsum() / np.arange(1, 3001) >= 0.95), []
    for seed in range(30):
        rows, _, right = draw(seed, 700, ease=4)
        formula, proof = fit_and_prove(rows, right, 0.95)
        accepted = (confidence := confidences(formula, x)) >= proof.threshold
        results.append((chance[accepted].mean() < 0.95, accepted.mean(), np.abs(confidence - chance).mean()))
        assert np.sum(confidences(formula, rows[140:]) >= proof.threshold) == proof.accepted
    broken, share, error = np.mean(results, 0)
    assert broken <= RISK and share > 0.8 * possible and error < 0.05


def test_proving_rows_have_no_say_in_the_ranking_and_fitting_rows_prove_nothing():
    x, _, right = draw(0, 700)
    formula, proof = fit_and_prove(x, right, 0.95)
    other, unproved = fit_and_prove(x, np.append(right[:140], ~right[140:]), 0.95)
    assert np.array_equal(confidences(formula, x).argsort(), confidences(other, x).argsort())
    assert proof.rows == 560 and proof.threshold and unproved.threshold is None


def test_the_rows_that_it_asks_for_are_enough():
    x, _, _ = draw(0, 200)
    _, proof = fit_and_prove(x[:40], np.ones(40, bool), 0.95)
    assert proof.threshold is None and 45 < proof.rows_needed < 80
    _, proof = fit_and_prove(x[: proof.rows_needed], np.ones(proof.rows_needed, bool), 0.95)
    assert proof.accepted >= proof.rows - 1  # one may lie far below the dozen that fitted


def test_no_number_of_rows_is_asked_of_a_weak_model():
    x, _, right = draw(0, 700, ease=-1)
    _, proof = fit_and_prove(x, right, 0.95)
    assert (proof.threshold, proof.rows_needed) == (None, None) and 0.5 < proof.best_accuracy < 0.95


def test_an_unfamiliar_input_loses_confidence_though_no_row_taught_that():
    x, _, right = draw(0, 700)
    formula, proof = fit_and_prove(x, right, 0.95)
    usual, strange = confidences(formula, np.array([[[0.0, 0, 0, 0]], [[0, 0, -4, 0]]]))
    assert usual > proof.threshold > strange


@pytest.mark.parametrize("features", [np.zeros((100, 1, 4)), [np.zeros(0)] * 100], ids=["constant", "all cut off"])
def test_rows_that_tell_nothing_are_no_error(features):
    _, proof = fit_and_prove(features, np.arange(100) % 2 == 0, 0.9)
    assert proof.threshold is None
