"""Prepares inputs for a pretrained encoder: text and tables with its tokenizer, pictures at its size, and sound."""

import json
import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import groupby, islice, pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from pydantic import Field, PositiveInt

import condgen
from condgen_image.pictures import PictureFeaturizer
from condgen_pretrained.characters import is_in_another_script
from condgen_pretrained.hub import Architecture, HubOptions
from condgen_pretrained.sound import SoundInputs
from condgen_pretrained.tokenizer import ModelTokenizer
from condgen_table.cells import CELLS, Cell, read_cells
from condgen_table.featurizer import TableFeaturizer
from condgen_table.triples import FIELDS as TRIPLE

MAX_TOKENS = 4096  # for a model with relative positions, whose attention still grows with their square
_MAX_WARNINGS = 5
_TABLES = "tables"  # an empty file: it was trained on tables, so a text may be one that was typed
logger = logging.getLogger("condgen")


class PretrainedFeaturizer(condgen.Featurizer):
    """Delegates to the featurizer that suits the model, which is known only once that is fetched or loaded."""

    class Options(HubOptions):
        prompt: str = ""
        """Text to put before each input, such as "summarize: "; or around it, with {source} in its place."""
        size: int | None = Field(default=None, ge=16, le=1024)
        """Pictures: the side that they are scaled to. By default the model's own."""
        grid: PositiveInt = 7
        """Pictures: the patches are averaged down to at most this many along each side."""
        trim: bool | None = None
        """Sound: cut Whisper's 30-second window to the clip, which is many times faster, but needs tuning.
        By default true, except under `train.steps: 0`."""

    inner: "TextInputs | PictureInputs | SoundInputs"

    def fit(self, values: Iterable[Any]) -> None:
        architecture, folder = Architecture.fetch(self.options)
        if architecture.family == "picture encoder":
            path = folder / "preprocessor_config.json"
            self.load(architecture.save() | {"preprocessor.json": path.read_bytes() if path.exists() else b"{}"})
        elif architecture.family == "speech":
            self.load(architecture.save())
        else:
            tokenizer = ModelTokenizer.of(self.options, for_targets=False)
            tokenizer.fit(())
            has_tables = any(not _is_text(value) for value in islice(values, 1))
            self.load(tokenizer.save() | ({_TABLES: b""} if has_tables else {}))
            if self.options.grow_vocabulary is not False:
                self.extend(values)

    def extend(self, values: Iterable[Any]) -> None:
        """Only the tuned encoder of a model that also writes gains characters."""
        is_tuned = getattr(self.options, "finetune", None) is not False
        if isinstance(self.inner, TextInputs) and self.architecture.family == "encoder-decoder" and is_tuned:
            self.tokenizer.extend(map(self.inner.prompted, values))
            self._files |= self.tokenizer.save()

    def save(self) -> Mapping[str, bytes]:
        return self._files | self.architecture.save()

    def load(self, files: Mapping[str, bytes]) -> None:
        self._files, self.architecture = dict(files), Architecture.load(self.options, files)
        if self.architecture.family == "speech":
            self.options.refuse("language", meant_for="Whisper's decoder, and not its encoder")
            self.inner = SoundInputs(self.options, self.architecture)
        else:
            self.options.refuse("trim", meant_for="a model that reads sound")
            self.inner = (PictureInputs if "preprocessor.json" in files else TextInputs)(self.options, files)
        self.extensions, self.tokenizer = self.inner.extensions, self.inner.tokenizer
        self.requirements = ("pillow", *ModelTokenizer.requirements, *self.inner.requirements)

    def featurize(self, value: Any) -> condgen.Arrays:
        return self.inner.featurize(value)

    def split(self, value: Any, longest: int | None) -> Iterable[Any]:
        return self.inner.split(value, longest)

    def filled_fields(self, value: Any) -> Collection[str]:
        return self.inner.filled_fields(value)

    def input_warnings(self, value: Any) -> Sequence[str]:
        return self.inner.input_warnings(value)

    def readable_extensions(self) -> Sequence[str]:
        return self.inner.readable_extensions()

    def texts(self, value: Any) -> Sequence[str]:
        return self.inner.texts(value)

    def labels(self, value: Any) -> Sequence[condgen.Label]:
        return self.inner.labels(value)

    def picture(self, value: Any) -> Any:
        return self.inner.picture(value)

    def playable_file(self, value: Any) -> tuple[str, bytes] | None:
        return self.inner.playable_file(value)

    def duration(self, value: Any) -> float | None:
        return self.inner.duration(value)

    def perturb(self, arrays: condgen.Arrays, rng: np.random.Generator) -> condgen.Arrays:
        return self.inner.perturb(arrays, rng)

    def phrases(self, value: Any, fields: Sequence[str]) -> Sequence[str] | None:
        return self.inner.phrases(value, fields)

    def size(self, arrays: condgen.Arrays) -> int:
        return self.inner.size(arrays)

    def limited_length(self, arrays: condgen.Arrays) -> int:
        return self.inner.limited_length(arrays)

    def javascript(self) -> condgen.JavaScript | None:
        return self.inner.javascript()


class TextInputs(condgen.Featurizer):
    """A text or a table to `tokens` [S]: within the prompt, and that within the model's template."""

    tokenizer: ModelTokenizer

    def __init__(self, options: Any, files: Mapping[str, bytes]) -> None:
        super().__init__(options)
        options.refuse("size", "grid", meant_for="pictures, and this model reads text")
        self.tokenizer = ModelTokenizer.of(options, for_targets=False)
        self.tokenizer.load(files)
        self.max_tokens = self.tokenizer.architecture.facts.get("max_position_embeddings", MAX_TOKENS)
        before, _, after = options.prompt.partition("{source}")
        template, language = self.tokenizer.template, self.tokenizer.language_id(options.language)
        if language is not None:
            template = template.with_tokens(dict.fromkeys(self.tokenizer.languages.values(), language))
        self._template, self._before, self._after = template, template.text_before + before, after + template.text_after
        self._reads_tables = _TABLES in files
        self._warned: set[str] = set()

    def prompted(self, value: Any) -> str:
        return self._before + self._as_text(value) + self._after

    def featurize(self, value: Any) -> condgen.Arrays:
        text = self._as_text(value)
        ids = self.tokenizer.encode(prompted := self._before + text + self._after)
        self._check_script(text)
        for message in self._unspellable(prompted) if self.tokenizer.unknown in ids else ():
            if self.tokenizer.added is not None:
                raise condgen.CondgenError(f"{message} Remove it, or choose another model.")
            if message not in self._warned and len(self._warned) < _MAX_WARNINGS:
                self._warned.add(message)
                logger.warning(f"{message} A model that is trained anew can.")
        ids = [*self._template.ids_before, *ids, *self._template.ids_after] or [self.tokenizer.stop]
        if len(ids) > self.max_tokens:
            raise condgen.TooLong(
                f"the input has {len(ids):,} tokens, and {self.options.model} reads {self.max_tokens:,}. Shorten it."
            )
        return {"tokens": np.array(ids, np.int32)}

    def filled_fields(self, value: Any) -> set[str]:
        return set() if self._is_prose(value) else {cell.field for cell in read_cells(value)}

    def _is_prose(self, value: Any) -> bool:
        return _is_text(value) and not (self._reads_tables and TableFeaturizer.recognizes(value))

    def input_warnings(self, value: Any) -> list[str]:
        return self._unspellable(self._as_text(value))

    def texts(self, value: Any) -> list[str]:
        """The input's text at each position; empty at those of the prompt and the template."""
        template, text = self._template, self._as_text(value)
        starts = [max(t.start - len(self._before), 0) for t in self.tokenizer.locate(self._before + text + self._after)]
        pieces = [(text + " ")[start:end] for start, end in pairwise([*starts, len(text) + 1])]
        return [*[""] * len(template.ids_before), *pieces, *[""] * len(template.ids_after)] or [""]

    def phrases(self, value: Any, fields: Sequence[str]) -> list[str] | None:
        cells = read_cells(value)
        return None if all(cell.field == "value" for cell in cells) else [c.value for c in cells if c.is_in(fields)]

    def javascript(self) -> condgen.JavaScript:
        settings = {
            "before": self._before,
            "after": self._after,
            "ids_before": self._template.ids_before,
            "ids_after": self._template.ids_after,
            "max_tokens": self.max_tokens,
            "reads_tables": self._reads_tables,
        }
        module, parts = Path(__file__).with_name("prompt.js"), {"tokenizer": self.tokenizer}
        return condgen.JavaScript(module, settings=settings, parts=parts, imports=(CELLS,), locates=False)

    def _as_text(self, value: Any) -> str:
        """A table reads "name: The Eagle | food: French", and a triple "Rome | country | Italy".

        A semicolon stands between records.
        """
        if self._is_prose(value):
            words = value if isinstance(value, list | tuple) else [value]
            text = self.tokenizer.normalize(" ".join(map(str, words))).strip()
        else:
            records = groupby(read_cells(value), lambda cell: cell.entity)
            text = "; ".join(_record_as_text(list(cells)) for _, cells in records)
        try:
            text.encode()
        except UnicodeEncodeError:
            message = "the text holds half of a surrogate pair, as a cut emoji does. Remove it."
            raise condgen.CondgenError(message) from None
        return text

    def _check_script(self, text: str) -> None:
        """A foreign name can be transliterated, but a text that is mostly in an unknown script would be noise."""
        lacking = {c for c in set(text) if is_in_another_script(c) and self.tokenizer.lacks(c)}
        words = [word for word in text.split() if not lacking.isdisjoint(word)]
        if 2 * sum(map(lacking.__contains__, text)) > sum(map(str.isalpha, text)):
            raise condgen.CondgenError(
                f"{self.options.model} cannot read the script of {words[0]!r:.40}. Choose a multilingual model."
            )

    def _unspellable(self, text: str) -> list[str]:
        unknown = (
            token.spelling.strip() for token in self.tokenizer.locate(text) if token.id == self.tokenizer.unknown
        )
        return [
            f"The tokenizer of {self.options.model} cannot spell {spelling!r:.40} in an input."
            for spelling in list(dict.fromkeys(unknown))[:_MAX_WARNINGS]
        ]


def _is_text(value: Any) -> bool:
    """Whether the value is a text, a number or a list of words."""
    return all(isinstance(item, str | int | float) for item in (value if isinstance(value, list | tuple) else [value]))


def _record_as_text(cells: list[Cell]) -> str:
    if sorted(cell.name for cell in cells) == sorted(TRIPLE):
        return " | ".join(cell.value for cell in sorted(cells, key=lambda cell: TRIPLE.index(cell.name)))
    return " | ".join(f"{cell.field}: {cell.value}" for cell in cells)


class PictureInputs(PictureFeaturizer):
    """A picture to `pixels` [side, side, 3]. The memory is the class token, and then the pooled grid of patches."""

    def __init__(self, options: Any, files: Mapping[str, bytes]) -> None:
        options.refuse("prompt", "language", meant_for="text, and this model reads pictures")
        self.settings, facts = json.loads(files["preprocessor.json"]), Architecture.load(options, files).facts
        usual = self.settings.get("crop_size") or self.settings.get("size") or facts["image_size"]
        side = options.size or (min(usual.values()) if isinstance(usual, dict) else usual)
        self.patches = side // facts["patch_size"]  # along each side
        if not self.patches:
            raise condgen.CondgenError(f"size is {side}, less than one patch of {options.model}. Raise it.")
        super().__init__(SimpleNamespace(side=side, grid=min(options.grid, self.patches)))

    def labels(self, value: Any) -> list[condgen.Label]:
        return [condgen.Label("whole picture"), *super().labels(value)]

    def size(self, arrays: condgen.Arrays) -> int:
        """The number of patches before pooling, since the cost of tuning the encoder follows that."""
        return self.patches**2

    def limited_length(self, arrays: condgen.Arrays) -> int:
        return 1 + self.options.grid**2
