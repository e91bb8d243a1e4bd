"""Turns a table into arrays, with a position for each token of each value."""

import difflib
import json
import logging
import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import Field, model_validator

import condgen
from condgen_table.cells import CELLS, Cell, normalize_field, numbers_in, read_cells
from condgen_table.substitution import substitute
from condgen_table.triples import FIELDS as TRIPLE

MAX_POSITIONS = 10_000
PLACES = 8  # later tokens of a value, and later rows of a list, share the last place
MAGNITUDES = 5
_MISSPELT = 0.75  # how alike an unknown field and an absent one must be
_WORDS = "training.words.json"  # for `substitute`
logger = logging.getLogger("condgen")


class TableFeaturizer(condgen.Featurizer):
    """Gives `tokens`, `fields` and `entities` [S], `places` [S, 3] and `magnitudes` [S, 5]. The last row is empty."""

    class Options(condgen.Options):
        tokenizer: condgen.TokenizerOptions = condgen.TokenizerOptions(type="words")
        substitute: list[str] = []
        """Fields whose values are, in some training pairs, replaced by invented ones in table and text alike.
        With a decoder that copies, this teaches it names that the data has too few of."""
        substitute_rate: float = Field(default=0.3, ge=0, le=1)
        """The share of those values that is replaced."""

        @model_validator(mode="after")
        def _values_keep_their_tokens(self) -> Self:
            if getattr(self.tokenizer, "dropout", 0):
                raise ValueError("a table's tokenizer takes no dropout")
            return self

    def __init__(self, options: Any) -> None:
        super().__init__(options)
        self.text = condgen.TextFeaturizer(options)
        self.tokenizer = self.text.tokenizer
        self.fields: dict[str, int] = {}
        self._scales: dict[str, list[float]] = {}  # by a field's last name: the mean and std of its numbers
        self._words: list[str] = []
        self._ignored: set[str] = set()
        self._tokenize = lru_cache(2**16)(self._tokenize_uncached)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_tokenize": None}  # an lru_cache does not pickle

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _tokenize=lru_cache(2**16)(self._tokenize_uncached))

    @classmethod
    def recognizes(cls, value: Any) -> bool:
        return any(cell.field != "value" for cell in read_cells(value))

    def fit(self, values: Iterable[Any]) -> None:
        fields: set[str] = set()
        words: set[str] = set()
        sums: dict[str, Any] = defaultdict(lambda: np.zeros(3))

        def texts() -> Iterator[str]:
            for cell in (cell for table in values for cell in read_cells(table)):
                fields.add(cell.field)
                if (number := _number_of(cell)) is not None:
                    sums[cell.name] += (1, number, number**2)
                if self.options.substitute and len(words) < 10_000:
                    words.update(filter(str.isalpha, cell.value.split()))
                yield cell.value

        self.tokenizer.fit(texts())
        self._check_known(self.options.substitute, sorted(fields), "substitute")
        scales = {
            name: [total / count, math.sqrt(max(squares / count - (total / count) ** 2, 0)) or 1]
            for name, (count, total, squares) in sorted(sums.items())
        }
        self._restore({"fields": sorted(fields), "scales": scales, "words": sorted(words)})

    def extend(self, values: Iterable[Any]) -> None:
        self.text.extend(cell.value for table in values for cell in read_cells(table))

    def featurize(self, value: Any) -> condgen.Arrays:
        cells = self._cells(value)
        entities = {entity: index for index, entity in enumerate(dict.fromkeys(cell.entity for cell in cells), 1)}
        rows, magnitudes = [], []
        for cell, features in zip(cells, self._magnitudes(cells), strict=True):
            ids = self._tokenize(cell.value)[0]
            for index, id in enumerate(ids):
                rows.append((id, self.fields[cell.field], entities[cell.entity], index, len(ids) - 1 - index, cell.row))
                magnitudes.append(features)
            if len(rows) > MAX_POSITIONS:
                raise condgen.TooLong(
                    f"the table has more than the limit of {MAX_POSITIONS:,} tokens. Give a part of it."
                )
        table = np.array([*rows, [0] * 6], np.int32)
        return {
            "tokens": table[:, 0],
            "fields": table[:, 1],
            "entities": table[:, 2],
            "places": np.minimum(table[:, 3:], PLACES - 1).astype(np.int8),
            "magnitudes": np.array([*magnitudes, [0] * MAGNITUDES], np.float32),
        }

    def input_warnings(self, value: Any) -> list[str]:
        return list(map(_ignoring, sorted({cell.field for cell in read_cells(value)} - self.fields.keys())[:10]))

    def filled_fields(self, value: Any) -> set[str]:
        return {cell.field for cell in read_cells(value)}

    def form_fields(self) -> list[str]:
        is_flat = not any("." in field for field in self.fields) and self.fields.keys() != {*TRIPLE}
        return list(self.fields) if is_flat else []

    def texts(self, value: Any) -> list[str]:
        return [text for cell in self._cells(value) for text in self._tokenize(cell.value)[1]] + [""]

    def labels(self, value: Any) -> list[condgen.Label]:
        return [
            condgen.Label(text, cell=(" ".join(map(str, cell.entity)), cell.name))
            for cell in self._cells(value)
            for text in self._tokenize(cell.value)[1]
        ] + [condgen.Label()]

    def phrases(self, value: Any, fields: Sequence[str]) -> list[str]:
        self._check_known(fields, self.fields, "require_fields")
        return [cell.value for cell in read_cells(value) if cell.is_in(fields)]

    def vary(self, value: Any, target: str, rng: np.random.Generator) -> tuple[Any, str]:
        if not self.options.substitute:
            return value, target
        cells, options = read_cells(value), self.options
        chosen = [cell for cell in cells if cell.is_in(options.substitute) and rng.random() < options.substitute_rate]
        return substitute(cells, target, chosen, self._words, rng) if chosen else (value, target)

    def perturb(self, arrays: condgen.Arrays, rng: np.random.Generator) -> condgen.Arrays:
        return self.text.perturb(arrays, rng)

    def collate(self, batch: Sequence[condgen.Arrays]) -> condgen.Features:
        return self.text.collate(batch)

    def save(self) -> Mapping[str, bytes]:
        files = {"fields.json": {"fields": list(self.fields), "scales": self._scales}, _WORDS: self._words}
        return {
            **self.text.save(),
            **{name: json.dumps(data, ensure_ascii=False).encode() for name, data in files.items()},
        }

    def load(self, files: Mapping[str, bytes]) -> None:
        self.text.load(files)
        # Up to format 2, the words stood in fields.json.
        self._restore({"words": json.loads(files.get(_WORDS, b"[]"))} | json.loads(files["fields.json"]))

    def javascript(self) -> condgen.JavaScript:
        settings = {"fields": list(self.fields), "scales": list(self._scales.items())}
        module = Path(__file__).with_name("table.js")
        return condgen.JavaScript(module, settings=settings, parts={"text": self.text}, imports=(CELLS,))

    @staticmethod
    def _check_known(names: Iterable[str], fields: Collection[str], option: str) -> None:
        for name in names:
            if fields and not any(normalize_field(name) in (field, field.rpartition(".")[2]) for field in fields):
                raise condgen.CondgenError(f"{option}: there is no field '{name}'. {_listing(fields)}")

    def _restore(self, state: dict[str, Any]) -> None:
        self.fields = {field: id for id, field in enumerate(state["fields"], 1)}
        self._scales, self._words = state["scales"], state["words"]

    def _cells(self, table: Any) -> list[Cell]:
        cells = read_cells(table)
        known = [cell for cell in cells if cell.field in self.fields]
        if cells and not known:
            raise condgen.CondgenError(
                f"the model knows none of this table's fields, such as '{cells[0].field}'. {_listing(self.fields)} "
                "Give a dict, JSON, or field[value] pairs."
            )
        present = {cell.field for cell in cells}
        for field in sorted(present - self.fields.keys()):
            absent = [name for name in self.fields if name not in present and _digits(name) == _digits(field)]
            if meant := difflib.get_close_matches(field[:80], absent, 1, _MISSPELT):
                raise condgen.CondgenError(
                    f"the model knows no field '{field:.80}'. Did you mean '{meant[0]}'? Rename it, or leave it out."
                )
            if field not in self._ignored:
                self._ignored.add(field)
                logger.warning(_ignoring(field))
        return known

    def _tokenize_uncached(self, value: str) -> tuple[list[int], list[str]]:
        """The ids of a value's tokens, and the text of each."""
        *texts, _ = self.text.texts(value)
        return self.text.featurize(value)["tokens"][:-1].tolist(), [*texts[:-1], *(text + " " for text in texts[-1:])]

    def _magnitudes(self, cells: list[Cell]) -> Iterator[list[float]]:
        """For a number: 1, its signed logarithm, its z-score for its field, and its ranks in the field and table."""
        numbers = list(map(_number_of, cells))
        peers: dict[str | None, list[float]] = defaultdict(list)
        for value, name in sorted((n, cell.name) for n, cell in zip(numbers, cells, strict=True) if n is not None):
            peers[name].append(value)
            peers[None].append(value)
        for number, cell in zip(numbers, cells, strict=True):
            if number is None:
                yield [0] * MAGNITUDES
                continue
            mean, std = self._scales.get(cell.name, (number, 1))
            log = math.copysign(math.log1p(abs(number)), number) / 3
            ranks = [_rank(number, peers[name]) for name in (cell.name, None)]
            yield [1, log, min(max((number - mean) / std, -5), 5), *ranks]


def _number_of(cell: Cell) -> float | None:
    numbers = numbers_in(cell.value)
    return min(max(numbers[0], -1e30), 1e30) if len(numbers) == 1 else None


def _rank(number: float, ordered: list[float]) -> float:
    """From −1 for the smallest to 1 for the largest."""
    smaller, larger = bisect_left(ordered, number), len(ordered) - bisect_right(ordered, number)
    return (smaller - larger) / max(len(ordered) - 1, 1)


def _listing(fields: Iterable[str]) -> str:
    return f"The fields are: {', '.join(list(fields)[:40])}."


def _digits(field: str) -> str:
    """Fields that differ in these, as "item 3" and "item 4" do, are different ones and no misspelling."""
    return "".join(filter(str.isdigit, field))


def _ignoring(field: str) -> str:
    return f"The field '{field:.80}' is ignored, since the training data never had a value for it."
