"""The request and response bodies of the HTTP API, with their size limits."""

import math
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from condgen.options import Options

MAX_BODY = 10_000_000
MAX_INPUTS = 64
MAX_TEXT = 10_000
MAX_PIECES = 200  # of an input that the model splits

Phrase = Annotated[str, Field(max_length=200)]
Phrases = Annotated[list[Phrase], Field(max_length=8)]
# JSON has no infinity.
FiniteOrNull = Annotated[float | None, AfterValidator(lambda x: x if x is not None and math.isfinite(x) else None)]


class Search(Options):
    """The settings that a client may change. Not among them: those that name a model, or cost without bound."""

    method: Literal["beam", "sample"] | None = None
    beam: int | None = Field(default=None, ge=1, le=20)
    n_best: int | None = Field(default=None, ge=1, le=20)
    margin: float | None = None
    length_penalty: float | None = None
    min_length: int | None = Field(default=None, le=500)
    max_length: int | None = Field(default=None, le=500)
    no_repeat_ngram: int | None = None
    diversity: float | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    prefix: Phrase | None = None
    ban: Phrases | None = None
    require: Phrases | None = None
    require_fields: Phrases | None = None


class _Request(Options):
    model_config = ConfigDict(defer_build=False)

    inputs: list[Any] = Field(min_length=1, max_length=MAX_INPUTS, examples=[["Ein Hund bellt."]])
    """Each is a text, a table as JSON, or a file as {"base64": "..."}; by name, if the task has several sources."""
    task: str | None = None
    """Needed if the model has several."""


class GenerateRequest(_Request):
    search: Search = Search()
    sentences: bool | Annotated[str, Field(max_length=20)] | None = None
    """Whether to split long inputs and join their outputs: true, false, or the inputs' language, such as "de".
    By default the model decides."""


class ScoreRequest(_Request):
    targets: list[Annotated[str, Field(max_length=MAX_TEXT // 4)]] = Field(max_length=MAX_INPUTS)
    """One for each input."""


class Output(BaseModel):
    text: str
    log_prob: FiniteOrNull
    """Null stands for minus infinity."""
    score: FiniteOrNull
    finished: bool
    """False if it was cut off at the length limit."""
    n_best: list["Output"] = []
    warnings: list[str] = []
    """Reasons to distrust it, such as a field of the input that was ignored."""


class GenerateResponse(BaseModel):
    outputs: list[Output]


class ScoreResponse(BaseModel):
    log_probs: list[FiniteOrNull]
    warnings: list[str] = []
    """Left out if there are none."""


class SourceInfo(BaseModel):
    extensions: list[str]
    """Of the files that it takes, if any."""
    fields: list[str]
    """Its keys, if it is an object of plain values."""
    example: Any = None
    """The one that the server was started with, if any, in the form of an input."""


class TaskInfo(BaseModel):
    sources: dict[str, SourceInfo]


class ModelInfo(BaseModel):
    name: str
    tasks: dict[str, TaskInfo]
    beam: int
    is_exported: bool
    """An exported model can neither sample nor require words."""
    max_inputs: int = MAX_INPUTS
    max_body: int = MAX_BODY


class Health(BaseModel):
    status: Literal["ok"] = "ok"
    waiting: int
    """Requests in the queue."""
    tasks: dict[str, dict[str, list[str]]]
    """For each source of each task, the extensions of the files that it takes, if any."""


class Refusal(BaseModel):
    detail: str
