"""Reads text line by line, plain or compressed. Only a line feed ends a line."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import re
import unicodedata
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from condgen.errors import CondgenError

MAX_LINE = 16_000_000
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # a NUL, or a byte that the decoder could not read
_SET_ENCODING = "Save it as UTF-8, or set the 'encoding' option (--encoding), say to cp1252, latin-1 or utf-16."


def extension(path: str | os.PathLike[str]) -> str:
    """The extension that tells a file's format: "csv" for "Train.CSV.gz"."""
    name = Path(os.fspath(path).lower())
    return (name.with_suffix("") if name.suffix in _OPENERS else name).suffix.lstrip(".")


def read_lines(path: Path, encoding: str = "utf-8", *, remedy: str = _SET_ENCODING) -> Iterator[str]:
    """The file's lines in NFC, without their endings."""
    with open_bytes(path) as stream:
        yield from decode_lines(stream, str(path), encoding, remedy=remedy)


def read_text(path: Path, encoding: str, *, limit: int, advice: str, remedy: str = _SET_ENCODING) -> str:
    """A whole file of at most `limit` bytes once decompressed, as its lines joined by line feeds."""
    with open_bytes(path) as stream:
        data = stream.read(limit + 1)
    if len(data) > limit:
        raise CondgenError(f"{path} is over the limit of {limit:,} bytes. {advice}")
    return "\n".join(decode_lines(io.BytesIO(data), str(path), encoding, limit=limit, remedy=remedy))


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """The file's bytes, decompressed."""
    try:
        with _OPENERS.get(Path(path).suffix.lower(), open)(path, "rb") as stream:
            yield stream
    except FileNotFoundError:
        raise CondgenError(f"{path} does not exist. Check the path.") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise CondgenError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def decode_lines(
    stream: IO[bytes],
    name: str,
    encoding: str = "utf-8",
    *,
    limit: int = MAX_LINE,
    remedy: str = _SET_ENCODING,
) -> Iterator[str]:
    try:
        codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
        text = io.TextIOWrapper(stream, codec, errors="surrogateescape", newline="\n")
    except LookupError:
        raise CondgenError(f"'{encoding}' is not a text encoding. Try utf-8, cp1252, latin-1 or utf-16.") from None
    number, returns = 1, CondgenError(f"{name}: its lines end in carriage returns alone. Save it with LF or CRLF.")
    first = ""
    try:
        while line := text.readline(limit + 2):
            if found := _NOT_TEXT.search(line):
                cause = "it holds a NUL, as UTF-16 and binary files do" if found[0] == "\0" else "a byte does not fit"
                raise CondgenError(f"{name}:{number}: this is not {encoding} text: {cause}. {remedy}")
            if len(line) > limit + 1:
                raise CondgenError(f"{name}:{number}: the line is over the limit of {limit:,} characters. Split it.")
            if number == 1 and not line.endswith("\n") and line.count("\r") > 1:
                raise returns
            first = first or line
            yield unicodedata.normalize("NFC", line.rstrip("\r\n"))
            number += 1
        if number == 2 and first.rstrip("\r\n").count("\r") > 1:
            raise returns
    except UnicodeError:
        raise CondgenError(f"{name}:{number}: this is not {encoding} text. {remedy}") from None
