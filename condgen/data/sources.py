"""One source of a task: its featurizer, followed by its encoder's frozen stage if there is one."""

import os
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from condgen.data.examples import Example
from condgen.data.frozen import FrozenStage
from condgen.data.readers.fields import pick
from condgen.errors import CondgenError
from condgen.interfaces.featurizer import Arrays, Features, Featurizer, pad_arrays


@dataclass(frozen=True)
class Source:
    featurizer: Featurizer
    frozen: FrozenStage | None = None

    def size(self, arrays: Arrays) -> int:
        return len(next(iter(arrays.values()))) if self.frozen else self.featurizer.size(arrays)

    def perturb(self, arrays: Arrays, rng: np.random.Generator) -> Arrays:
        return arrays if self.frozen else self.featurizer.perturb(arrays, rng)

    def collate(self, batch: Sequence[Arrays]) -> Features:
        return pad_arrays(batch) if self.frozen else self.featurizer.collate(batch)


def source_values(example: Example, names: Sequence[str]) -> list[Any]:
    """The example's value for each of the task's sources."""
    if list(names) in ([], [""]):
        return [example.source] * len(names)
    source = example.source
    if isinstance(source, str) and source.count("\t") == len(names) - 1:
        return source.split("\t")
    if not isinstance(source, Mapping):
        raise CondgenError(f"this task has the sources {', '.join(names)}. Give a dict of them, or put tabs between.")
    return [pick(source, name) for name in names]


def located(value: Any, example: Example, featurizer: Featurizer) -> Any:
    """The value as the featurizer takes it: for one that reads files, a name becomes a path."""
    if featurizer.extensions and isinstance(value, str | os.PathLike):
        folder, name = example.folder or Path(), os.fspath(value).strip()
        decomposed = folder / unicodedata.normalize("NFD", name)  # as macOS names files, while text is read as NFC
        return decomposed if not name.isascii() and os.access(decomposed, os.F_OK) else folder / name
    return value
