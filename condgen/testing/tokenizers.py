"""The contract of a tokenizer."""

from collections.abc import Callable, Sequence

from condgen.interfaces.tokens import Tokenizer
from condgen.testing.expectations import expect

TEXTS = ("a dog runs", "two dogs run on the green grass")


def check_tokenizer(tokenizer: Tokenizer, make_another: Callable[[], Tokenizer], texts: Sequence[str]) -> None:
    tokenizer.fit(texts)
    special = [id for id in (tokenizer.stop, tokenizer.pad, tokenizer.unknown) if id is not None]
    expect(hasattr(tokenizer, "tokens"), "'fit' and 'load' must set 'tokens', the spelling of each id.")
    expect(
        all(0 <= id < len(tokenizer) for id in special) and len(set(special)) == len(special),
        "'stop', 'pad' and 'unknown' must be different ids of the vocabulary. They are 1, 0 and 2 unless you set them.",
    )
    encoded = list(map(tokenizer.encode, texts))
    for text, ids in zip(texts, encoded, strict=True):
        expect(
            all(0 <= id < len(tokenizer) and id not in (tokenizer.stop, tokenizer.pad) for id in ids),
            f"The ids of {text!r:.60} must lie in the vocabulary, and be neither 'stop' nor 'pad'.",
        )
        expect(
            tokenizer.unknown in ids or tokenizer.encode(tokenizer.decode(ids)) == ids,
            f"{text!r:.60} is decoded as {tokenizer.decode(ids)!r:.60}, which has other ids. Mend 'written'.",
        )
        located = tokenizer.locate(text)
        expect(
            [token.id for token in located] == ids and sorted(located, key=lambda token: token.start) == located,
            "'locate' must give the tokens of 'encode', with starts that never decrease.",
        )
    files, loaded = tokenizer.save(), make_another()
    expect(all(isinstance(data, bytes) for data in files.values()), "The tokenizer's 'save' must return bytes by name.")
    loaded.load(files)
    expect(
        getattr(loaded, "tokens", None) == tokenizer.tokens
        and (loaded.stop, list(map(loaded.encode, texts))) == (tokenizer.stop, encoded),
        "A tokenizer that is loaded from what 'save' returned gives other ids. Save and load all that 'fit' learns.",
    )
