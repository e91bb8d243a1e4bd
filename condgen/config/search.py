"""The settings of a search, and which of them cannot go together."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from condgen.config.choice import Choice
from condgen.options import Options, validate

Precision = Literal["auto", "fp32", "bf16"]

SETTINGS_OF = {
    "sample": ("temperature", "top_k", "top_p", "seed"),
    "beam": ("diversity", "coverage_penalty", "margin"),
}


def folder_and_task(model: object) -> tuple[Path, str | None]:
    """Reads the name of another model, which is FOLDER or FOLDER:TASK."""
    path = Path(str(model)).absolute()
    name, colon, task = path.name.rpartition(":")
    return (path.with_name(name), task) if colon and name and not path.exists() else (path, None)


class SearchOptions(Options):
    method: Literal["beam", "sample", "exact"] = "beam"
    """sample draws outputs at random. exact finds the most probable one, and so applies no length penalty."""
    beam: int = Field(default=5, ge=1, le=10_000)
    """Hypotheses kept for each input; 1 is greedy search."""
    n_best: int = Field(default=1, ge=1, le=10_000)
    """Outputs to return for each input."""
    margin: NonNegativeFloat | None = None
    """Threshold pruning: drop, and do not compute, each hypothesis whose log-probability is this far below the best
    (or the `n_best`-th). Try 1.5. It does not apply under `diversity`, or while phrases are steered to."""
    length_penalty: float = Field(default=1.0, ge=0, le=10)
    """Outputs are ranked by log-probability / length ** this, where the length counts STOP."""
    coverage_penalty: NonNegativeFloat = 0.0
    """Adds this × Σ log min(1, the attention that a position got) to an output's score."""
    min_length: int = Field(default=0, ge=0, le=100_000)
    """The fewest tokens in an output."""
    max_length: int | None = Field(default=None, ge=1, le=100_000)
    """The most tokens. By default 1.25 times the longest training target, plus 5, plus any prefix and phrases;
    and more for an input that is longer than the training sources."""
    max_length_ratio: float | None = Field(default=None, gt=0, le=100)
    """Makes the default `max_length` follow each input: this times its positions, plus 5."""
    no_repeat_ngram: NonNegativeInt = 0
    """No sequence of this many tokens may stand twice in an output; 0 allows all."""
    prefix: str = ""
    """What every output begins with."""
    ban: list[str] = []
    """Phrases that no output may hold as whole words."""
    require: list[str] = []
    """Phrases that every output must hold as whole words."""
    require_fields: list[str] = []
    """Fields of the input, such as a table's, whose values the output must hold."""
    diversity: NonNegativeFloat = 0.0
    """What a hypothesis loses, in log-probability, for each token that it shares with a better one. Try 0.5."""
    temperature: PositiveFloat = 1.0
    """Divides the log-probabilities before sampling."""
    top_k: PositiveInt | None = None
    """Sample from this many of the most probable tokens."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Sample from the fewest most probable tokens that hold this share of the probability."""
    seed: NonNegativeInt | None = None
    """Makes samples repeatable."""
    max_nodes: int = Field(default=5000, ge=1, le=100_000)
    """The most hypotheses that exact search may extend for one input."""
    mbr: Choice | None = None
    """A metric, for minimum Bayes risk: returns the candidate with the best expected score against all of them."""
    reverse: Any = None
    """A model of the opposite direction. Candidates are reranked with its log p(input | output) added."""
    reverse_weight: NonNegativeFloat = 0.5
    """Scales that log-probability."""
    candidates: int | None = Field(default=None, ge=1, le=1000)
    """For mbr and reverse. By default the whole beam, or 16 samples."""
    ensemble: list[Any] = []
    """Further models with the same target vocabulary. Their probabilities are averaged with this one's."""
    fusion: Any = None
    """A model with `encoder: none` and the same vocabulary, whose log-probabilities are added."""
    fusion_weight: NonNegativeFloat = 0.1
    """Scales those log-probabilities."""
    details: bool = False
    """Report each token's log-probability, attention and copy weights."""
    shortlist: int | None = Field(default=None, ge=1, le=100)
    """Consider only frequent tokens and this many translations of each source token. Faster for a large
    vocabulary, and changes some outputs. The task must have been trained with `lexicon: true`."""
    batch_size: PositiveInt = 64
    """Inputs decoded together."""
    precision: Precision | Literal["int8"] = "fp32"
    """int8 and bf16 are faster on processors that have them, and change some outputs. auto is bf16 or else fp32."""

    @property
    def n_candidates(self) -> int:
        """How many outputs the search itself must find for an input."""
        if self.mbr is None and self.reverse is None:
            return self.n_best
        return max(self.candidates or (16 if self.method == "sample" else self.beam), self.n_best)

    @property
    def applied_length_penalty(self) -> float:
        return 0.0 if self.method == "exact" else self.length_penalty

    @property
    def other_models(self) -> list[Any]:
        return [model for model in (*self.ensemble, self.reverse, self.fusion) if model is not None]

    def ineffective(self, given: Mapping[str, Any]) -> list[str]:
        """A message for each setting that is `given`, or not its default, without the feature that it belongs to."""
        features = {
            "fusion_weight": ("fusion", self.fusion is not None),
            "reverse_weight": ("reverse", self.reverse is not None),
            "max_nodes": ("method: exact", self.method == "exact"),
        }
        return [
            f"{name} has no effect without '{feature}'. Set that too, or leave it out."
            for name, (feature, is_on) in features.items()
            if not is_on and (given.get(name) is not None or getattr(self, name) != _default(name))
        ]

    def set_beyond(self, names: Collection[str]) -> list[str]:
        """The settings, other than `names`, that differ from their defaults."""
        return [name for name, value in self if name not in names and value != _default(name)]

    def check_phrases_can_be_required(self) -> None:
        """Raises under sampling or diversity."""
        self.changed({"require": ["any"]})

    def changed(self, changes: Mapping[str, Any]) -> "SearchOptions":
        """None restores a key's default. A change of method drops the old method's settings."""
        dropped = SETTINGS_OF.get(self.method, ()) if changes.get("method", self.method) != self.method else ()
        values = {name: value for name, value in self if name not in dropped} | dict(changes)
        return validate(SearchOptions, {name: value for name, value in values.items() if value is not None})

    @field_validator("ban", "require", "require_fields", "ensemble", mode="before")
    @classmethod
    def _one_needs_no_list(cls, value: Any) -> Any:
        return value if isinstance(value, list | tuple) else [value]

    @model_validator(mode="after")
    def _settings_combine(self) -> Self:
        for method, names in SETTINGS_OF.items():
            for name in names:
                if method != self.method and getattr(self, name) != _default(name):
                    raise ValueError(
                        f"{name} is a setting of the method '{method}', not of '{self.method}'. Set 'method'"
                    )
        if self.method == "beam" and self.n_candidates > self.beam:
            name = "n_best" if self.n_best > self.beam else "candidates"
            raise ValueError(f"{name} is {self.n_candidates} but the beam is {self.beam}. Widen the beam")
        if self.min_length > (self.max_length or self.min_length):
            raise ValueError("min_length is more than max_length")
        if self.mbr is not None and self.reverse is not None:
            raise ValueError("mbr and reverse each decide the final ranking. Keep one")
        if self.candidates and self.mbr is None and self.reverse is None:
            raise ValueError("candidates is a setting of mbr and reverse. For several outputs, set n_best")
        if self.require or self.require_fields:
            self._check_selection_is_free()
        return self

    def _check_selection_is_free(self) -> None:
        if self.method == "sample":
            raise ValueError(
                "phrases cannot be required of samples, since a draw cannot be steered to them. Use the beam"
            )
        if self.diversity:
            raise ValueError("required phrases and diversity each decide which hypotheses survive. Keep one")


def only_these(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments for a search with `settings` and otherwise the defaults, whatever the model's own settings are."""
    return dict.fromkeys(SearchOptions.model_fields) | dict(settings)


def _default(name: str) -> Any:
    return SearchOptions.model_fields[name].default
