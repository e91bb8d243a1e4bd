"""Splits a source's text into the target's tokens, so that a decoder can copy them."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from condgen.interfaces.featurizer import Arrays
from condgen.interfaces.tokens import PAD, Tokenizer

_SPELLING_RATE = 0.1  # of the training pairs


def make_slots(texts: Sequence[str], tokenizer: Tokenizer, unseen: dict[str, int], size: int) -> Arrays:
    """The slots of one memory, whose positions have `texts`. One empty slot ends them, so there always is one.

    A word that the tokenizer lacks is added to `unseen`, with an id from `size` on.
    """
    ends = list(accumulate(map(len, texts)))
    text = "".join(texts)
    indent = len(text) - len(text.lstrip())
    tokens, positions = [], []
    for token in tokenizer.locate(text.strip()):
        is_unknown = token.id == tokenizer.unknown
        tokens.append(unseen.setdefault(token.spelling, size + len(unseen)) if is_unknown else token.id)
        positions.append(min(bisect_right(ends, indent + token.start), len(texts) - 1))
    return {"tokens": np.array([*tokens, PAD], np.int32), "positions": np.array([*positions, 0], np.int32)}


def perturb_together(
    slots: Sequence[Arrays], target: list[int], tokenizer: Tokenizer, size: int, rng: np.random.Generator
) -> tuple[tuple[Arrays, ...], list[int]]:
    """Splits or hides each copyable token alike in the slots and in the target, so that it stays copyable.

    Now and then one copied subword is spelt out, which is how a name with unusual letters will come.
    """
    spells = tokenizer.lossless and rng.random() < _SPELLING_RATE
    if tokenizer.lossless and not (spells or tokenizer.dropout):
        return tuple(slots), target
    copyable = dict.fromkeys(id for part in slots for id in part["tokens"].tolist())
    fresh = max([size - 1, *copyable]) + 1
    variants = {
        id: [fresh + index] if tokenizer.hides(id, rng) else tokenizer.perturb([id], rng)
        for index, id in enumerate(copyable)
    }
    if spells and (copied := [id for id in target if id in copyable]):
        chosen = copied[rng.integers(len(copied))]
        variants[chosen] = tokenizer.spell_out(chosen, rng)
    changed = []
    for part in slots:
        pieces = [variants[id] for id in part["tokens"].tolist()]
        tokens = np.array([id for ids in pieces for id in ids], np.int32)
        changed.append({"tokens": tokens, "positions": part["positions"].repeat(list(map(len, pieces)))})
    return tuple(changed), [piece for id in target for piece in variants.get(id) or tokenizer.perturb([id], rng)]
