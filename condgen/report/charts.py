"""Learning curves, from a model's training log."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

WIDTH, HEIGHT = 165, 100
_LEAST_RANGE = 0.2  # of the values' size, so that a flat curve looks flat
Point = tuple[float, float]


@dataclass(frozen=True)
class Chart:
    title: str
    points: list[Point]  # in pixels
    kept: float | None  # the x of the saved weights
    steps: float  # at the right edge
    low: float
    high: float


def read_log(log: Path, task: str) -> tuple[list[Chart], int | None]:
    """A chart for each of the task's losses and dev scores, and the step whose weights were kept."""
    series: dict[str, list[Point]] = {}
    kept = None
    for line in log.read_bytes().splitlines() if log.exists() else ():
        try:
            event = json.loads(line)
            if event["event"] == "train":
                values = {"training loss": event["loss"], **event["auxiliary"]} if event["task"] == task else {}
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
    steps, values = zip(*curve, strict=True)
    last, high = max(*steps, kept or 0, 1), max(values)
    low = min(*values, high - (_LEAST_RANGE * abs(high) or 1))
    if low < 0 <= min(values):
        low, high = 0, high - low
    points = [(WIDTH * step / last, HEIGHT * (high - value) / (high - low)) for step, value in curve]
    rounded = [(round(x, 1), round(y, 1)) for x, y in points]
    return Chart(title, rounded, None if kept is None else round(WIDTH * kept / last, 1), last, low, high)
