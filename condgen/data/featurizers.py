"""The stock featurizer for text."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from condgen.data.examples import as_text
from condgen.data.subwords import SubwordTokenizer
from condgen.data.tokenizers import CharacterTokenizer, Tokenizer, WordTokenizer
from condgen.interfaces.featurizer import Arrays, Featurizer
from condgen.interfaces.tokens import STOP, TokenizerOptions


def make_tokenizer(options: TokenizerOptions) -> Tokenizer:
    """A tokenizer that is yet to be fitted or loaded."""
    types: dict[str, type[Tokenizer]] = {
        "subwords": SubwordTokenizer,
        "words": WordTokenizer,
        "chars": CharacterTokenizer,
    }
    return types[options.type](options)


class TextFeaturizer(Featurizer):
    """Text to `tokens` [S], ending in STOP. Derive the encoder's options from `TextOptions` to offer a choice."""

    def __init__(self, options: Any) -> None:
        super().__init__(options)
        self.tokenizer = make_tokenizer(getattr(options, "tokenizer", TokenizerOptions()))

    @property
    def vocabulary_size(self) -> int:
        return len(self.tokenizer)

    def fit(self, values: Iterable[Any]) -> None:
        self.tokenizer.fit(map(as_text, values))

    def featurize(self, value: Any) -> Arrays:
        return {"tokens": np.array([*self.tokenizer.encode(as_text(value)), STOP], np.int32)}

    def perturb(self, arrays: Arrays, rng: np.random.Generator) -> Arrays:
        if not self.tokenizer.options.dropout:
            return arrays
        return {"tokens": np.array(self.tokenizer.perturb(arrays["tokens"].tolist(), rng), np.int32)}

    def save(self) -> Mapping[str, bytes]:
        return self.tokenizer.save()

    def load(self, files: Mapping[str, bytes]) -> None:
        self.tokenizer.load(files)
