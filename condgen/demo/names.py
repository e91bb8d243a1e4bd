"""Invented words, for names that a model can only get right by copying."""

import random


def invent(rng: random.Random) -> str:
    syllables = (rng.choice("bdfgklmnprstvz") + rng.choice("aeiou") for _ in range(rng.randint(2, 3)))
    return ("".join(syllables) + rng.choice(["", "n", "r", "x", "l"])).capitalize()
