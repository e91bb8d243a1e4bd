"""Featurized examples in memory-mapped scratch files, so that a corpus may be larger than memory."""

import tempfile
from array import array
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from condgen.data.codec import Item
from condgen.errors import CondgenError
from condgen.interfaces.featurizer import Arrays


class _Column:
    """Arrays of one type that differ only in their first dimension, end to end in a nameless file."""

    def __init__(self, first: NDArray[Any], folder: Path | None) -> None:
        self.dtype, self.row_shape = first.dtype, first.shape[1:]
        self.file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115  # closed by `seal`
        self.offsets = array("q", [0])

    def append(self, values: NDArray[Any]) -> None:
        if values.ndim == 0 or values.shape[1:] != self.row_shape:
            raise CondgenError(
                f"the featurizer gave an array of shape {values.shape} after one of shape "
                f"{('n', *self.row_shape)}. Arrays need a first dimension, and may differ only in that."
            )
        self.file.write(values.astype(self.dtype, copy=False).tobytes())
        self.offsets.append(self.offsets[-1] + len(values))

    def seal(self) -> None:
        shape = (self.offsets[-1], *self.row_shape)
        with self.file:
            self.file.flush()
            mapped = np.memmap(self.file, self.dtype, "r", shape=shape) if all(shape) else np.empty(shape, self.dtype)
        self.values = np.asarray(mapped)

    def __getitem__(self, index: int) -> NDArray[Any]:
        return self.values[self.offsets[index] : self.offsets[index + 1]]


class ItemStore:
    """Append items, seal, then read by index. The files vanish with the process, so they are never stale."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._parts: list[dict[str, _Column]] = []
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def append(self, item: Item) -> None:
        parts: list[Arrays] = [*item.sources, item.target]
        if not self._parts:
            self._parts = [{name: _Column(first, self._folder) for name, first in part.items()} for part in parts]
        for columns, part in zip(self._parts, parts, strict=True):
            for name, column in columns.items():
                column.append(part[name])
        self._count += 1

    def seal(self) -> None:
        for columns in self._parts:
            for column in columns.values():
                column.seal()

    def __getitem__(self, index: int) -> Item:
        *sources, target = ({name: column[index] for name, column in columns.items()} for columns in self._parts)
        return Item(tuple(sources), target)
