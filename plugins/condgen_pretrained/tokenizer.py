"""Tokenizers of the `tokenizers` library: from a tokenizer.json file, or a pretrained model's own."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import Field

import condgen
from condgen_pretrained.hub import WRITERS, Architecture, HubOptions, require

_USUAL_STOPS = ("</s>", "<|im_end|>", "<|endoftext|>", "<eos>", "[SEP]")
_SOURCE = "\ue000"  # stands for the input while a template is filled in
# Byte-level BPE shows each byte as a printable character: as itself if it is one, and else as one past Latin-1.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class _FastTokenizer(condgen.Tokenizer):
    """Ids are the wrapped tokenizer's own. A special token that stands in a text is ordinary text."""

    requirements = ("tokenizers",)
    pad = None
    leading_space = ""  # what comes before a text, so that its first word is spelt like any other

    def tokenize(self, text: str) -> list[int]:
        return self.encode_plain(self.leading_space + text)[0] if text else []

    def encode_plain(self, text: str) -> tuple[list[int], list[int]]:
        """The ids of a text, and the character at which each starts."""
        encoding = self._backend.encode(text, add_special_tokens=False)
        fallback = self.unknown  # a unigram model can find a special token among its ordinary pieces
        ids = [fallback if id in self._special and fallback is not None else id for id in encoding.ids]
        return ids, [start for start, _ in encoding.offsets]

    def locate(self, text: str) -> list[condgen.Token]:
        text = self.normalize(text)
        ids, starts = self.encode_plain(self.leading_space + text) if text else ([], [])
        starts = [max(start - len(self.leading_space), 0) for start in starts]
        return [
            condgen.Token(id, text[start:end] if id == self.unknown else self.tokens[id], start)
            for id, start, end in zip(ids, starts, [*starts[1:], len(text)], strict=False)
        ]

    def decode(self, ids: Sequence[int], unseen: Mapping[int, str] | None = None) -> str:
        if unseen and not unseen.keys().isdisjoint(ids):
            return super().decode(ids, unseen).encode(errors="surrogateescape").decode(errors="replace").strip()
        return self._backend.decode(list(ids), skip_special_tokens=True).removeprefix(" ")

    def written(self, token: str, id: int | None) -> str:
        if id is None or not token:
            return token
        if id in self._special:
            return ""
        if self._is_byte_level and set(token) <= _BYTES.keys():
            return bytes(map(_BYTES.__getitem__, token)).decode(errors="surrogateescape")
        if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", token):
            return bytes.fromhex(byte[1]).decode(errors="surrogateescape")
        # A decoder drops the space before a text's first token, so this one is decoded as a second.
        return self._backend.decode([self._anchor, id]).removeprefix(self._backend.decode([self._anchor]))

    def save(self) -> dict[str, bytes]:
        return {"tokenizer.json": self._backend.to_str().encode()}

    def _use(self, serialized: str, size: int = 0) -> None:
        """`size` is the least number of ids, for a model that has more than its tokenizer."""
        self._backend = backend = require("tokenizers").Tokenizer.from_str(serialized)
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True
        spellings = {id: token for token, id in backend.get_vocab().items()}
        self.tokens = [spellings.get(id, "") for id in range(max(size, max(spellings) + 1))]
        self._special = {id for id, token in backend.get_added_tokens_decoder().items() if token.special}
        self._anchor = next((id for id in sorted(spellings) if spellings[id].isalpha()), 0)
        description = json.loads(serialized)
        model, self._is_byte_level = description["model"], "ByteLevel" in json.dumps(description["decoder"])
        self.unknown = (
            None if self._is_byte_level else model.get("unk_id", backend.token_to_id(model.get("unk_token") or ""))
        )
        self.lossless = self.unknown is None or bool(model.get("byte_fallback"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._backend.encode_special_tokens = True  # which the library does not pickle


class JsonTokenizer(_FastTokenizer):
    """A tokenizer.json file, for a model that is trained from scratch."""

    class Options(condgen.TokenizerOptions):
        path: Path
        """The tokenizer.json file."""
        stop: str | None = None
        """The token that ends a text. By default a usual one, such as </s>; or a new one if there is none."""

    def fit(self, texts: Iterable[str]) -> None:
        path, library = self.options.path, require("tokenizers")
        if self.options.size:
            raise condgen.CondgenError(f"The tokenizer's size is that of {path}. Leave 'size' out.")
        try:
            backend = library.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises no narrower kind
            raise condgen.CondgenError(
                f"{path} cannot be read as a tokenizer.json ({error}). Check the path."
            ) from None
        backend.add_special_tokens([self._stop_token(backend)])
        self.load({"tokenizer.json": backend.to_str().encode()})

    def load(self, files: Mapping[str, bytes]) -> None:
        self._use(files["tokenizer.json"].decode())
        self.stop = self._backend.token_to_id(self._stop_token(self._backend))

    def _stop_token(self, backend: Any) -> str:
        usual = (token for token in _USUAL_STOPS if backend.token_to_id(token) is not None)
        return self.options.stop or next(usual, _USUAL_STOPS[0])


@dataclass(frozen=True)
class Template:
    """What a model expects around an input: special tokens, and in a chat template also text."""

    ids_before: list[int]
    text_before: str
    text_after: str
    ids_after: list[int]
    is_chat: bool


class ModelTokenizer(_FastTokenizer):
    """A pretrained model's own tokenizer, which is saved together with the model's `architecture`."""

    class Options(condgen.TokenizerOptions):
        model: str = Field(min_length=1, json_schema_extra={"format": "name-or-path"})
        """A name on the Hugging Face Hub, or a folder."""
        revision: str | None = None
        """A branch, tag or commit on the Hub; by default main."""

    def __init__(self, options: Options, *, for_targets: bool = True) -> None:
        super().__init__(options)
        self._hub_options, self._for_targets = HubOptions(model=options.model, revision=options.revision), for_targets

    @classmethod
    def of(cls, hub: HubOptions, *, for_targets: bool) -> Self:
        return cls(cls.Options(type="pretrained", model=hub.model, revision=hub.revision), for_targets=for_targets)

    def fit(self, texts: Iterable[str]) -> None:
        architecture, folder = Architecture.fetch(self._hub_options)
        if self._for_targets and architecture.family not in WRITERS:
            raise architecture.unsupported(f"it is a {architecture.family}, and cannot write")
        if (folder / "target_vocab.json").exists():
            raise architecture.unsupported("it has a vocabulary for each side")
        with architecture.checking():
            if (folder / "source.spm").exists():
                backend, chat, stop = _marian(folder, "target" if self._for_targets else "source"), None, None
            else:
                backend, chat, stop = _from_transformers(folder)
        if backend.get_vocab_size(with_added_tokens=False) <= len(backend.get_added_tokens_decoder()) + 1:
            raise condgen.CondgenError(f"{architecture.name} has no tokenizer. Save one into its folder.")
        backend.no_padding()
        template = _template(backend, chat)
        # Llama's tokenizer puts a space only at the very start, and not in a chat after a special token.
        marks_start = getattr(backend.pre_tokenizer, "prepend_scheme", None) == "first"
        if marks_start and template.is_chat and template.ids_before and not self._for_targets:
            backend.pre_tokenizer.prepend_scheme = "never"
        stop = architecture.settings.get("eos_token_id", 0) if stop is None else stop
        self._set_up(architecture, backend.to_str(), stop, template)

    def save(self) -> dict[str, bytes]:
        own = {"stop": self.stop, "template": asdict(self.template)}
        return super().save() | self.architecture.save() | {"template.json": json.dumps(own).encode()}

    def load(self, files: Mapping[str, bytes]) -> None:
        architecture, own = Architecture.load(self._hub_options, files), json.loads(files["template.json"])
        self._set_up(architecture, files["tokenizer.json"].decode(), own["stop"], Template(**own["template"]))

    def _set_up(self, architecture: Architecture, serialized: str, stop: int, template: Template) -> None:
        self.architecture, self.stop, self.template = architecture, stop, template
        self._use(serialized, size := architecture.facts["vocab_size"])
        if len(self) > size:
            raise architecture.unsupported(f"its tokenizer has {len(self):,} ids, and the model {size:,}")
        continues_a_prompt = self._for_targets and architecture.family in ("causal", "speech") and not template.is_chat
        self.leading_space = " " if continues_a_prompt and not self._adds_leading_space() else ""

    def _adds_leading_space(self) -> bool:
        """True of SentencePiece, and not of GPT-2's tokenizer."""
        first = self.encode_plain("a")[0][0]
        return self.written(self.tokens[first], first).startswith(" ")


def _from_transformers(folder: Path) -> tuple[Any, str | None, int | None]:
    """The `tokenizers` tokenizer, any chat template as filled in with `_SOURCE`, and the id that ends a text."""
    auto = require().AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    message = [{"role": "user", "content": _SOURCE}]
    chat = auto.chat_template and auto.apply_chat_template(message, add_generation_prompt=True, tokenize=False)
    return auto.backend_tokenizer, chat, auto.eos_token_id


def _template(backend: Any, chat: str | None) -> Template:
    """A chat template is rendered once and kept as plain data, so that loading a model never runs it."""
    if not chat:
        encoding = backend.encode("a")
        first, count = encoding.special_tokens_mask.index(0), encoding.special_tokens_mask.count(0)
        return Template(encoding.ids[:first], "", "", encoding.ids[first + count :], False)
    special = backend.get_added_tokens_decoder()
    before, _, after = chat.partition(_SOURCE)
    head, tail = (backend.encode(text, add_special_tokens=False) for text in (before, after))
    # The plain text next to the input is tokenized together with it.
    start = max((end for id, (_, end) in zip(head.ids, head.offsets, strict=True) if id in special), default=0)
    end = min((at for id, (at, _) in zip(tail.ids, tail.offsets, strict=True) if id in special), default=len(after))
    ids_before, ids_after = (
        backend.encode(text, add_special_tokens=False).ids for text in (before[:start], after[end:])
    )
    return Template(ids_before, before[start:], after[:end], ids_after, True)


def _marian(folder: Path, side: str) -> Any:
    """Marian has a SentencePiece model for each side and one table of ids, which transformers cannot export."""
    library = require("tokenizers")
    model = require("sentencepiece.sentencepiece_model_pb2").ModelProto.FromString(
        (folder / f"{side}.spm").read_bytes()
    )
    ids, scores = json.loads((folder / "vocab.json").read_bytes()), {piece.piece: piece.score for piece in model.pieces}
    # The other side's pieces serve only for single characters that this side lacks.
    pieces = [(piece, scores.get(piece, -1e4 * len(piece) ** 2)) for piece in sorted(ids, key=ids.get)]
    backend = library.Tokenizer(library.models.Unigram(pieces, ids["<unk>"]))
    if model.normalizer_spec.precompiled_charsmap:
        backend.normalizer = library.normalizers.Precompiled(model.normalizer_spec.precompiled_charsmap)
    splitters = [library.pre_tokenizers.WhitespaceSplit(), library.pre_tokenizers.Metaspace()]
    backend.pre_tokenizer, backend.decoder = library.pre_tokenizers.Sequence(splitters), library.decoders.Metaspace()
    backend.post_processor = library.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", ids["</s>"])])
    backend.add_special_tokens(["</s>", "<unk>", "<pad>"])
    backend.add_tokens([piece for piece in ids if re.fullmatch(">>.+<<", piece)])  # they choose the target language
    return backend
