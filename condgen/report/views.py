"""Lays out an input and an output for display: the input's memory positions, and the output's words."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import regex
from numpy.typing import NDArray

from condgen.data.codec import Codec
from condgen.data.examples import Example
from condgen.inference.results import TokenDetail
from condgen.interfaces.featurizer import Label
from condgen.interfaces.tokens import UNSPACED

Labels = dict[tuple[int, ...], Label]  # by the memory positions that each stands for
_INSIDE_A_WORD = regex.compile(rf"(?:(?!{UNSPACED})\w){{2}}|.\p{{M}}")  # the two characters at a boundary


@dataclass(frozen=True)
class View:
    """One source."""

    labels: Labels
    picture: NDArray[np.uint8] | None = None
    media: tuple[str, bytes] | None = None

    @property
    def text_labels(self) -> Labels:
        return {positions: label for positions, label in self.labels.items() if not (label.cell or label.box)}

    @property
    def columns(self) -> list[str]:
        return list({label.cell[1]: None for label in self.labels.values() if label.cell})

    @property
    def rows(self) -> dict[str, dict[str, Labels]]:
        rows: dict[str, dict[str, Labels]] = {}
        for positions, label in self.labels.items():
            if label.cell:
                rows.setdefault(label.cell[0], {}).setdefault(label.cell[1], {})[positions] = label
        return rows


def views_of(codec: Codec, pieces: Sequence[Example], positions: int | None) -> list[View]:
    """A view of each source of an input's pieces. If the labels are not as many as `positions`, they are numbers."""
    views, count = [], 0
    for featurizer, value in (source for piece in pieces for source in codec.values(piece)):
        labels = featurizer.labels(value)
        views.append(View(_whole_characters(labels, count), featurizer.picture(value), featurizer.playable_file(value)))
        count += len(labels)
    if views and positions not in (None, count):
        return [View({(number,): Label(f"{number + 1} ") for number in range(positions or 0)})]
    return views


def _whole_characters(labels: Sequence[Label], first: int) -> Labels:
    """A position with nothing to show, such as the first byte of "ë", joins the next one that has something."""
    joined: Labels = {}
    waiting: tuple[int, ...] = ()
    for position, label in enumerate(labels, first):
        waiting += (position,)
        if label.text or label.box:
            joined[waiting], waiting = label, ()
    return joined | ({waiting: Label()} if waiting else {})


def words_of(details: Sequence[TokenDetail]) -> list[TokenDetail]:
    """The tokens joined into words, and then STOP. A word has their joint probability, and their mean weights."""
    groups: list[list[TokenDetail]] = []
    for token in details[:-1]:
        if groups and not groups[-1][-1].text.strip():  # a space, or the first bytes of a character
            groups[-1].append(token)
        else:
            groups.append([token])
    words: list[list[TokenDetail]] = []
    for group in groups:
        if words and _INSIDE_A_WORD.fullmatch(words[-1][-1].text[-1:] + "".join(t.text for t in group)[:1]):
            words[-1] += group
        else:
            words.append(group)
    return [*map(_joined, words), *details[-1:]]


def _joined(tokens: list[TokenDetail]) -> TokenDetail:
    def mean(name: str) -> tuple[float, ...] | None:
        rows = [getattr(token, name) for token in tokens]
        return None if rows[0] is None else tuple(np.mean(rows, 0).tolist())

    text, log_prob = "".join(token.text for token in tokens), math.fsum(token.log_prob for token in tokens)
    return replace(tokens[0], text=text, log_prob=log_prob, attention=mean("attention"), copied=mean("copied"))
