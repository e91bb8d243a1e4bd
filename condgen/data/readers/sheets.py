"""A reader for Excel's workbooks."""

import logging
import unicodedata
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from condgen.data.readers.cell_formats import as_shown
from condgen.data.readers.headers import LOOKAHEAD, HeaderOptions, Row, find_header, named, numbered, row_with_names
from condgen.errors import CondgenError, suggest
from condgen.extras import import_extra
from condgen.interfaces.reader import Reader, Record
from condgen.textfile import extension

logger = logging.getLogger("condgen")
MAX_UNPACKED = 1_000_000_000  # bytes
_DAMAGE = OSError, EOFError, LookupError, ValueError, TypeError, SyntaxError, zipfile.BadZipFile, zlib.error


class XlsxReader(Reader):
    """One sheet, with each cell as the text that it shows. Skips empty rows, and title rows above the header."""

    class Options(HeaderOptions):
        sheet: str | None = None
        """The sheet's name. By default the first that has the wanted columns."""

    options: Options

    @classmethod
    def recognizes(cls, path: Path) -> bool:
        return extension(path) in ("xlsm", "xls", "xlsb", "ods", "numbers")  # all but the first, to say what to do

    def read(self, path: Path, wanted: Sequence[str]) -> Iterator[Record]:
        if not path.exists():
            raise CondgenError(f"{path} does not exist. Check the path.")
        try:
            with path.open("rb") as file, closing(_open_workbook(file, path)) as book:
                sheet = self._choose_sheet(book, path, wanted)
                header = find_header(path, list(islice(_rows(sheet), LOOKAHEAD)), wanted, self.options.header)
                remedy = "Name that column in the header, or clear the cell."
                yield from named(path, _rows(sheet), header, wanted, remedy) if header else map(numbered, _rows(sheet))
        except _DAMAGE as error:
            raise CondgenError(
                f"{path} cannot be read as an .xlsx workbook ({error!s:.200}). Save it as .xlsx, without a password."
            ) from None

    def _choose_sheet(self, book: Any, path: Path, wanted: Sequence[str]) -> Any:
        sheets = {sheet.title: sheet for sheet in book.worksheets}
        if (name := self.options.sheet) is not None:
            if name not in sheets:
                raise CondgenError(f"{path} has no sheet '{name}'. {suggest(name, sheets)}")
            return sheets[name]
        tops = {name: list(islice(_rows(s), LOOKAHEAD)) for name, s in sheets.items() if s.sheet_state == "visible"}
        filled = [name for name, rows in tops.items() if rows]
        tables = [name for name in filled if len(tops[name][-1][1]) > 1]
        with_fields = [name for name in filled if row_with_names(tops[name], wanted)]
        name, *others = with_fields or tables or filled or list(sheets)[:1]
        if others:
            logger.warning(
                f"{path}: only the sheet '{name}' is read, and not {others}. Set 'sheet' (--read sheet=NAME)."
            )
        return sheets[name]


def _open_workbook(file: Any, path: Path) -> Any:
    if sum(member.file_size for member in zipfile.ZipFile(file).infolist()) > MAX_UNPACKED:
        raise CondgenError(f"{path} is over the limit of {MAX_UNPACKED:,} bytes, unpacked. Save it as CSV.")
    with warnings.catch_warnings(action="ignore"):  # of styles and extensions, which are not read
        return import_extra("openpyxl", "xlsx").load_workbook(file, read_only=True, data_only=True, keep_links=False)


def _rows(sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # some programs state a wrong size, which would cut the sheet
    width, has_warned = 0, False
    for number, row in enumerate(sheet.iter_rows(), 1):
        cells = ["" if cell.value is None else as_shown(cell.value, cell.number_format) for cell in row]
        for cell in (cell for cell in row if cell.data_type == "e" and not has_warned):
            has_warned = True
            logger.warning(f"{sheet.title}!{cell.coordinate}: {cell.value} and any later errors are read as text.")
        if any(map(str.strip, cells)):
            width = max(width, len(cells))  # a sheet does not store a row's last cells if they are empty
            yield number, [unicodedata.normalize("NFC", cell) for cell in cells] + [""] * (width - len(cells))
