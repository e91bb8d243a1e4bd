"""What runs a model. `Model` does all that is the same for every backend, and asks one of these for the rest."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

from condgen.config.calibration import Calibration, Setup
from condgen.config.facts import DataFacts
from condgen.config.schema import Config
from condgen.config.search import SearchOptions
from condgen.data.codec import Codec
from condgen.data.examples import Example
from condgen.errors import CondgenError
from condgen.inference.results import Generation, TokenDetail
from condgen.interfaces.metric import Sample

if TYPE_CHECKING:
    from torch import Tensor

    from condgen.model.network import Network
    from condgen.model.task import Task
    from condgen.search.rules import ScoreRule

Target = str | tuple[int, ...]  # a text, or token ids without STOP


class Search(Protocol):
    """A backend's search under one call's settings."""

    def __call__(self, examples: Sequence[Example], positions: Sequence[int]) -> list[list[Generation]]:
        """The outputs, best first, for examples that are not blank, each with its position among a call's inputs."""

    def setup(self) -> Setup:
        """What decides its outputs beside the search's own settings."""


class NotSupported(CondgenError, AttributeError):
    """Raised for what a backend lacks. An `AttributeError`, so that `hasattr(model, "network")` is false."""


@dataclass(frozen=True)
class Settings:
    """All that a call says about how to search, but for what rides on each example.

    Attributes:
        task: The task's name.
        facts: Those of that task.
        options: The search's settings.
        rule: The caller's logits processor, if any.
        open_task: Opens a model that `options` name, given the task to choose if it has several.
    """

    task: str
    facts: DataFacts
    options: SearchOptions
    rule: ScoreRule | None
    open_task: Callable[[Any, str | None], Task]


class Backend(ABC):
    """The base class of backends. A subclass must search; whatever else it does not override is refused."""

    @property
    @abstractmethod
    def config(self) -> Config:
        """The resolved configuration."""

    @abstractmethod
    def codec(self, task: str) -> Codec:
        """The task's featurizers and target tokenizer."""

    @abstractmethod
    def describe(self) -> str:
        """A few words for the model's repr."""

    @abstractmethod
    def searcher(self, settings: Settings) -> Search:
        """Checks the settings, and returns the function that searches under them."""

    @property
    def network(self) -> Network:
        self.refuse("The torch network")

    def score(self, task: str, examples: Sequence[Example], targets: Sequence[Target]) -> list[float]:
        """The log-probability of each example's target."""
        self.refuse("'score'")

    def score_references(self, task: str, examples: Sequence[Example], samples: list[Sample]) -> list[Sample]:
        """`samples`, with the log-probability of their references."""
        self.refuse("A metric that scores references, such as perplexity,")

    def log_probs(self, task: str, examples: Sequence[Example], targets: Sequence[Target]) -> Tensor:
        """As `score`, but a tensor [N] that gradients flow through."""
        self.refuse("'log_probs'")

    def explain(self, settings: Settings, example: Example, tokens: tuple[int, ...]) -> tuple[TokenDetail, ...]:
        """The details of each token, and then of STOP."""
        self.refuse("'explain'")

    def save(
        self, out: Path, facts: Mapping[str, DataFacts], calibrations: Mapping[str, Calibration], overwrite: bool
    ) -> None:
        self.refuse("'save'")

    def refuse(self, what: str) -> NoReturn:
        raise NotSupported(f"{what} is not offered by an exported model. Use the model that it was exported from.")
