"""Lays out an input for display, as text, a table or a picture, with a label for each memory position."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from condgen.data.codec import located, source_values
from condgen.data.examples import Example
from condgen.interfaces.featurizer import Label
from condgen.model.task import Task


@dataclass(frozen=True)
class View:
    """One source's labels, by memory position."""

    labels: dict[int, Label]
    picture: NDArray[np.uint8] | None = None

    @property
    def text_labels(self) -> dict[int, Label]:
        return {number: label for number, label in self.labels.items() if not (label.cell or label.box)}

    @property
    def columns(self) -> list[str]:
        return list({label.cell[1]: None for label in self.labels.values() if label.cell})

    @property
    def rows(self) -> dict[str, dict[str, dict[int, Label]]]:
        rows: dict[str, dict[str, dict[int, Label]]] = {}
        for number, label in self.labels.items():
            if label.cell:
                rows.setdefault(label.cell[0], {}).setdefault(label.cell[1], {})[number] = label
        return rows


def views_of(task: Task, example: Example, positions: int | None) -> list[View]:
    """A view of each source. If there is not one label for each of the `positions`, they are numbered instead."""
    views, count = [], 0
    sources = task.codec.sources
    for source, raw in zip(sources.values(), source_values(example, list(sources)), strict=True):
        value = located(raw, example, source.featurizer)
        views.append(View(dict(enumerate(source.featurizer.labels(value), count)), source.featurizer.picture(value)))
        count += len(views[-1].labels)
    if views and positions not in (None, count):
        return [View({number: Label(f"{number + 1} ") for number in range(positions or 0)})]
    return views
