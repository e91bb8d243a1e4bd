"""What runs a model. `Model` does all that is the same for every backend, and asks one of these for the rest."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Protocol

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
    """One call's search settings. `prefix` and `require` are on each `Example` too.

    Attributes:
        task: The task's name.
        facts: What the model remembers of the task's data.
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
    """The base class of backends. A subclass must search; a method that it does not override is refused.

    Attributes:
        lacks: How a refusal goes on, after the name of what was asked for.
        follows: The settings of `search:` that it obeys, and "rule"; or None for all. Any other is refused.
    """

    lacks: ClassVar[str] = "is not offered by this kind of model."
    follows: ClassVar[Set[str] | None] = frozenset()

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
        """The function that searches under settings which it `follows`."""

    def check(self, settings: Settings) -> None:
        """Refuses a setting that it would not obey."""
        if self.follows is not None:
            if settings.rule is not None and "rule" not in self.follows:
                self.refuse("A rule")
            if settings.options.method == "exact" and "method" not in self.follows:
                self.refuse("Exact search, which also counts search errors,")
            if names := settings.options.set_beyond(self.follows):
                self.refuse(f"The setting '{names[0]}'")

    def check_example(self, example: Example) -> None:
        """Refuses a constraint on one example that it would not obey."""
        for name in ("prefix", "require"):
            if getattr(example, name) and self.follows is not None and name not in self.follows:
                self.refuse(f"The setting '{name}'")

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
        raise NotSupported(f"{what} {self.lacks}")
