"""What a model returns."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from condgen.evaluation.scores import Scores, statistics
from condgen.interfaces.metric import Metric, Sample

_LOG_PROB_TOLERANCE = 1e-3


@dataclass(frozen=True, kw_only=True)
class TokenDetail:
    """One token of an output.

    Attributes:
        text: What it adds to the output.
        log_prob: Its log-probability.
        attention: A weight for each real position of the memory; or None if the decoder reports none.
        copied: The probability of copying from each position; or None if the decoder does not copy.
    """

    text: str
    log_prob: float
    attention: tuple[float, ...] | None
    copied: tuple[float, ...] | None


@dataclass(frozen=True)
class Generation:
    """One output.

    Attributes:
        text: The decoded text.
        record: The object that `text` is the JSON of, if the model writes records and the input was not blank.
        tokens: Its ids, without STOP. Passing the Generation to `score` scores exactly these.
        log_prob: The natural log of its probability, STOP included. NaN for an LLM's answer, which has no `tokens`.
        score: What outputs are ranked by: `log_prob` under the rules and penalties, or what reranking gave.
        finished: False if it was cut off at the length limit, or if no output could keep the constraints.
        confidence: The probability that it is right; None unless the model is calibrated for this search.
        accepted: Whether that reaches the calibration's threshold; or None likewise.
        answered_by: Under a fallback, "model" or "fallback". `confidence` and `accepted` stay the first model's.
        lead: How far it is ahead of the search's runner-up, in log-probability; None if no other output ended.
        proved: Under exact search, whether the proof was completed within `max_nodes`.
        details: With `details=True`, each token and then STOP.
        n_best: The best outputs, this one first, where more than one was asked for.
        pieces: If the input was split, as a paragraph into sentences, the output for each piece.
    """

    text: str
    _: KW_ONLY
    tokens: tuple[int, ...]
    log_prob: float
    score: float
    finished: bool
    record: dict[str, Any] | None = field(default=None, hash=False)
    confidence: float | None = None
    accepted: bool | None = None
    answered_by: Literal["model", "fallback"] | None = None
    lead: float | None = field(default=None, repr=False, compare=False)
    proved: bool | None = None
    details: tuple[TokenDetail, ...] = ()
    n_best: tuple["Generation", ...] = ()
    pieces: tuple["Generation", ...] = ()


EMPTY = Generation("", tokens=(), log_prob=0.0, score=0.0, finished=True)
IMPOSSIBLE = Generation("", tokens=(), log_prob=-math.inf, score=-math.inf, finished=False)


@dataclass(frozen=True)
class Part:
    """The accepted examples of an evaluation, or the others.

    Attributes:
        share: Their percentage of all the examples that have a reference.
        scores: Each metric's value on them alone; empty if there are none.
    """

    share: float
    scores: dict[str, float]


@dataclass(frozen=True)
class Evaluation:
    """A corpus's scores, and what they were computed from.

    Attributes:
        scores: Each metric's value by name.
        samples: Each example's source, output and references.
        generations: The outputs in full. Empty if no metric needed any.
        parts: For a calibrated model, "accepted" and "not accepted"; or under a fallback, "model" and "fallback".
    """

    scores: Scores
    samples: list[Sample]
    _: KW_ONLY
    generations: tuple[Generation, ...] = ()
    parts: dict[str, Part] = field(default_factory=dict)

    def __repr__(self) -> str:
        scores = ", ".join(f"{name} {value:.2f}" for name, value in self.scores.items())
        return f"<condgen.Evaluation of {len(self.samples):,} examples: {scores}>"


def score_parts(
    metrics: Mapping[str, Metric], samples: Sequence[Sample], outputs: Sequence[Generation]
) -> dict[str, Part]:
    """The parts of an `Evaluation`; none unless every output has a confidence."""
    if not outputs or any(output.accepted is None for output in outputs):
        return {}
    rows = {name: statistics(metric, samples) for name, metric in metrics.items() if not metric.needs_model}
    scored, parts = [index for index, sample in enumerate(samples) if any(sample.references)], {}
    names = ("model", "fallback") if outputs[0].answered_by else ("accepted", "not accepted")
    belongs_to = [output.answered_by or names[not output.accepted] for output in outputs]
    for part in names:
        members = [index for index in scored if belongs_to[index] == part]
        scores = {name: float(metrics[name].score(rows[name][members].sum(0).tolist())) for name in rows if members}
        parts[part] = Part(100 * len(members) / len(scored), scores)
    return parts


def error_shares(
    samples: Sequence[Sample], outputs: Sequence[Generation], best: Sequence[Generation]
) -> dict[str, float]:
    """Percentages. A search error misses a more probable output. A model error is a proved best, yet no reference."""
    missed = [
        exact.log_prob > output.log_prob + _LOG_PROB_TOLERANCE for output, exact in zip(outputs, best, strict=True)
    ]
    wrong = [
        bool(exact.proved) and any(sample.references) and exact.text.split() not in map(str.split, sample.references)
        for sample, exact in zip(samples, best, strict=True)
    ]
    counts = {"search_errors": missed, "model_errors": wrong, "unproved": [exact.proved is False for exact in best]}
    return {name: 100 * sum(flags) / len(flags) for name, flags in counts.items()}
