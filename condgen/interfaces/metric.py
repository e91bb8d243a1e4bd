"""A metric turns each example into statistics, and their sum into a corpus score."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from condgen import options


@dataclass(frozen=True)
class Sample:
    """What a metric knows of one example."""

    output: str
    references: tuple[str, ...]
    _: KW_ONLY
    source: Any = None
    reference_log_prob: float = 0.0
    """The model's log-probability of the references, summed. Set for metrics that declare `needs_model`."""
    reference_tokens: int = 0
    """How many tokens that sum covers, each STOP included."""


class Metric(ABC):
    """Statistics add up over examples, so any subset of a corpus can be scored without recounting."""

    kind: ClassVar = "metric"

    class Options(options.Options):
        pass

    higher_is_better: ClassVar[bool] = True
    needs_model: ClassVar[bool] = False
    """True for a metric that reads the model's probability of the references, and no output."""

    def __init__(self, options: Any) -> None:
        self.options = options

    @abstractmethod
    def statistics(self, samples: Sequence[Sample]) -> Sequence[Sequence[float]]:
        """One row of numbers for each sample."""

    def score(self, totals: Sequence[float]) -> float:
        """The score of a corpus, from its summed rows. By default the first column over the second, in %."""
        return 100 * totals[0] / totals[1] if totals[1] else 0.0

    def signature(self) -> str:
        """What someone needs to reproduce the score. Called after `statistics`."""
        return ""
