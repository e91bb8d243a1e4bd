"""Turns rows of cells into records: finds the header under any title, and names each cell by it."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from condgen.data.readers.fields import has, normalize_name
from condgen.errors import CondgenError
from condgen.interfaces.reader import Reader, Record

logger = logging.getLogger("condgen")
Row = tuple[int, list[str]]  # the first line's number, and the cells
LOOKAHEAD = 50  # rows
_NO_HEADER = "'header: false' (--read header=false)"


class HeaderOptions(Reader.Options):
    header: bool | None = None
    """Whether a row names the columns. By default true, unless all fields are given by number."""


def find_header(path: Path, rows: Sequence[Row], wanted: Sequence[str], has_header: bool | None) -> Row | None:
    """Among a file's first rows."""
    if has_header is False or not rows:
        return None
    numbers = bool(wanted) and all(name.isdecimal() for name in wanted)
    by_position = numbers and all(int(name) <= max(len(cells) for _, cells in rows) for name in wanted)
    if by_position and has_header is None:
        logger.warning(f"{path}: fields are given by number, so line 1 is read as data. 'header' settles this.")
        return None
    if not by_position and (named := row_with_names(rows, wanted)):
        return named
    least = max([2, *map(int, wanted)]) if by_position else 2  # a title fills fewer cells than that
    return next((row for row in rows if sum(bool(cell.strip()) for cell in row[1]) >= least), rows[0])


def row_with_names(rows: Sequence[Row], wanted: Sequence[str]) -> Row | None:
    names = {normalize_name(name) for name in wanted}
    return next((row for row in rows if names and names <= set(map(normalize_name, row[1]))), None)


def numbered(row: Row) -> Record:
    return Record({str(number): cell for number, cell in enumerate(row[1], 1)}, row[0])


def named(path: Path, rows: Iterable[Row], header: Row, wanted: Sequence[str], remedy: str) -> Iterator[Record]:
    """The rows under `header`. `remedy` is for one with too many cells."""
    names, is_empty = _column_names(header[1], f"{path}:{header[0]}"), True
    for line, cells in rows:
        if line <= header[0] or (cells == header[1] and len(names) > 1):  # joined files repeat their header
            continue
        is_empty = False
        if any(cell.strip() for cell in cells[len(names) :]):
            raise CondgenError(
                f"{path}:{line}: {len(cells)} cells, but the header on line {header[0]} has {len(names)}. {remedy}"
            )
        yield Record(dict(zip(names, cells + [""] * (len(names) - len(cells)), strict=False)), line)
    if is_empty and wanted and not any(has(dict.fromkeys(names), name) for name in wanted):
        raise CondgenError(
            f"{path}:{header[0]}: the only row is read as the header, and has no field '{wanted[0]}'. "
            f"Add a header, or set {_NO_HEADER} and give the fields by number."
        )


def _column_names(header: Sequence[str], place: str) -> list[str]:
    names = [cell.strip() or f"column {number}" for number, cell in enumerate(header, 1)]
    for name, count in Counter(names).items():
        if count > 1:
            raise CondgenError(f"{place}: {count} columns are called '{name}'. Rename them, or set {_NO_HEADER}.")
    return names
