"""Runs a model that was exported to ONNX. It featurizes as training did, and ONNX Runtime runs the whole search."""

import math
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from condgen.config.calibration import Setup
from condgen.config.facts import DataFacts
from condgen.config.schema import Config
from condgen.config.search import SearchOptions
from condgen.config.stored import override_stored
from condgen.data.batching import in_chunks, usable_cores
from condgen.data.codec import Codec, Item, Source
from condgen.data.examples import Example
from condgen.data.featurizers import make_featurizer
from condgen.errors import CondgenError, at
from condgen.extras import import_extra
from condgen.folder import GRAPH, ExportManifest, ModelFolder, damaged
from condgen.inference.backend import Backend, Search, Settings
from condgen.inference.results import Generation
from condgen.interfaces.featurizer import Arrays, Featurizer, padded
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
FOLLOWED = frozenset({*GRAPH_SETTINGS, "max_length", "max_length_ratio", "batch_size", "precision"})
_BATCH_POSITIONS = 16_000  # of the sources, times the beam
_CHUNK = 512  # inputs that are featurized while those before them are searched
_Running = tuple[list[int], Future[list[list[Generation]]]]  # a batch's places among the inputs, and its outputs


class OnnxBackend(Backend):
    lacks = "is not offered by an exported model. Use the model that it was exported from."
    follows = FOLLOWED

    def __init__(self, folder: Path, manifest: ExportManifest) -> None:
        opened = ModelFolder(folder)
        self.folder, self.manifest = folder, manifest
        self._codec, self.session = _load_codec(opened, manifest), _load_graph(opened, manifest)
        inputs = *self.session.get_inputs(), *self.session.get_overridable_initializers()  # the settings, in format 1
        self.input_names = [input.name for input in inputs]

    def __reduce__(self) -> tuple[Any, ...]:
        return OnnxBackend, (self.folder, self.manifest)  # a session does not pickle, so it is opened again

    @property
    def config(self) -> Config:
        return self.manifest.config

    def codec(self, task: str) -> Codec:
        return self._codec

    def describe(self) -> str:
        return f"exported to ONNX in {self.manifest.precision}"

    def searcher(self, settings: Settings) -> Search:
        options = settings.options
        if options.precision not in ("auto", self.manifest.precision):
            raise CondgenError(f"This model was exported in {self.manifest.precision}, and runs in no other precision.")
        return _Search(self, self._codec, options, settings.facts)


@dataclass
class _Search:
    """A `Search` under one call's settings. Each core takes whole batches, of inputs of like length."""

    backend: OnnxBackend
    codec: Codec
    options: SearchOptions
    facts: DataFacts

    def __call__(self, examples: Sequence[Example], positions: Sequence[int]) -> list[list[Generation]]:
        if len(examples) == 1:  # another thread would double the wait
            items = self.codec.encode(examples)
            return self._search(items, [self._limit(examples[0], items[0])])
        outputs: list[list[Generation]] = [[]] * len(examples)
        pool = ThreadPoolExecutor(usable_cores())
        running: list[_Running] = []
        try:
            for chunk in in_chunks(range(len(examples)), _CHUNK):
                items = self.codec.encode([examples[index] for index in chunk])
                limits = [self._limit(examples[index], item) for index, item in zip(chunk, items, strict=True)]
                earlier, running = running, []
                for rows in self._batches(items):
                    search = pool.submit(self._search, [items[row] for row in rows], [limits[row] for row in rows])
                    running.append(([chunk[row] for row in rows], search))
                _collect(earlier, outputs)
            _collect(running, outputs)
        finally:
            pool.shutdown(cancel_futures=True)
        return outputs

    def setup(self) -> Setup:
        manifest = self.backend.manifest
        return Setup(weights=manifest.files[GRAPH], precision=manifest.precision, settings={})

    def _limit(self, example: Example, item: Item) -> int:
        with at(example.place):
            return self.codec.output_limit(item, self.options, self.facts)

    def _batches(self, items: Sequence[Item]) -> list[list[int]]:
        """From the longest input down. A batch also ends where its padding would pass a third."""
        options, lengths = self.options, [self.codec.lengths(item)[0] for item in items]
        order, batches = sorted(range(len(items)), key=lambda index: -lengths[index]), []
        while order:
            longest = max(lengths[order[0]], 1)
            rows = min(
                options.batch_size, -(-len(items) // usable_cores()), _BATCH_POSITIONS // options.beam // longest
            )
            batches.append([index for index in order[: max(rows, 1)] if 3 * lengths[index] >= 2 * lengths[order[0]]])
            order = order[len(batches[-1]) :]
        return batches

    def _search(self, items: list[Item], limits: list[int]) -> list[list[Generation]]:
        given = graph_inputs(self.codec, items) | graph_settings(self.options, limits, runners_up=1)
        feed = {name: given[name] for name in self.backend.input_names}
        try:
            found = self.backend.session.run(None, feed)
        except Exception as error:  # its errors have no common base
            raise CondgenError(f"The graph failed on these inputs: {error!s:.400} Try shorter ones.") from None
        return list(map(self._outputs, items, *(array.tolist() for array in found)))

    def _outputs(
        self, item: Item, tokens: list[list[int]], scores: list[float], log_probs: list[float]
    ) -> list[Generation]:
        best: list[Generation] = []
        for row, score, log_prob in zip(tokens[: self.options.n_best], scores, log_probs, strict=False):
            if ids := tuple(row[: len(row) - row.count(-1)]):
                finished = ids[-1] == self.codec.tokenizer.stop
                ids = ids[:-1] if finished else ids
                text = self.codec.decode(item, ids)
                gap = score - (scores[0] if best else max(scores[1:], default=-math.inf))
                lead = gap * (len(ids) + 1) ** self.options.length_penalty if math.isfinite(gap) else None
                best.append(Generation(text, tokens=ids, log_prob=log_prob, score=score, finished=finished, lead=lead))
        return best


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
    if codec.tokenizer.grammar is not None:
        named |= {f"spans.{name}": array for name, array in padded(list(map(codec.spans, items)))[0].items()}
    return named


def graph_settings(options: SearchOptions, limits: Sequence[int], runners_up: int = 0) -> Arrays:
    values = dict(options) | ({"margin": np.inf} if options.margin is None else {})
    scalars = {name: np.array(values[name], dtype) for name, dtype in GRAPH_SETTINGS.items()}
    return scalars | {"max_length": np.array(limits, np.int64), "runners_up": np.array(runners_up, np.int64)}


def open_backend(
    folder: ModelFolder, device: str, overrides: Mapping[str, Any]
) -> tuple[Backend, Mapping[str, DataFacts]]:
    """The graph in an exported folder, and the facts of its task."""
    if device not in ("auto", "cpu"):
        raise CondgenError(f"An exported model runs on the CPU, not on '{device}'. Leave the device out.")
    manifest = folder.read_export_manifest()
    manifest = manifest.model_copy(update={"config": override_stored(manifest.config, overrides)})
    return OnnxBackend(folder.path.absolute(), manifest), dict.fromkeys(manifest.config.tasks, manifest.data)


def _load_codec(folder: ModelFolder, manifest: ExportManifest) -> Codec:
    featurizers = _load_featurizers(folder, manifest)
    (task,), positions = manifest.config.tasks.values(), manifest.target_positions
    return Codec(
        {source: Source(featurizers[f"encoder.{name}"]) for source, name in task.encoders.items()},
        featurizers[f"decoder.{task.decoder}"].tokenizer,
        manifest.start,
        manifest.start,
        manifest.vocabulary_size,
        manifest.copies,
        lambda length: None if positions is None else positions[0] - positions[1] * max(length - 1, 0),
    )


def _load_graph(folder: ModelFolder, manifest: ExportManifest) -> Any:
    graph = folder.read_file(manifest, GRAPH)
    try:
        return open_session(graph)
    except CondgenError:
        raise
    except Exception as error:  # its errors have no common base
        raise damaged(folder.path / GRAPH, f"{error!s:.300}") from None


def open_session(graph: bytes) -> Any:
    """From bytes, so that the graph can name no file. A search's operations are too small to share between cores."""
    runtime = import_extra("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    slower = ["MatMulScaleFusion"]  # it takes attention off the kernel for a single query
    return runtime.InferenceSession(graph, options, ["CPUExecutionProvider"], disabled_optimizers=slower)


def _load_featurizers(folder: ModelFolder, manifest: ExportManifest) -> dict[str, Featurizer]:
    featurizers = {}
    for kind, name, module in manifest.config.modules():
        part = f"{kind}.{name}"
        with at(folder.path):
            if choice := manifest.featurizers[part]:
                registry.require("featurizer", choice.type, manifest.origins[part])
                component, options = choice.load("featurizer")
                featurizers[part] = component(options)
            else:
                registry.require(kind, module.type, manifest.origins[part])
                featurizers[part] = make_featurizer(kind, module)
        folder.load_featurizer(manifest, part, featurizers[part])
    return featurizers


def _collect(searches: Iterable[_Running], outputs: list[list[Generation]]) -> None:
    for indices, search in searches:
        for index, output in zip(indices, search.result(), strict=True):
            outputs[index] = output
