"""What a model returns."""

from dataclasses import KW_ONLY, dataclass

from condgen.evaluation.scores import Scores
from condgen.interfaces.metric import Sample


@dataclass(frozen=True, kw_only=True)
class TokenDetail:
    """One token of an output. The weights have a number for each real position of the memory."""

    text: str
    log_prob: float
    attention: tuple[float, ...] | None
    """None if the decoder reports none."""
    copied: tuple[float, ...] | None
    """The probability, at this step, of copying from each position. None if the decoder does not copy."""


@dataclass(frozen=True)
class Generation:
    """One output."""

    text: str
    _: KW_ONLY
    tokens: tuple[int, ...]
    """Its ids, without STOP. Passing the Generation to `score` scores exactly these."""
    log_prob: float
    """The natural log of its probability, STOP included."""
    score: float
    """What outputs are ranked by: `log_prob` under the rules and penalties, or what reranking gave."""
    finished: bool
    """False if the output was cut off at the length limit, or if no output could keep the constraints."""
    proved: bool | None = None
    """Under exact search: whether the proof was completed within `max_nodes`."""
    details: tuple[TokenDetail, ...] = ()
    """On request: each token, and then STOP."""
    n_best: tuple["Generation", ...] = ()
    """The best outputs, this one first, where more than one was asked for."""


@dataclass(frozen=True)
class Evaluation:
    """A corpus's scores, and what they were computed from."""

    scores: Scores
    samples: list[Sample]
    """Each example's source, output and references."""
    _: KW_ONLY
    generations: tuple[Generation, ...] = ()
    """The outputs in full. Empty if no metric needed any."""
