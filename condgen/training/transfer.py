"""Transfer learning: initializes modules from saved models, and embeddings from pretrained word vectors."""

import logging
import math
from collections.abc import Container, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from condgen.config.schema import Module
from condgen.data.tokenizers.words import WordTokenizer
from condgen.errors import CondgenError, at
from condgen.interfaces.featurizer import Featurizer
from condgen.interfaces.module import TrainedModule
from condgen.interfaces.tokens import RESERVED
from condgen.model.folder import ModelFolder
from condgen.model.network import Network
from condgen.textfile import read_lines

logger = logging.getLogger("condgen")


def transfer_featurizer(kind: str, module: Module, featurizer: Featurizer) -> None:
    assert module.origin is not None
    folder = ModelFolder(module.origin)
    folder.load_featurizer(folder.read_manifest(), f"{kind}.{module.from_module}", featurizer)


def transfer_weights(network: Network) -> None:
    """For every module that has `from`; and for the bridge between two that come from one model."""
    config, tied = network.config, network.tied_weights()
    for origin in dict.fromkeys(module.origin for _, _, module in config.modules() if module.origin):
        folder, weights = ModelFolder(origin), network.weights()
        saved = folder.read_weights()
        saved |= {name: saved[stored] for name, stored in folder.read_manifest().tied.items() if stored in saved}
        encoders, decoders = (
            {name: module.from_module for name, module in modules.items() if module.origin == origin}
            for modules in (config.encoders, config.decoders)
        )
        for encoder, old_encoder in encoders.items():
            weights |= _renamed(saved, f"encoder.{old_encoder}", f"encoder.{encoder}")
            for decoder, old_decoder in decoders.items():
                bridge = _renamed(saved, f"bridge.{old_encoder}.{old_decoder}", f"bridge.{encoder}.{decoder}")
                weights |= {name: tensor for name, tensor in bridge.items() if name in weights}
        for decoder, old_decoder in decoders.items():
            old_tasks = [
                name for name, task in folder.read_manifest().config.tasks.items() if task.decoder == old_decoder
            ]
            for name, tensor in _renamed(saved, f"decoder.{old_decoder}", f"decoder.{decoder}").items():
                weights[name] = _with_starts(
                    tensor, weights.get(tied.get(name, name), tensor), network, decoder, old_tasks
                )
        with at(origin):
            network.load_weights({tied.get(name, name): tensor for name, tensor in weights.items()})


def _renamed(saved: Mapping[str, Tensor], old: str, new: str) -> dict[str, Tensor]:
    return {new + name.removeprefix(old): tensor for name, tensor in saved.items() if name.startswith(f"{old}/")}


def _with_starts(saved: Tensor, own: Tensor, network: Network, decoder: str, old_tasks: list[str]) -> Tensor:
    """A tensor with a row for each id gets a START for each present task: its namesake's, or else the first."""
    starts = network.starts(decoder)
    tokens = min(starts.values())
    if not own.numel() and len(starts) != len(old_tasks):
        raise CondgenError(f"The decoder '{decoder}' is fitted to its ids, so it must serve as many tasks as before.")
    if (saved.shape[:1], own.shape[:1]) != ((tokens + len(old_tasks),), (tokens + len(starts),)):
        return saved
    return saved[[*range(tokens), *(tokens + (old_tasks.index(task) if task in old_tasks else 0) for task in starts)]]


def load_vectors(module: TrainedModule, featurizer: Featurizer, path: Path) -> None:
    """Sets each word's embedding to its word2vec or GloVe vector, or to that of its lowercase form."""
    embedding, tokenizer = module.get_input_embeddings(), featurizer.tokenizer
    if embedding is None or not isinstance(tokenizer, WordTokenizer):
        raise CondgenError("'vectors' needs 'tokenizer: words', and a module with input embeddings.")
    words = {id: token.strip("\t") for id, token in enumerate(tokenizer.tokens) if id >= len(RESERVED)}
    wanted = {form for word in words.values() for form in (word, word.lower())}
    vectors: dict[str, list[float]] = {}
    for word, vector in read_vectors(path, embedding.embedding_dim, wanted):
        vectors.setdefault(word, vector)
    found = {id: row for id, word in words.items() if (row := vectors.get(word) or vectors.get(word.lower()))}
    if not found:
        raise CondgenError(f"{path} has a vector for none of the {len(words):,} words. Check its language.")
    if len(found) < len(words):
        logger.warning(f"{path} has vectors for {len(found):,} of {len(words):,} words. The others start at random.")
    with torch.no_grad():
        scale = getattr(embedding, "scale", 1)  # condgen.nn.Embedding multiplies its weights by this
        embedding.weight[list(found)] = embedding.weight.new_tensor(list(found.values())) / scale


def read_vectors(path: Path, width: int, wanted: Container[str]) -> Iterator[tuple[str, list[float]]]:
    """Each line is a word and its numbers. word2vec's first line holds the count and the width instead."""
    first = True
    for number, line in enumerate(read_lines(path, remedy="Save the vectors as UTF-8 text, not in binary."), 1):
        parts = [part for part in line.replace("\t", " ").split(" ") if part]
        if not parts or (first and len(parts) == 2 and all(map(str.isdecimal, parts))):
            continue
        if len(parts) <= width or (first and len(parts) != width + 1):
            raise CondgenError(
                f"{path}:{number}: {len(parts) - 1} numbers, but the embeddings are {width} wide. "
                "Set the module's 'embedding' to the width of the vectors."
            )
        first, word = False, " ".join(parts[:-width])  # a few of GloVe's words hold spaces
        if word in wanted:
            try:
                vector = list(map(float, parts[-width:]))
            except ValueError:
                vector = [math.nan]
            if not all(map(math.isfinite, vector)):
                raise CondgenError(f"{path}:{number}: expected a word and {width} finite numbers. Mend the line.")
            yield word, vector
