"""What a decoder knows of the text that it writes: reserved ids, the vocabulary, the tokenizer's options."""

from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from condgen.options import Options

PAD, STOP, UNKNOWN = 0, 1, 2


@dataclass(frozen=True)
class Vocabulary:
    """A decoder's ids: the tokenizer's, then a START for each task that the decoder serves."""

    size: int
    banned: tuple[int, ...]
    """Ids that must get no probability: padding, every START, and UNKNOWN where no text needs it."""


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
    """Words apart by white space: punctuation at a word's edges is a token, and is joined back on."""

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
