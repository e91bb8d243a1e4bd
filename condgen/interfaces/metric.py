"""A metric turns each example into statistics, and their sum into a corpus score."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from condgen import options


@dataclass(frozen=True)
class Sample:
    """One example, as a metric sees it.

    Attributes:
        output: The generated text.
        references: One or more correct texts.
        source: The raw input, if it is known.
        reference_log_prob: The model's log-probability of the references, summed. Set under `needs_model`.
        reference_tokens: How many tokens that sum covers, each STOP included.
    """

    output: str
    references: tuple[str, ...]
    _: KW_ONLY
    source: Any = None
    reference_log_prob: float = 0.0
    reference_tokens: int = 0


@dataclass(frozen=True, kw_only=True)
class FieldScore:
    """How well one field of the records was written.

    Attributes:
        precision: The percentage of its written values that are right; None if none was written.
        recall: The percentage of its references' values that were written; None if there is none.
        support: The number of its values in the references.
    """

    precision: float | None
    recall: float | None
    support: int


class Metric(ABC):
    """The base class of metrics. Their statistics add up over examples, so that a corpus can be resampled.

    Attributes:
        higher_is_better: False for an error rate or a perplexity.
        needs_model: True for a metric that reads the model's probability of the references, and no output.
    """

    kind: ClassVar = "metric"

    class Options(options.Options):
        pass

    higher_is_better: ClassVar[bool] = True
    needs_model: ClassVar[bool] = False

    def __init__(self, options: Any) -> None:
        self.options = options

    @abstractmethod
    def statistics(self, samples: Sequence[Sample]) -> Sequence[Sequence[float]]:
        """One row of numbers for each sample."""

    def score(self, totals: Sequence[float]) -> float:
        """The score of a corpus, from its summed rows. By default the first column over the second, in %."""
        return 100 * totals[0] / totals[1] if totals[1] else 0.0

    def sentence_score(self, row: Sequence[float]) -> float:
        """The score of one sample, from its row, for MBR and risk training. By default as a corpus of one."""
        return self.score(row)

    def by_field(self, samples: Sequence[Sample]) -> dict[str, FieldScore]:
        """For a metric of records: the score of each field, by its path."""
        return {}

    def wrong_fields(self, sample: Sample) -> list[str]:
        """For a metric of records: the paths at which the output differs from its reference."""
        return []

    def signature(self) -> str:
        """What someone needs to reproduce the score. Called after `statistics`."""
        return ""
