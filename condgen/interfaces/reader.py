"""A reader turns one file format into records. It knows no modality."""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from condgen import options


@dataclass(frozen=True)
class Record:
    """One row of a file, with the number of its line (or row), counted from 1, for messages."""

    fields: Mapping[str, Any]
    line: int


def normalize_name(name: object) -> str:
    """A field's name as it is matched: as text, in lower case, with single spaces for spaces and underscores."""
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFC", str(name))).strip().casefold()


class Reader(ABC):
    """The base class of readers of record files. Its options stand beside `path` in the YAML file.

    Attributes:
        source: The field, or fields, that form the source unless the user names others.
        target: The field that holds the target unless the user names another.
        split_options: For a file that holds its own splits, the options that select each of train, dev and test.
        keeps_spaces: Whether white space around a target is part of it, as in JSON, and no padding, as in CSV.
    """

    kind: ClassVar = "reader"

    class Options(options.Options):
        encoding: str = "utf-8"
        """The file's text encoding, such as utf-16, latin-1 or cp1252."""

    source: ClassVar[str | list[str]] = "source"
    target: ClassVar[str] = "target"
    split_options: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    keeps_spaces: ClassVar[bool] = False

    def __init__(self, options: Options) -> None:
        self.options = options

    @classmethod
    def recognizes(cls, path: Path) -> bool:
        """Whether a file is of this format, though its extension is not the reader's name."""
        return False

    @abstractmethod
    def read(self, path: Path, wanted: Sequence[str]) -> Iterator[Record]:
        """Yields the file's records in order. `wanted` names fields that the caller will ask for."""
