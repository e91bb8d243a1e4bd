"""A featurizer turns one modality's raw values into arrays, and arrays into batches."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from condgen.errors import CondgenError, suggest

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Features:
    """A batch of named arrays, each padded with zeros along its first axis."""

    tensors: Mapping[str, Tensor]
    masks: Mapping[str, Tensor]
    """For each array, which of its rows are real: [B, rows]."""

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise CondgenError(f"The featurizer gives no array '{name}'. {suggest(name, self.tensors)}")
        return self.tensors[name]

    @property
    def mask(self) -> Tensor:
        """The mask of the first array: [B, S]."""
        return next(iter(self.masks.values()))


@dataclass(frozen=True)
class Label:
    """How a report shows one position of the memory: as running text, in a table's cell, or on a picture."""

    text: str = ""
    _: KW_ONLY
    cell: tuple[str, str] | None = None
    """The names of its row and its column."""
    box: tuple[float, float, float, float] | None = None
    """Left, top, right and bottom, as shares of the featurizer's `picture`."""


class Featurizer(ABC):
    """Built from its encoder's options, fitted on the training sources, and saved with the model."""

    extensions: ClassVar[tuple[str, ...]] = ()
    """Set these, as in (".wav",), if a value may name a file. It then arrives as a Path that can be opened,
    `featurize` is called from several threads, and `generate` takes such files and folders of them."""

    def __init__(self, options: Any) -> None:
        self.options = options

    @classmethod
    def recognizes(cls, value: Any) -> bool:
        """Whether a value is plainly of this modality and no mere text, so that `condgen init` proposes it."""
        return isinstance(value, str) and value.strip().lower().endswith(cls.extensions)

    def fit(self, values: Iterable[Any]) -> None:
        """Learns what it needs from the training sources of every task that shares it."""

    @abstractmethod
    def featurize(self, value: Any) -> Arrays:
        """The arrays of one value; the first must not be empty. Raises CondgenError for a bad value."""

    def texts(self, value: Any) -> Sequence[str]:
        """What each position of the memory would be as text, for a decoder to copy; by default nothing.

        Joined as they are, they must read as running text: end a word with a space.
        """
        return ()

    def labels(self, value: Any) -> Sequence[Label]:
        """One for each position of the memory; by default from `texts`. Without any, positions are numbered."""
        return [Label(text) for text in self.texts(value)]

    def picture(self, value: Any) -> NDArray[np.uint8] | None:
        """What the labels' boxes lie on: [height, width, 3]."""
        return None

    def phrases(self, value: Any, fields: Sequence[str]) -> Sequence[str]:
        """The texts of the named parts of a value, which `require_fields` makes the output hold."""
        return ()

    def vary(self, value: Any, target: str, rng: np.random.Generator) -> tuple[Any, str]:
        """The pair to train on in place of this one. Called once for each pair, before it is featurized."""
        return value, target

    def perturb(self, arrays: Arrays, rng: np.random.Generator) -> Arrays:
        """A random variant to train on. `rng` is seeded by the run's seed, the epoch and the example."""
        return arrays

    def size(self, arrays: Arrays) -> int:
        """How many positions the value takes, for batching and the length limit."""
        return len(next(iter(arrays.values())))

    def collate(self, batch: Sequence[Arrays]) -> Features:
        return pad_arrays(batch)

    def save(self) -> Mapping[str, bytes]:
        """What `fit` learnt, as named files for the model folder. Never a pickle."""
        return {}

    def load(self, files: Mapping[str, bytes]) -> None:
        """Restores what `save` returned."""


def pad_arrays(batch: Sequence[Arrays], multiple: int = 1) -> Features:
    """Pads each array to the longest of its name, rounded up to a `multiple`."""
    tensors, masks = {}, {}
    for name, first in batch[0].items():
        lengths = np.array([len(arrays[name]) for arrays in batch])
        mask = np.arange(-(-lengths.max() // multiple) * multiple) < lengths[:, None]
        dtype = np.int64 if first.dtype.kind == "i" else first.dtype  # torch indexes with int64
        padded = np.zeros(mask.shape + first.shape[1:], dtype)
        padded[mask] = np.concatenate([arrays[name] for arrays in batch])
        tensors[name], masks[name] = torch.from_numpy(padded), torch.from_numpy(mask)
    return Features(tensors, masks)
