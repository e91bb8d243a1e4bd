"""A model as users hold it, whatever backend runs it. It needs no torch."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from condgen.config.calibration import Calibration, Setup
from condgen.config.facts import DataFacts
from condgen.config.schema import Config
from condgen.config.search import SETTINGS_OF, SearchOptions, folder_and_task
from condgen.data.codec import Codec
from condgen.data.corpus import readable
from condgen.data.examples import Example, as_rows, as_target, as_text
from condgen.data.facts import check_splittable, conform, pieces_of
from condgen.data.overlap import mark_seen
from condgen.data.readers.inputs import read_files, read_inputs
from condgen.data.splits import Splits
from condgen.errors import CondgenError, at, suggest
from condgen.evaluation.scores import MetricSpec, as_references, make_metrics, score_samples
from condgen.folder import GRAPH, ModelFolder
from condgen.inference.backend import Backend, Settings, Target
from condgen.inference.confidence import Judge, setup_of, why_stale
from condgen.inference.endpoint import Endpoint, as_endpoint
from condgen.inference.endpoint_answers import LlmFallback
from condgen.inference.generate import Fallback, Generator, join
from condgen.inference.results import Evaluation, Generation, error_shares, score_parts
from condgen.interfaces.metric import Sample
from condgen.registry import registry

if TYPE_CHECKING:
    from torch import Tensor

    from condgen.model.network import Network
    from condgen.model.task import Task

logger = logging.getLogger("condgen")
# Overrides that select exact search and keep the constraints. None restores a default.
_AS_EXACT: dict[str, Any] = {"method": "exact"} | dict.fromkeys(
    ["n_best", "length_penalty", "mbr", "reverse", "reverse_weight", "candidates", *sum(SETTINGS_OF.values(), ())]
)
_FOR_TEXT = "prefix", "require", "require_fields", "ban", "min_length", "no_repeat_ngram", "shortlist"


def load(
    path: str | os.PathLike[str],
    *,
    plugins: Iterable[str | os.PathLike[str]] = (),
    device: str = "auto",
    overrides: Mapping[str, Any] | None = None,
) -> Model:
    """Opens a model folder. It never runs code from there: pass any outside `plugins` that the model needs.

    `overrides` sets dotted keys of the stored configuration, as in {"search.beam": 10}. A folder that was exported
    to ONNX needs no torch. Its model generates and evaluates, and refuses all else by name.
    """
    folder = ModelFolder(path)
    if folder.is_exported:
        from condgen.inference.onnx_backend import open_backend
    else:
        folder.read_manifest()  # so that a wrong path is named even where torch is not installed
        from condgen.inference.torch_backend import open_backend
    registry.load_plugins(plugins)
    model = Model(*open_backend(folder, device, overrides or {}), folder.path.absolute())
    model.calibrations = folder.read_calibrations()
    return model


class Model:
    """A trained model, from `condgen.train` or `condgen.load`. Name the `task` in each call if it has several.

    Attributes:
        folder: Where it was loaded from or trained into, if anywhere.
        calibrations: By task, what `calibrate` found. Each holds only for the weights and the search that it names.
    """

    folder: Path | None
    calibrations: Mapping[str, Calibration]

    def __init__(self, backend: Backend, facts: Mapping[str, DataFacts], folder: Path | None = None) -> None:
        self.backend, self.facts, self.folder = backend, facts, folder
        self.calibrations = {}
        self._judges: dict[str, Judge] = {}  # by task
        self._warned: set[str] = set()
        self._opened: dict[Path, tuple[int, Model]] = {}  # other models that calls named, with their mtime

    def __repr__(self) -> str:
        return f"<condgen.Model: tasks {', '.join(self.config.tasks)}; {self.backend.describe()}>"

    @property
    def config(self) -> Config:
        """The resolved configuration that it was trained with."""
        return self.backend.config

    @property
    def network(self) -> Network:
        return self.backend.network

    def task(self, name: str | None = None) -> Task:
        """The torch module of the named task, or of the only one."""
        return self.network.tasks[self.task_name(name)]

    def task_name(self, name: str | None = None) -> str:
        """`name`, if the model has such a task; or else the name of the only one."""
        tasks = self.config.tasks
        if name is None and len(tasks) > 1:
            raise CondgenError(f"This model has several tasks. Choose one (--task): {', '.join(tasks)}.")
        if name is not None and name not in tasks:
            raise CondgenError(f"This model has no task '{name}'. {suggest(name, tasks)}")
        return name or next(iter(tasks))

    def codec(self, task: str | None = None) -> Codec:
        return self.backend.codec(self.task_name(task))

    def generate(
        self,
        inputs: Iterable[Any],
        *,
        task: str | None = None,
        sentences: bool | str | None = None,
        fallback: Model | Endpoint | str | os.PathLike[str] | None = None,
        **search: Any,
    ) -> list[Generation]:
        """One output for each input, in order. Further arguments are keys of `search:`, such as `beam=5`.

        A model whose outputs follow its inputs piece by piece splits paragraphs and long recordings, and joins the
        outputs. `sentences=False` never splits; True, or a language such as "de", splits any text into sentences.
        `prefix` may also be a list with a text for each input, and `require` a list of phrases for each.
        `rule(scores, hypotheses)` returns other scores [B, K, V] for the next tokens; see `Hypotheses`.
        `fallback` answers what a calibrated model does not accept: a model or its folder, under its own settings; or an
        LLM's address or `Endpoint`. Where an LLM's answer is of no use, the model's own output stands.
        """
        constraints, generator = self._generator(task, sentences, search, fallback)
        examples = constraints.attach(as_examples(inputs))
        constraints.check_used_up()
        return generator(examples)

    def stream(
        self,
        chunks: Iterable[Iterable[Any]],
        *,
        task: str | None = None,
        sentences: bool | str | None = None,
        fallback: Model | Endpoint | str | os.PathLike[str] | None = None,
        **search: Any,
    ) -> Iterator[list[Generation]]:
        """As `generate` on all the chunks' inputs, but it yields each chunk's outputs before it reads the next."""
        constraints, generator = self._generator(task, sentences, search, fallback)
        for chunk in chunks:
            yield generator(constraints.attach(as_examples(chunk)))
        constraints.check_used_up()

    def evaluate(
        self,
        sources: Iterable[Any] | None = None,
        references: Iterable[str | Sequence[str]] | None = None,
        *,
        split: str | None = None,
        metrics: Iterable[MetricSpec] | None = None,
        task: str | None = None,
        search_errors: bool = False,
        fallback: Model | Endpoint | str | os.PathLike[str] | None = None,
        **search: Any,
    ) -> Evaluation:
        """Generates and scores: on the given pairs, or on a split of the task's data (by default test).

        `sources` may be `Example`s, as from `read`, which bring their own references. `search_errors`
        also runs exact search, and adds the scores search_errors, model_errors and unproved. With a `fallback`,
        as for `generate`, the scores are of the two models' answers together, and `parts` has those of each.
        """
        name = self.task_name(task)
        if search_errors and fallback is not None:
            raise CondgenError("Search errors are those of one model. Count them without a fallback.")
        search = {key: list(value) if isinstance(value, Iterator) else value for key, value in search.items()}
        only_to_prove = search_errors and search.get("method", self.config.search.method) != "exact"
        usual = search | ({"max_nodes": None} if only_to_prove else {})
        for settings in (usual, *[search | _AS_EXACT] * search_errors):  # a wrong one is refused before any work
            self._generator(name, settings.get("sentences"), {k: v for k, v in settings.items() if k != "sentences"})
        built = make_metrics(metrics or self.config.tasks[name].metrics)
        if references is None and sources is None:
            examples = self.examples(split or "test", task=name)
        elif split is not None:
            raise CondgenError("Give sources with their references, or else a split.")
        elif references is None:
            examples = _listed(sources or [], "sources")
            if not all(isinstance(example, Example) for example in examples):
                raise CondgenError("To evaluate on sources, give their references too.")
        else:
            pairs = zip(*self._paired(name, sources, references), strict=True)
            examples = [replace(example, references=as_references(given)) for example, given in pairs]
        samples = [Sample("", example.references or ("",), source=example.source) for example in examples]
        outputs: list[Generation] = []
        if search_errors or not all(metric.needs_model for metric in built.values()):
            outputs = self.generate(examples, task=name, fallback=fallback, **usual)
            samples = [replace(sample, output=output.text) for sample, output in zip(samples, outputs, strict=True)]
        if any(metric.needs_model for metric in built.values()):
            conformed = [conform(example, self.codec(name), self.facts[name]) for example in examples]
            samples = self.backend.score_references(name, conformed, samples)
        scores = score_samples(built, samples, [example.group for example in examples])
        if search_errors:
            scores.update(error_shares(samples, outputs, self.generate(examples, task=name, **search | _AS_EXACT)))
        return Evaluation(scores, samples, generations=tuple(outputs), parts=score_parts(built, samples, outputs))

    def score(
        self, sources: Iterable[Any] | None, targets: Iterable[str | Generation], *, task: str | None = None
    ) -> list[float]:
        """log p(target | source) for each pair, STOP included. A plain language model takes None for sources."""
        name = self.task_name(task)
        groups = [self._scored_pairs(name, *pair) for pair in zip(*self._paired(name, sources, targets), strict=True)]
        pairs = [pair for group in groups for pair in group]
        log_probs = iter(self.backend.score(name, [example for example, _ in pairs], [target for _, target in pairs]))
        return [math.fsum(islice(log_probs, len(group))) for group in groups]

    def log_probs(
        self, sources: Iterable[Any] | None, targets: Iterable[str | Generation], *, task: str | None = None
    ) -> Tensor:
        """As `score`, but a tensor [N] that gradients flow through. All pairs are held at once.

        Dropout applies if the task is in training mode, as it is inside an objective.
        """
        name = self.task_name(task)
        groups = [self._scored_pairs(name, *pair) for pair in zip(*self._paired(name, sources, targets), strict=True)]
        pairs = [pair for group in groups for pair in group]
        log_probs = self.backend.log_probs(name, [example for example, _ in pairs], [target for _, target in pairs])
        owners = log_probs.new_tensor([index for index, group in enumerate(groups) for _ in group]).long()
        return log_probs.new_zeros(len(groups)).index_add(0, owners, log_probs)

    def explain(self, input: Any, output: Generation, *, task: str | None = None, **search: Any) -> Generation:
        """`output` with its `details`. Of the `search` settings, `ensemble` and `fusion` count."""
        if output.answered_by == "fallback":
            raise CondgenError("The fallback wrote this output, so only that model can explain it.")
        settings, pieces = self._settings(task, search), self.pieces(input, output, task=task)
        explained = [
            replace(part, details=self.backend.explain(settings, piece, part.tokens))
            for piece, part in zip(pieces, output.pieces or [output], strict=True)
        ]
        texts = [piece.source if isinstance(piece.source, str) else "" for piece in pieces]
        return replace(output, details=(join(explained, texts) if output.pieces else explained[0]).details)

    def pieces(self, input: Any, output: Generation, *, task: str | None = None) -> list[Example]:
        """The input as the model read it for `output`: one example for each of `output.pieces`, or else one for all."""
        (example,), codec, facts = as_examples([input]), self.codec(task), self.facts[self.task_name(task)]
        for sentences in (None, True) if output.pieces else (False,):
            if len(pieces := list(pieces_of(example, codec, facts, sentences))) == max(len(output.pieces), 1):
                return [conform(piece, codec, facts) for piece in pieces]
        raise CondgenError(
            f"{example.place}: this output was joined from other pieces than the input has. Pass its text."
        )

    def token_ids(self, text: str, *, task: str | None = None) -> list[int]:
        """The ids that the decoder would write a text with, without STOP, which is 1 for built-in tokenizers."""
        return self.codec(task).tokenizer.encode(as_text(text))

    def examples(self, split: str, *, task: str | None = None) -> list[Example]:
        """The sources and references of train, dev or test, read from the files that the model was trained on."""
        name = self.task_name(task)
        splits = Splits(self.config.tasks[name], keep_spaces=self.facts[name].keeps_spaces)
        try:
            examples = splits.examples(split)
        except CondgenError as error:
            if self.folder and ModelFolder(self.folder).is_exported:
                raise CondgenError(f"An exported model keeps no paths to its data. Name the files. ({error})") from None
            raise
        if splits.is_cut(split) and splits.cut_digest != self.facts[name].cut:
            raise CondgenError(
                f"The data that {split} is cut from has changed since training, so the cut would be another. "
                "Restore it, or name a file of examples."
            )
        examples = examples if split == "train" else mark_seen(self.config.tasks[name], examples)
        return list(readable(examples, self.codec(name)) if splits.data.skip_unreadable else examples)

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
        name = self.task_name(task)
        extensions = self.codec(name).extensions
        if path is not None and references is False and extensions and (examples := read_files(Path(path), extensions)):
            return examples
        return read_inputs(self.config.tasks[name], None if path is None else Path(path), files, options)

    def save(self, out: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Writes the model as it is now to a folder that `condgen.load` opens.

        `overwrite` replaces a model there, which stays until the new one is whole.
        """
        self.backend.save(Path(out), self.facts, self.calibrations, overwrite)

    def setup(self, *, task: str | None = None, **search: Any) -> Setup:
        """The weights, precision and settings that such a search would have. A calibration holds for one setup."""
        settings = self._settings(task, search)
        return setup_of(self.backend.searcher(settings), settings.options)

    def fallback_model(self, fallback: Model | str | os.PathLike[str], *, task: str | None = None) -> tuple[Model, str]:
        """The model that `fallback` names, and its task that would answer for this one. It refuses another job's."""
        other, name = self._open_model(fallback, self.task_name(task))
        if not isinstance(other, Model):
            raise CondgenError(
                f"The fallback is {other!r:.40}, which is no model. Give a folder, a Model or an address."
            )
        with at("The fallback"):
            ours, theirs = self.codec(task), other.codec(name)
            if ours.sources.keys() != theirs.sources.keys() or ours.reads_files != theirs.reads_files:
                raise CondgenError("it reads another kind of input than the model. Name one for the same job.")
        return other, other.task_name(name)

    def _generator(
        self, task: str | None, sentences: bool | str | None, search: Mapping[str, Any], fallback: Any = None
    ) -> tuple[_PrefixesAndPhrases, Generator]:
        """Checks a call's arguments. Returns what puts its constraints on the examples, and what generates for them."""
        per_input = {name: search[name] for name in ("prefix", "require") if _is_per_input(name, search.get(name))}
        settings = self._settings(task, {name: value for name, value in search.items() if name not in per_input})
        if self.codec(task).tokenizer.grammar is not None:
            _refuse_beside_a_grammar(per_input)
        if "require" in per_input:
            settings.options.check_phrases_can_be_required()
        self.backend.check(settings)
        if sentences:
            check_splittable(self.codec(task))
        constraints = _PrefixesAndPhrases(self.backend, settings.options, per_input)
        generator = Generator(self.backend.searcher(settings), self.codec(task), settings, sentences)
        if (cause := self._why_no_confidence(generator)) is None:
            generator.judge = self._judge(settings.task)
        if fallback is not None:
            if cause:
                raise CondgenError(
                    f"A fallback needs the model's confidence, and there is none: {cause}. "
                    "Run 'condgen calibrate' on it, with the settings that you generate with."
                )
            if self.calibrations[settings.task].proof.threshold is None:
                self._warn_once("The model's calibration proved no threshold, so the fallback will answer every input.")
            generator.fallback = self._open_fallback(fallback, settings.task)
        return constraints, generator

    def _why_no_confidence(self, generator: Generator) -> str | None:
        settings, sentences = generator.settings, generator.sentences
        if (calibration := self.calibrations.get(settings.task)) is None:
            return "it is not calibrated"
        if settings.rule is not None:
            return "it was calibrated without a rule"
        if sentences or (sentences is False and settings.facts.piecewise):
            return "it was calibrated with its own way of splitting inputs into sentences"
        return why_stale(calibration.setup, setup_of(generator.search, settings.options))

    def _judge(self, task: str) -> Judge:
        if task not in self._judges or self._judges[task].calibration is not self.calibrations[task]:
            self._judges[task] = Judge(self.calibrations[task], self.codec(task))
        return self._judges[task]

    def _open_fallback(self, fallback: Any, task: str) -> Fallback:
        if endpoint := as_endpoint(fallback):
            if endpoint.prompt is None and self.facts[task].system_prompt is None:
                self._warn_once("The model remembers no system prompt, so the LLM gets bare inputs. Give a --prompt.")
            return LlmFallback(endpoint, self.codec(task), self.facts[task])
        other, name = self.fallback_model(fallback, task=task)
        return partial(other.generate, task=name)

    def _settings(self, task: str | None, search: Mapping[str, Any]) -> Settings:
        name, changes = self.task_name(task), dict(search)
        rule = changes.pop("rule", None)
        if self.codec(name).tokenizer.grammar is not None:
            stored = dict(self.config.search)  # these are for the tasks that write text
            _refuse_beside_a_grammar({key: value for key, value in changes.items() if value != stored.get(key)})
            changes |= dict.fromkeys(_FOR_TEXT)
        options = self.config.search.changed(changes)
        if options.method == "exact" and changes.get("length_penalty"):
            raise CondgenError("Exact search finds the most probable output, so it takes no length_penalty.")
        if rule is not None and not callable(rule):
            raise CondgenError("rule must be a function of (scores, hypotheses) that returns scores.")
        for message in options.ineffective(changes):
            self._warn_once(message)
        return Settings(name, self.facts[name], options, rule, self._open_task)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning(message)

    def _open_task(self, other: Any, default: str | None) -> Task:
        """The task that a search names: by a folder, by FOLDER:TASK, as a `Model`, or as itself."""
        other, name = self._open_model(other, default)
        return other.task(name) if isinstance(other, Model) else other

    def _open_model(self, other: Any, default: str | None) -> tuple[Any, str | None]:
        """The model that a call names, with its task's name; which is `default` if it has several and names none."""
        name = None
        if isinstance(other, str | os.PathLike):
            path, name = folder_and_task(other)
            folder = ModelFolder(path)
            weights = path / GRAPH if folder.is_exported else folder.weights_path
            written = weights.stat().st_mtime_ns if weights.exists() else 0
            if path not in self._opened or self._opened[path][0] != written:
                self._opened[path] = written, load(path, device="cpu" if folder.is_exported else self._device())
            other = self._opened[path][1]
        if isinstance(other, Model) and name is None and len(other.config.tasks) > 1:
            if default not in other.config.tasks:
                raise CondgenError(
                    f"The other model has several tasks: {', '.join(other.config.tasks)}. "
                    "Choose one, as in FOLDER:TASK (in Python, also model.task(NAME))."
                )
            name = default
        return other, name

    def _device(self) -> str:
        """Where the other models that a call names are put."""
        return str(next(iter(self.network.tasks.values())).device) if hasattr(self, "network") else "auto"

    def _paired(
        self, task: str, sources: Iterable[Any] | None, targets: Iterable[Any]
    ) -> tuple[list[Example], list[Any]]:
        listed = _listed(targets, "targets")
        if sources is None and self.codec(task).sources:
            raise CondgenError("This model has an encoder, so it needs sources.")
        examples = as_examples([None] * len(listed) if sources is None else sources)
        if len(examples) != len(listed):
            raise CondgenError(f"There are {len(examples):,} sources but {len(listed):,} targets. They must match.")
        return examples, listed

    def _scored_pairs(self, task: str, example: Example, target: str | Generation) -> list[tuple[Example, Target]]:
        """The pair as the backend scores it; or a pair for each piece, if the target was joined from pieces."""
        if isinstance(target, Generation) and target.answered_by == "fallback":  # its tokens are another model's
            target = target.text
        if isinstance(target, Generation) and target.pieces:
            return list(zip(self.pieces(example, target, task=task), (p.tokens for p in target.pieces), strict=True))
        example = conform(example, self.codec(task), self.facts[task])
        if isinstance(target, Generation):
            return [(example, target.tokens)]
        return [(example, as_target(target, strip=not self.facts[task].keeps_spaces))]


class _PrefixesAndPhrases:
    """Puts a call's `prefix` and `require` on its examples. `per_input` has those with an entry for each input."""

    def __init__(self, backend: Backend, options: SearchOptions, per_input: Mapping[str, Iterable[Any]]) -> None:
        self.backend, self.prefix, self.require, self.count = backend, options.prefix, tuple(options.require), 0
        self.per_input = {name: iter(entries) for name, entries in per_input.items()}

    def attach(self, examples: list[Example]) -> list[Example]:
        if self.prefix or self.require or self.per_input:
            examples = self._attached(examples)
        for example in examples:
            self.backend.check_example(example)
        return examples

    def _attached(self, examples: list[Example]) -> list[Example]:
        columns = {name: list(islice(entries, len(examples))) for name, entries in self.per_input.items()}
        for name, column in columns.items():
            if len(column) < len(examples):
                count = self.count + len(column)
                raise CondgenError(f"{name} has only {count:,} entries, and there are more inputs. They must match.")
        self.count += len(examples)
        prefixes = columns.get("prefix") or [self.prefix] * len(examples)
        phrases = [[entry] if isinstance(entry, str) else entry or () for entry in columns.get("require", ())]
        return [
            replace(example, prefix=example.prefix or prefix, require=(*self.require, *example.require, *required))
            for example, prefix, required in zip(examples, prefixes, phrases or [()] * len(examples), strict=True)
        ]

    def check_used_up(self) -> None:
        for name, entries in self.per_input.items():
            if any(entries):
                raise CondgenError(f"{name} has more entries than the {self.count:,} inputs. They must match.")


def _refuse_beside_a_grammar(search: Mapping[str, Any]) -> None:
    if name := next((name for name in _FOR_TEXT if search.get(name)), None):
        raise CondgenError(f"'{name}' is for free text, and this model's outputs keep to a schema. Leave it out.")


def _is_per_input(name: str, value: Any) -> bool:
    """Whether a `prefix` or a `require` has an entry for each input: one is a text, and the other a list of texts."""

    def is_many(value: Any) -> bool:
        return isinstance(value, Iterable) and not isinstance(value, str)

    return is_many(value) and (name == "prefix" or isinstance(value, Iterator) or any(map(is_many, value)))


def as_examples(inputs: Iterable[Any]) -> list[Example]:
    return [
        value if isinstance(value, Example) else Example(value, place=f"input {number}")
        for number, value in enumerate(_listed(inputs, "inputs"), 1)
    ]


def _listed(values: Iterable[Any], name: str) -> list[Any]:
    if isinstance(values, str | Mapping | os.PathLike) or not isinstance(values, Iterable):
        raise CondgenError(f"Expected a list of {name}, not a single one. Put it in brackets: [{values!r:.40}].")
    return list(as_rows(values))
