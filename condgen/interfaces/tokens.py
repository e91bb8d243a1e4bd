"""Text as token ids: the reserved ids, a decoder's vocabulary, and the tokenizer with its options."""

import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from condgen.errors import TooLong
from condgen.options import Options

PAD, STOP, UNKNOWN = 0, 1, 2
RESERVED = ["<pad>", "</s>", "<unk>"]  # for display only: typed in a text, they are ordinary text
MAX_CHARACTERS = 50_000
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"  # scripts without spaces


@dataclass(frozen=True)
class Vocabulary:
    """A decoder's token ids: the tokenizer's, then a START for each task that the decoder serves.

    Attributes:
        size: V, the number of ids.
        banned: Ids that must get no probability: padding, every START, and UNKNOWN where no text needs it.
    """

    size: int
    banned: tuple[int, ...]


class TokenizerOptions(Options):
    """How text is split into tokens."""

    type: Literal["subwords", "words", "chars"] = "subwords"
    """Lossless byte-pair subwords, words, or characters."""
    size: int | None = Field(default=None, gt=3)
    """The most tokens in the vocabulary. By default sized to the corpus for subwords, else unlimited."""
    lowercase: bool = False
    """Lowercase all text first."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """Subwords: the chance that a token is split in two, at each pass of training. A source that a decoder
    copies from is left whole."""
    min_count: int = Field(default=1, ge=1)
    """Words and characters: rarer ones become <unk>."""
    hide_rare: float = Field(default=0.5, ge=0, le=1)
    """Words and characters: in training, a token seen n times is hidden with the chance this / n, from an
    encoder and from a decoder that can copy it. So the model learns what to do with unseen ones."""
    separator: str | None = Field(default=None, min_length=1)
    """Words: what stands between them. By default any white space."""
    split_punctuation: bool = True
    """Words without a separator: punctuation at a word's edges is a token, and is joined back on."""

    @model_validator(mode="before")
    @classmethod
    def _bare_name(cls, value: Any) -> Any:
        return {"type": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _options_fit_the_type(self) -> Self:
        only_for = {
            "dropout": ["subwords"],
            "min_count": ["words", "chars"],
            "hide_rare": ["words", "chars"],
            "separator": ["words"],
            "split_punctuation": ["words"],
        }
        for name, types in only_for.items():
            if self.type not in types and getattr(self, name) != TokenizerOptions.model_fields[name].default:
                raise ValueError(f"'{name}' is for {' and '.join(types)}, not for {self.type}")
        return self


class TextOptions(Options):
    """Base options for a component that reads or writes text."""

    tokenizer: TokenizerOptions = TokenizerOptions()
    """subwords, words or chars, alone or with options."""


class Token(NamedTuple):
    """A token of a text: its id, its spelling, and the character at which it starts."""

    id: int
    spelling: str
    start: int


class Tokenizer(ABC):
    """Turns text into ids and back. Ids 0 to 2 are padding, STOP and UNKNOWN."""

    lossless = False
    stop = STOP
    tokens: list[str]

    def __init__(self, options: TokenizerOptions) -> None:
        self.options = options

    def __len__(self) -> int:
        return len(self.tokens)

    def normalize(self, text: str) -> str:
        return unicodedata.normalize("NFC", text.lower() if self.options.lowercase else text)

    def encode(self, text: str) -> list[int]:
        if len(text) > MAX_CHARACTERS:
            raise TooLong(f"the text has {len(text):,} characters, over the limit of {MAX_CHARACTERS:,}. Split it.")
        return self._encode(self.normalize(text))

    def perturb(self, ids: list[int], rng: np.random.Generator) -> list[int]:
        """Another segmentation of the same text, to train on."""
        return ids

    def spell_out(self, id: int, rng: np.random.Generator) -> list[int]:
        """The token's text in the smallest pieces that there are."""
        return [id]

    def hides(self, id: int, rng: np.random.Generator) -> bool:
        """Word dropout: whether to train, this once, as if the token were out of the vocabulary."""
        return False

    def written(self, token: str, id: int | None) -> str:
        """The text that a token adds, with spaces where it parts words. Half a character is a surrogate."""
        return token

    @abstractmethod
    def locate(self, text: str) -> list[Token]:
        """The tokens that `encode` gives, each with its place."""

    @abstractmethod
    def fit(self, texts: Iterable[str]) -> None: ...

    @abstractmethod
    def _encode(self, text: str) -> list[int]: ...

    @abstractmethod
    def decode(self, ids: Sequence[int], unseen: Mapping[int, str] | None = None) -> str:
        """`unseen` spells the ids past the vocabulary."""

    @abstractmethod
    def save(self) -> Mapping[str, bytes]: ...

    @abstractmethod
    def load(self, files: Mapping[str, bytes]) -> None: ...
