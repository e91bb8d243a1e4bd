"""What a model remembers of its calibration: how to compute a confidence, what was promised, and what both hold for."""

import math
from collections.abc import Sequence
from operator import mul
from pathlib import Path
from typing import Any

from pydantic import Field, PositiveFloat

from condgen.options import Options

CERTAINTY = 0.9  # the probability, over the draw of the calibration rows, that a promise holds
ACCURACY = 0.95  # what is asked for by default
EXACT = "exact_match"
Coefficients = tuple[float, float, float, float, float]  # one for each feature, and then a constant


class Setup(Options):
    """All that decides a model's outputs. A calibration holds for one setup only."""

    weights: str
    """A digest of them, and of those of any other models in the search."""
    precision: str
    settings: dict[str, Any]
    """Those of the search that are not at their default, and the decoder's changeable options."""


class Formula(Options):
    """From an output's features to its confidence."""

    right: Coefficients
    familiar: Coefficients
    slopes: tuple[PositiveFloat, PositiveFloat]
    shift: float

    def score(self, features: Sequence[float]) -> float:
        """What outputs are ranked by."""
        x = (*features, 1.0)
        return sum(map(mul, self.right, x)) + min(0.0, sum(map(mul, self.familiar, x)))

    def confidence(self, score: float) -> float:
        """A sigmoid, with one slope for the scores below 0 and one for those above."""
        return (1 + math.tanh((self.shift + score * self.slopes[score >= 0]) / 2)) / 2


class Proof(Options):
    """The outcome of the test of thresholds."""

    threshold: float | None = Field(ge=0, le=1)
    """The least confidence that is accepted; None if none was proved, so that nothing is."""
    risk: float
    """The level of the test: 1 − CERTAINTY, or less if the same rows chose the checkpoint."""
    rows: int
    """Those that the test was run on. They had no part in ranking the outputs."""
    accepted: int
    """How many of them reach the threshold."""
    right: int
    """How many of those are right."""
    best_accuracy: float
    """The highest share of right outputs among the surest quarter of all rows, or among more of them."""
    rows_needed: int | None
    """Without a threshold: about how many rows would prove one, or None if the model is too weak for any number."""


class Calibration(Options):
    """The result of `calibrate`. Printed, it says what was promised and on what evidence.

    Attributes:
        task: The task's name.
        accuracy: The share of accepted outputs that was asked to be right.
        right: What counts as right: "exact_match", or a metric and a level.
        data: The name of the rows: a split's, a file's, or "the given examples".
        rows: How many of them were used.
        left_out: How many more stand in the training data; None if that could not be read.
        unanswered: How many more have no reference.
        proof: Its `threshold` is the least confidence that is accepted, or None if nothing was proved.
    """

    task: str
    accuracy: float
    right: str
    data: str
    path: Path | None = None  # of the data, for an export to calibrate on
    rows: int
    left_out: int | None
    unanswered: int = 0
    proof: Proof
    setup: Setup
    formula: Formula
    pairs: list[tuple[int, int]] = Field(repr=False)  # of token ids, which are common in the training inputs

    def __str__(self) -> str:
        proof, target = self.proof, f"{100 * self.accuracy:g}%"
        if proof.threshold is not None:
            lines = [
                f"Promised, with {CERTAINTY:.0%} confidence: on inputs like {self.data}, at least {target} of the "
                f"accepted outputs are right ({self.right}).",
                f"Accepted, from a confidence of {proof.threshold:.3f}: {proof.accepted / proof.rows:.1%} of the "
                f"{proof.rows:,} rows that proved it, of which {proof.right / proof.accepted:.1%} are right. "
                f"Another {self.rows - proof.rows:,} rows fitted the score.",
            ]
        else:
            remedy = (
                f"That is too few: it would take about {proof.rows_needed:,}. Give more, or a lower --accuracy."
                if proof.rows_needed
                else f"On them the model looks too weak for more rows to help: its surest outputs are "
                f"{proof.best_accuracy:.1%} right. Improve it, or ask for a lower --accuracy."
            )
            lines = [
                "Nothing is promised, so outputs have a confidence, but none is accepted.",
                f"The {self.rows:,} rows of {self.data} do not prove {target} right ({self.right}). {remedy}",
            ]
            if "margin" in self.setup.settings or self.setup.settings.get("beam") == 1:
                lines.append("This search drops the runners-up that confidence rests on. Try a beam with no margin.")
        if self.left_out:
            lines.append(f"Left out {self.left_out:,} more rows, which stand in the training data.")
        elif self.left_out is None and self.data != "dev":
            lines.append(
                "The model's data is out of reach, so see for yourself that these rows are not in train or dev."
            )
        if self.unanswered:
            lines.append(
                f"Left out {self.unanswered:,} rows without a reference. The promise does not cover their like."
            )
        if proof.risk < 1 - CERTAINTY:
            lines.append("These rows also chose the checkpoint, so the test was made stricter to allow for that.")
        return "\n".join(lines)
