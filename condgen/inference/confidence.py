"""An output's confidence: its features, the formula over them, and whether a calibration holds for a search."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from condgen.config.calibration import Calibration, Setup
from condgen.config.search import SearchOptions
from condgen.data.codec import Codec
from condgen.data.examples import Example
from condgen.inference.backend import Search
from condgen.inference.results import Generation

Pair = tuple[int, int]
_LEAST_LOSS = 0.005  # for each token; differences below this say nothing
_MOST_LEAD = 8.0  # likewise, for the lead over the runner-up
_NO_EFFECT = {"batch_size", "details", "precision"}  # the precision is compared as it is resolved
_OTHER_MODELS = {"ensemble", "fusion", "reverse"}  # they are known by their weights


def features(output: Generation, pairs: Sequence[Pair], common: Collection[Pair]) -> list[float]:
    """The probability for each token, the lead, the input's familiarity and the length, all on a log scale."""
    length = len(output.tokens) + 1
    return [
        -math.log(_LEAST_LOSS + max(-output.log_prob, 0) / length),
        _MOST_LEAD if output.lead is None else max(min(output.lead, _MOST_LEAD), -_MOST_LEAD),
        math.log((1 + sum(map(common.__contains__, pairs))) / math.sqrt(len(pairs) or 1)),
        math.log(length),
    ]


def token_pairs(codec: Codec, example: Example) -> list[Pair]:
    """Each of the input's token ids with the one before it, or with 0. A recording or a picture has none."""
    ids = [0]
    if any(source.featurizer.tokenizer is not None for source in codec.sources.values()):
        for featurizer, value in codec.values(example):
            if featurizer.tokenizer is not None and not featurizer.reads_files:
                tokens = featurizer.featurize(value).get(featurizer.token_array)
                ids += [] if tokens is None else tokens.ravel().tolist()
    return list(pairwise(ids))


def may_be_accepted(output: Generation) -> bool:
    """False for an output that is blank or cut off, whatever the model thinks of it."""
    return output.finished and bool(output.text.strip()) and math.isfinite(output.log_prob)


class Judge:
    """Gives outputs their `confidence` and `accepted` under one calibration."""

    def __init__(self, calibration: Calibration, codec: Codec) -> None:
        self.calibration, self._codec, self._common = calibration, codec, frozenset(calibration.pairs)

    def __call__(self, example: Example, output: Generation) -> Generation:
        """`example` is the input as the model read it."""
        if not may_be_accepted(output):
            return replace(output, confidence=0.0, accepted=False)
        formula, threshold = self.calibration.formula, self.calibration.proof.threshold
        pairs = token_pairs(self._codec, example) if self._common else ()
        confidence = formula.confidence(formula.score(features(output, pairs, self._common)))
        return replace(output, confidence=confidence, accepted=threshold is not None and confidence >= threshold)


def setup_of(search: Search, options: SearchOptions) -> Setup:
    values: dict[str, Any] = options.model_dump(mode="json", exclude=_NO_EFFECT | _OTHER_MODELS, exclude_defaults=True)
    values |= {name: True for name in sorted(_OTHER_MODELS) if getattr(options, name)}
    setup = search.setup()
    return Setup(weights=setup.weights, precision=setup.precision, settings=values | setup.settings)


def why_stale(calibrated: Setup, present: Setup) -> str | None:
    """How the present setup differs from the calibrated one, if it does."""
    for name in sorted(calibrated.settings.keys() | present.settings.keys()):
        default = field.default if (field := SearchOptions.model_fields.get(name)) else None
        then, now = (setup.settings.get(name, default) for setup in (calibrated, present))
        if then != now:
            return f"it was calibrated with {name}={then!r}, and this search has {now!r}"
    if calibrated.precision != present.precision:
        return f"it was calibrated in {calibrated.precision}, and this search is in {present.precision}"
    return "its weights have changed since it was calibrated" if calibrated.weights != present.weights else None
