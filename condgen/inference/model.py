"""A trained model, as users hold it."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from condgen.atomic import write_atomically
from condgen.config.facts import DataFacts
from condgen.config.schema import Config
from condgen.config.search import folder_and_task
from condgen.config.stored import override_stored
from condgen.data.examples import as_text
from condgen.errors import CondgenError, at
from condgen.inference.base import BaseModel, as_examples, paired
from condgen.inference.batched import eval_mode
from condgen.inference.constraints import ConstraintBuilder
from condgen.inference.ensemble import Ensemble
from condgen.inference.generate import Generator
from condgen.inference.reranking import MinimumBayesRisk, NoisyChannel, Reranker
from condgen.inference.results import Generation
from condgen.inference.score import score, token_details
from condgen.model.device import choose_device, isolated, out_of_memory
from condgen.model.folder import ModelFolder, tensor_file
from condgen.model.network import Network, make_featurizers
from condgen.model.shortlist import Shortlisted
from condgen.model.task import Task
from condgen.registry import registry
from condgen.search.rules import ScoreRule

logger = logging.getLogger("condgen")


class Model(BaseModel[Task]):
    """A trained model, from `condgen.train` or `condgen.load`. Name the `task` in each call if it has several.

    Attributes:
        folder: Where it was loaded from or trained into, if anywhere.
    """

    folder: Path | None

    def __init__(self, network: Network, facts: Mapping[str, DataFacts], folder: Path | None = None) -> None:
        super().__init__(facts)
        self.network, self.folder = network, folder
        self._opened: dict[Path, tuple[int, Model]] = {}  # other models that searches named, with their mtime

    @property
    def config(self) -> Config:
        """The resolved configuration that it was trained with."""
        return self.network.config

    @property
    def _tasks(self) -> Mapping[str, Task]:
        return self.network.tasks

    def __repr__(self) -> str:
        parameters = sum(parameter.numel() for parameter in self.network.parameters())
        return f"<condgen.Model: tasks {', '.join(self.network.tasks)}; {parameters:,} parameters>"

    def explain(self, input: Any, output: Generation, *, task: str | None = None) -> Generation:
        """`output` with its `details`, as this model alone sees it."""
        chosen = self.task(task)
        items = chosen.codec.encode(as_examples([input]))
        chosen.codec.with_target(items[0], output.tokens)  # refuses another model's tokens
        with eval_mode(chosen):
            (details,) = token_details(chosen, chosen, chosen.collate(items), items, [[output.tokens]])
        return replace(output, details=details)

    def score(
        self, sources: Iterable[Any] | None, targets: Iterable[str | Generation], *, task: str | None = None
    ) -> list[float]:
        """log p(target | source) for each pair, STOP included. A plain language model takes None for sources."""
        chosen = self.task(task)
        examples, listed = paired(chosen, sources, targets)
        return score(chosen, examples, [self._text_or_ids(chosen, target) for target in listed])

    def log_probs(
        self, sources: Iterable[Any] | None, targets: Iterable[str | Generation], *, task: str | None = None
    ) -> Tensor:
        """As `score`, but a tensor [N] that gradients flow through. All pairs are held at once.

        Dropout applies if the task is in training mode, as it is inside an objective.
        """
        chosen = self.task(task)
        examples, listed = paired(chosen, sources, targets)
        distinct = {id(example): example for example in examples}
        items, row_of = chosen.codec.encode(list(distinct.values())), {key: row for row, key in enumerate(distinct)}
        rows, ids = [row_of[id(example)] for example in examples], []
        for example, row, target in zip(examples, rows, listed, strict=True):
            with at(example.place):
                ids.append(chosen.codec.with_target(items[row], self._text_or_ids(chosen, target)).target)
        return chosen.score_targets(chosen.collate(items), rows, ids) if items else chosen.anchor.new_zeros(0)

    def save(self, out: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Writes the model as it is now to a folder that `condgen.load` opens.

        `overwrite` replaces a model there, which stays until the new one is whole.
        """
        with ModelFolder(out).replacing(overwrite=overwrite) as folder:
            folder.create(self.network, self.facts)
            write_atomically(folder.weights_path, tensor_file(folder.unsaved(self.network.weights())))

    def _text_or_ids(self, task: Task, target: str | Generation) -> str | tuple[int, ...]:
        if isinstance(target, Generation):
            return target.tokens
        return as_text(target, strip=not self.facts[task.name].keeps_spaces)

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
        constraints = ConstraintBuilder(task, options, self.facts[task.name].max_length, **per_input)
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
            self._opened[path] = written, load_trained(path, device=str(next(iter(self.network.tasks.values())).device))
        return self._opened[path][1]


def load_trained(
    path: str | os.PathLike[str],
    *,
    plugins: Iterable[str | os.PathLike[str]] = (),
    device: str = "auto",
    overrides: Mapping[str, Any] | None = None,
) -> Model:
    """Opens a folder that training wrote. The arguments are those of `load`."""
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


def _is_many(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str)
