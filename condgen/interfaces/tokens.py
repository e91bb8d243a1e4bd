"""Text as token ids: the reserved ids, a decoder's vocabulary, and the tokenizer with its options."""

import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, NamedTuple, Self, cast

import numpy as np
from pydantic import Field, model_validator

from condgen.errors import CondgenError, TooLong
from condgen.interfaces.grammar import Grammar
from condgen.interfaces.javascript import JavaScript
from condgen.options import Options
from condgen.registry import registry

PAD, STOP, UNKNOWN = 0, 1, 2
RESERVED = ["<pad>", "</s>", "<unk>"]  # for display only: typed in a text, they are ordinary text
SEAM = "\u2029"  # white space that parts the sources or cells in the text of a record's input
MAX_CHARACTERS = 50_000
# The scripts without spaces between words. Line_Break=SA holds Thai, Lao, Khmer, Myanmar and the Tai scripts.
UNSPACED = (
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Line_Break=SA}"
    r"\p{Tibetan}\p{Yi}\p{Javanese}\p{Balinese}]"
)
Augmentation = Callable[[str, str, np.random.Generator], Sequence[tuple[str, str]]]  # a source and a target to others


@dataclass(frozen=True)
class Vocabulary:
    """A decoder's token ids: the tokenizer's, then a START for each task that the decoder serves.

    Attributes:
        size: V, the number of ids.
        banned: Ids that must get no probability: padding, every START, and UNKNOWN where no text needs it.
        tokenizer: The fitted tokenizer, for a decoder that brings its own.
    """

    size: int
    banned: tuple[int, ...]
    _: KW_ONLY
    tokenizer: "Tokenizer | None" = None


class TokenizerOptions(Options):
    """How text is split into tokens. Given a `type`, it makes the options of that tokenizer, which may have more."""

    type: str = "subwords"
    """subwords (lossless byte-pair ones), words, chars, or a plugin's tokenizer."""
    size: int | None = Field(default=None, gt=3)
    """The most tokens in the vocabulary. By default sized to the corpus for subwords, else unlimited."""
    lowercase: bool = False
    """Lowercase all text first."""

    def __new__(cls, /, **values: Any) -> Self:
        is_base = cls is TokenizerOptions and values
        return super().__new__(_options_of(values.get("type", "subwords")) if is_base else cls)

    @model_validator(mode="wrap")
    @classmethod
    def _as_options_of_its_type(cls, value: Any, handler: Callable[[Any], Any]) -> Any:
        """Takes a bare name too, and checks the keys against the options of the tokenizer that is named."""
        value = {"type": value} if isinstance(value, str) else value
        if cls is not TokenizerOptions or not (value and isinstance(value, Mapping)):
            return handler(value)
        try:
            options = _options_of(value.get("type", "subwords"))
        except CondgenError as error:
            raise ValueError(f"{error} For a plugin's tokenizer, name the plugin too (--plugin)") from None
        return handler(value) if options is cls else options.model_validate(value)


def _options_of(type: object) -> Any:
    return registry.find("tokenizer", str(type)).load().Options


class TextOptions(Options):
    """Base options for a component that reads or writes text."""

    tokenizer: TokenizerOptions = Field(default=cast(Any, "subwords"), validate_default=True)
    """A tokenizer's name, alone or with options."""


class Token(NamedTuple):
    """A token of a text: its id, its spelling in `Tokenizer.tokens`, and the character at which it starts."""

    id: int
    spelling: str
    start: int


class Tokenizer(ABC):
    """The base class of tokenizers. One is built as `cls(options)`, and then fitted or loaded.

    Its own options go in a subclass of `TokenizerOptions`, called `Options`.

    Attributes:
        tokens: The spelling of each id. `fit` and `load` set it.
        stop: The id that ends every text.
        pad: An id that stands for no text, so that no decoder may write it; or None.
        unknown: The id of text that the vocabulary lacks; or None.
        lossless: Whether every text can be spelt, so that no decoder may write `unknown`.
        has_words: Whether its tokens are whole words, so that `vectors` can look them up.
        scores_unknown: Whether `score` takes a text that holds `unknown`, as is usual for a vocabulary of words.
        drops_rare: Whether it is to keep no word that its texts had only once. An encoder's featurizer sets this.
        dropout: How often `perturb` changes a token.
        requirements: The packages that it needs beside condgen's own, for an exported model's requirements.txt.
        writes_records: Whether its texts are JSON objects. It is then fitted by `fit_pairs`, it encodes and decodes
            with the input's text at hand, and each `Generation` has a `record`.
        default_metrics: Those of a task that names none, if not the usual ones.
        inner: The tokenizer whose ids are its first ones, if it adds tokens to another.
    """

    kind: ClassVar = "tokenizer"
    Options: ClassVar[type[TokenizerOptions]] = TokenizerOptions
    requirements: tuple[str, ...] = ()

    tokens: list[str]
    stop: int = STOP
    pad: int | None = PAD
    unknown: int | None = UNKNOWN
    lossless: bool = False
    writes_records: ClassVar[bool] = False
    default_metrics: ClassVar[tuple[str, ...]] = ()
    inner: "Tokenizer | None" = None
    has_words: ClassVar[bool] = False
    scores_unknown: ClassVar[bool] = True
    dropout: float = 0.0
    drops_rare: bool = False

    def __init__(self, options: Any) -> None:
        self.options = options

    def __len__(self) -> int:
        return len(self.tokens)

    @abstractmethod
    def fit(self, texts: Iterable[str]) -> None:
        """Learns or fetches the vocabulary."""

    @abstractmethod
    def tokenize(self, text: str) -> list[int]:
        """The ids of a normalized text, without `stop`."""

    @abstractmethod
    def save(self) -> Mapping[str, bytes]:
        """The vocabulary, as named files for the model folder. Never a pickle."""

    @abstractmethod
    def load(self, files: Mapping[str, bytes]) -> None:
        """Restores what `save` returned."""

    @property
    def grammar(self) -> Grammar | None:
        """What every output must keep to, if anything."""
        return None

    def javascript(self) -> JavaScript | None:
        """Its counterpart for `export --format web`, which refuses one without. A subclass does not inherit it."""
        return None

    def fit_pairs(self, pairs: Iterable[tuple[str, str]]) -> None:
        """As `fit`, for records or for words that are copied: each target comes after its input's text, if any.

        `pairs` may be iterated several times.
        """
        self.fit(target for _, target in pairs)

    def augmentation(self, pairs: Iterable[tuple[str, str]]) -> Augmentation | None:
        """From a task's training pairs whose source is a text, the function that makes variants of one; or None."""
        return None

    def around(self, inner: "Tokenizer") -> "Tokenizer":
        """Called before `fit` or `load` if the decoder brings a tokenizer of its own. Returns the one to use."""
        return inner

    def extend(self, texts: Iterable[str]) -> None:
        """Adds to the end of a loaded vocabulary what new training texts need; by default nothing."""

    def extend_pairs(self, pairs: Iterable[tuple[str, str]]) -> None:
        """As `extend`, under `writes_records`, with the pairs of `fit_pairs`."""
        self.extend(target for _, target in pairs)

    def normalize(self, text: str) -> str:
        """The text in NFC, and lowercased if the options say so."""
        return unicodedata.normalize("NFC", text.lower() if self.options.lowercase else text)

    def encode(self, text: str) -> list[int]:
        """Normalizes and tokenizes a text, or raises TooLong."""
        if len(text) > MAX_CHARACTERS:
            raise TooLong(f"the text has {len(text):,} characters, over the limit of {MAX_CHARACTERS:,}. Split it.")
        return self.tokenize(self.normalize(text))

    def encode_for_copying(self, text: str, source: str) -> list[int]:
        """As `encode`, for copying or a record: words of `source` get the tokens that they have there."""
        return self.encode(text)

    def written(self, token: str, id: int | None) -> str:
        """The text that a token adds, spaces included; by default its spelling. A copied word has no `id`."""
        return token

    def decode(self, ids: Sequence[int], unseen: Mapping[int, str] | None = None) -> str:
        """The text of `ids`; by default their `written` texts, joined. `unseen` spells the ids past the vocabulary."""
        copied = unseen or {}
        return "".join(self.written(*((copied[id], None) if id in copied else (self.tokens[id], id))) for id in ids)

    def decode_record(self, ids: Sequence[int], source: str, given: str) -> str:
        """As `decode`, under `writes_records`. `source` is the input's text as it was read, and `given` as it came.

        In both, U+2029 parts an input's sources or cells.
        """
        return self.decode(ids)

    def locate(self, text: str) -> list[Token]:
        """The tokens of `encode` with their places, for copying and reports. By default found by their text."""
        ids, text, tokens, cursor = self.encode(text), self.normalize(text), [], 0
        for id in ids:
            written = self.written(self.tokens[id], id).strip()
            found = text.find(written, cursor)
            tokens.append(Token(id, self.tokens[id], max(found, cursor)))
            cursor = found + len(written) if found >= 0 else cursor
        return tokens

    def perturb(self, ids: list[int], rng: np.random.Generator) -> list[int]:
        """Another segmentation of the same text, to train on."""
        return ids

    def spell_out(self, id: int, rng: np.random.Generator) -> list[int]:
        """The token's text in the smallest pieces that there are."""
        return [id]

    def hides(self, id: int, rng: np.random.Generator) -> bool:
        """Word dropout: whether to train, this once, as if the token were out of the vocabulary."""
        return False
