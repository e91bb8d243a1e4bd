"""Data augmentation: swaps a record's strings for those of other training pairs, in the input and the record alike."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Set
from typing import Any, NamedTuple

import numpy as np

from condgen_record.schema import canonical, parse_record
from condgen_record.words import cuts_word, occurrences

_RATE = 0.6  # of the strings that could be swapped
_MOST_VALUES = 20_000  # that are kept of a field


class _Leaf(NamedTuple):
    path: str
    holder: Any  # the object or the array that it stands in
    key: str | int


class Substitution:
    """Makes variants of a pair. A model then learns a field by its context and by its values apart.

    A string is swapped only if it stands once in the input, and only for one from a pair that agrees in all the values
    which the input does not spell out. So a label that depends on the string, as a country does on a city, stays right.
    """

    def __init__(self, pairs: Iterable[tuple[str, str]], count: int, paths: Set[str]) -> None:
        """`count` variants are tried for each pair. Only the strings at `paths` are swapped."""
        self.count, self.paths = count, paths
        self.values: dict[tuple[str, str], list[str]] = defaultdict(list)  # by those other values, and a path
        for source, target in pairs:
            places, others = _swappable(parse_record(target), source, paths)
            for (start, end), leaf in places.items():
                if len(values := self.values[others, leaf.path]) < _MOST_VALUES:
                    values.append(source[start:end])

    def __call__(self, source: str, target: str, rng: np.random.Generator) -> list[tuple[str, str]]:
        record, variants = parse_record(target), {}
        places, others = _swappable(record, source, self.paths)
        for _ in range(self.count if places else 0):
            text = source
            for (start, end), leaf in sorted(places.items(), reverse=True):
                values = self.values.get((others, leaf.path))
                value = values[rng.integers(len(values))] if values and rng.random() < _RATE else source[start:end]
                text, leaf.holder[leaf.key] = text[:start] + value + text[end:], value
            variants[text] = json.dumps(record, ensure_ascii=False)
        return [(text, varied) for text, varied in variants.items() if text != source]


def _swappable(record: dict[str, Any], source: str, paths: Set[str]) -> tuple[dict[tuple[int, int], _Leaf], str]:
    """The strings that may be swapped, by their place in the source; and the values that it does not hold, as a key."""
    found: list[tuple[_Leaf, list[tuple[int, int]]]] = []
    others = []
    for leaf in _leaves(record, ""):
        value = leaf.holder[leaf.key]
        places = occurrences(str(value), source) if type(value) in (str, int, float) else []
        if whole := [place for place in places if not any(cuts_word(source, position) for position in place)]:
            found.append((leaf, whole))
        else:
            others.append(f"{leaf.path}={canonical(value)}")
    uses = np.zeros(len(source), int)  # by how many values each character could be meant
    for _, places in found:
        for start, end in places:
            uses[start:end] += 1
    swappable = {
        places[0]: leaf
        for leaf, places in found
        if leaf.path in paths and len(places) == 1
        if leaf.holder[leaf.key] == source[slice(*places[0])] and uses[slice(*places[0])].max() == 1
    }
    return swappable, ", ".join(sorted(others))


def _leaves(value: Any, path: str) -> Iterator[_Leaf]:
    for key, inner in sorted(value.items()) if isinstance(value, dict) else enumerate(value):
        inner_path = f"{path}[]" if isinstance(value, list) else f"{path}.{key}" if path else str(key)
        if isinstance(inner, dict | list):
            yield from _leaves(inner, inner_path)
        else:
            yield _Leaf(inner_path, value, key)
