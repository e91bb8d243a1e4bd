"""A reader for Excel's workbooks."""

import unicodedata
import warnings
import zipfile
import zlib
from collections import UserDict, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from lxml import etree

from condgen.data.readers.cell_formats import as_shown
from condgen.data.readers.headers import LOOKAHEAD, HeaderOptions, Row, find_header, named, numbered, row_with_names
from condgen.errors import CondgenError, suggest
from condgen.extras import import_extra
from condgen.interfaces.reader import Reader, Record
from condgen.textfile import extension

MAX_UNPACKED = 1_000_000_000  # bytes
MAX_CELL = 1_000_000  # bytes; Excel's own limit is 32,767 characters
MAX_ROWS = 1_048_576  # as in Excel
_DAMAGE = OSError, EOFError, LookupError, ValueError, TypeError, SyntaxError, zipfile.BadZipFile, zlib.error
_ASIAN_DATES = {*range(27, 37), *range(50, 59), *range(71, 82)}  # built-in formats that each system shows its own way


class XlsxReader(Reader):
    """One sheet, with each cell as the text that it shows. Skips empty rows, and title rows above the header."""

    class Options(HeaderOptions):
        sheet: str | None = None
        """The sheet's name. Needed only if several have the wanted columns."""

    options: Options

    @classmethod
    def recognizes(cls, path: Path) -> bool:
        return extension(path) in ("xlsm", "xls", "xlsb", "ods", "numbers")  # all but the first, to say what to do

    def read(self, path: Path, wanted: Sequence[str]) -> Iterator[Record]:
        if not path.exists():
            raise CondgenError(f"{path} does not exist. Check the path.")
        try:
            with path.open("rb") as file, closing(_open_workbook(file, path)) as book:
                sheet = self._choose_sheet(book, path, wanted or ("source", "target"))
                header = find_header(path, sheet.top, wanted, self.options.header)
                for name in header[1] if header else ():
                    _require_value(name)
                rows = sheet.rows(header[0] if header else 0)
                remedy = "Name that column in the header, or clear the cell."
                for record in named(path, rows, header, wanted, remedy) if header else map(numbered, rows):
                    yield Record(_Cells(record.fields), record.line) if _has_fault(record) else record
        except _DAMAGE as error:
            raise CondgenError(
                f"{path} cannot be read as an .xlsx workbook ({error!s:.200}). Save it as .xlsx, without a password."
            ) from None

    def _choose_sheet(self, book: Any, path: Path, wanted: Sequence[str]) -> "_Sheet":
        if (name := self.options.sheet) is not None:
            if name not in (names := [sheet.title for sheet in book.worksheets]):
                raise CondgenError(f"{path} has no sheet '{name}'. {suggest(name, names)}")
            return _Sheet(book[name], path)
        visible = [_Sheet(sheet, path) for sheet in book.worksheets if sheet.sheet_state == "visible"]
        filled = [sheet for sheet in visible if sheet.top]
        tables = [sheet for sheet in filled if len(sheet.top[-1][1]) > 1]
        candidates = [sheet for sheet in filled if row_with_names(sheet.top, wanted)] or tables or filled
        if len(candidates) > 1:
            raise CondgenError(
                f"{path}: the data could be on any of the sheets {[sheet.title for sheet in candidates]}. "
                "Set 'sheet' (--read sheet=NAME). To train on several, give each as one of the 'parts'."
            )
        return (candidates or visible)[0]


class _Fault(str):
    """Stands for a cell that has no value, and says why."""


class _Cells(UserDict[str, str]):
    """A row with a `_Fault`, which is an error only if its column is used."""

    def __getitem__(self, name: str) -> str:
        return _require_value(self.data[name])


def _has_fault(record: Record) -> bool:
    return any(isinstance(cell, _Fault) for cell in record.fields.values())


def _require_value(cell: str) -> str:
    if isinstance(cell, _Fault):
        raise CondgenError(str(cell))
    return cell


def _open_workbook(file: Any, path: Path) -> Any:
    archive = zipfile.ZipFile(file)
    if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED:
        raise CondgenError(f"{path} is over the limit of {MAX_UNPACKED:,} bytes, unpacked. Save it as CSV.")
    for name in archive.namelist():
        if name.startswith(("xl/sharedStrings", "xl/worksheets/")) and name.endswith(".xml"):
            with archive.open(name) as xml:
                blocks = iter(partial(xml.read, MAX_CELL), b"")
                if any(len(block) == MAX_CELL and b"<" not in block for block in blocks):
                    raise CondgenError(f"{path} has a cell over the limit of {MAX_CELL:,} bytes. Split it.")
    with warnings.catch_warnings(action="ignore"):  # of styles and extensions, which are not read
        return import_extra("openpyxl", "xlsx").load_workbook(file, read_only=True, data_only=True, keep_links=False)


class _Sheet:
    """A worksheet's rows as texts. `top` holds the first ones."""

    def __init__(self, sheet: Any, path: Path) -> None:
        self._sheet, self._path, self.title = sheet, path, sheet.title
        self._merges: dict[int, list[Any]] = defaultdict(list)  # openpyxl's ranges, by their first row
        self._uncomputed: dict[int, list[int]] = defaultdict(list)  # the columns of formulas with no value, by row
        self._survey()
        sheet.reset_dimensions()  # some programs state a wrong size, which would cut the sheet
        self.top = list(islice(self.rows(MAX_ROWS), LOOKAHEAD))

    def rows(self, header_line: int) -> Iterator[Row]:
        """A merged cell's text stands in each row that it covers; and in each column, but for titles and headings."""
        width = 0
        merged: list[tuple[Any, str]] = []  # the ranges that cover this row, with their texts
        for number, row in enumerate(self._sheet.iter_rows(), 1):
            if not row:
                continue
            cells = list(map(self._text, row))
            for column in self._uncomputed.get(number, ()):
                cells[column - 1] = _Fault(
                    f"the formula in {self.title}!{row[column - 1].coordinate} has no saved value. "
                    "Open the workbook in a spreadsheet program, and save it."
                )
            starting = self._merges.get(number, ())
            merged += [(area, cells[area.min_col - 1]) for area in starting if area.min_col <= len(cells)]
            merged = [(area, text) for area, text in merged if area.max_row >= number and text.strip()]
            if not any(map(str.strip, cells)):
                continue
            width = max(width, len(cells))  # a sheet does not store a row's last cells if they are empty
            cells += [""] * (width - len(cells))
            for area, text in merged:
                cells[area.min_col - 1] = text
            if merged and number > header_line and sum(map(bool, cells)) > 1:
                for area, text in merged:
                    cells[area.min_col : area.max_col] = [text] * (min(area.max_col, width) - area.min_col)
            yield number, cells

    def _text(self, cell: Any) -> str:
        from openpyxl.utils.datetime import from_excel

        if cell.value is None:
            return ""
        if cell.data_type == "e":
            return _Fault(f"{self.title}!{cell.coordinate} shows the error {cell.value}. Mend the cell, or clear it.")
        if cell.data_type == "n" and cell.style_array.numFmtId in _ASIAN_DATES:
            return str(from_excel(cell.value, self._sheet.parent.epoch)).removesuffix(" 00:00:00")
        return unicodedata.normalize("NFC", as_shown(cell.value, cell.number_format))

    def _survey(self) -> None:
        """Finds merged ranges and uncomputed formulas, which openpyxl does not tell of when it streams a sheet."""
        from openpyxl.utils.cell import coordinate_to_tuple
        from openpyxl.worksheet.cell_range import CellRange

        # XlsxWriter, and so pandas, saves 0 for every formula and asks for them to be computed on opening.
        zero_is_a_stand_in = b'fullCalcOnLoad="1"' in self._sheet.parent._archive.read("xl/workbook.xml")
        number = 0
        with self._sheet._get_source() as xml:
            for _, element in etree.iterparse(xml, tag=["{*}row", "{*}mergeCell"], resolve_entities=False):
                if reference := element.get("ref"):
                    area = CellRange(reference)
                    self._merges[area.min_row].append(area)
                elif (number := int(float(element.get("r", number + 1)))) > MAX_ROWS:
                    raise CondgenError(
                        f"{self._path}: the sheet '{self.title}' has a row {number:,}, over the limit of "
                        f"{MAX_ROWS:,}. Save it as CSV."
                    )
                for cell in element.iterfind("{*}c[{*}f]"):
                    value = cell.findtext("{*}v")
                    is_text = cell.get("t") == "inlineStr" or (cell.get("t") == "str" and value is not None)
                    if not is_text and (not value or (value == "0" and zero_is_a_stand_in)):
                        column = coordinate_to_tuple(cell.get("r"))[1] if cell.get("r") else element.index(cell) + 1
                        self._uncomputed[number].append(column)
                element.clear()
