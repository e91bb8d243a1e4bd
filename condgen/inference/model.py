"""A trained model, as users hold it."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from condgen.atomic import write_atomically
from condgen.config.manifest import DataFacts
from condgen.config.schema import Config
from condgen.config.search import SETTINGS_OF, folder_and_task
from condgen.config.stored import override_stored
from condgen.data.corpus import readable
from condgen.data.examples import Example, as_rows, as_text
from condgen.data.readers.inputs import read_files, read_inputs
from condgen.data.splits import Splits
from condgen.errors import CondgenError, at, suggest
from condgen.evaluation.scores import MetricSpec, as_references, make_metrics
from condgen.inference.batched import eval_mode
from condgen.inference.constraints import ConstraintBuilder
from condgen.inference.ensemble import Ensemble
from condgen.inference.evaluate import evaluate
from condgen.inference.generate import Generator
from condgen.inference.reranking import MinimumBayesRisk, NoisyChannel, Reranker
from condgen.inference.results import Evaluation, Generation
from condgen.inference.score import score, token_details
from condgen.model.device import choose_device, isolated, out_of_memory
from condgen.model.folder import ModelFolder, tensor_file
from condgen.model.network import Network, make_featurizers
from condgen.model.shortlist import Shortlisted
from condgen.model.task import Task
from condgen.registry import registry
from condgen.search.rules import ScoreRule

logger = logging.getLogger("condgen")
# What turns any search into an exact one under the same constraints. None restores a default.
_AS_EXACT: dict[str, Any] = {"method": "exact"} | dict.fromkeys(
    ["n_best", "length_penalty", "mbr", "reverse", "reverse_weight", "candidates", *sum(SETTINGS_OF.values(), ())]
)


class Model:
    """A trained model, from `condgen.train` or `condgen.load`. Name the `task` in each call if it has several.

    Attributes:
        folder: Where it was loaded from or trained into, if anywhere.
    """

    folder: Path | None

    def __init__(self, network: Network, facts: Mapping[str, DataFacts], folder: Path | None = None) -> None:
        self.network, self.facts = network, facts
        self.folder = folder
        self._opened: dict[Path, tuple[int, Model]] = {}  # other models that searches named, with their mtime
        self._warned: set[str] = set()

    @property
    def config(self) -> Config:
        """The resolved configuration that it was trained with."""
        return self.network.config

    def __repr__(self) -> str:
        parameters = sum(parameter.numel() for parameter in self.network.parameters())
        return f"<condgen.Model: tasks {', '.join(self.network.tasks)}; {parameters:,} parameters>"

    def task(self, name: str | None = None) -> Task:
        """The named task, or the only one."""
        tasks = self.network.tasks
        if name is None and len(tasks) > 1:
            raise CondgenError(f"This model has several tasks. Choose one (--task): {', '.join(tasks)}.")
        if name is not None and name not in tasks:
            raise CondgenError(f"This model has no task '{name}'. {suggest(name, tasks)}")
        return tasks[name or next(iter(tasks))]

    def generate(self, inputs: Iterable[Any], *, task: str | None = None, **search: Any) -> list[Generation]:
        """One output for each input, in order. Further arguments are keys of `search:`, such as `beam=5`.

        `prefix` may also be a list with a text for each input, and `require` a list of phrases for each.
        `rule(scores, hypotheses)` returns other scores [B, K, V] for the next tokens; see `Hypotheses`.
        """
        return self._generator(task, **search).generate(_examples(inputs))

    def stream(
        self, chunks: Iterable[Iterable[Any]], *, task: str | None = None, **search: Any
    ) -> Iterator[list[Generation]]:
        """As `generate` on all the chunks' inputs, but it yields each chunk's outputs before it reads the next."""
        generator = self._generator(task, **search)
        for chunk in chunks:
            yield generator.generate(_examples(chunk), last=False)
        generator.constraints.finish()

    def explain(self, input: Any, output: Generation, *, task: str | None = None) -> Generation:
        """`output` with its `details`, as this model alone sees it."""
        chosen = self.task(task)
        items = chosen.codec.encode(_examples([input]))
        chosen.codec.with_target(items[0], output.tokens)  # refuses another model's tokens
        with eval_mode(chosen):
            (details,) = token_details(chosen, chosen, chosen.collate(items), items, [[output.tokens]])
        return replace(output, details=details)

    def token_ids(self, text: str, *, task: str | None = None) -> list[int]:
        """The ids that the decoder would write a text with, without STOP, which is 1 for built-in tokenizers."""
        return self.task(task).codec.tokenizer.encode(as_text(text))

    def score(
        self, sources: Iterable[Any] | None, targets: Iterable[str | Generation], *, task: str | None = None
    ) -> list[float]:
        """log p(target | source) for each pair, STOP included. A plain language model takes None for sources."""
        chosen = self.task(task)
        examples, listed = _paired(chosen, sources, targets)
        return score(chosen, examples, list(map(_text_or_ids, listed)))

    def log_probs(
        self, sources: Iterable[Any] | None, targets: Iterable[str | Generation], *, task: str | None = None
    ) -> Tensor:
        """As `score`, but a tensor [N] that gradients flow through. All pairs go into one batch.

        Dropout applies if the task is in training mode, as it is inside an objective.
        """
        chosen = self.task(task)
        examples, listed = _paired(chosen, sources, targets)
        distinct = {id(example): example for example in examples}
        encoded, items = dict(zip(distinct, chosen.codec.encode(list(distinct.values())), strict=True)), []
        for example, target in zip(examples, map(_text_or_ids, listed), strict=True):
            with at(example.place):
                items.append(chosen.codec.with_target(encoded[id(example)], target))
        return chosen.score(chosen.collate(items)).sum(1) if items else chosen.anchor.new_zeros(0)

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
                for example, given in zip(*_paired(chosen, sources, references), strict=True)
            ]
        return evaluate(generator, examples, built, exact)

    def examples(self, split: str, *, task: str | None = None) -> list[Example]:
        """The sources and references of train, dev or test, read from the files that the model was trained on."""
        chosen = self.task(task)
        splits = Splits(self.config.tasks[chosen.name])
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

    def save(self, out: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Writes the model as it is now to a folder that `condgen.load` opens.

        `overwrite` replaces a model there, which stays until the new one is whole.
        """
        with ModelFolder(out).replacing(overwrite=overwrite) as folder:
            folder.create(self.network, self.facts)
            write_atomically(folder.weights_path, tensor_file(folder.unsaved(self.network.weights())))

    def _generator(self, name: str | None, /, *, rule: ScoreRule | None = None, **changes: Any) -> Generator:
        """Checks a call's search settings, and opens the other models that they name."""
        task, per_input = self.task(name), _pop_per_input(changes)
        options = self.config.search.changed(changes)
        if options.method == "exact" and changes.get("length_penalty"):
            raise CondgenError("Exact search finds the most probable output, so it takes no length_penalty.")
        if "require" in per_input:
            options.changed({"require": ["any"]})  # refuses the settings that no phrase goes with
        if rule is not None and not callable(rule):
            raise CondgenError("rule must be a function of (scores, hypotheses) that returns scores.")
        for message in set(options.ineffective(changes)) - self._warned:
            self._warned.add(message)
            logger.warning(message)

        first = Shortlisted(task, options.shortlist) if options.shortlist else task
        members = [task, *(self._open_task(member, task.name) for member in options.ensemble)]
        fused = None if options.fusion is None else self._open_task(options.fusion, task.name)
        reranker: Reranker | None = MinimumBayesRisk(options) if options.mbr else None
        if options.reverse is not None:
            reranker = NoisyChannel(self._open_task(options.reverse, None), options)
        max_length = self.facts[task.name].longest_target * 5 // 4 + 5
        constraints = ConstraintBuilder(task, options, max_length, **per_input)
        return Generator(Ensemble(first, members, fused, options.fusion_weight), options, constraints, reranker, rule)

    def _open_task(self, other: Any, default: str | None) -> Task:
        if isinstance(other, Task):
            return other
        name = None
        if not isinstance(other, Model):
            path, name = folder_and_task(other)
            other = self._open(path)
        if name is None and len(other.config.tasks) > 1:
            if default not in other.config.tasks:
                raise CondgenError(
                    f"The search names a model with several tasks: {', '.join(other.config.tasks)}. "
                    "Choose one, as in FOLDER:TASK (in Python, also model.task(NAME))."
                )
            name = default
        return other.task(name)

    def _open(self, path: Path) -> "Model":
        weights = ModelFolder(path).weights_path
        written = weights.stat().st_mtime_ns if weights.exists() else 0
        if path not in self._opened or self._opened[path][0] != written:
            self._opened[path] = written, load(path, device=str(next(iter(self.network.tasks.values())).device))
        return self._opened[path][1]


def load(
    path: str | os.PathLike[str],
    *,
    plugins: Iterable[str | os.PathLike[str]] = (),
    device: str = "auto",
    overrides: Mapping[str, Any] | None = None,
) -> Model:
    """Opens a model folder. It never runs code from there: pass any outside `plugins` that the model needs.

    `overrides` sets dotted keys of the stored configuration, as in {"search.beam": 10}.
    """
    folder = ModelFolder(path)
    manifest = folder.read_manifest()
    registry.load_plugins(plugins)
    config = override_stored(manifest.config, overrides or {})
    for kind, name, choice in config.modules():
        with at(path):
            registry.require(kind, choice.type, manifest.origins[f"{kind}.{name}"])
    weights = folder.read_weights()
    featurizers = make_featurizers(config)
    for part, featurizer in featurizers.items():
        folder.load_featurizer(manifest, part, featurizer)
    with isolated(choose_device("cpu")), out_of_memory("The model does not fit. Free some, or use another device."):
        network = Network(config, featurizers)
        with at(folder.weights_path):
            network.load_weights(weights)
        return Model(network.to(choose_device(device)).eval(), manifest.data, folder.path.absolute())


def _pop_per_input(search: dict[str, Any]) -> dict[str, Iterable[Any]]:
    """Takes out a `prefix` or a `require` that has an entry for each input."""
    require = search.get("require")
    is_per_input = {
        "prefix": _is_many(search.get("prefix")),
        "require": isinstance(require, Iterator) or (_is_many(require) and any(map(_is_many, require or ()))),
    }
    return {name: search.pop(name) for name, holds in is_per_input.items() if holds}


def _text_or_ids(target: str | Generation) -> str | tuple[int, ...]:
    return target.tokens if isinstance(target, Generation) else as_text(target)


def _is_many(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str)


def _examples(inputs: Iterable[Any]) -> list[Example]:
    return [
        value if isinstance(value, Example) else Example(value, place=f"input {number}")
        for number, value in enumerate(_listed(inputs, "inputs"), 1)
    ]


def _paired(task: Task, sources: Iterable[Any] | None, targets: Iterable[Any]) -> tuple[list[Example], list[Any]]:
    listed = _listed(targets, "targets")
    if sources is None and task.encoders:
        raise CondgenError("This model has an encoder, so it needs sources.")
    examples = _examples([None] * len(listed) if sources is None else sources)
    if len(examples) != len(listed):
        raise CondgenError(f"There are {len(examples):,} sources but {len(listed):,} targets. They must match.")
    return examples, listed


def _listed(values: Iterable[Any], name: str) -> list[Any]:
    if isinstance(values, str | Mapping | os.PathLike) or not isinstance(values, Iterable):
        raise CondgenError(f"Expected a list of {name}, not a single one. Put it in brackets: [{values!r:.40}].")
    return list(as_rows(values))
