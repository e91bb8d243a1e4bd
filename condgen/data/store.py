"""Featurized examples in memory-mapped scratch files, so that a corpus may be larger than memory."""

import tempfile
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from condgen.data.codec import Item
from condgen.errors import CondgenError
from condgen.interfaces.featurizer import Arrays, common_dtype


class _Column:
    """Arrays of one type that differ only in their first dimension, end to end in a nameless file."""

    def __init__(self, first: NDArray[Any], folder: Path | None) -> None:
        self.dtype, self.row_shape, self.folder = first.dtype, first.shape[1:], folder
        self.file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115  # closed by `seal`
        self.offsets = array("q", [0])

    def append(self, values: NDArray[Any]) -> None:
        if values.ndim == 0 or values.shape[1:] != self.row_shape:
            raise CondgenError(
                f"the featurizer gave an array of shape {values.shape} after one of shape "
                f"{('n', *self.row_shape)}. Arrays need a first dimension, and may differ only in that."
            )
        dtype = common_dtype(self.dtype, values.dtype) if self.offsets[-1] else values.dtype
        if len(values) and dtype != self.dtype:
            self._widen(dtype)
        self.file.write(values.astype(self.dtype, copy=False).tobytes())
        self.offsets.append(self.offsets[-1] + len(values))

    def _widen(self, dtype: np.dtype[Any]) -> None:
        """Rewrites what is stored in a type that also holds the next array, such as floats after integers."""
        with self.file as narrow:
            self.file = tempfile.TemporaryFile(dir=self.folder)  # noqa: SIM115
            narrow.seek(0)
            while block := narrow.read(2**20 * self.dtype.itemsize):
                self.file.write(np.frombuffer(block, self.dtype).astype(dtype).tobytes())
        self.dtype = dtype

    def seal(self) -> None:
        shape = (self.offsets[-1], *self.row_shape)
        with self.file:
            self.file.flush()
            mapped = np.memmap(self.file, self.dtype, "r", shape=shape) if all(shape) else np.empty(shape, self.dtype)
        self.values = np.asarray(mapped)

    def __getitem__(self, index: int) -> NDArray[Any]:
        return self.values[self.offsets[index] : self.offsets[index + 1]]


class ItemStore:
    """Add inputs and their targets, seal, then read. The files vanish with the process, so they are never stale."""

    def __init__(self, folder: Path | None, sources: int) -> None:
        self._folder, self._sources = folder, sources
        self._parts: list[dict[str, _Column]] = []  # for each source, then for the slots of each
        self._targets = _Column(np.empty(0, np.int32), folder)
        self._input_of = array("i")
        self._inputs = 0

    def __len__(self) -> int:
        return len(self._input_of)

    def add_input(self, item: Item) -> int:
        """Returns a number by which any number of targets can share this input."""
        parts: list[Arrays] = [*item.sources, *item.slots]
        if not self._parts:
            self._parts = [{name: _Column(first, self._folder) for name, first in part.items()} for part in parts]
        for columns, part in zip(self._parts, parts, strict=True):
            if part.keys() != columns.keys():
                raise CondgenError(
                    f"the featurizer gave {list(part)} after {list(columns)}. Keep to one set of arrays."
                )
            for name, column in columns.items():
                column.append(part[name])
        self._inputs += 1
        return self._inputs - 1

    def add_target(self, input: int, target: Sequence[int]) -> None:
        self._input_of.append(input)
        self._targets.append(np.array(target, np.int32))

    def seal(self) -> None:
        for column in [self._targets, *(column for columns in self._parts for column in columns.values())]:
            column.seal()

    def target(self, index: int) -> list[int]:
        return self._targets[index].tolist()

    def __getitem__(self, index: int) -> Item:
        input = self._input_of[index]
        parts = tuple({name: column[input] for name, column in columns.items()} for columns in self._parts)
        return Item(parts[: self._sources], parts[self._sources :], self.target(index))
