"""Transfer learning: initializes modules from saved models, and embeddings from pretrained word vectors."""

import logging
import math
import unicodedata
from collections.abc import Container, Iterator, Mapping
from itertools import product
from pathlib import Path

import torch
from torch import Tensor

from condgen.config.schema import Module
from condgen.errors import CondgenError, at
from condgen.folder import ModelFolder
from condgen.interfaces.featurizer import Featurizer
from condgen.interfaces.module import TrainedModule
from condgen.interfaces.tokens import RESERVED, Tokenizer
from condgen.model.network import Network
from condgen.textfile import MAX_LINE, open_bytes

logger = logging.getLogger("condgen")


def transfer_featurizer(kind: str, module: Module, featurizer: Featurizer) -> int:
    """Loads the saved module's featurizer, and returns the size of its vocabulary, or 0 if it has none."""
    assert module.origin is not None
    folder = ModelFolder(module.origin)
    folder.load_featurizer(folder.read_manifest(), f"{kind}.{module.from_module}", featurizer)
    return vocabulary_size(featurizer)


def vocabulary_size(featurizer: Featurizer) -> int:
    return len(featurizer.tokenizer) if isinstance(featurizer.tokenizer, Tokenizer) else 0


def transfer_weights(network: Network, old_sizes: Mapping[str, int]) -> None:
    """For every module that has `from`. `old_sizes` has, by module, the size of the saved vocabulary."""
    for origin, saved in _saved_weights(network, old_sizes):
        with at(origin):
            network.load_weights(network.weights() | saved)


def cannot_grow(network: Network, old_sizes: Mapping[str, int]) -> set[str]:
    """The modules with a grown vocabulary that some saved tensor does not fit, such as a table of n-gram counts."""
    grown = {part for part, size in old_sizes.items() if vocabulary_size(network.featurizers[part]) > size}
    if not grown:
        return set()
    fresh = network.weights()
    return grown & {
        name.partition("/")[0]
        for _, saved in _saved_weights(network, old_sizes)
        for name in saved.keys() & fresh.keys()
        if saved[name].shape != fresh[name].shape
    }


def _saved_weights(network: Network, old_sizes: Mapping[str, int]) -> Iterator[tuple[Path, dict[str, Tensor]]]:
    """For each saved model, what the network takes from it: modules, and the bridge between two of them."""
    config, weights, tied = network.config, network.weights(), network.tied_weights()
    for origin in dict.fromkeys(module.origin for _, _, module in config.modules() if module.origin):
        folder, taken = ModelFolder(origin), {}
        manifest, saved = folder.read_manifest(), folder.read_weights()
        saved |= {name: saved[stored] for name, stored in manifest.tied.items() if stored in saved}
        modules = [
            (kind, name, str(module.from_module)) for kind, name, module in config.modules() if module.origin == origin
        ]
        for kind, name, old in modules:
            part = f"{kind}.{name}"
            sizes = old_sizes[part], vocabulary_size(network.featurizers[part])
            starts = (manifest.config.start_names(old), config.start_names(name)) if kind == "decoder" else ([], [])
            for key, tensor in _renamed(saved, f"{kind}.{old}", part).items():
                fresh = weights.get(key := tied.get(key, key), tensor)
                if not fresh.numel() and len(starts[0]) != len(starts[1]):
                    raise CondgenError(f"The decoder '{name}' is fitted to its ids, so it must serve as many tasks.")
                taken[key] = _resized(tensor, fresh, *sizes, *starts)
        for (kind, encoder, old_encoder), (other_kind, decoder, old_decoder) in product(modules, repeat=2):
            if (kind, other_kind) == ("encoder", "decoder"):
                bridge = _renamed(saved, f"bridge.{old_encoder}.{old_decoder}", f"bridge.{encoder}.{decoder}")
                for name in bridge.keys() & weights.keys():
                    # A loss on the targets starts anew if their vocabulary has grown.
                    if "/losses." not in name or bridge[name].shape == weights[name].shape:
                        taken[name] = bridge[name]
        yield origin, taken


def _renamed(saved: Mapping[str, Tensor], old: str, new: str) -> dict[str, Tensor]:
    return {new + name.removeprefix(old): tensor for name, tensor in saved.items() if name.startswith(f"{old}/")}


def _resized(saved: Tensor, fresh: Tensor, old: int, new: int, old_starts: list[str], starts: list[str]) -> Tensor:
    """A tensor with a row for each id, for a vocabulary that has grown from `old` to `new` tokens.

    A new token keeps its row of `fresh`. Each START takes its namesake's row, or else the first one's.
    """
    if saved.ndim == fresh.ndim > 0 and len(saved) < old and fresh.shape == (len(saved) + new - old, *saved.shape[1:]):
        return torch.cat([saved, fresh[len(saved) :].detach().cpu()])  # it has rows for the last tokens only
    if not old or (saved.shape[:1], fresh.shape[:1]) != ((old + len(old_starts),), (new + len(starts),)):
        return saved
    rows = [old + (old_starts.index(name) if name in old_starts else 0) for name in starts]
    return torch.cat([saved[:old], fresh[old:new].detach().cpu(), saved[rows]])


def load_vectors(module: TrainedModule, featurizer: Featurizer, path: Path) -> None:
    """Sets each word's embedding to its word2vec or GloVe vector, or to that of its lowercase form."""
    embedding, tokenizer = module.get_input_embeddings(), featurizer.tokenizer
    if embedding is None or not (tokenizer and tokenizer.has_words):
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
    for number, line in _lines_of_vectors(path):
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


def _lines_of_vectors(path: Path) -> Iterator[tuple[int, str]]:
    """word2vec cuts a long word at a byte, which may be inside a character. Such lines are left out, and counted."""
    broken = []
    with open_bytes(path) as stream:
        for number, data in enumerate(iter(lambda: stream.readline(MAX_LINE), b""), 1):
            line = unicodedata.normalize("NFC", data.decode("utf-8-sig", "replace").rstrip("\r\n"))
            if "\0" in line or "\ufffd" in line.partition(" ")[2]:
                raise CondgenError(f"{path}:{number}: this is not text. Save the vectors as UTF-8 text, not in binary.")
            if "\ufffd" in line:
                broken.append(number)
            else:
                yield number, line
    if broken:
        logger.warning(f"{path}:{broken[0]}: words that are not valid UTF-8 are left out: {len(broken):,} in all.")
