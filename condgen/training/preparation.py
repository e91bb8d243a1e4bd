"""From a configuration to a model that is ready for its next update, and its featurized data."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from condgen.config.manifest import DataFacts
from condgen.config.schema import Config
from condgen.data.corpus import Corpus, Progress, prepare_corpus
from condgen.data.fitting import TrainingValues
from condgen.data.sources import Source
from condgen.data.splits import Splits
from condgen.errors import CondgenError, at
from condgen.inference.model import Model
from condgen.interfaces.decoder import Decoder, Targets
from condgen.interfaces.encoder import Encoder
from condgen.interfaces.featurizer import Featurizer
from condgen.interfaces.language_model import map_tensors
from condgen.model.device import choose_device
from condgen.model.folder import ModelFolder
from condgen.model.network import Network, make_featurizers
from condgen.training.checkpoint import read_checkpoint
from condgen.training.transfer import take_featurizer, take_weights
from condgen.training.trial import try_out
from condgen.training.vectors import start_embeddings

Prepared = tuple[Model, dict[str, Corpus]]


def prepare_run(
    config: Config, scratch: Path | None, *, saved: ModelFolder | None = None, progress: Progress = lambda _: None
) -> Prepared:
    """Starts afresh, or with the featurizers and the checkpoint's weights of the `saved` run."""
    splits = {name: Splits(task) for name, task in config.tasks.items()}
    network = _build(config, splits, saved)
    if saved is None:
        _start_weights(network)
    else:
        with at(saved.checkpoint_path):
            network.load_weights(read_checkpoint(saved.checkpoint_path)[1].get("weights", {}))
    model, corpora = _featurize(network, splits, scratch, progress)
    for name, module in config.decoders.items():
        if isinstance(part := network.parts[f"decoder.{name}"], Decoder) and not (saved or module.origin):
            part.fit(_Targets(network, corpora, part))
    for name, task in network.tasks.items():
        if task.lexicon and saved is None:
            task.lexicon.fit(_token_pairs(corpora[name]))
    if saved is None:
        try_out(model, corpora)
    return model, corpora


def _token_pairs(corpus: Corpus) -> Iterator[tuple[Any, Sequence[int]]]:
    for index in np.random.default_rng(0).permutation(len(corpus.items)):
        item = corpus.items[index]
        if not item.sources or "tokens" not in item.sources[0]:
            raise CondgenError("lexicon needs a source whose featurizer gives an array called 'tokens'.")
        yield item.sources[0]["tokens"], item.target


def rehearse(config: Config) -> Prepared:
    """Reads all the data as `prepare_run` would, but downloads nothing and runs no frozen stage."""
    splits = {name: Splits(task) for name, task in config.tasks.items()}
    network = _build(config, splits, None)
    _start_weights(network, download=False)
    for task in network.tasks.values():
        task.codec = replace(task.codec, sources={name: Source(s.featurizer) for name, s in task.codec.sources.items()})
    prepared = _featurize(network, splits, None, lambda _: None)
    try_out(*prepared)
    return prepared


def own_random_state() -> AbstractContextManager[None]:
    """Inside, torch may be seeded without the caller's random numbers changing."""
    return torch.random.fork_rng(devices=[torch.cuda.current_device()] if torch.cuda.is_available() else [])


def _build(config: Config, splits: Mapping[str, Splits], saved: ModelFolder | None) -> Network:
    device = choose_device(config.train.device)
    featurizers = make_featurizers(config)
    if saved is None:
        _fit(featurizers, config, splits)
    else:
        manifest = saved.read_manifest()
        for part, featurizer in featurizers.items():
            saved.load_featurizer(manifest, part, featurizer)
    torch.manual_seed(config.seed)
    return Network(config, featurizers).to(device)


def _start_weights(network: Network, download: bool = True) -> None:
    for kind, name, module in network.config.modules():
        part = network.parts[f"{kind}.{name}"]
        if isinstance(part, Encoder) and download and not module.origin:
            part.initialize()
        if module.vectors:
            with at(f"The {kind} '{name}'"):
                start_embeddings(part, network.featurizers[f"{kind}.{name}"], module.vectors)
    take_weights(network)


def _fit(featurizers: Mapping[str, Featurizer], config: Config, splits: Mapping[str, Splits]) -> None:
    values = {part: TrainingValues(featurizer) for part, featurizer in featurizers.items()}
    for name, task in config.tasks.items():
        values[f"decoder.{task.decoder}"].uses.append((splits[name], None))
        for source, encoder in task.encoders.items():
            values[f"encoder.{encoder}"].uses.append((splits[name], source))
    for kind, name, module in config.modules():
        if module.origin:
            take_featurizer(kind, module, featurizers[f"{kind}.{name}"])
        else:
            values[f"{kind}.{name}"].fit()


def _featurize(network: Network, splits: Mapping[str, Splits], scratch: Path | None, progress: Progress) -> Prepared:
    corpora = {}
    for name, task in network.tasks.items():
        with at(f"Task {name}" if len(splits) > 1 else ""):
            corpora[name] = prepare_corpus(splits[name], task.codec, scratch, network.config.seed, progress)
    facts = {
        name: DataFacts(longest_target=int(corpus.lengths[:, 1].max()), cut=splits[name].cut_digest)
        for name, corpus in corpora.items()
    }
    return Model(network, facts), corpora


class _Targets:
    """The targets of every task that a decoder serves, in shuffled batches."""

    def __init__(self, network: Network, corpora: Mapping[str, Corpus], decoder: Decoder) -> None:
        self.tasks = [task for task in network.tasks.values() if task.decoder is decoder]
        self.corpora = corpora

    def __iter__(self) -> Iterator[Targets]:
        rng = np.random.default_rng(0)
        batches = [
            (task, chunk)
            for task in self.tasks
            for order in [rng.permutation(len(self.corpora[task.name].items))]
            for chunk in np.split(order, range(256, len(order), 256))
        ]
        for index in rng.permutation(len(batches)):
            task, chunk = batches[index]
            targets = task.codec.collate_targets([self.corpora[task.name].items.target(i) for i in chunk.tolist()])
            yield map_tensors(partial(torch.Tensor.to, device=task.device), targets)
