"""Lays out an input and an output for display: the input as it was given, by position, and the output's words."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, count, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import regex
from numpy.typing import NDArray
from rapidfuzz.distance import Levenshtein

from condgen.data.codec import Codec
from condgen.data.examples import AdaptedExample, Example, is_blank
from condgen.inference.results import TokenDetail
from condgen.interfaces.featurizer import Featurizer, Label
from condgen.interfaces.reader import normalize_name
from condgen.interfaces.tokens import UNSPACED

Labels = list[tuple[tuple[int, ...], Label]]  # each with the memory positions that it stands for
_INSIDE_A_WORD = regex.compile(rf"(?:(?!{UNSPACED})\w){{2}}|.\p{{M}}")  # the two characters at a boundary


@dataclass(frozen=True)
class View:
    """One source, or one piece of it."""

    labels: Labels
    caption: str = ""  # the name of the source, and of its file
    given: str = ""  # the value as text, if the labels show it otherwise
    picture: NDArray[np.uint8] | None = None
    media: tuple[str, bytes] | None = None
    duration: float | None = None

    @property
    def text_labels(self) -> Labels:
        return [(positions, label) for positions, label in self.labels if not (label.cell or label.box)]

    @property
    def columns(self) -> list[str]:
        """In the order in which `given` has their names, or else their first values."""
        firsts = {label.cell[1]: label.text for _, label in reversed(self.labels) if label.cell}
        text = normalize_name(self.given)

        def place(column: str) -> int:
            found = (
                regex.search(rf"\b{regex.escape(normalize_name(key))}\b", text) for key in (column, firsts[column])
            )
            return next((match.start() for match in found if match), len(text))

        return sorted({label.cell[1]: None for _, label in self.labels if label.cell}, key=place)

    @property
    def rows(self) -> dict[str, dict[str, Labels]]:
        rows: dict[str, dict[str, Labels]] = {}
        for positions, label in self.labels:
            if label.cell:
                rows.setdefault(label.cell[0], {}).setdefault(label.cell[1], []).append((positions, label))
        return rows


def views_of(codec: Codec, example: Example, pieces: Sequence[Example], positions: int | None) -> list[View]:
    """The views of an input that the model read as `pieces`. Labels that are not as many as `positions` are numbers."""
    views, numbers = list[View](), count()
    for index, (name, (featurizer, whole)) in enumerate(zip(codec.sources, codec.values(example), strict=True)):
        values = [codec.values(piece)[index][1] for piece in pieces]
        labels = [_whole_characters(featurizer.labels(value), numbers) for value in values]
        if duration := featurizer.duration(whole):
            boxes = [(at, _in_time(label, duration)) for piece in labels for at, label in piece]
            parts = [replace(_view(featurizer, whole, boxes), duration=duration)]
        else:
            given = [codec.values(_as_given(piece))[index][1] for piece in pieces]
            parts = [_view(featurizer, *part) for part in zip(given, labels, strict=True)]
        caption = ": ".join(filter(None, [name, whole.name if isinstance(whole, Path) else ""]))
        views += [replace(parts[0], caption=caption), *parts[1:]]
    if views and positions not in (None, next(numbers)):
        numbered: Labels = [((number,), Label(f"{number + 1} ")) for number in range(positions or 0)]
        return [View(numbered, given=_as_text(example.source))]
    return views


def _as_given(piece: Example) -> Example:
    return replace(piece, source=piece.given) if isinstance(piece, AdaptedExample) else piece


def _view(featurizer: Featurizer, value: Any, labels: Labels) -> View:
    """The labels get the spelling of `value`, which the model may have read in another letter case or order."""
    view = View(labels, picture=featurizer.picture(value), media=featurizer.playable_file(value))
    if featurizer.reads_files or is_blank(value):
        return view
    if view.columns:
        row = _as_row(value, view)
        return replace(view, labels=row) if row else replace(view, given=_as_text(value))
    if isinstance(value, str) and labels and not featurizer.filled_fields(value):
        return replace(view, labels=_respelt(labels, value.strip() + " "))
    return replace(view, given=_as_text(value))


def _as_row(value: Any, view: View) -> Labels | None:
    """A flat table's labels under its own field names and in their order, with its empty and ignored cells."""
    if not isinstance(value, Mapping) or len(view.rows) > 1:
        return None
    (cells,), row = view.rows.values(), Labels()
    for name, cell in value.items():
        if isinstance(cell, Mapping | list | tuple):
            return None
        labels = _respelt(cells.pop(normalize_name(name), [((), Label())]), "" if is_blank(cell) else _as_text(cell))
        row += [(positions, replace(label, cell=("", str(name)))) for positions, label in labels]
    return None if cells else row + view.text_labels


def _respelt(labels: Labels, text: str) -> Labels:
    """The labels, each with its stretch of `text`, which is much like their own texts joined."""
    read = "".join(label.text for _, label in labels)
    places = [len(text)] * (len(read) + 1)  # in `text`, for each character of `read`
    for edit in Levenshtein.opcodes([c.lower() for c in read], [c.lower() for c in text]):
        for offset in range(edit.src_end - edit.src_start):
            places[edit.src_start + offset] = min(edit.dest_start + offset, edit.dest_end)
    starts = [0, *(places[end] for end in accumulate(len(label.text) for _, label in labels[:-1])), len(text)]
    spans = zip(labels, pairwise(starts), strict=True)
    return [(positions, replace(label, text=text[start:end])) for (positions, label), (start, end) in spans]


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)


def _in_time(label: Label, duration: float) -> Label:
    if label.seconds is None:
        return label
    return replace(label, box=(label.seconds[0] / duration, 0, label.seconds[1] / duration, 1))


def _whole_characters(labels: Sequence[Label], numbers: Iterator[int]) -> Labels:
    """A position with nothing to show, such as the first byte of "ë", joins the next one that has something."""
    joined: Labels = []
    waiting: tuple[int, ...] = ()
    for label in labels:
        waiting += (next(numbers),)
        if label.text or label.box or label.seconds:
            joined.append((waiting, label))
            waiting = ()
    return [*joined, (waiting, Label())] if waiting else joined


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
