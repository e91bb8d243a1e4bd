"""Finds a record's values in its input, and splits both into words that are tokenized alike wherever they stand."""

import re
from collections.abc import Sequence
from typing import Any

import regex

import condgen

# A number with its separators; a run of letters; or any other character, as is each of a script without spaces.
WORD = regex.compile(rf"\d+(?:[.,]\d+)*|(?:(?!{condgen.UNSPACED})[\p{{L}}\p{{M}}])+|\S\p{{M}}*")
CHARACTER = regex.compile(r"\S\p{M}*")


def occurrences(value: str, source: str) -> list[tuple[int, int]]:
    """The places of a value in any letter case: first those that are whole words, and of those the exact ones."""
    if not value or (len(folded := source.lower()) == len(source) and value.lower() not in folded):
        return []

    def rank(place: tuple[int, int]) -> tuple[bool, bool]:
        return cuts_word(source, place[0]) or cuts_word(source, place[1]), source[place[0] : place[1]] != value

    return sorted((match.span() for match in re.finditer(re.escape(value), source, re.IGNORECASE)), key=rank)


def cuts_word(text: str, position: int) -> bool:
    return 0 < position < len(text) and bool(WORD.fullmatch(text, position - 1, position + 1))


def place_values(values: Sequence[Any], source: str) -> dict[int, tuple[int, int]]:
    """The place of each value that the source holds, by its index. Longer ones choose first; overlaps are avoided."""
    texts = {index: str(value) for index, value in enumerate(values) if type(value) in (str, int, float)}
    places: dict[int, tuple[int, int]] = {}
    for index in sorted(texts, key=lambda index: -len(texts[index])):
        if found := occurrences(texts[index], source):
            free = (p for p in found if all(p[1] <= start or end <= p[0] for start, end in places.values()))
            places[index] = next(free, found[0])
    return places
