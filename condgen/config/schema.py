"""The resolved configuration: plain data, with every module named and every default written out."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    ConfigDict,
    Discriminator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
    Tag,
    field_serializer,
    model_validator,
)

from condgen.config.address import MAX_PARALLEL, Address, is_address
from condgen.config.choice import Choice, Module
from condgen.config.search import Precision, SearchOptions
from condgen.hookspecs import Kind
from condgen.options import Options

Name = Annotated[str, StringConstraints(pattern=r"^[\w-]+$")]
Fields = str | list[str]
SPLITS = ("train", "dev", "test")
IN_MEMORY = "memory"
BACK_TRANSLATED = " (back-translated)"
SMALL_DATA = 5000  # pairs
SMALL_DATA_ADVICE = (
    f"With under {SMALL_DATA:,} pairs, a pretrained model usually does far better than one trained from scratch. "
    "For English text or tables, try {type: pretrained, model: google-t5/t5-small} as both encoder and decoder. "
    "The manual's page on pretrained models has others, for other inputs."
)


class Rows:
    """Data given in memory. The wrapper keeps pydantic from copying it."""

    def __init__(self, rows: Iterable[Any]) -> None:
        self.rows = rows


class SplitFiles(Options):
    """Where one split's examples come from. Further keys are the reader's options."""

    model_config = ConfigDict(extra="allow", arbitrary_types_allowed=True)

    path: Path | None = None
    """A record file. Without it, `source` and `target` name line-aligned files."""
    records: Rows | None = None
    """From Python, in place of a file: dicts, (source, target) pairs, a DataFrame or a dataset."""
    format: str | None = None
    """The reader for `path`. By default the file's extension."""
    source: Fields | dict[str, Fields] | None = None
    """A file; or a field, a list of fields, or "*" for all but the target. By name for several sources."""
    target: Fields | None = None
    """A file or a field; or a list of them, for several references."""
    root: Path | None = None
    """Where files that the sources name, such as pictures, lie. By default beside the data file."""
    only: Path | None = None
    """A file with a source on each line. Rows with other sources are left out."""
    first: PositiveInt | None = None
    """Use only this many rows, from the top."""
    group_by: str | None = None
    """A field, such as the speaker. A cut keeps each group in one split, and `evaluate` scores each apart too."""
    lists: Literal["references", "tokens"] | None = None
    """What a list in the target field holds. Needed only where that is unclear."""

    @field_serializer("records", when_used="json")
    def _rows_are_not_saved(self, records: Rows | None) -> None:
        return None

    @model_validator(mode="after")
    def _hides_no_teacher(self) -> Self:
        """A stored split may be resolved again as a part, where these would name an address to call."""
        if keys := (self.model_extra or {}).keys() & {"targets_from", "parts"}:
            raise ValueError(f"'{min(keys)}' can stand only under 'train'")
        return self

    @property
    def line_aligned(self) -> bool:
        return self.path is None and self.format != IN_MEMORY


class Teacher(Options):
    """Models that write the missing side of a part. Further keys change the first one's search, as in beam: 4."""

    model_config = ConfigDict(extra="allow")

    model: list[str] = Field(min_length=1)
    """A model's folder, or FOLDER:TASK; or several, as an ensemble."""

    @model_validator(mode="before")
    @classmethod
    def _short_forms(cls, value: Any) -> Any:
        if isinstance(value, Teacher):
            return value
        keys = dict(value) if isinstance(value, Mapping) else {"model": value}
        models = keys["model"] if isinstance(keys.get("model"), list | tuple) else [keys.get("model")]
        if "address" in keys or any(map(is_address, models)):
            raise ValueError("an LLM teaches alone, and only as 'targets_from: {address: ..., model: NAME}'")
        return keys | {"model": [os.fspath(path) if isinstance(path, os.PathLike) else path for path in models]}


class LlmTeacher(Options):
    """An LLM that writes the targets of a part."""

    model_config = ConfigDict(arbitrary_types_allowed=True, serialize_by_alias=True)

    address: Address | None = None
    """A server that speaks OpenAI's chat completions, as in http://127.0.0.1:8080/v1. It is never stored."""
    server: str  # the address's digest, by which a stored configuration finds its cached answers
    model: str | None = None
    """Its name there. By default the only one that the server lists."""
    prompt: str | None = None
    """The file of the system prompt. The student remembers its text."""
    json_schema: dict[str, Any] | None = Field(default=None, alias="schema")
    """A JSON Schema or its file, sent as `response_format`. By default the student's, if that is given one."""
    request: dict[str, Any] = {}
    """Further fields of each request, as in {max_tokens: 200}. The temperature is 0; null leaves a field out."""
    parallel: int = Field(default=8, ge=1, le=MAX_PARALLEL)
    """The most requests in flight."""
    timeout: PositiveFloat = 60
    """The seconds that one answer may take."""

    @field_serializer("address", when_used="json")
    def _address_is_not_saved(self, address: Address | None) -> None:
        return None


def _kind_of_teacher(value: Any) -> str:
    return "llm" if isinstance(value, LlmTeacher) or (isinstance(value, Mapping) and "server" in value) else "folder"


_AnyTeacher = Annotated[
    Annotated[Teacher, Tag("folder")] | Annotated[LlmTeacher, Tag("llm")], Discriminator(_kind_of_teacher)
]


class TrainingPart(SplitFiles):
    """One part of the training data."""

    weight: float = Field(default=1.0, gt=0, le=1000)
    """How many times an epoch holds each of its pairs, on average."""
    targets_from: _AnyTeacher | None = None
    """Distillation: a model, a list, {model: ..., beam: 4} or an LLM's address, to write each source's target."""
    sources_from: Teacher | None = None
    """Back-translation: likewise, a model of the opposite direction, to write a source for each target."""

    def epoch_size(self, pairs: int) -> int:
        """How many pairs an epoch takes from the part, if it has `pairs`."""
        return max(round(self.weight * pairs), 1)

    @property
    def teacher(self) -> Teacher | LlmTeacher | None:
        return self.targets_from or self.sources_from


class TrainingParts(Options):
    parts: list[TrainingPart] = Field(min_length=1)


class Cut(Options):
    """Splits to cut from the training data. No source or target stands in two; or, with `group_by`, no group."""

    dev: NonNegativeInt | Annotated[float, Field(gt=0, lt=1)] = 0
    """A number of distinct sources, or a share of them."""
    test: NonNegativeInt | Annotated[float, Field(gt=0, lt=1)] = 0
    """A number of distinct sources, or a share of them."""
    seed: NonNegativeInt = 0
    """Apart from the run's seed, so that runs with different seeds are tested on the same examples."""
    share_targets: bool = False
    """Let a target stand in several splits. For data with few distinct targets."""


class DataConfig(Options):
    train: TrainingParts | SplitFiles = Field(union_mode="left_to_right")
    dev: SplitFiles | None = None
    test: SplitFiles | None = None
    split: Cut | None = None
    """Cut dev or test from train, as in {dev: 500, test: 500}."""
    max_length: PositiveInt = 1024
    """Training skips, and counts, pairs with more positions than this on either side. Over half is an error."""
    skip_unreadable: bool = False
    """Skip and count examples whose file, such as a picture, is missing or damaged."""
    drop_overlap: Literal["auto"] | bool = "auto"
    """Leave out of training, and count, the rows that give away a dev or test example of any task. auto spares texts
    that recur all through the data, true spares none, and false keeps every row."""

    @property
    def parts(self) -> list[TrainingPart]:
        """The training data, as one part unless it has several."""
        if isinstance(self.train, TrainingParts):
            return self.train.parts
        part = TrainingPart.model_construct(**vars(self.train))
        object.__setattr__(part, "__pydantic_extra__", self.train.model_extra)  # a reader may have a 'weight' too
        return [part]

    @property
    def split_files(self) -> list[SplitFiles]:
        """Each part of the training data, and then any dev and test."""
        return [*self.parts, *filter(None, (self.dev, self.test))]

    @property
    def splits(self) -> list[str]:
        """The names of those that there are. There always is a dev split."""
        return list(SPLITS if self.test or (self.split and self.split.test) else SPLITS[:2])

    def files(self) -> Iterator[Path]:
        """The files that the splits are read from."""
        for split in self.split_files:
            yield from filter(None, (split.path, split.only))
            for side in (split.source, split.target) if split.line_aligned else ():
                names = side.values() if isinstance(side, dict) else side if isinstance(side, list) else [side]
                yield from (Path(str(name)) for name in names if name)


class Sources(Options):
    sources: dict[Name, str]


class TaskConfig(Options):
    data: DataConfig
    encoder: str | Sources
    """The name of an encoder, one for each of several sources, or none."""
    decoder: str
    metrics: list[Choice] = Field(min_length=1)
    """The first picks the best model."""
    weight: PositiveFloat = 1.0
    """Scales how often the task is trained on, among several."""
    selects: bool = True
    """Whether its first metric counts in choosing the best model. Set it to false for a helper task."""
    lexicon: bool = False
    """Learn which target tokens go with which source tokens, for the search's `shortlist`."""
    losses: dict[str, NonNegativeFloat] = {}
    """The weight of each auxiliary loss, by name; by default 1."""

    @property
    def encoders(self) -> dict[str, str]:
        """Each source's encoder. A task's only source has the empty name."""
        if isinstance(self.encoder, Sources):
            return self.encoder.sources
        return {} if self.encoder == "none" else {"": self.encoder}


class TrainOptions(Options):
    epochs: PositiveFloat | None = None
    """Passes over the data. The first budget reached ends the run; with none, the data's size sets this."""
    steps: NonNegativeInt | None = None
    """Updates. With 0, the model is saved as it starts."""
    minutes: PositiveFloat | None = None
    """Time for training and validation, summed over resumes. Preparing the data is not counted."""
    batch_tokens: PositiveInt | None = None
    """Target tokens in a batch, padding included. By default 1,000, and fewer for a small corpus."""
    accumulate: PositiveInt = 1
    """Batches in each update, for each process."""
    workers: int | None = Field(default=None, ge=1, le=64)
    """On a CPU, threads that each take a share of a batch. By default one for each core, up to 4, where that pays."""
    temperature: PositiveFloat = 1.0
    """Tasks are sampled in proportion to weight × batches ** (1 / this). Higher evens them out."""
    optimizer: Choice = Choice(type="muon")
    """muon, adamw, sgd or a plugin's. muon uses AdamW for embeddings, vectors and pretrained weights."""
    objective: Choice = Choice(type="cross_entropy")
    """What training optimizes: cross_entropy; risk, which is a metric on the model's own samples; or a plugin's."""
    learning_rate: PositiveFloat | None = None
    """The peak learning rate. By default 0.01 (muon), 0.005 (adamw) or 1 (sgd); less in a run of over 800 steps.
    Pretrained weights have defaults of their own."""
    warmup: NonNegativeInt = 30
    """Steps over which the learning rate rises to its peak."""
    decay: float = Field(default=0.7, ge=0, le=1)
    """The last share of the budget, over which the learning rate decays linearly to zero."""
    weight_decay: NonNegativeFloat = 0.15
    """Decoupled weight decay, for muon and adamw. Pretrained models take none."""
    clip: NonNegativeFloat = 1.0
    """The largest gradient norm; 0 for no clipping."""
    label_smoothing: float = Field(default=0.1, ge=0, lt=1)
    """The share of each target's probability that is spread over the vocabulary."""
    dropout: float | None = Field(default=None, ge=0, lt=1)
    """For modules that set none of their own. By default it grows with the passes made over the data."""
    dropout_growth: float | None = Field(default=None, ge=0, lt=1)
    """What that default adds with each doubling of the passes: 0.15, or less for a narrow model."""
    grow_vocabulary: bool = True
    """Let a module that starts `from` another gain the words or characters that the new data needs."""
    average: PositiveInt | None = None
    """Validate and save a moving average of the weights over about this many steps."""
    validate_every: PositiveInt | None = None
    """Steps between validations. By default about an epoch; more if the dev set is large beside it."""
    patience: PositiveInt | None = None
    """Stop after this many validations in a row without a new best."""
    save_every: PositiveInt | None = None
    """Steps between checkpoints. By default one a minute, and one at each validation."""
    device: str = "auto"
    """cpu, cuda, cuda:1 or mps. auto takes the first of CUDA, MPS and CPU that is there."""
    precision: Precision = "auto"
    """auto is bf16 where the hardware has it, else fp32."""


class Config(Options):
    """A whole experiment. `condgen.load_config` makes one from the shorter forms that YAML allows."""

    seed: int = Field(default=1, ge=0, lt=2**32)
    plugins: list[str] = []
    encoders: dict[Name, Module] = {}
    decoders: dict[Name, Module]
    tasks: dict[Name, TaskConfig] = Field(min_length=1)
    train: TrainOptions = TrainOptions()
    search: SearchOptions = SearchOptions()

    def modules(self) -> Iterator[tuple[Kind, str, Module]]:
        """The kind, name and component of every encoder and decoder."""
        yield from (("encoder", name, choice) for name, choice in self.encoders.items())
        yield from (("decoder", name, choice) for name, choice in self.decoders.items())

    def start_names(self, decoder: str) -> list[str]:
        """What a decoder has a START for: each task that it serves, and then any back-translated data of those."""
        tasks = {name: task for name, task in self.tasks.items() if task.decoder == decoder}
        tagged = [name for name, task in tasks.items() if any(part.sources_from for part in task.data.parts)]
        return [*tasks, *(name + BACK_TRANSLATED for name in tagged)]

    @model_validator(mode="after")
    def _tasks_name_modules(self) -> Self:
        for name, task in self.tasks.items():
            if task.decoder not in self.decoders or not set(task.encoders.values()) <= self.encoders.keys():
                raise ValueError(f"the task '{name}' names a module that is not declared")
        if not any(task.selects for task in self.tasks.values()):
            raise ValueError("at least one task must have 'selects: true'")
        return self
