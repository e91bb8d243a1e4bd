"""Finds a record's values in its input, and splits both into words that are tokenized alike wherever they stand."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import regex

import condgen

# A number with its separators; a run of letters; or any other character, as is each of a script without spaces.
WORD = regex.compile(rf"\d+(?:[.,]\d+)*|(?:(?!{condgen.UNSPACED})[\p{{L}}\p{{M}}])+|\S\p{{M}}*")
CHARACTER = regex.compile(r"\S\p{M}*")


def occurrences(value: str, source: str) -> list[tuple[int, int]]:
    """The places of a value in any letter case: first those that are whole words, and of those the exact ones."""
    folded, origins = _folded(source)
    found = re.finditer(re.escape(value.casefold()), folded) if value else ()

    def rank(place: tuple[int, int]) -> tuple[bool, bool]:
        return cuts_word(source, place[0]) or cuts_word(source, place[1]), source[place[0] : place[1]] != value

    return sorted(((origins[match.start()], origins[match.end() - 1] + 1) for match in found), key=rank)


@lru_cache(8)
def _folded(text: str) -> tuple[str, Sequence[int]]:
    """The text without case, and where each of its characters came from: ß and İ become two."""
    if len(folded := text.casefold()) == len(text):
        return folded, range(len(text))
    return folded, [position for position, character in enumerate(text) for _ in character.casefold()]


def cuts_word(text: str, position: int) -> bool:
    return 0 < position < len(text) and bool(WORD.fullmatch(text, position - 1, position + 1))


def place_values(values: Sequence[Any], source: str) -> dict[int, tuple[int, int]]:
    """The place of each value that the source holds, by its index. Longer ones choose first; overlaps are avoided."""
    texts = {index: str(value) for index, value in enumerate(values) if type(value) in (str, int, float)}
    places: dict[int, tuple[int, int]] = {}
    taken, found = bytearray(len(source)), {text: occurrences(text, source) for text in set(texts.values())}
    untried = {text: iter(candidates) for text, candidates in found.items()}
    for index, text in sorted(texts.items(), key=lambda item: -len(item[1])):
        if found[text]:
            start, end = places[index] = next((p for p in untried[text] if not any(taken[p[0] : p[1]])), found[text][0])
            taken[start:end] = b"\1" * (end - start)
    return places
