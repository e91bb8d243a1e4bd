import math

import pytest
import torch

import condgen
from condgen.search.beam import Selection, beam_search, best_extensions
from condgen.search.selections import Margin
from toy import PAIRS

START, STOP, A, B = range(4)


class Bigrams:
    """Row i of the table is the distribution over (padding, STOP, a, b) after token i."""

    def __init__(self, after_start, after_a, after_b):
        self.table = torch.tensor([[0, *row] for row in (after_start, after_start, after_a, after_b)]).log()

    def start(self, count):
        return self.step(torch.full((count, 1), START), condgen.State((), ()))

    def step(self, tokens, state):
        return condgen.Step(self.table[tokens], state)


GARDEN_PATH = Bigrams([0.0, 0.6, 0.4], [0.4, 0.3, 0.3], [0.9, 0.05, 0.05])


def search(lm, limit=5, beam=5, n_best=1, length_penalty=0):
    return beam_search(lm, 1, [limit], STOP, Selection(beam, n_best, length_penalty))[0]


def test_beam_of_one_is_greedy_and_a_wider_one_does_better():
    (greedy,), (wide,) = search(GARDEN_PATH, beam=1), search(GARDEN_PATH, beam=2)
    assert (greedy.tokens, greedy.log_prob) == ((A,), pytest.approx(math.log(0.6 * 0.4)))
    assert (wide.tokens, wide.log_prob) == ((B,), pytest.approx(math.log(0.4 * 0.9)))


def test_n_best_is_ranked_and_the_beam_may_be_wider_than_the_vocabulary():
    assert [found.tokens for found in search(GARDEN_PATH, beam=50, n_best=3)] == [(B,), (A,), (A, B)]


def test_length_penalty_favours_longer_outputs():
    lm = Bigrams([0.5, 0.5, 0.0], [0.1, 0.0, 0.9], [0.9, 0.0, 0.1])
    assert search(lm)[0].tokens == ()
    (found,) = search(lm, length_penalty=1)
    assert (found.tokens, found.score) == ((A, B), pytest.approx(math.log(0.5 * 0.9 * 0.9) / 3))


def test_model_that_never_stops_ends_at_the_limit_unfinished():
    (found,) = search(Bigrams(*[[0.0, 0.7, 0.3]] * 3), limit=4)
    assert (found.tokens, found.finished) == ((A,) * 4, False)


def test_each_input_has_its_own_limit():
    found = beam_search(Bigrams(*[[0.01, 0.9, 0.09]] * 3), 3, [2, 0, 4], STOP, Selection(1, 1, 1))
    assert [len(best.tokens) for (best,) in found] == [2, 0, 4]


@pytest.mark.parametrize("size", [640, 700])
def test_blockwise_top_k_equals_the_plain_one(size):
    generator = torch.Generator().manual_seed(0)
    scores, totals = torch.randn(30, 3, size, generator=generator), torch.randn(30, 3, generator=generator)
    scores[0, :, -1] = 9
    best, index = (totals[..., None] + scores).flatten(1).topk(5)
    found = best_extensions(scores, totals, 5)
    assert found.totals.equal(best)
    assert (found.parents * size + found.tokens).equal(index)


def test_any_language_model_can_be_searched_with_its_own_stop_token():
    class Shifted(Bigrams):
        def start(self, inputs):
            return super().start(len(inputs))

    lm = Shifted([0.0, 0.6, 0.4], [0.4, 0.3, 0.3], [0.9, 0.05, 0.05])
    found = condgen.decode(lm, "ab", max_length=5, n_best=2, length_penalty=0)
    assert [[output.tokens for output in outputs] for outputs in found] == [[(B,), (A,)]] * 2
    ((exact,),) = condgen.decode(lm, "a", max_length=5, stop=B, method="exact")
    assert (exact.tokens, exact.log_prob, exact.proved) == ((), pytest.approx(math.log(0.4)), True)
    with pytest.raises(condgen.CondgenError, match="ban needs a whole model"):
        condgen.decode(lm, "a", max_length=5, ban=["x"])


class Counted(Bigrams):
    rows = 0

    def step(self, tokens, state):
        self.rows += tokens.numel()
        return super().step(tokens, state)


def test_a_margin_drops_what_is_that_far_behind_and_does_not_compute_it():
    """After one token, b is log 1.5 = 0.405 behind a."""
    found = {}
    for margin in (0.40, 0.41):
        lm = Counted([0.0, 0.6, 0.4], [0.8, 0.1, 0.1], [0.9, 0.05, 0.05])
        beam_search(lm, 1, [5], STOP, Margin(margin, 5, 1, 0))
        found[margin] = beam_search(GARDEN_PATH, 1, [5], STOP, Margin(margin, 5, 1, 0))[0][0].tokens, lm.rows
    assert found == {0.40: ((A,), 2), 0.41: ((B,), 3)}


def test_a_wide_margin_changes_nothing(model):
    sources = [source for source, _ in PAIRS[:20]]
    for settings in ({"n_best": 3}, {"coverage_penalty": 0.2, "ensemble": [model]}):
        wide, plain = (model.generate(sources, margin=margin, **settings) for margin in (1000, None))
        assert [(e.text, e.score) for e in wide] == [(e.text, pytest.approx(e.score, abs=1e-4)) for e in plain]
    assert all(len(output.n_best) == 3 for output in model.generate(sources, margin=0, n_best=3))
