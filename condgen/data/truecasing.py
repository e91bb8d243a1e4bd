"""Gives a text that is all in capitals the letter case that a tokenizer's training data had."""

import re
from collections.abc import Iterator

from condgen.interfaces.tokens import Tokenizer

_WORD = re.compile(r"[^\W\d_]+(?:['’][^\W\d_]+)?")
_UNKNOWN_COST = 4  # in tokens


def is_in_capitals(text: str) -> bool:
    """One word may well be an acronym, so it takes two."""
    return text.isupper() and sum(len(word) > 1 for word in _WORD.findall(text)) > 1


def truecase(text: str, tokenizer: Tokenizer) -> str:
    """Each word in the form that takes the fewest tokens, and of those the most frequent; unless little is saved."""

    def cost(form: str) -> tuple[int, int]:
        ids = tokenizer.encode(form)
        return len(ids) + _UNKNOWN_COST * ids.count(tokenizer.unknown or -1), sum(ids)  # early ids are frequent

    def best(word: re.Match[str]) -> str:
        before = text[max(word.start() - 3, 0) : word.start()].rstrip()
        found = min(_forms(word[0]), key=cost)
        opens_sentence = not before or before[-1] in ".!?"
        is_known = cost(capital := found[0].upper() + found[1:])[0] <= cost(found)[0] + 1
        return capital if opens_sentence and is_known else found

    recased = _WORD.sub(best, text)
    return recased if 4 * cost(recased)[0] <= 3 * cost(text)[0] else text


def _forms(word: str) -> Iterator[str]:
    lower = word.replace("İ", "I").lower()
    for form in dict.fromkeys([lower, lower.replace("ss", "ß")]):
        yield from (form, form[0].upper() + form[1:])
    yield word
