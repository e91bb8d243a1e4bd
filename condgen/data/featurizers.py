"""The stock featurizers: for text, and for arrays of numbers."""

import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from condgen.config.choice import Choice
from condgen.data.examples import as_text
from condgen.errors import CondgenError
from condgen.hookspecs import Kind
from condgen.interfaces.featurizer import Arrays, Features, Featurizer, pad_arrays
from condgen.interfaces.javascript import MODULES, JavaScript
from condgen.interfaces.tokens import TextOptions, Tokenizer, TokenizerOptions
from condgen.registry import registry

_RARE = 0.01
_TRUECASE = "truecase"  # an empty file that turns it on
_REPLACEMENT = "replacement"  # a file that names the plugin whose tokenizer replaced the built-in one
_WORD = re.compile(r"[^\W\d_]+(?:['’][^\W\d_]+)?")
_UNKNOWN_COST = 4  # in tokens


def make_tokenizer(options: TokenizerOptions) -> Tokenizer:
    """A tokenizer that is yet to be fitted or loaded."""
    component = registry.find("tokenizer", options.type).load()
    return component(options if isinstance(options, component.Options) else component.Options(**dict(options)))


def _input_tokenizer(options: Any) -> Tokenizer:
    tokenizer = make_tokenizer(getattr(options, "tokenizer", None) or TextOptions().tokenizer)
    tokenizer.drops_rare = tokenizer.has_words and getattr(tokenizer.options, "min_count", 1) is None
    return tokenizer


def make_featurizer(kind: Kind, module: Choice) -> Featurizer:
    """That of an encoder or a decoder, yet to be fitted or loaded."""
    component, options = module.load(kind)
    if kind == "decoder":
        chosen = make_tokenizer(getattr(options, "tokenizer", None) or TextOptions().tokenizer)
        brought = component.make_tokenizer(options)
        featurizer = TextFeaturizer(options, chosen if brought is None else chosen.around(brought))
        featurizer._reads_inputs = False
        return featurizer
    if not hasattr(component, "featurizer"):
        raise CondgenError(f"{component.__name__} needs a 'featurizer', such as condgen.TextFeaturizer.")
    return component.featurizer(options)


class TextFeaturizer(Featurizer):
    """Text to `tokens` [S], ending in STOP. Derive the encoder's options from `TextOptions` to offer a choice.

    If the training data hardly ever was all in capitals, a text that is gets the usual letter case first.
    """

    Options = TextOptions
    tokenizer: Tokenizer
    _reads_inputs = True  # a decoder's only holds its tokenizer
    _truecases = False

    def __init__(self, options: Any, tokenizer: Tokenizer | None = None) -> None:
        super().__init__(options)
        self.tokenizer = _input_tokenizer(options) if tokenizer is None else tokenizer

    @property
    def vocabulary_size(self) -> int:
        return len(self.tokenizer)

    def fit(self, values: Iterable[Any]) -> None:
        counts: Counter[bool] = Counter()

        def counted(text: str) -> str:
            counts[_is_in_capitals(text)] += 1
            return text

        self.tokenizer.fit(counted(as_text(value)) for value in values)
        self._truecases = self._reads_inputs and counts[True] < _RARE * counts.total()

    def extend(self, values: Iterable[Any]) -> None:
        if type(self).fit is TextFeaturizer.fit:  # a subclass with its own may read values that are no text
            self.tokenizer.extend(map(as_text, values))

    def featurize(self, value: Any) -> Arrays:
        return {"tokens": np.array([*self.tokenizer.encode(self._text(value)), self.tokenizer.stop], np.int32)}

    def texts(self, value: Any) -> list[str]:
        text = self._text(value)
        starts = [token.start for token in self.tokenizer.locate(text)]
        return [text[start:end] for start, end in pairwise([*starts, len(text)])] + [" "]

    def perturb(self, arrays: Arrays, rng: np.random.Generator) -> Arrays:
        ids = self.tokenizer.perturb(arrays["tokens"].tolist(), rng)
        if not self.tokenizer.lossless and (unknown := self.tokenizer.unknown) is not None:
            ids = [unknown if self.tokenizer.hides(id, rng) else id for id in ids]
        return {**arrays, "tokens": np.array(ids, np.int32)}

    def collate(self, batch: Sequence[Arrays]) -> Features:
        return pad_arrays(batch, 4)  # a CPU compiles and keeps bf16 kernels for each shape, so there should be few

    def save(self) -> Mapping[str, bytes]:
        files = {**self.tokenizer.save(), **({_TRUECASE: b""} if self._truecases else {})}
        if plugin := registry.replacement("tokenizer", getattr(self.tokenizer.options, "type", "")):
            files[_REPLACEMENT] = plugin.encode()
        return files

    def load(self, files: Mapping[str, bytes]) -> None:
        chosen = getattr(self.tokenizer.options, "type", "")
        if _REPLACEMENT in files or registry.replacement("tokenizer", chosen):
            registry.require("tokenizer", chosen, files.get(_REPLACEMENT, b"condgen").decode())
        self.tokenizer.load({name: data for name, data in files.items() if name not in (_TRUECASE, _REPLACEMENT)})
        self._truecases = _TRUECASE in files

    def javascript(self) -> JavaScript:
        settings = {"truecases": self._truecases}
        return JavaScript(MODULES / "text.js", settings=settings, parts={"tokenizer": self.tokenizer})

    def _text(self, value: Any) -> str:
        text = as_text(value)
        return truecase(text, self.tokenizer) if self._truecases and _is_in_capitals(text) else text


class ArrayFeaturizer(Featurizer):
    """An array, nested lists or a .npy file to `values` [S, width], standardized by the training data.

    A flat list of numbers is one position.
    """

    extensions = (".npy",)
    _moments: NDArray[np.float32]  # [(mean, std), width]

    @property
    def width(self) -> int:
        return self._moments.shape[1]

    def fit(self, values: Iterable[Any]) -> None:
        sums, rows = np.zeros((2, 0)), 0
        for value in values:
            array = _as_array(value, sums.shape[1] if rows else None).astype(np.float64)
            sums = np.stack([array.sum(0), np.square(array).sum(0)]) + (sums if rows else 0)
            rows += len(array)
        mean, square = sums / max(rows, 1)
        std = np.sqrt(np.maximum(square - mean**2, 0))
        self._moments = np.stack([mean, np.where(std > 1e-6, std, 1)]).astype(np.float32)

    def featurize(self, value: Any) -> Arrays:
        return {"values": (_as_array(value, self.width) - self._moments[0]) / self._moments[1]}

    def save(self) -> Mapping[str, bytes]:
        file = io.BytesIO()
        np.save(file, self._moments)
        return {"moments.npy": file.getvalue()}

    def load(self, files: Mapping[str, bytes]) -> None:
        self._moments = np.load(io.BytesIO(files["moments.npy"]), allow_pickle=False)


def _as_array(value: Any, width: int | None) -> NDArray[np.float32]:
    name = value if isinstance(value, Path) else "the value"
    try:
        array = np.atleast_2d(np.asarray(np.load(value) if isinstance(value, Path) else value, np.float32))
    except (OSError, EOFError, ValueError, TypeError) as error:
        raise CondgenError(f"{name} cannot be read as an array of numbers: {error}") from None
    if array.ndim != 2 or not array.size or width not in (None, array.shape[1]):
        raise CondgenError(f"{name} has the shape {array.shape}. Give (positions, {width or 'features'}).")
    if not np.isfinite(array).all():
        raise CondgenError(f"{name} holds NaN or infinity. Replace it with a number.")
    return array


def _is_in_capitals(text: str) -> bool:
    """One word may well be an acronym, so it takes two."""
    return text.isupper() and sum(len(word) > 1 for word in _WORD.findall(text)) > 1


def truecase(text: str, tokenizer: Tokenizer) -> str:
    """Each word in the form that takes the fewest tokens, and of those the most frequent; unless little is saved."""

    def cost(form: str) -> tuple[int, int]:
        ids = tokenizer.encode(form)
        return len(ids) + _UNKNOWN_COST * ids.count(tokenizer.unknown or -1), sum(ids)  # early ids are frequent

    def best(word: re.Match[str]) -> str:
        before = text[max(word.start() - 3, 0) : word.start()].rstrip()
        found = min(_forms(word[0]), key=cost)
        opens_sentence = not before or before[-1] in ".!?"
        is_known = cost(capital := found[0].upper() + found[1:])[0] <= cost(found)[0] + 1
        return capital if opens_sentence and is_known else found

    recased = _WORD.sub(best, text)
    return recased if 4 * cost(recased)[0] <= 3 * cost(text)[0] else text


def _forms(word: str) -> Iterator[str]:
    lower = word.replace("İ", "I").lower()
    for form in dict.fromkeys([lower, lower.replace("ss", "ß")]):
        yield from (form, form[0].upper() + form[1:])
    yield word
