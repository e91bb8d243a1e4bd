"""Tokenizers of the `tokenizers` library: from a tokenizer.json file, or a pretrained model's own."""

import json
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, Self

from pydantic import Field

import condgen
from condgen_pretrained import characters
from condgen_pretrained.hub import WRITERS, Architecture, HubOptions, read_settings, require

_USUAL_STOPS = ("</s>", "<|im_end|>", "<|endoftext|>", "<eos>", "[SEP]")
_SOURCE = "\ue000"  # stands for the input while a template is filled in
_UNKNOWN = "\U0010fffd"  # in no vocabulary, so it comes back as the unknown token
_ODD_SPACE = r"[^\S ]|(?<!\S) | (?!\S)"  # any white space but one space between two words
_TABULATED = range(0x20000), range(0xE0000, 0xE01F0)  # for JavaScript: all characters but the rare ideographs
_MULTILINGUAL_WHISPER = 51_865  # the vocabulary size from which Whisper is multilingual
# Byte-level BPE shows each byte as a printable character: as itself if it is one, and else as one past Latin-1.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class _FastTokenizer(condgen.Tokenizer):
    """Wraps a `tokenizers` tokenizer, and keeps its ids. A special token that stands in a text is ordinary text."""

    requirements: tuple[str, ...] = ("tokenizers",)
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
        if self.unknown in ids or (unseen and not unseen.keys().isdisjoint(ids)):
            return super().decode(ids, unseen).encode(errors="surrogateescape").decode(errors="replace").strip()
        return self._backend.decode(list(ids), skip_special_tokens=True).removeprefix(" ")

    def written(self, token: str, id: int | None) -> str:
        if id in (None, self.unknown) or not token:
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

    def with_tokens(self, changes: Mapping[int, int]) -> Self:
        before, after = ([changes.get(id, id) for id in ids] for ids in (self.ids_before, self.ids_after))
        return replace(self, ids_before=before, ids_after=after)


class ModelTokenizer(_FastTokenizer):
    """A pretrained model's own tokenizer, which is saved together with the model's `architecture`.

    The characters that the training texts need and the model lacks get ids after the model's own. Any other that it
    lacks is paraphrased in a source, and is `unknown` in a target.

    Attributes:
        model_size: The number of the model's own ids.
        added: For each training that added characters: each of those, with the ids of similar tokens.
            None in a model that was saved without this, whose texts get just the model's own ids.
        other_stops: Further ids that end an output.
        suppressed: Ids that the model is not meant to write.
        languages: The id of each language's token, for Whisper, mBART and NLLB.
        default_language: The one that the model names for this side.
    """

    requirements = ("anyascii", "tokenizers")
    scores_unknown = False
    added: list[dict[str, list[int]]] | None
    suppressed: list[int]

    class Options(condgen.TokenizerOptions):
        model: str = Field(min_length=1, json_schema_extra={"format": "name-or-path"})
        """A name on the Hugging Face Hub, or a folder."""
        revision: str | None = None
        """A branch, tag or commit on the Hub; by default main."""

    def __init__(self, options: Options, hub: HubOptions | None = None, *, for_targets: bool = True) -> None:
        """`hub` has the options of the pretrained half that it serves, if it serves one."""
        super().__init__(options)
        self._hub = hub or HubOptions(model=options.model, revision=options.revision)
        self._serves_its_model, self._for_targets = hub is not None, for_targets

    @classmethod
    def of(cls, hub: HubOptions, *, for_targets: bool) -> Self:
        return cls(cls.Options(type="pretrained", model=hub.model, revision=hub.revision), hub, for_targets=for_targets)

    def fit(self, texts: Iterable[str]) -> None:
        architecture, folder = Architecture.fetch(self._hub)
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
        generation = {**architecture.settings, **read_settings(folder / "generation_config.json")}
        stops = [id for ids in (stop, generation.get("eos_token_id")) for id in _as_list(ids)] or [0]
        stop, *other_stops = dict.fromkeys(stops)
        stored = {
            "stop": stop,
            "template": asdict(template),
            "added": [],
            "other_stops": other_stops,
            "suppressed": [id for id in _as_list(generation.get("suppress_tokens")) if id not in stops],
            "language": None,
        }
        self._set_up(architecture, backend.to_str(), stored)
        if self.languages and architecture.family != "speech" and self._serves_its_model:
            self._find_default_language(read_settings(folder / "tokenizer_config.json"), generation)
        if self._hub.grow_vocabulary is not False:
            self.extend(texts)

    def extend(self, texts: Iterable[str]) -> None:
        """Adds the characters that the texts need, and lifts the suppression of the tokens in them."""
        seen: set[str] = set()
        suppressed = set(self.suppressed if self._for_targets else ())
        for text in map(self.normalize, texts):
            seen.update(text.replace(" ", ""))
            if re.search(r"(?<!\S) | (?!\S)" if self._for_targets else "\n ", text):  # of a source's, only indents
                seen.add(" ")
            if suppressed:
                suppressed.difference_update(self.tokenize(text))
        new = [character for character in sorted(seen - self._added_ids.keys()) if self._needs_token(character)]
        self.suppressed = sorted(suppressed)
        self._set_added([*(self.added or []), *([{c: self._similar_ids(c) for c in new}] if new else [])])

    def save(self) -> dict[str, bytes]:
        stored = {
            "stop": self.stop,
            "template": asdict(self.template),
            "added": self.added,
            "other_stops": self.other_stops,
            "suppressed": self.suppressed,
            "language": self.default_language,
        }
        return super().save() | self.architecture.save() | {"template.json": json.dumps(stored).encode()}

    def load(self, files: Mapping[str, bytes]) -> None:
        architecture = Architecture.load(self._hub, files)
        self._set_up(architecture, files["tokenizer.json"].decode(), json.loads(files["template.json"]))

    def encode_plain(self, text: str) -> tuple[list[int], list[int]]:
        """The ids and their starts. A word after added white space, such as a line break, keeps its usual tokens."""
        if self.added is None or self.lossless:
            return super().encode_plain(text)
        tokens, start = [], 0
        for space in re.finditer(_ODD_SPACE, text):
            if space[0] in self._added_ids:
                tokens += [*self._encode_words(text, start, space.start()), (self._added_ids[space[0]], space.start())]
                start = space.end()
        tokens += self._encode_words(text, start, len(text))
        return [id for id, _ in tokens], [start for _, start in tokens]

    def decode(self, ids: Sequence[int], unseen: Mapping[int, str] | None = None) -> str:
        if not any(self.model_size <= id < len(self) for id in ids):
            return super().decode(ids, unseen)
        text = ""
        for id in ids:
            piece = self.written(self.tokens[id], id) if id < len(self) else (unseen or {})[id]
            drops_space = id < self.model_size and not text[-1:].strip()
            text += piece.removeprefix(" ") if drops_space else piece
        return text

    def written(self, token: str, id: int | None) -> str:
        return super().written(token, None if id is None or id >= self.model_size else id)

    def language_id(self, code: str | None) -> int | None:
        """The token of a language, by default the model's own; or None if there is neither."""
        name, code = self.architecture.name, code or self.default_language
        if code is None or code in self.languages:
            return self.languages.get(code or "")
        if self.languages:
            raise condgen.CondgenError(f"{name} has no language '{code}'. {self._some_languages(code)}")
        if self.architecture.family != "speech":
            raise condgen.CondgenError(f"{name}: 'language' is for Whisper, mBART and NLLB. Leave it out.")
        if code != "en":
            raise condgen.CondgenError(f"{name} knows only English. Leave 'language' out, or choose another model.")
        return None

    def lacks(self, character: str) -> bool:
        """Whether a source's character reaches the model only as a paraphrase."""
        paraphrases = self.added is not None and not self.lossless
        return paraphrases and self._stand_in(character) not in (character, _UNKNOWN)

    @property
    def ordinary_ids(self) -> list[int]:
        """Those of the model's own tokens that stand for text."""
        return [id for id in range(self.model_size) if self.tokens[id] and id not in self._special]

    def javascript(self) -> condgen.JavaScript | None:
        """For T5's kind of tokenizer. What it does to each character is given as a table, its normalizer included."""
        description = json.loads(file := super().save()["tokenizer.json"])
        kinds = description["model"]["type"], (description["decoder"] or {}).get("type")
        is_t5 = "t5" in self.architecture.settings["model_type"] and kinds == ("Unigram", "Metaspace")
        if not is_t5 or self.lossless or self.added is None:
            return None
        normalizer = self._backend.normalizer
        normalized = cache(normalizer.normalize_str if normalizer else str)
        assigned = (c for c in map(chr, chain(*_TABULATED)) if unicodedata.category(c) not in ("Cn", "Co", "Cs"))
        stand_ins = {character: self._stand_in(character) for character in (*assigned, *self._added_ids)}
        table = {
            "stand_ins": {
                character: "".join(map(normalized, stand_in))
                for character, stand_in in stand_ins.items()
                if stand_in != _UNKNOWN or not self._for_targets
            },
            "foreign": "".join(c for c in stand_ins if self.lacks(c) and characters.is_in_another_script(c)),
        }
        settings = {
            "name": Path(self.options.model).name,
            "stop": self.stop,
            "unknown": self.unknown,
            "special": sorted(self._special),
            "added": list(self._added_ids),
            "model_size": self.model_size,
            "for_targets": self._for_targets,
            "lowercase": self.options.lowercase,
        }
        files = {"tokenizer": file, "characters": json.dumps(table, ensure_ascii=False, separators=(",", ":")).encode()}
        return condgen.JavaScript(Path(__file__).with_name("t5.js"), settings=settings, files=files, locates=False)

    def _set_up(self, architecture: Architecture, serialized: str, stored: Mapping[str, Any]) -> None:
        self.architecture, self.model_size = architecture, architecture.facts["vocab_size"]
        self.stop, self.template = stored["stop"], Template(**stored["template"])
        self.other_stops: list[int] = stored.get("other_stops", [])
        self.suppressed = stored.get("suppressed", [])
        self.default_language: str | None = stored.get("language", "en" if architecture.family == "speech" else None)
        self._use(serialized, self.model_size)
        if not self._special.issuperset(range(self.model_size, len(self))):  # no text gives a special one
            raise architecture.unsupported(f"its tokenizer has {len(self):,} ids, and the model {self.model_size:,}")
        self._special = {id for id in self._special if id < self.model_size}
        self._set_added(stored.get("added"))
        self.languages = self._find_languages()
        continues_a_prompt = architecture.family in ("causal", "speech") and not self.template.is_chat
        self.leading_space = " " if self._for_targets and continues_a_prompt and not self._adds_leading_space() else ""

    def _set_added(self, added: list[dict[str, list[int]]] | None) -> None:
        spellings = [character for group in added or () for character in group]
        self.added, self.tokens = added, self.tokens[: self.model_size] + spellings
        self._added_ids = {character: id for id, character in enumerate(spellings, self.model_size)}
        self._stand_ins: dict[str, str] = {}

    def _encode_words(self, text: str, start: int, end: int) -> list[tuple[int, int]]:
        """The id and the start of each token in a span of the text."""
        stand_ins = list(map(self._stand_in, text[start:end]))
        plain, origins = "".join(stand_ins), [at for at, stand_in in enumerate(stand_ins, start) for _ in stand_in]
        encoding, tokens = self._backend.encode(plain, add_special_tokens=False), []
        for id, (first, last) in zip(encoding.ids, encoding.offsets, strict=True):
            if id != self.unknown and id not in self._special:
                tokens.append((id, origins[min(first, len(origins) - 1)]))
                continue
            # A run of unknown characters, or a special token that was typed: each character stands for itself.
            for at in range(first, last):
                known = self._added_ids.get(text[origins[at]], self._backend.token_to_id(plain[at]))
                tokens.append((self.unknown if known is None else known, origins[at]))
        return tokens

    def _stand_in(self, character: str) -> str:
        """What the model's own tokenizer is given for a character."""
        if character not in self._stand_ins:
            if character == " " or (character not in self._added_ids and self._knows(character)):
                self._stand_ins[character] = character
            elif character in self._added_ids or self._for_targets:
                self._stand_ins[character] = _UNKNOWN
            else:
                readable = (text for text in characters.paraphrases(character) if all(map(self._knows, text)))
                self._stand_ins[character] = next(readable, _UNKNOWN)
        return self._stand_ins[character]

    def _knows(self, character: str) -> bool:
        """Whether the model's own tokens write the character exactly; or, in a source, read it with its meaning."""
        normalizer, ids = self._backend.normalizer, self._backend.encode(character, add_special_tokens=False).ids
        is_kept = not character.isspace() and character in (
            normalizer.normalize_str(character) if normalizer else character
        )
        return self.unknown not in ids and (is_kept or not (self._for_targets or characters.is_number_form(character)))

    def _needs_token(self, character: str) -> bool:
        return not self.lossless and (character in " \n\t" or not self._knows(character))

    def _similar_ids(self, character: str) -> list[int]:
        ids = [id for id in map(self._backend.token_to_id, characters.lookalike(character)) if id is not None]
        return ids or [self.unknown or 0]

    def _find_languages(self) -> dict[str, int]:
        is_speech = self.architecture.family == "speech"
        pattern = re.compile(r"<\|([a-z]{2,3})\|>" if is_speech else r"([a-z]{2,3}_[A-Z][A-Za-z]{1,3})")
        ids = {found[1]: id for id in sorted(self._special) if (found := pattern.fullmatch(self.tokens[id]))}
        in_template = not set(ids.values()).isdisjoint(self.template.ids_before + self.template.ids_after)
        return ids if (self.model_size >= _MULTILINGUAL_WHISPER if is_speech else in_template) else {}

    def _find_default_language(self, settings: Mapping[str, Any], generation: Mapping[str, Any]) -> None:
        """Takes the language that a translator's files name for this side. Without one, it must be told."""
        firsts = generation.get("forced_bos_token_id"), generation.get("decoder_start_token_id")
        forced = [code for code, id in self.languages.items() if id in firsts]
        named = [*forced, settings.get("tgt_lang")] if self._for_targets else [settings.get("src_lang")]
        self.default_language = next(filter(self.languages.__contains__, named), None)
        if not (self.default_language or self._hub.language):
            half = "decoder" if self._for_targets else "encoder"
            raise condgen.CondgenError(f"{self._hub.model} needs a 'language' for its {half}. {self._some_languages()}")

    def _some_languages(self, wanted: str = "en") -> str:
        nearest = sorted(self.languages, key=lambda code: not code.startswith(wanted[:2].lower()))
        return f"Give a code such as {', '.join(nearest[:3])}."

    def _adds_leading_space(self) -> bool:
        """Whether it puts a space before a text, as SentencePiece does and GPT-2's tokenizer does not."""
        first = self.encode_plain("a")[0][0]
        return self.written(self.tokens[first], first).startswith(" ")


def _as_list(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else ids or []


def _from_transformers(folder: Path) -> tuple[Any, str | None, int | None]:
    """The `tokenizers` tokenizer, any chat template as filled in with `_SOURCE`, and the id that ends a text."""
    auto = require().AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    message = [{"role": "user", "content": _SOURCE}]
    chat = auto.chat_template and auto.apply_chat_template(message, add_generation_prompt=True, tokenize=False)
    return auto.backend_tokenizer, chat, auto.eos_token_id


def _template(backend: Any, chat: str | None) -> Template:
    """The template around an input. A chat's is kept as plain data, so that loading a model never runs it."""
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
    """One side's `tokenizers` tokenizer, from its SentencePiece model and the shared ids. transformers has none."""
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
