"""A featurizer turns one modality's raw values into arrays, and arrays into batches."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import reduce
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from condgen import options
from condgen.errors import CondgenError, suggest
from condgen.interfaces.javascript import JavaScript

if TYPE_CHECKING:
    from torch import Tensor
else:
    Tensor = Any

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Features:
    """A batch of a featurizer's named arrays. `features[name]` gives one.

    Attributes:
        tensors: [B, rows, ...] for each name, padded with zeros.
        masks: [B, rows] for each name, true at real rows.
    """

    tensors: Mapping[str, Tensor]
    masks: Mapping[str, Tensor]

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
    """How a report shows one position of the memory.

    Attributes:
        text: The position as running text.
        cell: The names of its row and its column, in a table.
        box: Left, top, right and bottom, as fractions of the featurizer's `picture`.
        seconds: In place of a box, its start and its end in a recording; for a piece too, in the whole recording.
    """

    text: str = ""
    _: KW_ONLY
    cell: tuple[str, str] | None = None
    box: tuple[float, float, float, float] | None = None
    seconds: tuple[float, float] | None = None


class Featurizer(ABC):
    """The base class of featurizers. One is built from its encoder's options, fitted, and saved with the model.

    Attributes:
        extensions: Set these, as in (".wav",), if a value may name a file. It then arrives as a Path,
            and `generate` takes such files and folders of them. `featurize` is then called from several threads,
            as it may be in a server.
        token_array: The name of the array of token ids, from which a shortlist is made.
        tokenizer: The tokenizer behind those ids, if any. The key `vectors` looks its words up.
        Options: Those of the encoder's options that it reads. An exported model builds it from these alone.
        requirements: The packages that it needs beside condgen's own, for an exported model's requirements.txt.
    """

    kind: ClassVar = "featurizer"
    Options: ClassVar[type[options.Options]] = options.Options

    requirements: tuple[str, ...] = ()
    extensions: tuple[str, ...] = ()
    token_array: ClassVar[str] = "tokens"
    tokenizer: Any = None

    def __init__(self, options: Any) -> None:
        self.options = options

    @property
    def reads_files(self) -> bool:
        """Whether a value may name a file, as `extensions` says."""
        return bool(self.extensions)

    @classmethod
    def recognizes(cls, value: Any) -> bool:
        """Whether a value is plainly of this modality and no mere text, so that `condgen init` proposes it."""
        return isinstance(value, str) and value.strip().lower().endswith(cls.extensions)

    def fit(self, values: Iterable[Any]) -> None:
        """Learns a vocabulary or statistics from the training sources of every task that shares it."""

    def extend(self, values: Iterable[Any]) -> None:
        """Called in place of `fit`, after `load`, for a module that starts `from` another. May grow `tokenizer`."""

    @abstractmethod
    def featurize(self, value: Any) -> Arrays:
        """The arrays of one value; the first must not be empty. Raises CondgenError for a bad value."""

    def split(self, value: Any, longest: int | None) -> Iterable[Any]:
        """The value in pieces that `featurize` takes, cut at natural boundaries such as a recording's pauses.

        It is called where the training pairs showed that outputs follow inputs piece by piece; the pieces' outputs are
        then joined. `longest` is the `size` of the longest training input, or None if the model did not store it.
        No piece gives an empty output. Pieces are read a few at a time, so a generator keeps memory flat.
        """
        return (value,)

    def input_warnings(self, value: Any) -> Sequence[str]:
        """What a user should know about how the value is read, such as a part that is ignored. For the server."""
        return ()

    def filled_fields(self, value: Any) -> Collection[str]:
        """The names of the parts that the value fills, such as a table's columns; none for running text.

        A model refuses an input that lacks one which every row of its data had.
        """
        return ()

    def form_fields(self) -> Sequence[str]:
        """If a value is a dict of plain values, its keys. The server's page then offers a form."""
        return ()

    def readable_extensions(self) -> Sequence[str]:
        """`extensions`, without any that are listed only to be refused with advice. The server's page offers these."""
        return self.extensions

    def texts(self, value: Any) -> Sequence[str]:
        """What each position of the memory would be as text, for a decoder to copy; by default nothing.

        Joined as they are, they must read as running text: end a word with a space.
        """
        return ()

    def labels(self, value: Any) -> Sequence[Label]:
        """One for each position of the memory; by default from `texts`. Without any, positions are numbered."""
        return [Label(text) for text in self.texts(value)]

    def picture(self, value: Any) -> NDArray[np.uint8] | None:
        """The image [height, width, 3] that a report draws the labels' boxes on."""
        return None

    def playable_file(self, value: Any) -> tuple[str, bytes] | None:
        """A file that a report lets its reader play: its media type, as in "video/webm", and its bytes."""
        return None

    def duration(self, value: Any) -> float | None:
        """The seconds that a recording lasts. A report then shows its `picture` whole, over an axis of time."""
        return None

    def phrases(self, value: Any, fields: Sequence[str]) -> Sequence[str] | None:
        """The texts of the named parts of a value, which `require_fields` makes the output hold; or None."""
        return None

    def vary(self, value: Any, target: str, rng: np.random.Generator) -> tuple[Any, str]:
        """Data augmentation of a raw pair. Called once for each training pair, before it is featurized."""
        return value, target

    def perturb(self, arrays: Arrays, rng: np.random.Generator) -> Arrays:
        """Data augmentation, anew in each epoch. `rng` is seeded by the run's seed, the epoch and the example."""
        return arrays

    def size(self, arrays: Arrays) -> int:
        """How many positions the value takes. Batches hold a fixed number of them."""
        return len(next(iter(arrays.values())))

    def limited_length(self, arrays: Arrays) -> int:
        """The length that limits such as `data.max_length` apply to; by default `size`."""
        return self.size(arrays)

    def collate(self, batch: Sequence[Arrays]) -> Features:
        """Joins the arrays of several values into a batch, by default by padding with zeros."""
        return pad_arrays(batch)

    def save(self) -> Mapping[str, bytes]:
        """What `fit` learnt, as named files for the model folder. Never a pickle.

        A name that begins with "training." marks what only training needs. An export to ONNX leaves that file out.
        """
        return {}

    def load(self, files: Mapping[str, bytes]) -> None:
        """Restores what `save` returned."""

    def javascript(self) -> JavaScript | None:
        """Its counterpart for `export --format web`, which refuses one without. A subclass does not inherit it."""
        return None


def pad_arrays(batch: Sequence[Arrays], multiple: int = 1) -> Features:
    """Pads each array to the longest of its name, rounded up to a `multiple`."""
    import torch  # only here, so that reading and featurizing data need no torch

    return Features(*({name: torch.from_numpy(a) for name, a in part.items()} for part in padded(batch, multiple)))


def padded(batch: Sequence[Arrays], multiple: int = 1) -> tuple[Arrays, Arrays]:
    """As `pad_arrays`, in NumPy: the arrays [B, rows, ...] and their masks [B, rows]."""
    joined, masks = {}, {}
    for name in batch[0]:
        lengths = np.array([len(arrays[name]) for arrays in batch])
        masks[name] = mask = np.arange(-(-lengths.max() // multiple) * multiple) < lengths[:, None]
        filled = [arrays[name] for arrays in batch if len(arrays[name])] or [batch[0][name]]
        dtype = reduce(common_dtype, dict.fromkeys(array.dtype for array in filled))
        joined[name] = np.zeros(mask.shape + filled[0].shape[1:], np.int64 if dtype.kind == "i" else dtype)
        joined[name][mask] = np.concatenate(filled)
    return joined, masks


def common_dtype(first: np.dtype[Any], other: np.dtype[Any]) -> np.dtype[Any]:
    """A type that holds both. Unlike in NumPy, float32 is not widened: it is what a model computes in."""
    return first if first == np.float32 else other if other == np.float32 else np.promote_types(first, other)
