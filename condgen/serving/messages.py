"""The bodies of the HTTP API: their shapes and limits, and how they become examples and describe a model."""

import base64
import json
import math
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from condgen.config.facts import DataFacts
from condgen.data.codec import Codec, source_values
from condgen.data.examples import Example, as_target
from condgen.data.facts import check_splittable
from condgen.data.readers.reading import join_sources
from condgen.data.readers.structured import parse_json
from condgen.errors import CondgenError, at
from condgen.interfaces.featurizer import Featurizer
from condgen.interfaces.reader import normalize_name
from condgen.options import Options

if TYPE_CHECKING:
    from condgen.inference.model import Model

MAX_BODY = 10_000_000
MAX_BODY_WITH_FILES = 32_000_000  # a minute of stereo at 48 kHz and 32 bits, in base64
MAX_INPUTS = 64
MAX_TEXT = 10_000
MAX_TARGET = MAX_TEXT // 4
MAX_PIECES = 200  # of an input that the model splits
_MAX_FIELDS = 40  # more make no usable form
_LONGEST_LINE = 64  # in positions
_SETTINGS_ON_PAGE = "method", "beam", "n_best", "temperature", "require"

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
    targets: list[str | dict[str, Any]] = Field(max_length=MAX_INPUTS)
    """One for each input: a text, or an object if the model writes records."""


class Output(BaseModel):
    text: str
    record: dict[str, Any] | None = None
    """The object that `text` is the JSON of, if the model writes records and the input was not blank."""
    log_prob: FiniteOrNull
    """Null stands for minus infinity."""
    score: FiniteOrNull
    finished: bool
    """False if it was cut off at the length limit."""
    confidence: float | None = None
    """The probability that it is right; null unless the model is calibrated for this search."""
    accepted: bool | None = None
    """Whether that reaches the calibration's threshold."""
    answered_by: Literal["model", "fallback"] | None = None
    """Null unless the server has a fallback. `confidence` and `accepted` are always the first model's."""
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
    writes_records: bool
    reads_lines: bool
    """Whether a line of text is a whole input, as for a translator, and not part of one, as for a summarizer."""
    can_split: bool
    """Whether a request may set `sentences` to true."""
    search: dict[str, Any]
    """The server's own values of the main settings, without those that a request cannot change."""
    is_calibrated: bool
    weights: str
    """A digest, which tells one model from another of the same name."""


class ModelInfo(BaseModel):
    name: str
    tasks: dict[str, TaskInfo]
    max_inputs: int = MAX_INPUTS
    max_body: int
    """In bytes."""


class Health(BaseModel):
    status: Literal["ok"] = "ok"
    waiting: int
    """Requests in the queue."""
    tasks: dict[str, dict[str, list[str]]]
    """For each source of each task, the extensions of the files that it takes, if any."""


class Refusal(BaseModel):
    detail: str


@contextmanager
def as_examples(codec: Codec, inputs: Sequence[Any]) -> Iterator[list[Example]]:
    """A client's inputs as examples. Uploads are kept in a temporary folder until the context ends.

    A client's text is never used as a path.
    """
    sources, examples = codec.sources, []
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory())) if codec.reads_files else None
        try:
            for number, input in enumerate(inputs, 1):
                with at(f"input {number}"):
                    values = source_values(Example(input), list(sources))
                    for index, source in enumerate(sources.values()):
                        if folder and (extensions := source.featurizer.extensions):
                            values[index] = _store(values[index], folder / f"upload-{number}-{index}", extensions)
                        else:
                            _check_size(values[index])
                examples.append(Example(join_sources(list(sources), values), place=f"input {number}"))
            yield examples
        except CondgenError as error:
            raise CondgenError(str(error).replace(f"{folder}{os.sep}", "") if folder else str(error)) from None


def as_targets(codec: Codec, targets: Sequence[str | Mapping[str, Any]]) -> list[str]:
    """A client's targets as texts: an object becomes its JSON."""
    texts = []
    for number, target in enumerate(targets, 1):
        with at(f"target {number}"):
            if not (isinstance(target, str) or codec.tokenizer.writes_records):
                raise CondgenError("it is an object, and this model writes text. Send a text.")
            texts.append(text := target if isinstance(target, str) else as_target(target))
            if len(text) > MAX_TARGET:
                raise CondgenError(f"it has {len(text):,} characters, over this server's limit of {MAX_TARGET:,}.")
    return texts


def _store(upload: Any, stem: Path, extensions: Sequence[str]) -> Path:
    if not isinstance(upload, Mapping) or not isinstance(upload.get("base64"), str):
        raise CondgenError('send the file itself, as {"base64": "..."}. The server opens no path or address.')
    if (extension := upload.get("extension", extensions[0])) not in extensions:
        raise CondgenError(f"'extension' must be one of {', '.join(extensions)}.")
    try:
        data = base64.b64decode(upload["base64"])
    except ValueError as error:
        raise CondgenError(f"'base64' is not base64 ({error}).") from None
    path = stem.with_suffix(extension)
    path.write_bytes(data)
    return path


def _check_size(value: Any) -> None:
    text, limit = (value, MAX_TEXT) if isinstance(value, str) else (json.dumps(value), 10 * MAX_TEXT)
    if len(text) > limit:
        raise CondgenError(f"it has {len(text):,} characters, over this server's limit of {limit:,}. Split it.")
    if not isinstance(value, str):
        parse_json(text, "its JSON")  # refuses deep nesting


def describe(model: "Model", example: Any, *, has_fallback: bool) -> ModelInfo:
    """What any client may know of the model. It reads none of the model's data; `example` is as `serve` takes it."""
    names = list(model.config.tasks)
    examples = {names[0]: example} if len(names) == 1 else example or {}
    if not isinstance(examples, Mapping) or examples.keys() - set(names):
        raise CondgenError(f"This model has several tasks. Give each example under one's name: {', '.join(names)}.")
    return ModelInfo(
        name=model.folder.name if model.folder else "model",
        tasks={name: _describe_task(model, name, examples.get(name), has_fallback) for name in names},
        max_body=MAX_BODY_WITH_FILES if any(model.codec(name).reads_files for name in names) else MAX_BODY,
    )


def _describe_task(model: "Model", task: str, example: Any, has_fallback: bool) -> TaskInfo:
    codec = model.codec(task)
    values = [None] * len(codec.sources)
    with at("The example"):
        if example is not None:
            example = example if isinstance(example, Example) else Example(example)
            codec.encode([example])  # refuses what the model cannot take
            values = [value for _, value in codec.values(example)]
        pairs = zip(codec.sources.items(), values, strict=True)
        sources = {name: _describe_source(source.featurizer, value) for (name, source), value in pairs}
    # A fallback needs the confidence, which holds only for the server's own search.
    return TaskInfo(
        sources=sources,
        writes_records=codec.tokenizer.writes_records,
        reads_lines=len(sources) == 1 and _reads_lines(model.facts[task]),
        can_split=not has_fallback and _can_split(codec),
        search={} if has_fallback else _changeable_settings(model, codec),
        is_calibrated=task in model.calibrations,
        weights=model.setup(task=task).weights,
    )


def _reads_lines(facts: DataFacts) -> bool:
    """A news story's lead is one sentence too, but a long one. A model that stored no length counted no sentences."""
    is_short = facts.longest_source is not None and facts.longest_source <= _LONGEST_LINE
    return facts.piecewise or (facts.sentences == 1 and is_short)


def _can_split(codec: Codec) -> bool:
    try:
        check_splittable(codec)
    except CondgenError:
        return False
    return True


def _changeable_settings(model: "Model", codec: Codec) -> dict[str, Any]:
    followed = model.backend.follows
    names = {name for name in _SETTINGS_ON_PAGE if followed is None or name in followed}
    return model.config.search.model_dump(include=names if codec.tokenizer.grammar is None else names - {"require"})


def _describe_source(featurizer: Featurizer, value: Any) -> SourceInfo:
    fields, example = list(featurizer.form_fields()), None if value is None else _as_input(featurizer, value)
    if fields and example is not None:
        cells = [(*label.cell, label.text) for label in featurizer.labels(value) if label.cell]
        if len({row for row, _, _ in cells}) > 1:  # several records
            fields = []
        else:
            given = list(map(normalize_name, value)) if isinstance(value, Mapping) else []
            fields.sort(key=lambda name: given.index(name) if name in given else len(given))  # the user's own order
            example = {name: "".join(text for _, column, text in cells if column == name).strip() for name in fields}
    elif isinstance(example, dict) and not featurizer.reads_files:
        fields = list(example) if all(isinstance(cell, str | int | float) for cell in example.values()) else []
    fields = fields if len(fields) <= _MAX_FIELDS else []
    return SourceInfo(extensions=list(featurizer.readable_extensions()), fields=fields, example=example)


def _as_input(featurizer: Featurizer, value: Any) -> Any:
    """The value as a client would send it."""
    if not featurizer.reads_files:
        try:
            _check_size(value)
            return json.loads(json.dumps(value, allow_nan=False))
        except (TypeError, ValueError) as error:
            raise CondgenError(f"a client could not send it as JSON ({error}). Choose another.") from None
    if not isinstance(value, Path) or value.suffix.lower() not in featurizer.extensions:
        raise CondgenError(f"a client would send a file. Name one that ends in {', '.join(featurizer.extensions)}.")
    if value.stat().st_size > MAX_BODY // 4:
        raise CondgenError(f"{value} is over the limit of {MAX_BODY // 4:,} bytes. Choose a smaller file.")
    return {"base64": base64.b64encode(value.read_bytes()).decode(), "extension": value.suffix.lower()}
