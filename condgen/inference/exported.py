"""A model that was exported to ONNX. It featurizes as training did, and ONNX Runtime runs the whole search."""

import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from condgen.config.manifest import (
    EXPORT_MANIFEST,
    GRAPH,
    ExportManifest,
    damaged,
    load_featurizer,
    read_export_manifest,
    read_listed,
)
from condgen.config.schema import Config
from condgen.config.search import SearchOptions
from condgen.config.stored import override_stored
from condgen.data.batching import in_chunks
from condgen.data.codec import Codec, Item, Source
from condgen.data.examples import Example
from condgen.data.featurizers import make_featurizer
from condgen.errors import CondgenError, at
from condgen.extras import import_extra
from condgen.inference.base import BaseModel
from condgen.inference.results import EMPTY, IMPOSSIBLE, Generation
from condgen.interfaces.featurizer import Arrays, Featurizer, padded
from condgen.interfaces.metric import Sample
from condgen.registry import registry

# The settings that are inputs of the graph, with their types; and those that are applied outside it.
GRAPH_SETTINGS = {
    "beam": np.int64,
    "n_best": np.int64,
    "margin": np.float32,
    "length_penalty": np.float32,
    "min_length": np.int64,
    "no_repeat_ngram": np.int64,
}
_OTHER_SETTINGS = ("max_length", "max_length_ratio", "batch_size")
_BATCH_POSITIONS = 16_000  # of the sources, times the beam
_NOT_OFFERED = "{} is not offered by an exported model. Use the model that it was exported from."
_PART = 512  # inputs that are featurized while those before them are searched
_Search = tuple[list[int], Future[list[Generation]]]  # a batch's places among the inputs, and its outputs


class _Lacking(CondgenError, AttributeError):
    """So that `hasattr` can tell what a model offers."""


@dataclass
class ExportedTask:
    name: str
    codec: Codec


class ExportedModel(BaseModel[ExportedTask]):
    def __init__(self, folder: Path, manifest: ExportManifest, codec: Codec, session: Any) -> None:
        (name,) = manifest.config.tasks
        super().__init__({name: manifest.data})
        self.folder, self.manifest, self.session = folder, manifest, session
        self._task = ExportedTask(name, codec)

    @property
    def config(self) -> Config:
        return self.manifest.config

    @property
    def _tasks(self) -> Mapping[str, ExportedTask]:
        return {self._task.name: self._task}

    def __repr__(self) -> str:
        return f"<condgen model, exported to ONNX in {self.manifest.precision}: task {self._task.name}>"

    def examples(self, split: str, *, task: str | None = None) -> list[Example]:
        try:
            return super().examples(split, task=task)
        except CondgenError as error:
            raise CondgenError(f"An exported model keeps no paths to its data, so name the files. ({error})") from None

    def __getattr__(self, name: str) -> Any:
        if name in ("score", "log_probs", "explain", "save", "network"):
            raise _Lacking(_NOT_OFFERED.format(f"'{name}'"))
        raise AttributeError(name)

    def _generator(self, name: str | None, /, **changes: Any) -> "GraphSearch":
        codec = self.task(name).codec
        if changes.pop("rule", None) is not None:
            _refuse("A rule")
        for key in ("prefix", "require"):  # these may have an entry for each input
            if changes.get(key):
                _refuse(f"The setting '{key}'")
        options = self.config.search.changed(changes)
        if options.precision not in ("auto", self.manifest.precision):
            raise CondgenError(f"This model was exported in {self.manifest.precision}, and runs in no other precision.")
        if options.method == "exact":
            _refuse("Exact search, which also counts search errors,")
        for key in settings_outside_the_graph(options):
            _refuse(f"The setting '{key}'")
        return GraphSearch(self.session, codec, options, self.manifest.data.max_length)


@dataclass
class GraphSearch:
    """Generates under one set of search settings. Each core takes whole batches, of inputs of like length."""

    session: Any
    codec: Codec
    options: SearchOptions
    usual_limit: int

    def generate(self, examples: Sequence[Example], *, last: bool = True) -> list[Generation]:
        if len(examples) == 1 and not self.codec.is_blank(examples[0]):  # another thread would double the wait
            items = self.codec.encode(examples)
            return self._search(items, [self._limit(examples[0], items[0])])
        outputs = [EMPTY] * len(examples)
        filled = (index for index, example in enumerate(examples) if not self.codec.is_blank(example))
        pool = ThreadPoolExecutor(_threads())
        searches: list[_Search] = []
        try:
            for part in in_chunks(filled, _PART):
                items = self.codec.encode([examples[index] for index in part])
                limits = [self._limit(examples[index], item) for index, item in zip(part, items, strict=True)]
                earlier, searches = searches, []
                for rows in self._batches(items):
                    search = pool.submit(self._search, [items[row] for row in rows], [limits[row] for row in rows])
                    searches.append(([part[row] for row in rows], search))
                _collect(earlier, outputs)
            _collect(searches, outputs)
        finally:
            pool.shutdown(cancel_futures=True)
        return outputs

    def with_reference_scores(self, examples: Sequence[Example], samples: list[Sample]) -> list[Sample]:
        _refuse("A metric that scores references, such as perplexity,")

    def _limit(self, example: Example, item: Item) -> int:
        with at(example.place):
            return self.codec.output_limit(item, self.options, self.usual_limit)

    def _batches(self, items: Sequence[Item]) -> list[list[int]]:
        """From the longest input down. A batch also ends where its padding would pass a third."""
        options, lengths = self.options, [self.codec.lengths(item)[0] for item in items]
        order, batches = sorted(range(len(items)), key=lambda index: -lengths[index]), []
        while order:
            longest = max(lengths[order[0]], 1)
            rows = min(options.batch_size, -(-len(items) // _threads()), _BATCH_POSITIONS // options.beam // longest)
            batches.append([index for index in order[: max(rows, 1)] if 3 * lengths[index] >= 2 * lengths[order[0]]])
            order = order[len(batches[-1]) :]
        return batches

    def _search(self, items: list[Item], limits: list[int]) -> list[Generation]:
        given = graph_inputs(self.codec, items)
        feed = {each.name: given[each.name] for each in self.session.get_inputs()}
        try:
            found = self.session.run(None, feed | graph_settings(self.options, limits))
        except Exception as error:  # its errors have no common base
            raise CondgenError(f"The graph failed on these inputs: {error!s:.400} Try shorter ones.") from None
        return list(map(self._outputs, items, *(array.tolist() for array in found)))

    def _outputs(self, item: Item, tokens: list[list[int]], scores: list[float], log_probs: list[float]) -> Generation:
        best = []
        for row, score, log_prob in zip(tokens, scores, log_probs, strict=True):
            if ids := tuple(row[: len(row) - row.count(-1)]):
                finished = ids[-1] == self.codec.tokenizer.stop
                ids = ids[:-1] if finished else ids
                text = self.codec.decode(item, ids)
                best.append(Generation(text, tokens=ids, log_prob=log_prob, score=score, finished=finished))
        best = best or [IMPOSSIBLE]
        return replace(best[0], n_best=tuple(best)) if self.options.n_best > 1 else best[0]


def graph_inputs(codec: Codec, items: Sequence[Item]) -> Arrays:
    """A batch's padded arrays and masks, by the names that the graph knows them by."""
    named: Arrays = {}
    for index, source in enumerate(name or "source" for name in codec.sources):
        arrays, masks = padded([item.sources[index] for item in items])
        named |= {f"{source}.{name}": array for name, array in arrays.items()}
        named |= {f"{source}.{name}.mask": mask for name, mask in masks.items()}
        if codec.copies:
            slots, _ = padded([item.slots[index] for item in items])
            named |= {f"{source}.copy.{name}": array for name, array in slots.items()}
    return named


def graph_settings(options: SearchOptions, limits: Sequence[int]) -> Arrays:
    values = dict(options) | ({"margin": np.inf} if options.margin is None else {})
    scalars = {name: np.array(values[name], dtype) for name, dtype in GRAPH_SETTINGS.items()}
    return scalars | {"max_length": np.array(limits, np.int64)}


def settings_outside_the_graph(options: SearchOptions) -> list[str]:
    """The names of those that are set, and that an exported model cannot follow."""
    known, defaults = {*GRAPH_SETTINGS, *_OTHER_SETTINGS, "precision"}, SearchOptions.model_fields
    return [name for name, value in options if name not in known and value != defaults[name].default]


def load_exported(
    folder: Path, plugins: Iterable[str | os.PathLike[str]], device: str, overrides: Mapping[str, Any]
) -> ExportedModel:
    if device not in ("auto", "cpu"):
        raise CondgenError(f"An exported model runs on the CPU, not on '{device}'. Leave the device out.")
    manifest = read_export_manifest(folder)
    registry.load_plugins(plugins)
    manifest = manifest.model_copy(update={"config": override_stored(manifest.config, overrides)})
    featurizers = _load_featurizers(folder, manifest)
    (task,), positions = manifest.config.tasks.values(), manifest.target_positions
    codec = Codec(
        {source: Source(featurizers[f"encoder.{name}"]) for source, name in task.encoders.items()},
        featurizers[f"decoder.{task.decoder}"].tokenizer,
        manifest.start,
        manifest.start,
        manifest.vocabulary_size,
        manifest.copies,
        lambda length: None if positions is None else positions[0] - positions[1] * max(length - 1, 0),
    )
    graph = read_listed(folder, manifest.files, GRAPH)
    try:
        session = open_session(graph)
    except CondgenError:
        raise
    except Exception as error:  # its errors have no common base
        raise damaged(folder / GRAPH, f"{error!s:.300}") from None
    return ExportedModel(folder.absolute(), manifest, codec, session)


def open_session(graph: bytes) -> Any:
    """From bytes, so that the graph can name no file. A search's operations are too small to share between cores."""
    runtime = import_extra("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    slower = ["MatMulScaleFusion"]  # it takes attention off the kernel for a single query
    return runtime.InferenceSession(graph, options, ["CPUExecutionProvider"], disabled_optimizers=slower)


def _load_featurizers(folder: Path, manifest: ExportManifest) -> dict[str, Featurizer]:
    featurizers = {}
    for kind, name, module in manifest.config.modules():
        part = f"{kind}.{name}"
        with at(folder):
            if choice := manifest.featurizers[part]:
                registry.require("featurizer", choice.type, manifest.origins[part])
                component, options = choice.load("featurizer")
                featurizers[part] = component(options)
            else:
                registry.require(kind, module.type, manifest.origins[part])
                featurizers[part] = make_featurizer(kind, module)
        load_featurizer(folder / EXPORT_MANIFEST, manifest.files, part, featurizers[part])
    return featurizers


def _collect(searches: Iterable[_Search], outputs: list[Generation]) -> None:
    for indices, search in searches:
        for index, output in zip(indices, search.result(), strict=True):
            outputs[index] = output


def _threads() -> int:
    """As many as torch would use."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return (int(asked) if asked.isdecimal() else 0) or cores or 1


def _refuse(what: str) -> NoReturn:
    raise CondgenError(_NOT_OFFERED.format(what))
