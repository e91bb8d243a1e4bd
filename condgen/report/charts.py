"""The report's charts: learning curves, from a model's training log, and the diagrams of its confidence."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

WIDTH, HEIGHT = 165, 100
_LEAST_RANGE = 0.2  # of the values' size, so that a flat curve looks flat
SIDE = 200  # of a diagram of the confidence
_BINS, _CURVE_POINTS = 10, 200
Point = tuple[float, float]


@dataclass(frozen=True)
class Chart:
    title: str
    curve: Sequence[Point]  # steps and values
    points: list[Point]  # the same in pixels
    kept: float | None  # the x of the saved weights
    steps: float  # at the right edge
    ticks: list[float]  # the values at the top, the middle and the bottom


def read_log(log: Path, task: str) -> tuple[list[Chart], int | None]:
    """A chart for each of the task's losses and dev scores, and the step whose weights were kept."""
    series: dict[str, list[Point]] = {}
    kept = None
    for line in log.read_bytes().splitlines() if log.exists() else ():
        try:
            event = json.loads(line)
            if event["event"] == "train":
                losses = {"training": event["loss"], **event["auxiliary"]} if event["task"] == task else {}
                values = {f"{name} loss": value for name, value in losses.items()}
            else:
                values = {f"dev {metric}": value for metric, value in event["scores"][task].items()}
                kept = int(event["step"]) if event["best"] else kept
            for title, value in values.items():
                if math.isfinite(float(value)):
                    series.setdefault(title, []).append((float(event["step"]), float(value)))
        except (ValueError, KeyError, TypeError):  # a line that a crash cut short
            break
    return [_line_chart(title, curve, kept) for title, curve in series.items()], kept


def _line_chart(title: str, curve: Sequence[Point], kept: int | None) -> Chart:
    """Perplexity gets a logarithmic axis, on which a doubling is as large late in the run as early."""
    steps, values = np.array(curve).T
    is_logarithmic = title == "dev perplexity"
    heights = np.log(values.clip(1)) if is_logarithmic else values
    last, high = max(steps.max(), kept or 0, 1), heights.max()
    low = min(heights.min(), high - (_LEAST_RANGE * (1 if is_logarithmic else abs(high)) or 1))
    if low < 0 <= heights.min():
        low, high = 0, high - low
    points = np.c_[WIDTH * steps / last, HEIGHT * (high - heights) / (high - low)].round(1).tolist()
    ticks = np.linspace(high, low, 3)
    ticks = np.exp(ticks) if is_logarithmic else ticks.round(3 - math.ceil(math.log10(high - low)))
    at = None if kept is None else round(WIDTH * kept / last, 1)
    return Chart(title, curve, points, at, last, ticks.tolist())


@dataclass(frozen=True)
class Reliability:
    """The data of the reliability diagram, and of accuracy against the share accepted. All shares are from 0 to 1."""

    bins: list[tuple[float, float, int]]  # the mean confidence, the share right, the count
    error: float  # the expected calibration error
    curve: list[Point]  # the share accepted, from the surest down, and the share right among those
    accepted: Point | None  # the same at the threshold, if it accepts any
    low: float  # the bottom of the curve's axis


def reliability(confidence: Sequence[float], right: Sequence[bool], accepted: int, accuracy: float) -> Reliability:
    """`accepted` is a count of the surest outputs, and `accuracy` what they were asked to reach."""
    order = np.argsort(confidence, kind="stable")[::-1]
    sure, hits = np.array(confidence)[order], np.array(right)[order]
    places = np.minimum(sure * _BINS, _BINS - 1).astype(int)
    members = [places == place for place in np.unique(places)]
    bins = [(float(sure[mask].mean()), float(hits[mask].mean()), int(mask.sum())) for mask in members]
    points = [(count / len(hits), int(total) / count) for count, total in enumerate(hits.cumsum(), 1)]
    curve = points[:: -max(len(points) // _CURVE_POINTS, 1)][::-1]
    return Reliability(
        bins=bins,
        error=sum(abs(mean - share) * count for mean, share, count in bins) / len(hits),
        curve=curve,
        accepted=points[accepted - 1] if accepted else None,
        low=math.floor(10 * min(accuracy, 0.9, *(share for _, share in curve))) / 10,
    )
