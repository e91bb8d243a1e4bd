"""Chooses an int8 graph's beam and margin: the fastest that keep its score on the dev split."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from condgen.config.choice import Choice
from condgen.config.search import SearchOptions
from condgen.data.examples import Example
from condgen.evaluation.scores import compute_metrics
from condgen.inference.model import Model
from condgen.inference.results import Generation

TOLERANCE = 0.0075  # the share of a score that may be lost: 0.3 of a BLEU of 40, a little over its noise
FEWEST_ROWS, MOST_ROWS = 200, 1000
_ROWS_TIMES_WEIGHTS = 3e10  # at most, so that a large model is tried on fewer rows
# Beams and margins, from the fastest to the slowest. The order is fixed, so that the choice does not depend on a clock.
CANDIDATES = (1, None), (2, 0.75), (2, 1.5), (3, 1.5), (5, 1.5)


@dataclass(frozen=True)
class Trial:
    """Examples to try a task's searches on, and the first of its metrics that scores outputs."""

    task: str
    examples: Sequence[Example]
    metric: Choice

    @classmethod
    def of(cls, model: Model, task: str, examples: Sequence[Example]) -> "Trial":
        metrics = (metric for metric in model.config.tasks[task].metrics if not metric.load("metric")[0].needs_model)
        weights = sum(weight.numel() for weight in model.task(task).parameters())
        rows = min(max(int(_ROWS_TIMES_WEIGHTS / max(weights, 1)), FEWEST_ROWS), MOST_ROWS)
        return cls(task, examples[:rows], next(metrics, Choice(type="chrf")))

    @property
    def is_conclusive(self) -> bool:
        """Whether enough of the examples have references."""
        return sum(any(example.references) for example in self.examples) >= FEWEST_ROWS

    def scores(self, outputs: Sequence[Generation]) -> dict[str, float]:
        """The metric's name, with its value for the outputs of the first examples."""
        examples = self.examples[: len(outputs)]
        references, sources = [example.references for example in examples], [example.source for example in examples]
        return compute_metrics(outputs, references, [self.metric], sources=sources)

    def score(self, model: Model, **search: Any) -> float:
        """That of the model's outputs. It is negated for a metric such as an error rate, so that higher is better."""
        (score,) = self.scores(model.generate(self.examples, task=self.task, **search)).values()
        return score if self.metric.load("metric")[0].higher_is_better else -score


def keeps(score: float, earlier: float) -> bool:
    return score >= earlier - TOLERANCE * abs(earlier)


def fastest_search(graph: Model, trial: Trial) -> SearchOptions:
    """The first of the `CANDIDATES` that keeps the score of the graph's own search; or else that search."""
    own = graph.config.search
    if not trial.is_conclusive or not (earlier := trial.score(graph)):  # any search would keep a score of 0
        return own
    for beam, margin in (candidate for candidate in CANDIDATES if candidate[0] <= own.beam):
        if keeps(trial.score(graph, beam=beam, margin=margin), earlier):
            return own.changed({"beam": beam, "margin": margin})
    return own
