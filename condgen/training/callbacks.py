"""What the trainer reports as it goes, and the interface for listening."""

from collections.abc import Mapping
from dataclasses import dataclass

from condgen.evaluation.scores import Scores


@dataclass(frozen=True, kw_only=True)
class Update:
    """One step of the optimizer."""

    step: int
    task: str
    epoch: float
    seconds: float
    """Spent on training and validation, across resumes."""
    spent: float
    """The share of the budget that is used."""
    learning_rate: float
    tokens: int
    loss: float
    """Negative log-likelihood per token."""
    auxiliary: Mapping[str, float]
    """Each auxiliary loss per token, before weighting."""


@dataclass(frozen=True, kw_only=True)
class Validation:
    """One scoring of the dev splits."""

    step: int
    epoch: float
    seconds: float
    scores: Mapping[str, Scores]
    """By task: its metrics under greedy search, and its perplexity."""
    best: bool
    """Whether these weights were saved as the model."""


class Callback:
    """Override what you need. `on_update` and `on_validation` may return True to end the run."""

    def on_update(self, update: Update) -> bool | None:
        return None

    def on_validation(self, validation: Validation) -> bool | None:
        return None

    def on_end(self) -> None:
        """Called once, however the run ends."""
