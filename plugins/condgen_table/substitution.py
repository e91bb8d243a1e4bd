"""Data augmentation: swaps values for invented ones in table and text alike, so that a model must learn to copy."""

import re
import string
from dataclasses import replace

import numpy as np

from condgen_table.cells import Cell

_ONSETS = [*"bcdfghjklmnpqrstvwxyz", "", "", "br", "ch", "cr", "fl", "gr", "pl", "qu", "sh", "st", "th", "tr"]
_VOWELS = [*"aeiou" * 4, "y", "ai", "ea", "ee", "oo", "ou", "é", "ö", "ã"]
_CODAS = [*"bdfgklmnprstxz", "ck", "ll", "nd", "ng", "rt", "ss", "st", *[""] * 15]


def substitute(
    cells: list[Cell], text: str, chosen: list[Cell], words: list[str], rng: np.random.Generator
) -> tuple[list[Cell], str]:
    """Replaces each `chosen` value that the text states. `words` are known ones, to mix with the invented."""
    swaps = {cell.value.lower(): _invent(cell.value, words, rng) for cell in chosen}
    # Every value takes part, longest first, so that a chosen one is never replaced inside another.
    values = sorted({cell.value.lower() for cell in cells}, key=lambda value: (-len(value), value))
    stated = set()

    def swap(match: re.Match[str]) -> str:
        stated.add(match[0].lower())
        return swaps.get(match[0].lower(), match[0])

    text = re.sub(rf"(?<!\w)(?:{'|'.join(map(re.escape, values))})(?!\w)", swap, text, flags=re.IGNORECASE)
    made = {old: new for old, new in swaps.items() if old in stated}
    return [replace(cell, value=made.get(cell.value.lower(), cell.value)) for cell in cells], text


def _invent(old: str, words: list[str], rng: np.random.Generator) -> str:
    def pick(choices: list[str] | str) -> str:
        return choices[rng.integers(len(choices))]

    def word() -> str:
        kind = rng.random()
        if kind < 0.3 and words:
            return pick(words).capitalize()
        if kind < 0.34:
            return pick(["&", "and", "of", "the", str(rng.integers(1, 2000)), pick(string.ascii_uppercase) * 2])
        made = "".join(pick(_ONSETS) + pick(_VOWELS) + pick(_CODAS) for _ in range(rng.integers(1, 4))).capitalize()
        return made + (pick(["'s", "-" + pick(_ONSETS).upper() + "a"]) if kind > 0.93 else "")

    if not any(letter.isalpha() for letter in old):
        return re.sub(r"\d+", lambda digits: str(rng.integers(10 ** min(len(digits[0]) + 1, 18)) // 5), old)
    name = " ".join(word() for _ in range(rng.choice([1, 2, 3, 4], p=[0.35, 0.4, 0.2, 0.05])))
    return name.lower() if old.islower() else name
