"""Starts word embeddings from a word2vec or GloVe text file."""

import logging
import math
from collections.abc import Container, Iterator
from pathlib import Path

import torch
from torch import nn

from condgen.data.tokenizers.words import RESERVED, WordTokenizer
from condgen.errors import CondgenError
from condgen.interfaces.featurizer import Featurizer
from condgen.textfile import read_lines

logger = logging.getLogger("condgen")


def start_embeddings(module: nn.Module, featurizer: Featurizer, path: Path) -> None:
    """Afterwards `module.embedding` gives each word its vector, or that of its lowercase form."""
    embedding, tokenizer = getattr(module, "embedding", None), getattr(featurizer, "tokenizer", None)
    if not isinstance(embedding, nn.Embedding) or not isinstance(tokenizer, WordTokenizer):
        raise CondgenError("'vectors' needs 'tokenizer: words', and a module with an nn.Embedding called 'embedding'.")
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
        embedding.weight[list(found)] = embedding.weight.new_tensor(list(found.values())) / getattr(
            embedding, "scale", 1
        )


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
