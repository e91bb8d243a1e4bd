"""Readers for CSV and TSV files as people and spreadsheets save them."""

import csv
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import multimode
from typing import ClassVar

from pydantic import Field, field_validator

from condgen.data.readers.fields import has, normalize_name
from condgen.errors import CondgenError
from condgen.interfaces.reader import Reader, Record
from condgen.textfile import MAX_LINE, read_lines

logger = logging.getLogger("condgen")
Row = tuple[int, list[str]]  # the first line's number, and the cells
MAX_COLUMNS = 100_000
_LOOKAHEAD = 50


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    quoted: bool
    header: Row | None
    width: int  # of most of the first rows


class CsvReader(Reader):
    """Reads every cell as text. Skips empty rows, and title rows above the header."""

    class Options(Reader.Options):
        header: bool | None = None
        """Whether a row names the columns. By default true, unless all fields are given by number."""
        delimiter: str | None = Field(default=None, min_length=1, max_length=1)
        """By default whichever of comma, semicolon, tab and bar fits the first rows."""
        quoting: bool | None = None
        """Whether double quotes enclose cells. By default true, but for tabs judged from the file."""

        @field_validator("delimiter", mode="before")
        @classmethod
        def _tab_as_typed(cls, value: object) -> object:
            return "\t" if value in ("\\t", "tab") else value

    options: Options
    delimiters: ClassVar[str] = ",;\t|"

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._layouts: dict[Path, _Layout] = {}
        self._ragged: set[Path] = set()

    def read(self, path: Path, wanted: Sequence[str]) -> Iterator[Record]:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
        if path not in self._layouts:
            self._layouts[path] = self._find_layout(path, wanted)
        layout = self._layouts[path]
        rows = self._rows(path, layout.delimiter, layout.quoted)
        if layout.header is None:
            for line, cells in rows:
                if path not in self._ragged and any(cell.strip() for cell in cells[layout.width :]):
                    self._ragged.add(path)
                    logger.warning(
                        f"{path}:{line}: {len(cells)} cells, where most rows have {layout.width}. If a text holds "
                        f"{layout.delimiter!r}, it is cut there: put double quotes around it, here and in later rows."
                    )
                yield Record({str(number): cell for number, cell in enumerate(cells, 1)}, line)
            return
        header_line, header = layout.header
        names = _column_names(header, f"{path}:{header_line}")
        empty = True
        for line, cells in rows:
            if line <= header_line or (cells == header and len(names) > 1):  # joined files repeat their header
                continue
            empty = False
            if any(cell.strip() for cell in cells[len(names) :]):
                raise CondgenError(
                    f"{path}:{line}: {len(cells)} cells, but the header on line {header_line} has {len(names)}. "
                    f"Put double quotes around a cell that holds {layout.delimiter!r}."
                )
            padded = cells + [""] * (len(names) - len(cells))
            yield Record(dict(zip(names, padded, strict=False)), line)
        if empty and wanted and not any(has(dict.fromkeys(names), name) for name in wanted):
            raise CondgenError(
                f"{path}:{header_line}: the only row is read as the header, and has no field '{wanted[0]}'. "
                "Add a header, or set 'header: false' and give the fields by number."
            )

    def _rows(self, path: Path, delimiter: str, quoted: bool, *, strict: bool = True) -> Iterator[Row]:
        lines = read_lines(path, self.options.encoding)
        rows = _quoted_rows(lines, delimiter, path, strict) if quoted else _plain_rows(lines, delimiter)
        for line, cells in rows:
            if len(cells) > MAX_COLUMNS:
                raise CondgenError(f"{path}:{line}: the row is over the limit of {MAX_COLUMNS:,} cells. Split it.")
            if any(cell.strip() for cell in cells):
                yield line, cells

    def _find_layout(self, path: Path, wanted: Sequence[str]) -> _Layout:
        def first_rows(delimiter: str, quoted: bool) -> list[Row]:
            return list(islice(self._rows(path, delimiter, quoted, strict=False), _LOOKAHEAD))

        def fit(delimiter: str) -> tuple[bool, float]:
            rows = first_rows(delimiter, self.options.quoting is not False)
            named = _row_with_names(rows, wanted)
            widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
            if delimiter == self.delimiters[0] == "\t" and widths:  # prose has commas by chance, but no tabs
                return bool(named), 1
            return bool(named), max(widths.values(), default=0) / max(len(rows), 1)

        fits = {delimiter: fit(delimiter) for delimiter in self.options.delimiter or self.delimiters}
        delimiter = max(fits, key=fits.__getitem__)
        ties = [other for other in fits if other != delimiter and fits[other] == fits[delimiter] == (False, 1)]
        if ties and delimiter != "\t" and all(name.isdecimal() for name in wanted):  # no name tells them apart
            raise CondgenError(f"{path}: both {delimiter!r} and {ties[0]!r} separate every row. Set 'delimiter'.")
        quoted = self.options.quoting
        if quoted is None:
            quoted = delimiter != "\t" or self._tabs_are_quoted(path)
        rows = first_rows(delimiter, quoted)
        width = min(multimode(len(cells) for _, cells in rows), default=0)
        return _Layout(delimiter, quoted, self._find_header(path, rows, wanted), width)

    def _find_header(self, path: Path, rows: list[Row], wanted: Sequence[str]) -> Row | None:
        if self.options.header is False or not rows:
            return None
        numbers = bool(wanted) and all(name.isdecimal() for name in wanted)
        by_position = numbers and all(int(name) <= max(len(cells) for _, cells in rows) for name in wanted)
        if by_position and self.options.header is None:
            logger.warning(f"{path}: fields are given by number, so line 1 is read as data. 'header' settles this.")
            return None
        if not by_position and (named := _row_with_names(rows, wanted)):
            return named
        least = max([2, *map(int, wanted)]) if by_position else 2  # a title fills fewer cells than that
        return next((row for row in rows if sum(bool(cell.strip()) for cell in row[1]) >= least), rows[0])

    def _tabs_are_quoted(self, path: Path) -> bool:
        """Whether a program quoted this file's cells. In a typed TSV file, quotes are part of the text."""
        opening: Counter[int] = Counter()  # by column: cells that begin with a quote
        rows = tabbed = first = 0
        needless = escaped = bare_comma = False
        for line, cells in self._rows(path, "\t", quoted=False):
            rows, tabbed = rows + 1, tabbed + (len(cells) > 1)
            for column, cell in enumerate(cells):
                if cell.startswith('"'):
                    opening[column] += 1
                    first = first or line
                    needless |= len(cell) > 1 and cell.endswith('"') and not {'"', ","} & set(cell[1:-1])
                    escaped |= '""' in cell[1:] or not cell.endswith('"')
                elif '"' in cell and not opening:  # a program would have enclosed this cell
                    return False
                else:
                    bare_comma |= "," in cell
        if not opening:
            return False
        try:
            quoted_rows = sum(1 for _ in self._rows(path, "\t", quoted=True))
        except CondgenError:
            return False
        merges = quoted_rows < rows == tabbed
        throughout = max(opening.values()) >= max(2, quoted_rows - 1, 0.9 * quoted_rows - 1)
        for_commas = opening.total() > 1 and not bare_comma  # as Excel does
        if merges or not (throughout or ((escaped or for_commas) and not needless)):
            logger.warning(
                f"{path}:{first}: double quotes are kept as text. If they enclose cells, set 'quoting: true'."
            )
            return False
        return True


class TsvReader(CsvReader):
    """As for CSV, but a quote is text unless the whole file is properly quoted."""

    delimiters = "\t,;|"


def _plain_rows(lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    return ((number, line.split(delimiter)) for number, line in enumerate(lines, 1))


def _quoted_rows(lines: Iterable[str], delimiter: str, path: Path, strict: bool) -> Iterator[Row]:
    line, size = 1, 0

    def counted() -> Iterator[str]:
        nonlocal size
        for text in lines:
            size += len(text) + 1
            if size > MAX_LINE + 2:
                raise csv.Error(f"its row is over the limit of {MAX_LINE:,} characters")
            yield text.replace("\r", "\0") + "\n"  # csv ends a row at a stray CR. NUL, which no line holds, hides it.

    rows = csv.reader(counted(), delimiter=delimiter, strict=strict, skipinitialspace=delimiter not in "\t ")
    try:
        for cells in rows:
            yield line, [cell.replace("\0", "\r") for cell in cells]
            line, size = rows.line_num + 1, 0
    except csv.Error as error:
        raise CondgenError(
            f"{path}:{line}: a quoted cell is not closed properly ({error}). Double the quotes inside it, "
            "or set 'quoting: false' if quotes are text."
        ) from None


def _row_with_names(rows: Sequence[Row], wanted: Sequence[str]) -> Row | None:
    names = {normalize_name(name) for name in wanted}
    return next((row for row in rows if names and names <= set(map(normalize_name, row[1]))), None)


def _column_names(header: Sequence[str], place: str) -> list[str]:
    names = [cell.strip() or f"column {number}" for number, cell in enumerate(header, 1)]
    for name, count in Counter(names).items():
        if count > 1:
            raise CondgenError(f"{place}: {count} columns are called '{name}'. Rename them, or set 'header: false'.")
    return names
