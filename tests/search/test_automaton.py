"""The automaton's tables allow what the definition of a `Grammar` allows."""

import numpy as np
import pytest
import torch

import condgen
from condgen.search.grammar import Automaton, Spans

TOKENS, CLASSES, STATES, COUNTERS, UNSEEN = 12, 6, 4, 4, 2


def random_grammar(rng):
    return condgen.Grammar(
        classes=np.arange(TOKENS) % CLASSES,
        transitions=rng.integers(-1, STATES, (STATES, CLASSES)),
        raises=np.stack([rng.integers(0, 2, CLASSES), rng.choice([0, 2, 3], CLASSES)], 1),
        closes=rng.random(CLASSES) < 0.3,
        is_text=np.arange(CLASSES) % 2 == 0,
        scopes=rng.random((STATES, COUNTERS)) < 0.6,
        spans=(np.arange(STATES) > 0) & (rng.random(STATES) < 0.6),
        least=np.array([0, *rng.integers(0, 2, COUNTERS - 1)]),
        most=np.array([10**9, *rng.integers(2, 5, COUNTERS - 1)]),
    )


def follow(grammar, source, boundaries, output):
    """Whether the grammar allows `output`, by its definition."""
    state, counts, places = 0, np.zeros(COUNTERS, int), []  # places: where in the source the span may go on
    for token in output:
        kind, scope = grammar.classes[token] if token < TOKENS else 0, grammar.scopes[state]
        if grammar.transitions[state, kind] < 0 or any(counts[n] >= grammar.most[n] for n in grammar.raises[kind]):
            return False
        if grammar.closes[kind] and (counts < grammar.least)[scope].any():
            return False
        if grammar.is_text[kind]:
            places = [place + 1 for place in places if source[place] == token and boundaries[place] < 2]
            if grammar.spans[state] and not places:
                return False
        else:
            if grammar.spans[state] and not any(boundaries[place] for place in places):
                return False
            places = np.flatnonzero(boundaries)
        np.add.at(counts, grammar.raises[kind], 1)
        counts[scope & grammar.closes[kind]] = 0
        state = grammar.transitions[state, kind]
    return True


@pytest.mark.parametrize("seed", range(20))
def test_a_random_walk_is_offered_just_what_the_definition_allows(seed):
    rng, output = np.random.default_rng(seed), []
    grammar = random_grammar(rng)
    source, boundaries = rng.choice([0, 2, 4, 5, 8], 9), np.array([1, 0, 1, 2, 1, 0, 0, 1, 2])
    automaton, spans = Automaton(grammar), Spans(torch.tensor(source)[None], torch.tensor(boundaries)[None])
    progress = automaton.start(spans)
    for _ in range(12):
        scores = automaton.restrict(torch.zeros(1, 1, TOKENS + UNSEEN), spans, progress)
        allowed = scores.flatten().isfinite().nonzero().flatten().tolist()
        assert allowed == [id for id in range(TOKENS + UNSEEN) if follow(grammar, source, boundaries, [*output, id])]
        if not (known := [id for id in allowed if id < TOKENS]):
            break
        output.append(rng.choice(known))
        progress = automaton.advance(torch.tensor([output[-1:]]), spans, progress)
