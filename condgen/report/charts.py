"""The geometry of a report's line charts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

WIDTH, HEIGHT = 165, 100


@dataclass(frozen=True)
class Chart:
    title: str
    points: list[tuple[float, float]]  # in pixels
    steps: float  # at the right edge
    low: float
    high: float


def line_chart(title: str, values: Sequence[tuple[float, float]]) -> Chart | None:
    """From (step, value) pairs. None if there is nothing to draw."""
    finite = [(step, value) for step, value in values if math.isfinite(value)]
    if not finite:
        return None
    steps, (low, *_, high) = max(step for step, _ in finite), sorted(value for _, value in finite * 2)
    points = [
        (
            round(WIDTH * step / (steps or 1), 1),
            round(HEIGHT * ((high - value) / (high - low) if high > low else 0.5), 1),
        )
        for step, value in finite
    ]
    return Chart(title, points, steps, low, high)
