"""The contract of a tokenizer."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from condgen.data.examples import as_target
from condgen.evaluation.fields import as_record
from condgen.interfaces.tokens import Tokenizer
from condgen.search.grammar import Automaton, Spans
from condgen.testing.expectations import expect

TEXTS = ("a dog runs", "two dogs run on the green grass")
RECORDS = (("a dog runs", {"who": "a dog", "count": 1}), ("two dogs run on grass", {"who": "two dogs", "count": 2}))


def check_tokenizer(tokenizer: Tokenizer, make_another: Callable[[], Tokenizer], samples: Sequence[Any]) -> None:
    if tokenizer.writes_records:
        given = (sample if isinstance(sample, tuple) else ("", sample) for sample in samples or RECORDS)
        pairs = [(source, as_target(record)) for source, record in given]
        tokenizer.fit_pairs(pairs)
    else:
        pairs = [("", text) for text in samples or TEXTS]
        tokenizer.fit(samples or TEXTS)
    texts = [text for _, text in pairs]
    special = [id for id in (tokenizer.stop, tokenizer.pad, tokenizer.unknown) if id is not None]
    expect(hasattr(tokenizer, "tokens"), "'fit' and 'load' must set 'tokens', the spelling of each id.")
    expect(
        all(0 <= id < len(tokenizer) for id in special) and len(set(special)) == len(special),
        "'stop', 'pad' and 'unknown' must be different ids of the vocabulary. They are 1, 0 and 2 unless you set them.",
    )
    encoded = list(map(tokenizer.encode, texts))
    for (source, text), ids in zip(pairs, encoded, strict=True):
        expect(
            all(0 <= id < len(tokenizer) and id not in (tokenizer.stop, tokenizer.pad) for id in ids),
            f"The ids of {text!r:.60} must lie in the vocabulary, and be neither 'stop' nor 'pad'.",
        )
        if tokenizer.writes_records:
            _check_record(tokenizer, source, text)
        else:
            _check_text(tokenizer, text, ids)
    files, loaded = tokenizer.save(), make_another()
    expect(all(isinstance(data, bytes) for data in files.values()), "The tokenizer's 'save' must return bytes by name.")
    loaded.load(files)
    expect(
        getattr(loaded, "tokens", None) == tokenizer.tokens
        and (loaded.stop, list(map(loaded.encode, texts))) == (tokenizer.stop, encoded),
        "A tokenizer that is loaded from what 'save' returned gives other ids. Save and load all that 'fit' learns.",
    )


def _check_text(tokenizer: Tokenizer, text: str, ids: list[int]) -> None:
    expect(
        tokenizer.unknown in ids or tokenizer.encode(tokenizer.decode(ids)) == ids,
        f"{text!r:.60} is decoded as {tokenizer.decode(ids)!r:.60}, which has other ids. Mend 'written'.",
    )
    located = tokenizer.locate(text)
    expect(
        [token.id for token in located] == ids and sorted(located, key=lambda token: token.start) == located,
        "'locate' must give the tokens of 'encode', with starts that never decrease.",
    )


def _check_record(tokenizer: Tokenizer, source: str, text: str) -> None:
    ids = tokenizer.encode_for_copying(text, source)
    decoded = tokenizer.decode_record(ids, source, source)
    expect(as_record(decoded) == as_record(text), f"{text:.60} is decoded as {decoded:.60}. Mend 'decode_record'.")
    expect(
        all(as_record(tokenizer.decode_record(ids[:end], source, source)) is not None for end in range(len(ids))),
        "'decode_record' must give a JSON object for ids that were cut off, too.",
    )
    if tokenizer.grammar is None:
        return
    located, automaton = tokenizer.locate(source), Automaton(tokenizer.grammar)
    begins = [not index or token.start > located[index - 1].start for index, token in enumerate(located)]
    spans = Spans(torch.tensor([[*(token.id for token in located), 0]]), torch.tensor([[*begins, 2]]))
    progress = automaton.start(spans)
    for id in [*ids, tokenizer.stop]:
        allowed = automaton.restrict(torch.zeros(1, 1, len(tokenizer)), spans, progress).isfinite()
        expect(bool(allowed[0, 0, id]), f"The 'grammar' forbids the token {tokenizer.tokens[id]!r} of {text:.60}.")
        progress = automaton.advance(torch.tensor([[id]]), spans, progress)
