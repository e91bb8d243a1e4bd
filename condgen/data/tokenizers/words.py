"""The word and character tokenizers, which look their tokens up in a list."""

import json
import unicodedata
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice

import numpy as np
from pydantic import Field

from condgen.data.language import SAMPLE, lacks_spaces
from condgen.errors import CondgenError
from condgen.interfaces.javascript import MODULES, JavaScript
from condgen.interfaces.tokens import MAX_CHARACTERS, RESERVED, UNKNOWN, Token, Tokenizer, TokenizerOptions

_COUNTS = "training.counts.json"
_FEW_TOKENS = 500  # in less data, the words that stand once are all that there is to learn
_COMMON = 100  # a token seen this often is never hidden


class _ListedTokenizer(Tokenizer):
    class Options(TokenizerOptions):
        min_count: int | None = Field(default=None, ge=1)
        """Rarer tokens become <unk>. By default, with 500 words of data or more, a word that stands once is left out
        of an encoder's vocabulary, and of a decoder's that can copy it. So a model keeps no such name."""
        hide_rare: float = Field(default=0.5, ge=0, le=1)
        """In training, a token seen n times is hidden with the chance this / n, from an encoder and from a decoder
        that can copy it. So the model learns what to do with unseen ones."""

    @abstractmethod
    def _split(self, text: str) -> list[str]: ...

    @abstractmethod
    def _join(self, tokens: list[str]) -> str: ...

    def fit(self, texts: Iterable[str]) -> None:
        self._use({})
        self.extend(texts)

    def extend(self, texts: Iterable[str]) -> None:
        counts = Counter(token for text in texts for token in self._split(self.normalize(text[:MAX_CHARACTERS])))
        ranked = sorted(counts.keys() - self._counts.keys(), key=lambda token: (-counts[token], token))
        room = self.options.size and self.options.size - len(self.tokens)
        least = self.options.min_count or (2 if self.drops_rare and counts.total() >= _FEW_TOKENS else 1)
        self._use(self._counts | {new: counts[new] for new in ranked[:room] if counts[new] >= least})

    def tokenize(self, text: str) -> list[int]:
        return [self._ids.get(token, UNKNOWN) for token in self._split(text)]

    def locate(self, text: str) -> list[Token]:
        text, tokens, cursor = self.normalize(text), [], 0
        for spelling in self._split(text):
            bare = spelling.strip("\t") or spelling
            start = text.index(bare, cursor)
            tokens.append(Token(self._ids.get(spelling, UNKNOWN), spelling, start))
            cursor = start + len(bare)
        return tokens

    def hides(self, id: int, rng: np.random.Generator) -> bool:
        count = self._counts.get(self.tokens[id], 0) if len(RESERVED) <= id < len(self.tokens) else 0
        return 0 < count < _COMMON and rng.random() * count < self.options.hide_rare

    def decode(self, ids: Sequence[int], unseen: Mapping[int, str] | None = None) -> str:
        return self._join([unseen[id] if unseen and id in unseen else self.tokens[id] for id in ids])

    def save(self) -> Mapping[str, bytes]:
        files = {"tokens.json": list(self._counts), _COUNTS: list(self._counts.values())}
        return {name: json.dumps(values, ensure_ascii=False, indent=0).encode() for name, values in files.items()}

    def load(self, files: Mapping[str, bytes]) -> None:
        tokens = json.loads(files["tokens.json"])  # up to format 2, a dict with the counts
        counts = json.loads(files[_COUNTS]) if _COUNTS in files else [0] * len(tokens)
        self._use(tokens if isinstance(tokens, dict) else dict(zip(tokens, counts, strict=True)))

    def _use(self, counts: dict[str, int]) -> None:
        self.tokens, self._counts = [*RESERVED, *counts], counts
        self._ids = {token: id for id, token in enumerate(counts, len(RESERVED))}


class CharacterTokenizer(_ListedTokenizer):
    """A token for each character."""

    def _split(self, text: str) -> list[str]:
        return list(text)

    def _join(self, tokens: list[str]) -> str:
        return "".join(tokens)

    def javascript(self) -> JavaScript:
        settings = {"tokens": self.tokens, "lowercase": self.options.lowercase, "separator": ""}
        return JavaScript(MODULES / "words.js", settings=settings)


class WordTokenizer(_ListedTokenizer):
    """Punctuation split off a word carries a tab, which no word can hold, on the side where it was attached."""

    class Options(_ListedTokenizer.Options):
        separator: str | None = Field(default=None, min_length=1)
        """What stands between words. By default any white space."""
        split_punctuation: bool = True
        """Without a separator: punctuation at a word's edges is a token, and is joined back on."""

    has_words = True

    def fit(self, texts: Iterable[str]) -> None:
        first = list(islice(rest := iter(texts), SAMPLE))
        if self.options.separator is None and lacks_spaces(first) and sum(map(len, first)) > 8 * len(first):
            raise CondgenError(
                "The tokenizer 'words' splits at spaces, and this script has none. Use subwords or chars."
            )
        super().fit(chain(first, rest))

    def fit_pairs(self, pairs: Iterable[tuple[str, str]]) -> None:
        """By default it keeps no word that stands only once, if that can be copied."""
        self.fit(target for _, target in pairs)
        if self.options.min_count is None and sum(self._counts.values()) >= _FEW_TOKENS:
            uncopied: set[str] = set()
            for texts in pairs:
                source, target = (self._split(self.normalize(text[:MAX_CHARACTERS])) for text in texts)
                uncopied.update(set(target) - set(source))
            self._use({word: count for word, count in self._counts.items() if count > 1 or word in uncopied})

    def written(self, token: str, id: int | None) -> str:
        return " " + token.strip("\t") + " "

    def javascript(self) -> JavaScript:
        options = self.options.model_dump(include={"lowercase", "separator", "split_punctuation"})
        return JavaScript(MODULES / "words.js", settings={"tokens": self.tokens, **options})

    def _split(self, text: str) -> list[str]:
        if self.options.separator is not None:
            return [word.strip() for word in text.split(self.options.separator) if word.strip()]
        if not self.options.split_punctuation:
            return text.split()
        return [token for word in text.split() for token in _peel(word)]

    def _join(self, tokens: list[str]) -> str:
        if self.options.separator is not None:
            return self.options.separator.join(tokens)
        return " ".join(tokens).replace(" \t", "").replace("\t ", "").replace("\t", "")


def _peel(word: str) -> list[str]:
    if word.isalnum():
        return [word]
    inner = [index for index, letter in enumerate(word) if not unicodedata.category(letter).startswith("P")]
    if not inner:
        return [word]
    start, end = inner[0], inner[-1] + 1
    return [*(mark + "\t" for mark in word[:start]), word[start:end], *("\t" + mark for mark in word[end:])]
