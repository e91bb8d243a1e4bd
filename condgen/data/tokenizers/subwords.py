"""Lossless byte-pair subwords, learnt by SentencePiece."""

import io
import json
import math
import random
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import regex
import sentencepiece
from pydantic import Field

from condgen.errors import CondgenError
from condgen.interfaces.javascript import MODULES, JavaScript
from condgen.interfaces.tokens import (
    MAX_CHARACTERS,
    PAD,
    RESERVED,
    STOP,
    UNKNOWN,
    UNSPACED,
    Token,
    Tokenizer,
    TokenizerOptions,
)

_SPACE = "▁"  # how SentencePiece writes a space
_FIRST_BYTE = len(RESERVED)
_FIRST_PIECE = _FIRST_BYTE + 256
_SAMPLE_TEXTS = 100_000
_SAMPLE_CHARACTERS = 1000  # SentencePiece passes over longer texts
_MAX_MERGES = 8000
_MAX_ALPHABET = 6000
_JOINER = _FIRST_BYTE + 0xFF  # no UTF-8 text holds this byte. Between a mark and a space, it takes the space away.
_JOINS = "joins"  # an empty file: the model was trained with the joiner
_LETTER = rf"(?:(?!{UNSPACED})\w)"
_WORD = regex.compile(rf" ?(?<!{_LETTER}){_LETTER}+(?:[.,:]\d{_LETTER}*)*")  # with the space before it
_JOINED = regex.compile(rf"(?<!{_LETTER}|[\udc80-\udcff])\udcff ")


class SubwordTokenizer(Tokenizer):
    """Any text comes back unchanged but for NFC: what the pieces cannot spell is spelt in bytes."""

    class Options(TokenizerOptions):
        dropout: float = Field(default=0.0, ge=0, lt=1)
        """The chance that a token is split in two, at each pass of training."""

    lossless = True

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.dropout = options.dropout

    def fit(self, texts: Iterable[str]) -> None:
        sample = self._training_sample(texts)
        letters = Counter("".join(sample))
        alphabet = min(len(letters), _MAX_ALPHABET)
        size = self.options.size or _size(letters, 1)
        if size < _FIRST_PIECE + alphabet:
            raise CondgenError(
                f"A vocabulary of {size} subwords cannot hold the 256 bytes and the {alphabet} characters of "
                f"this corpus. Set the tokenizer's size to {_FIRST_PIECE + alphabet} or more, or leave it out."
            )
        if rare := letters.most_common()[alphabet:]:  # they will be spelt in bytes
            as_spaces = {ord(letter): " " for letter, _ in rare}
            sample = [text.translate(as_spaces) for text in sample]
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([*sample, " ."]),  # never empty
            model_writer=model,
            model_type="bpe",
            vocab_size=max(size, _FIRST_PIECE + alphabet + 2),
            hard_vocab_limit=False,
            character_coverage=1.0,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            add_dummy_prefix=False,
            pad_id=PAD,
            eos_id=STOP,
            unk_id=UNKNOWN,
            bos_id=-1,
            num_threads=1,
            minloglevel=2,
        )
        self.load({"subwords.model": model.getvalue(), _JOINS: b""})

    def default_size(self, texts: Iterable[str], share: float) -> int:
        """The size of a vocabulary for `texts` that has this `share` of the usual number of merges."""
        return _size(Counter("".join(self._training_sample(texts))), share)

    def _training_sample(self, texts: Iterable[str]) -> list[str]:
        return [" " + self.normalize(text).replace(_SPACE, " ") for text in _sample(texts)]

    def tokenize(self, text: str) -> list[int]:
        return self._pieces(" " + text) if text else []

    def encode_for_copying(self, text: str, source: str) -> list[int]:
        """A word's pieces depend on whether a space stands before it, so each is spelt as it stands in the source.

        After a quote, "▁s ab r ina" follows the joiner. After a space, "sa br ina" follows a space of its own.
        """
        if not (self._joins and text) or len(text) > MAX_CHARACTERS:
            return self.encode(text)
        text, source = " " + self.normalize(text), " " + self.normalize(source)
        words, slots = set(_WORD.findall(source)), _as_characters(self._pieces(source))
        ids, done = list[int](), 0
        for match in _WORD.finditer(text):
            word, link = match[0], list[int]()
            if word not in words:
                word, link = (word[1:], self._pieces(" ")) if word[0] == " " else (" " + word, [_JOINER])
            may_merge = word[-1].isdigit()  # with a mark that follows, as letters never do
            if word in words and (link or may_merge) and _as_characters(pieces := self._pieces(word)) in slots:
                ids += self._pieces(text[done : match.start()]) + link + pieces
                done = match.end()
        return ids + self._pieces(text[done:])

    def _pieces(self, text: str) -> list[int]:
        first, *rest = text.split(_SPACE)
        ids: list[int] = self._processor.encode(first)
        for part in rest:  # SentencePiece would read a literal ▁ as a space
            ids += [_FIRST_BYTE + byte for byte in _SPACE.encode()] + self._processor.encode(part)
        return ids

    def locate(self, text: str) -> list[Token]:
        spelt = (" " + self.normalize(text)).encode()
        begun = list(accumulate(byte & 0xC0 != 0x80 for byte in spelt))  # the characters begun, up to each byte
        tokens, offset = [], 0
        for id in self.encode(text):
            first = min(offset + self._bytes[id].startswith(b" "), len(spelt) - 1)
            tokens.append(Token(id, self.tokens[id], begun[first] - 2))
            offset += len(self._bytes[id])
        return tokens

    def written(self, token: str, id: int | None) -> str:
        return token if id is None else self._bytes[id].decode(errors="surrogateescape")

    def decode(self, ids: Sequence[int], unseen: Mapping[int, str] | None = None) -> str:
        spelt = b"".join(self._bytes[id] for id in ids)
        if _JOINER in ids:
            spelt = _JOINED.sub("", spelt.decode(errors="surrogateescape")).encode(errors="surrogateescape")
        return spelt.decode(errors="replace").removeprefix(" ")

    def perturb(self, ids: list[int], rng: np.random.Generator) -> list[int]:
        """Subword dropout, by undoing merges. SentencePiece's own sampling cannot be seeded for a resume."""
        if not self.dropout:
            return ids
        result, pending = [], ids[::-1]
        while pending:
            id = pending.pop()
            if id in self._halves and rng.random() < self.dropout:
                pending += reversed(self._halves[id])
            else:
                result.append(id)
        return result

    def spell_out(self, id: int, rng: np.random.Generator) -> list[int]:
        """In letters, some of them as the bytes that an unseen letter would take."""
        if id < _FIRST_PIECE:
            return [id]
        ids: list[int] = []
        for letter in self.tokens[id]:
            as_bytes = letter != _SPACE and rng.random() < 0.3
            in_bytes = [_FIRST_BYTE + byte for byte in letter.encode()]
            ids += in_bytes if as_bytes else self._processor.encode(letter.replace(_SPACE, " "))
        return ids

    def save(self) -> Mapping[str, bytes]:
        return {"subwords.model": self._processor.serialized_model_proto()} | ({_JOINS: b""} if self._joins else {})

    def load(self, files: Mapping[str, bytes]) -> None:
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=files["subwords.model"])
        self._joins = _JOINS in files
        self.tokens = [self._processor.id_to_piece(id) for id in range(self._processor.get_piece_size())]
        self._bytes = [
            *[b""] * _FIRST_BYTE,
            *(bytes([byte]) for byte in range(256)),
            *(piece.replace(_SPACE, " ").encode() for piece in self.tokens[_FIRST_PIECE:]),
        ]

    def javascript(self) -> JavaScript:
        """With a tokenizer.json. Its pieces have real spaces, so that a literal ▁ is spelt in bytes there too."""
        ids = {piece.replace(_SPACE, " "): id for id, piece in enumerate(self.tokens)}
        pieces = dict.fromkeys(list(ids)[_FIRST_PIECE:])  # in the order that they were learnt in
        halves = ((piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece)))
        merges = [(left, right) for left, right in halves if left in pieces and right in pieces]
        normalizers = [{"type": "Lowercase"}] * self.options.lowercase + [{"type": "NFC"}]
        decoders = [
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ]
        description: dict[str, Any] = {
            "added_tokens": [],
            "normalizer": {"type": "Sequence", "normalizers": [*normalizers, {"type": "Prepend", "prepend": " "}]},
            "pre_tokenizer": {"type": "Split", "pattern": {"Regex": " [^ ]*"}, "behavior": "Isolated", "invert": False},
            "post_processor": None,
            "decoder": {"type": "Sequence", "decoders": decoders},
            "model": {"type": "BPE", "byte_fallback": True, "vocab": ids, "merges": merges},
        }
        file = json.dumps(description, ensure_ascii=False, separators=(",", ":")).encode()
        settings = {"lowercase": self.options.lowercase}
        return JavaScript(MODULES / "subwords.js", settings=settings, files={"tokenizer": file})

    @cached_property
    def _halves(self) -> dict[int, tuple[int, int]]:
        """For each merged piece, the two that spell it and were learnt earliest."""
        ids = {piece: id for id, piece in enumerate(self.tokens) if id >= _FIRST_PIECE}
        halves = {}
        for piece, id in ids.items():
            pairs = [(piece[:cut], piece[cut:]) for cut in range(1, len(piece))]
            if known := [pair for pair in pairs if pair[0] in ids and pair[1] in ids]:
                left, right = min(known, key=lambda pair: max(ids[half] * (len(half) > 1) for half in pair))
                halves[id] = ids[left], ids[right]
        return halves


def _size(letters: Counter[str], share: float) -> int:
    """More text supports more merges; past a point they only slow the softmax."""
    merges = min(round(2.7 * math.sqrt(letters.total())), _MAX_MERGES)
    return _FIRST_PIECE + min(len(letters), _MAX_ALPHABET) + round(share * merges)


def _as_characters(ids: Iterable[int]) -> str:
    """A character for each id, so that `in` finds a run of ids."""
    return "".join(map(chr, ids))


def _sample(texts: Iterable[str]) -> list[str]:
    """A fixed, evenly drawn sample of the corpus, in parts that SentencePiece accepts."""
    rng = random.Random(0)
    sample: list[str] = []
    parts = (text[at : at + _SAMPLE_CHARACTERS] for text in texts for at in range(0, len(text), _SAMPLE_CHARACTERS))
    for seen, part in enumerate(parts):
        if seen < _SAMPLE_TEXTS:
            sample.append(part)
        elif (slot := rng.randrange(seen + 1)) < _SAMPLE_TEXTS:
            sample[slot] = part
    return sample
