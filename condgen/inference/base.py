"""What every model offers, trained or exported: generating, evaluating, and reading inputs. It needs no torch."""

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from condgen.config.facts import DataFacts
from condgen.config.schema import Config
from condgen.config.search import SETTINGS_OF
from condgen.data.codec import Codec
from condgen.data.corpus import readable
from condgen.data.examples import Example, as_rows, as_text
from condgen.data.readers.inputs import read_files, read_inputs
from condgen.data.splits import Splits
from condgen.errors import CondgenError, suggest
from condgen.evaluation.scores import MetricSpec, as_references, make_metrics
from condgen.inference.evaluate import Generates, evaluate
from condgen.inference.results import Evaluation, Generation
from condgen.inference.sentences import PARAGRAPH, BySentence, is_paragraph

logger = logging.getLogger("condgen")
# What turns any search into an exact one under the same constraints. None restores a default.
_AS_EXACT: dict[str, Any] = {"method": "exact"} | dict.fromkeys(
    ["n_best", "length_penalty", "mbr", "reverse", "reverse_weight", "candidates", *sum(SETTINGS_OF.values(), ())]
)


class HasCodec(Protocol):
    name: str
    codec: Codec


TaskT = TypeVar("TaskT", bound=HasCodec)


class BaseModel(ABC, Generic[TaskT]):
    def __init__(self, facts: Mapping[str, DataFacts]) -> None:
        self.facts = facts
        self._warned: set[str] = set()

    @property
    @abstractmethod
    def config(self) -> Config:
        """The resolved configuration that it was trained with."""

    @property
    @abstractmethod
    def _tasks(self) -> Mapping[str, TaskT]: ...

    @abstractmethod
    def _generator(self, name: str | None, /, **changes: Any) -> Generates:
        """Checks a call's search settings, and returns what generates under them."""

    def task(self, name: str | None = None) -> TaskT:
        """The named task, or the only one."""
        tasks = self._tasks
        if name is None and len(tasks) > 1:
            raise CondgenError(f"This model has several tasks. Choose one (--task): {', '.join(tasks)}.")
        if name is not None and name not in tasks:
            raise CondgenError(f"This model has no task '{name}'. {suggest(name, tasks)}")
        return tasks[name or next(iter(tasks))]

    def generate(
        self, inputs: Iterable[Any], *, task: str | None = None, sentences: bool | str = False, **search: Any
    ) -> list[Generation]:
        """One output for each input, in order. Further arguments are keys of `search:`, such as `beam=5`.

        `sentences` splits each input into sentences, and joins their outputs. It is True, or a language such as "de".
        `prefix` may also be a list with a text for each input, and `require` a list of phrases for each.
        `rule(scores, hypotheses)` returns other scores [B, K, V] for the next tokens; see `Hypotheses`.
        """
        generator = self._text_generator(task, sentences, search)
        return generator.generate(self._checked(inputs, task, sentences))

    def stream(
        self, chunks: Iterable[Iterable[Any]], *, task: str | None = None, sentences: bool | str = False, **search: Any
    ) -> Iterator[list[Generation]]:
        """As `generate` on all the chunks' inputs, but it yields each chunk's outputs before it reads the next."""
        generator = self._text_generator(task, sentences, search)
        for chunk in chunks:
            yield generator.generate(self._checked(chunk, task, sentences), last=False)
        generator.generate([])

    def _text_generator(self, task: str | None, sentences: bool | str, search: Mapping[str, Any]) -> Generates:
        if not sentences:
            return self._generator(task, **search)
        settings = {**dict(self.config.search), **search}
        for name, default in {"prefix": "", "require": [], "details": False, "n_best": 1}.items():
            if settings[name] not in (default, None):
                raise CondgenError(f"'{name}' is for a whole output, so it cannot go with 'sentences'. Keep one.")
        language = sentences if isinstance(sentences, str) else None
        return BySentence(self._generator(task, **search), self.task(task).codec, language)

    def _checked(self, inputs: Iterable[Any], task: str | None, is_split: bool | str) -> list[Example]:
        """The inputs as examples. The first paragraph that a model for sentences meets gets a warning."""
        examples = as_examples(inputs)
        if self.facts[self.task(task).name].single_sentences and not is_split and PARAGRAPH not in self._warned:
            for example in islice(filter(is_paragraph, examples), 1):
                self._warned.add(PARAGRAPH)
                logger.warning(f"{example.place}: {PARAGRAPH} To do them all, 'generate' takes --sentences.")
        return examples

    def token_ids(self, text: str, *, task: str | None = None) -> list[int]:
        """The ids that the decoder would write a text with, without STOP, which is 1 for built-in tokenizers."""
        return self.task(task).codec.tokenizer.encode(as_text(text))

    def evaluate(
        self,
        sources: Iterable[Any] | None = None,
        references: Iterable[str | Sequence[str]] | None = None,
        *,
        split: str | None = None,
        metrics: Iterable[MetricSpec] | None = None,
        task: str | None = None,
        search_errors: bool = False,
        **search: Any,
    ) -> Evaluation:
        """Generates and scores: on the given pairs, or on a split of the task's data (by default test).

        `sources` may be `Example`s, as from `read`, which bring their own references. `search_errors`
        also runs exact search, and adds the scores search_errors, model_errors and unproved.
        """
        chosen = self.task(task)
        only_to_prove = search_errors and search.get("method", self.config.search.method) != "exact"
        search = {key: list(value) if isinstance(value, Iterator) else value for key, value in search.items()}
        generator = self._generator(task, **search | ({"max_nodes": None} if only_to_prove else {}))
        exact = self._generator(task, **search | _AS_EXACT) if search_errors else None
        built = make_metrics(metrics or self.config.tasks[chosen.name].metrics)
        if references is None and sources is None:
            examples = self.examples(split or "test", task=task)
        elif split is not None:
            raise CondgenError("Give sources with their references, or else a split.")
        elif references is None:
            examples = _listed(sources or [], "sources")
            if not all(isinstance(example, Example) for example in examples):
                raise CondgenError("To evaluate on sources, give their references too.")
        else:
            examples = [
                replace(example, references=as_references(given))
                for example, given in zip(*paired(chosen, sources, references), strict=True)
            ]
        return evaluate(generator, examples, built, exact)

    def examples(self, split: str, *, task: str | None = None) -> list[Example]:
        """The sources and references of train, dev or test, read from the files that the model was trained on."""
        chosen = self.task(task)
        splits = Splits(self.config.tasks[chosen.name], keep_spaces=self.facts[chosen.name].keeps_spaces)
        examples = splits.examples(split)
        if splits.is_cut(split) and splits.cut_digest != self.facts[chosen.name].cut:
            raise CondgenError(
                f"The data that {split} is cut from has changed since training, so the cut would be another. "
                "Restore it, or name a file of examples."
            )
        return list(readable(examples, chosen.codec) if splits.data.skip_unreadable else examples)

    def read(
        self,
        path: str | os.PathLike[str] | None,
        *,
        references: bool | Sequence[str | os.PathLike[str]] = False,
        task: str | None = None,
        **options: Any,
    ) -> Iterable[Example]:
        """The rows of a file of lines or records, to pass to `generate`, `score` or `evaluate`.

        If the model reads files such as pictures, `path` may also be one of them or a folder of them.

        `references` are files with a line for each row; or True if `path` holds them, or False if
        none are wanted. `options` are keys of a split, such as `format` or `source`, where they differ
        from the training data's.
        """
        files = references if isinstance(references, bool) else [Path(file) for file in _listed(references, "files")]
        chosen = self.task(task)
        direct = path is not None and references is False and chosen.codec.extensions
        examples = read_files(Path(path or ""), chosen.codec.extensions) if direct else None
        config = self.config.tasks[chosen.name]
        return examples or read_inputs(config, None if path is None else Path(path), files, options)


def as_examples(inputs: Iterable[Any]) -> list[Example]:
    return [
        value if isinstance(value, Example) else Example(value, place=f"input {number}")
        for number, value in enumerate(_listed(inputs, "inputs"), 1)
    ]


def paired(task: HasCodec, sources: Iterable[Any] | None, targets: Iterable[Any]) -> tuple[list[Example], list[Any]]:
    listed = _listed(targets, "targets")
    if sources is None and task.codec.sources:
        raise CondgenError("This model has an encoder, so it needs sources.")
    examples = as_examples([None] * len(listed) if sources is None else sources)
    if len(examples) != len(listed):
        raise CondgenError(f"There are {len(examples):,} sources but {len(listed):,} targets. They must match.")
    return examples, listed


def _listed(values: Iterable[Any], name: str) -> list[Any]:
    if isinstance(values, str | Mapping | os.PathLike) or not isinstance(values, Iterable):
        raise CondgenError(f"Expected a list of {name}, not a single one. Put it in brackets: [{values!r:.40}].")
    return list(as_rows(values))
