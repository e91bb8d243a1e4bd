"""Plots one output's attention with matplotlib."""

import io
import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from condgen.atomic import write_atomically
from condgen.data.examples import Example
from condgen.errors import CondgenError
from condgen.extras import import_extra
from condgen.inference.model import Model
from condgen.inference.results import Generation
from condgen.report.views import View, views_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_LABELS = 80  # a longer input shows only its most attended positions
_PICTURES_IN_A_ROW = 5


class AttentionPlot(Generation):
    """A `Generation` with the matplotlib `figure` of its attention. A notebook displays it as that figure."""

    __slots__ = ("figure",)  # not a field, so that it compares, converts and pickles as a plain Generation
    figure: "Figure"
    __hash__ = Generation.__hash__

    def __eq__(self, other: object) -> bool:
        return Generation(**vars(self)) == other

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Generation, **vars(self)), ()

    def _repr_png_(self) -> bytes:
        return _render(self.figure, "png")


def plot_attention(
    model: Model, input: Any, out: str | os.PathLike[str] | None = None, *, task: str | None = None, **search: Any
) -> AttentionPlot:
    """Generates for one input, and plots each output token's attention over it. Needs the `plots` extra.

    Returns the `Generation`, with the matplotlib figure as its `figure`; a notebook displays it as the plot.
    `out` is a .png or .svg file to save the plot in. `search` options are as for `Model.generate`.
    """
    if out is not None and Path(out).suffix.lower() not in (".png", ".svg"):
        raise CondgenError(f"{out} must end in .png or .svg.")
    figure = import_extra("matplotlib.figure", "plots").Figure(layout="constrained")
    example = input if isinstance(input, Example) else Example(input)
    (output,) = model.generate([example], task=task, **search | {"details": True})
    if not output.details or output.details[0].attention is None or not model.task(task).encoders:
        raise CondgenError("There is no attention to draw: the input is blank or absent, or the decoder reports none.")
    weights = np.array([token.attention for token in output.details])
    words = [token.text.strip() for token in output.details[:-1]] + ["(end)"]
    views = views_of(model.task(task), example, weights.shape[1])
    draw = _draw_on_picture if len(views) == 1 and views[0].picture is not None else _draw_heatmap
    draw(figure, views, words, weights)
    if out is not None:
        write_atomically(Path(out), _render(figure, Path(out).suffix.lower()[1:]))
    plot = AttentionPlot(**vars(output))
    object.__setattr__(plot, "figure", figure)
    return plot


def _render(figure: "Figure", format: str) -> bytes:
    file = io.BytesIO()
    with import_extra("matplotlib", "plots").rc_context({"svg.fonttype": "none"}):  # text, not outlines of letters
        figure.savefig(file, format=format, dpi=120)
    return file.getvalue()


def _draw_heatmap(figure: Any, views: list[View], words: list[str], weights: np.ndarray) -> None:
    labels = {number: label for view in views for number, label in view.labels.items()}
    shown = np.sort(np.argsort(-weights.max(0))[: min(_MAX_LABELS, len(labels))])
    names = [" ".join([*(labels[number].cell or ()), labels[number].text]).strip() or "(end)" for number in shown]
    figure.set_size_inches(3.2 + 0.3 * len(shown), 2 + 0.25 * len(words))
    axes = figure.add_subplot()
    figure.colorbar(axes.imshow(weights[:, shown], cmap="Oranges", vmin=0, aspect="auto"), label="attention")
    axes.set_xticks(range(len(shown)), names, rotation=60, ha="right", rotation_mode="anchor", parse_math=False)
    axes.set_yticks(range(len(words)), words, parse_math=False)


def _draw_on_picture(figure: Any, views: list[View], words: list[str], weights: np.ndarray) -> None:
    (view,), rows = views, -(-len(words) // _PICTURES_IN_A_ROW)
    figure.set_size_inches(1.8 * _PICTURES_IN_A_ROW, 2 * rows)
    for index, (word, row) in enumerate(zip(words, weights, strict=True), 1):
        axes = figure.add_subplot(rows, _PICTURES_IN_A_ROW, index, xticks=[], yticks=[])
        axes.set_title(word, parse_math=False)
        axes.imshow(view.picture, extent=(0, 1, 1, 0))
        for number, label in view.labels.items():
            if label.box:
                left, top, right, bottom = label.box
                shade = 0.8 * (1 - row[number] / row.max())
                axes.fill_between([left, right], top, bottom, color="black", alpha=shade, linewidth=0)
