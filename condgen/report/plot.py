"""Plots one output's attention with matplotlib."""

import io
import logging
import os
import warnings
from collections.abc import Iterable
from contextlib import suppress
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
from condgen.report.views import View, views_of, words_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

logger = logging.getLogger("condgen")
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
    """Generates for one input, and plots each output word's attention over it. Needs the `plots` extra.

    Returns the `Generation`, with the matplotlib figure as its `figure`; a notebook displays it as the plot.
    `out` is a .png or .svg file to save the plot in. `search` options are as for `Model.generate`.
    """
    if out is not None and Path(out).suffix.lower() not in (".png", ".svg"):
        raise CondgenError(f"{out} must end in .png or .svg.")
    figure = import_extra("matplotlib.figure", "plots").Figure(layout="constrained")
    example = input if isinstance(input, Example) else Example(input)
    search["details"] = True
    (output,) = model.generate([example], task=task, **search)
    if not output.details or output.details[0].attention is None or not model.task(task).encoders:
        raise CondgenError("There is no attention to draw: the input is blank or absent, or the decoder reports none.")
    details = words_of(output.details)
    weights, words = np.array([word.attention for word in details]), [*(w.text.strip() for w in details[:-1]), "(end)"]
    views = views_of(model.codec(task), example, model.pieces(example, output, task=task), weights.shape[1])
    labels = (" ".join([*(label.cell or ()), label.text]) for view in views for _, label in view.labels)
    fonts, missing = _fonts_for("".join([*words, *labels]))
    if missing and Path(out or "").suffix.lower() != ".svg":
        logger.warning(
            f"No installed font has {missing[:10]!r}, which the plot shows as boxes. Install one, such as Noto Sans "
            "CJK for Chinese, Japanese and Korean; or save the plot as .svg, which a browser draws."
        )
    draw = _draw_on_picture if len(views) == 1 and views[0].picture is not None else _draw_heatmap
    draw(figure, views, words, weights, {"fontfamily": fonts, "parse_math": False})
    if out is not None:
        write_atomically(Path(out), _render(figure, Path(out).suffix.lower()[1:]))
    plot = AttentionPlot(**vars(output))
    object.__setattr__(plot, "figure", figure)
    return plot


def _fonts_for(text: str) -> tuple[list[str], str]:
    """The default font, then installed ones for the characters that it lacks; and the characters that none has."""
    fonts = import_extra("matplotlib.font_manager", "plots")
    missing, families = {letter for letter in text if letter.isprintable()}, list[str]()

    def candidates() -> Iterable[str]:
        yield fonts.findfont(fonts.FontProperties())
        yield from sorted(fonts.findSystemFonts())  # matplotlib's own list misses those installed after it

    for path in candidates():
        with suppress(RuntimeError, OSError):  # a font that it cannot read or scale
            font = fonts.get_font(path)
            if found := {letter for letter in missing if font.get_char_index(ord(letter))}:
                fonts.fontManager.addfont(path)
                missing, families = missing - found, [*families, font.family_name]
        if not missing:
            break
    return families, "".join(sorted(missing))


def _render(figure: "Figure", format: str) -> bytes:
    file, as_text = io.BytesIO(), {"svg.fonttype": "none"}  # and not as outlines of letters
    with import_extra("matplotlib", "plots").rc_context(as_text), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(file, format=format, dpi=120)
    return file.getvalue()


def _draw_heatmap(figure: Any, views: list[View], words: list[str], weights: np.ndarray, style: dict[str, Any]) -> None:
    labels = [(positions, label) for view in views for positions, label in view.labels if positions]
    weights = np.stack([weights[:, positions].sum(1) for positions, _ in labels], 1)
    shown = np.sort(np.argsort(-weights.max(0))[:_MAX_LABELS])
    names = [" ".join([*(labels[n][1].cell or ()), labels[n][1].text]).strip() or "(end)" for n in shown]
    figure.set_size_inches(3.2 + 0.3 * len(shown), 2 + 0.25 * len(words))
    axes = figure.add_subplot()
    figure.colorbar(axes.imshow(weights[:, shown], cmap="Oranges", vmin=0, aspect="auto"), label="attention")
    axes.set_xticks(range(len(shown)), names, rotation=60, ha="right", rotation_mode="anchor", **style)
    axes.set_yticks(range(len(words)), words, **style)


def _draw_on_picture(
    figure: Any, views: list[View], words: list[str], weights: np.ndarray, style: dict[str, Any]
) -> None:
    (view,), columns = views, 1 if views[0].duration else _PICTURES_IN_A_ROW
    rows, boxes = -(-len(words) // columns), [(positions, label.box) for positions, label in view.labels if label.box]
    figure.set_size_inches(9, (1.1 if view.duration else 2) * rows)
    height, width, _ = np.shape(np.asarray(view.picture))
    for index, (word, row) in enumerate(zip(words, weights, strict=True), 1):
        axes = figure.add_subplot(rows, columns, index, yticks=[], **({} if view.duration else {"xticks": []}))
        axes.set_title(word, **style)
        across = view.duration or width / height
        axes.imshow(view.picture, extent=(0, across, 1, 0), aspect="auto" if view.duration else "equal")
        for positions, (left, top, right, bottom) in boxes:
            share, box = row[positions[-1]] / row.max(), ([across * left, across * right], top, bottom)
            axes.fill_between(*box, color="orange", alpha=0.6 * share**2, linewidth=0)
            for colour, thickness in (("black", 3), ("white", 1)) if share == 1 else ():  # one of them shows anywhere
                axes.fill_between(*box, facecolor="none", edgecolor=colour, linewidth=thickness, zorder=3)
