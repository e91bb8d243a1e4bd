"""One output's attention, as a PNG or SVG file."""

import io
import os
from pathlib import Path
from typing import Any

import numpy as np

from condgen.atomic import write_atomically
from condgen.data.examples import Example
from condgen.errors import CondgenError
from condgen.extras import import_extra
from condgen.inference.model import Model
from condgen.inference.results import Generation
from condgen.report.views import View, views_of

_MOST_LABELS = 80  # of more positions, those with the most attention are shown
_PICTURES_IN_A_ROW = 5


def plot_attention(
    model: Model, input: Any, out: str | os.PathLike[str], *, task: str | None = None, **search: Any
) -> Generation:
    """Generates for one input, and draws where each token looked. Needs the `plots` extra."""
    format = Path(out).suffix.lower()[1:]
    if format not in ("png", "svg"):
        raise CondgenError(f"{out} must end in .png or .svg.")
    matplotlib, figure = import_extra("matplotlib", "plots"), import_extra("matplotlib.figure", "plots")
    example = input if isinstance(input, Example) else Example(input)
    (output,) = model.generate([example], task=task, **search | {"details": True})
    if not output.details or output.details[0].attention is None or not model.task(task).encoders:
        raise CondgenError("There is no attention to draw: the input is blank or absent, or the decoder reports none.")
    weights = np.array([token.attention for token in output.details])
    words, file = [token.text.strip() for token in output.details[:-1]] + ["(end)"], io.BytesIO()
    views = views_of(model.task(task), example, weights.shape[1])
    with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none"}):  # so that text stays text
        canvas = figure.Figure(layout="constrained")
        draw = _on_picture if len(views) == 1 and views[0].picture is not None else _as_matrix
        draw(canvas, views, words, weights)
        canvas.savefig(file, format=format, dpi=120)
    write_atomically(Path(out), file.getvalue())
    return output


def _as_matrix(canvas: Any, views: list[View], words: list[str], weights: np.ndarray) -> None:
    labels = {number: label for view in views for number, label in view.labels.items()}
    shown = np.sort(np.argsort(-weights.max(0))[: min(_MOST_LABELS, len(labels))])
    names = [" ".join([*(labels[number].cell or ()), labels[number].text]).strip() or "(end)" for number in shown]
    canvas.set_size_inches(3.2 + 0.3 * len(shown), 2 + 0.25 * len(words))
    axes = canvas.add_subplot()
    canvas.colorbar(axes.imshow(weights[:, shown], cmap="Oranges", vmin=0, aspect="auto"), label="attention")
    axes.set_xticks(range(len(shown)), names, rotation=60, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(words)), words)


def _on_picture(canvas: Any, views: list[View], words: list[str], weights: np.ndarray) -> None:
    (view,), rows = views, -(-len(words) // _PICTURES_IN_A_ROW)
    canvas.set_size_inches(1.8 * _PICTURES_IN_A_ROW, 2 * rows)
    for index, (word, own) in enumerate(zip(words, weights, strict=True), 1):
        axes = canvas.add_subplot(rows, _PICTURES_IN_A_ROW, index, title=word, xticks=[], yticks=[])
        axes.imshow(view.picture, extent=(0, 1, 1, 0))
        for number, label in view.labels.items():
            if label.box:
                left, top, right, bottom = label.box
                axes.fill_between(
                    [left, right], top, bottom, color="black", alpha=0.8 * (1 - own[number] / own.max()), linewidth=0
                )
