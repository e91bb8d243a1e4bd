"""Every constraint, and every pair of them, against brute force on small random models."""

import math
import re
from collections import Counter
from functools import cache
from itertools import combinations, pairwise, product

import pytest
from hypothesis import given, strategies as st

import condgen
from condgen.data.featurizers import make_tokenizer
from condgen.search.spelling import Matcher, Spellings
from toy import tiny_config, untrained

DATA = {"train": [("a b c", "x y"), ("c", "y x")], "dev": [("a", "x")]}
SOURCES, LIMIT = ["a b c a", "c"], 4


def holds(text, phrase):
    return re.search(rf"(?<!\w){re.escape(phrase)}(?!\w)", text) is not None


def no_token_3_second(scores, hypotheses):
    if hypotheses.tokens.size(2) == 1:
        scores[..., 3] = -math.inf
    return scores


CONSTRAINTS = {
    "min_length": (3, lambda text, ids: len(ids) >= 3),
    "no_repeat_ngram": (2, lambda text, ids: len(set(pairwise(ids))) == max(len(ids) - 1, 0)),
    "prefix": ("y", lambda text, ids: text.startswith("y")),
    "ban": (["x x", "yy"], lambda text, ids: not holds(text, "x x") and not holds(text, "yy")),
    "require": (["x", "y"], lambda text, ids: holds(text, "x") and holds(text, "y")),
    "rule": (no_token_3_second, lambda text, ids: ids[1:2] != (3,)),
}
SETS = [names for size in (0, 1, 2) for names in combinations(CONSTRAINTS, size)]


@cache
def world(tokenizer, seed):
    """A model, and for each source every output of up to LIMIT tokens with its text and log-probability."""
    model = untrained(tiny_config(data=DATA, width=8, decoder={"tokenizer": tokenizer}), spread=0.5, seed=seed)
    target = model.task().codec.tokenizer
    sequences = [ids for length in range(LIMIT + 1) for ids in product(range(2, len(target)), repeat=length)]
    outputs = [condgen.Generation("", tokens=ids, log_prob=0, score=0, finished=True) for ids in sequences]
    texts = [target.decode(ids) for ids in sequences]
    return model, [list(zip(model.score([s] * len(outputs), outputs), texts, sequences, strict=True)) for s in SOURCES]


def allowed(outputs, names):
    return [(p, ids) for p, text, ids in outputs if all(CONSTRAINTS[name][1](text, ids) for name in names)]


@pytest.mark.parametrize("names", SETS, ids="+".join)
@pytest.mark.parametrize(("tokenizer", "seed"), [("words", 0), ("chars", 1), ("chars", 2)])
def test_wide_beam_and_exact_search_find_the_best_allowed_outputs(names, tokenizer, seed):
    model, every = world(tokenizer, seed)
    settings = {name: CONSTRAINTS[name][0] for name in names} | {"max_length": LIMIT, "n_best": 3}
    for search, penalty in (({"beam": 400, "length_penalty": 1}, 1), ({"method": "exact", "beam": 1}, 0)):
        for found, outputs in zip(model.generate(SOURCES, **settings, **search), every, strict=True):
            best = sorted(allowed(outputs, names), key=lambda pair: -pair[0] / (len(pair[1]) + 1) ** penalty)[:3]
            assert [(output.log_prob, output.tokens) for output in found.n_best] == [
                (pytest.approx(p), ids) for p, ids in best
            ]
            assert found.proved == (None if penalty else True)


@pytest.mark.parametrize("names", SETS, ids="+".join)
def test_narrow_beams_samples_and_diverse_lists_keep_the_constraints(names):
    model, _ = world("chars", 1)
    settings = {name: CONSTRAINTS[name][0] for name in names} | {"max_length": 12, "n_best": 2}
    others = [] if "require" in names else [{"method": "sample", "seed": 0}, {"diversity": 1}]
    for search in [{"beam": 2}, *others]:
        together, apart = (model.generate(SOURCES, **settings, **search, batch_size=size) for size in (2, 1))
        assert [output.text for found in together for output in found.n_best] == [
            output.text for found in apart for output in found.n_best
        ]
        for output in (output for found in together for output in found.n_best):
            assert output.log_prob > -math.inf
            assert all(CONSTRAINTS[name][1](output.text, output.tokens) for name in names)


def test_samples_come_as_often_as_the_model_says():
    model, (outputs, _) = world("words", 0)
    (found,) = model.generate(SOURCES[:1], method="sample", n_best=10_000, max_length=3, seed=0)
    counts = Counter(output.tokens for output in found.n_best)
    for log_prob, _, ids in outputs:
        if len(ids) < 3:
            assert counts[ids] == pytest.approx(
                10_000 * math.exp(log_prob), abs=4 * math.sqrt(10_000 * math.exp(log_prob)) + 1
            )


@pytest.mark.parametrize(
    "settings", [{"temperature": 0.5}, {"top_k": 2}, {"top_p": 0.7}, {"temperature": 3, "top_k": 3, "top_p": 0.6}]
)
def test_temperature_top_k_and_top_p_reshape_the_distribution(settings):
    model, _ = world("words", 0)
    task = model.task()
    first = task.start(task.collate(task.codec.encode([condgen.Example(SOURCES[0])]))).log_probs[0, 0].tolist()
    ranked = sorted(((math.exp(p / settings.get("temperature", 1)), id) for id, p in enumerate(first)), reverse=True)
    ranked, kept = ranked[: settings.get("top_k")], {}
    for weight, id in ranked:
        if sum(kept.values()) < settings.get("top_p", 1) * sum(weight for weight, _ in ranked) and weight:
            kept[id] = weight
    (found,) = model.generate(SOURCES[:1], method="sample", n_best=10_000, max_length=1, seed=0, **settings)
    counts = Counter((*output.tokens, 1)[0] for output in found.n_best)
    assert {id: count / 10_000 for id, count in counts.items()} == pytest.approx(
        {id: w / sum(kept.values()) for id, w in kept.items()}, abs=0.02
    )


def test_exact_search_says_when_its_budget_ran_out():
    model, _ = world("chars", 1)
    (found,) = model.generate(SOURCES[:1], method="exact", min_length=4, max_nodes=3)
    assert (found.proved, len(found.tokens) >= 4) == (False, True)


def test_search_errors_are_told_from_model_errors():
    model, every = world("chars", 2)
    settings = {"beam": 1, "min_length": 2, "max_length": LIMIT}
    best = [max(row for row in outputs if len(row[2]) >= 2) for outputs in every]
    missed = [found.tokens != ids for found, (_, _, ids) in zip(model.generate(SOURCES, **settings), best, strict=True)]
    scores = model.evaluate(SOURCES, [best[0][1], "other"], search_errors=True, **settings).scores
    assert (scores["search_errors"], scores["model_errors"], scores["unproved"]) == (50 * sum(missed), 50, 0)


def test_coverage_penalty_ranks_by_its_formula():
    model, _ = world("words", 0)
    search = {"beam": 200, "max_length": 3, "length_penalty": 0, "details": True}
    (plain,) = model.generate(SOURCES[:1], n_best=40, **search)
    scores = [
        output.log_prob
        + 0.5
        * sum(math.log(min(1, sum(column))) for column in zip(*(d.attention for d in output.details), strict=True))
        for output in plain.n_best
    ]
    found, _ = model.generate(SOURCES, n_best=3, coverage_penalty=0.5, **search)
    assert [output.score for output in found.n_best] == pytest.approx(sorted(scores, reverse=True)[:3])


@pytest.mark.parametrize("metric", ["chrf", "wer"])
def test_mbr_picks_the_candidate_with_the_best_mean_score(metric):
    model, _ = world("chars", 1)
    search = {"method": "sample", "seed": 3, "min_length": 2, "max_length": 6, "prefix": "x"}
    texts = [output.text for output in model.generate(SOURCES[:1], n_best=8, **search)[0].n_best]
    sign = -1 if metric == "wer" else 1
    utility = {a: sign * sum(condgen.compute_metrics([a], [b], [metric])[metric] for b in texts) / 8 for a in texts}
    (found,) = model.generate(SOURCES[:1], mbr=metric, candidates=8, **search)
    assert found.score == pytest.approx(max(utility.values())) == utility[found.text]


@cache
def subwords():
    tokenizer = make_tokenizer(condgen.TokenizerOptions())
    tokenizer.fit(["ab ba, aab-b éa ab ab"] * 5)
    return Spellings(tokenizer)


@given(
    st.lists(st.text("abé", min_size=1, max_size=2) | st.sampled_from(["a b", "a-b", "b, a"]), min_size=1, max_size=3),
    st.data(),
)
def test_phrases_are_matched_as_whole_words_however_they_are_spelt(phrases, data):
    spellings = subwords()
    size = len(spellings.tokens)
    ids = data.draw(st.lists(st.sampled_from([3 + ord("a"), *range(259, size)]), max_size=8))
    matcher = Matcher(map(spellings.pattern, phrases), spellings)
    state = matcher.first
    for id in [*ids, 1]:
        state = int(matcher.following(state, size, {})[id])
    assert (state == matcher.found) == any(holds(spellings.tokenizer.decode(ids), phrase) for phrase in phrases)
