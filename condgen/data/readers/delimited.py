"""CSV and TSV files as people and spreadsheets save them, and how any rows of cells become records."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import multimode
from typing import ClassVar

from pydantic import Field, field_validator

from condgen.data.readers.fields import has
from condgen.errors import CondgenError
from condgen.interfaces.reader import Reader, Record, normalize_name
from condgen.textfile import MAX_LINE, read_lines

logger = logging.getLogger("condgen")
MAX_COLUMNS = 100_000
Row = tuple[int, list[str]]  # the first line's number, and the cells
_FENCE = re.compile(r"```\w*\s*")  # around a table that was copied from Markdown
LOOKAHEAD = 50  # rows
_NO_HEADER = "'header: false' (--read header=false)"


class HeaderOptions(Reader.Options):
    header: bool | None = None
    """Whether a row names the columns. By default true, unless all fields are given by number."""


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    quoted: bool
    header: Row | None
    width: int  # the most cells that a row may fill, if there is no header


class CsvReader(Reader):
    """Reads every cell as text. Skips empty rows, and title rows above the header."""

    class Options(HeaderOptions):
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

    def read(self, path: Path, wanted: Sequence[str]) -> Iterator[Record]:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
        if path not in self._layouts:
            self._layouts[path] = self._find_layout(path, wanted)
        layout = self._layouts[path]
        rows = self._rows(path, layout.delimiter, layout.quoted)
        remedy = f"Put double quotes around a cell that holds {layout.delimiter!r}."
        if layout.header:
            yield from named(path, rows, layout.header, wanted, remedy)
            return
        for line, cells in rows:
            if wanted and any(cell.strip() for cell in cells[layout.width :]):
                raise CondgenError(
                    f"{path}:{line}: {len(cells)} cells, where other rows have {layout.width}. {remedy} "
                    "If the last columns are optional, add a header that names them."
                )
            yield numbered((line, cells))

    def _rows(self, path: Path, delimiter: str, quoted: bool, *, strict: bool = True) -> Iterator[Row]:
        lines = read_lines(path, self.options.encoding)
        rows = _quoted_rows(lines, delimiter, path, strict) if quoted else _plain_rows(lines, delimiter)
        is_fenced = False
        for line, cells in rows:
            if len(cells) > MAX_COLUMNS:
                raise CondgenError(f"{path}:{line}: the row is over the limit of {MAX_COLUMNS:,} cells. Split it.")
            if (line == 1 or is_fenced) and len(cells) == 1 and _FENCE.fullmatch(cells[0]):
                is_fenced = True
            elif any(cell.strip() for cell in cells):
                yield line, cells

    def _find_layout(self, path: Path, wanted: Sequence[str]) -> _Layout:
        def first_rows(delimiter: str, quoted: bool) -> list[Row]:
            return list(islice(self._rows(path, delimiter, quoted, strict=False), LOOKAHEAD))

        def fit(delimiter: str) -> tuple[bool, float]:
            rows = first_rows(delimiter, self.options.quoting is not False)
            is_named = bool(row_with_names(rows, wanted))
            widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
            if delimiter == self.delimiters[0] == "\t" and (
                widths or is_named
            ):  # prose has commas by chance, but no tabs
                return is_named, 1
            return is_named, max(widths.values(), default=0) / max(len(rows), 1)

        fits = {delimiter: fit(delimiter) for delimiter in self.options.delimiter or self.delimiters}
        delimiter = max(fits, key=fits.__getitem__)
        ties = [other for other in fits if other != delimiter and fits[other] == fits[delimiter] == (False, 1)]
        if ties and delimiter != "\t" and all(name.isdecimal() for name in wanted):  # no name tells them apart
            raise CondgenError(f"{path}: both {delimiter!r} and {ties[0]!r} separate every row. Set 'delimiter'.")
        quoted = self.options.quoting
        if quoted is None:
            quoted = delimiter != "\t" or self._tabs_are_quoted(path)
        rows = first_rows(delimiter, quoted)
        needed = max((int(name) for name in wanted if name.isdecimal()), default=1)
        lengths = [len(cells) for _, cells in rows if len(cells) >= needed]
        width = min(multimode(lengths) if delimiter == "\t" else lengths, default=needed)  # most texts may hold commas
        return _Layout(delimiter, quoted, find_header(path, rows, wanted, self.options.header), width)

    def _tabs_are_quoted(self, path: Path) -> bool:
        """Whether a program quoted this file's cells. In a typed TSV file, quotes are part of the text."""
        opening: Counter[int] = Counter()  # by column: cells that begin with a quote
        widths: Counter[int] = Counter()
        first = 0
        needless = escaped = bare_comma = False
        for line, cells in self._rows(path, "\t", quoted=False):
            widths[len(cells)] += 1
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
            quoted_widths = Counter(len(cells) for _, cells in self._rows(path, "\t", quoted=True))
        except CondgenError:
            return False
        quoted_rows, width = quoted_widths.total(), max(quoted_widths, key=quoted_widths.__getitem__, default=0)
        # A cell's line break leaves lines that are short of cells. Whole rows between two stray quotes are not.
        merges = quoted_rows < widths.total() and not widths[1] and widths[width] >= quoted_widths[width]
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
