"""Excel's workbooks, with each cell as the text that its number format shows."""

import operator
import re
import unicodedata
import warnings
import zipfile
import zlib
from collections import UserDict, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from lxml import etree

from condgen.data.readers.delimited import LOOKAHEAD, HeaderOptions, Row, find_header, named, numbered, row_with_names
from condgen.errors import CondgenError, suggest
from condgen.extras import import_extra
from condgen.interfaces.reader import Reader, Record
from condgen.textfile import extension

MAX_UNPACKED = 1_000_000_000  # bytes
MAX_CELL = 1_000_000  # bytes; Excel's own limit is 32,767 characters
MAX_ROWS = 1_048_576  # as in Excel
_DAMAGE = OSError, EOFError, LookupError, ValueError, TypeError, SyntaxError, zipfile.BadZipFile, zlib.error
_ASIAN_DATES = {*range(27, 37), *range(50, 59), *range(71, 82)}  # built-in formats that each system shows its own way
_PART = re.compile(
    r"""
    "[^"]*" | [\\_*].                                          # quoted or escaped text, or a spacer
    | \[[^\]]*\]                                               # a colour, a condition, a currency or elapsed time
    | (?=\.?[#0?]) [#0?,]* (?:\.[#0?]*,*)? (?:E[+-]0+)?        # a number
    | AM/PM | General | ([ymdhs])\1* | .
    """,
    re.IGNORECASE | re.VERBOSE,
)
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=)(-?\d+\.?\d*)\]")
_COMPARE = {
    "<=": operator.le,
    ">=": operator.ge,
    "<>": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
    "=": operator.eq,
}
_LOCAL_DATES = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd hh:mm"}  # each reader's system decides on these
_DAY_ZERO = datetime(1899, 12, 30)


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


def _openpyxl() -> Any:
    return import_extra("openpyxl", "xlsx")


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
        return _openpyxl().load_workbook(file, read_only=True, data_only=True, keep_links=False)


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
        if cell.value is None:
            return ""
        if cell.data_type == "e":
            return _Fault(f"{self.title}!{cell.coordinate} shows the error {cell.value}. Mend the cell, or clear it.")
        if cell.data_type == "n" and cell.style_array.numFmtId in _ASIAN_DATES:
            moment = _openpyxl().utils.datetime.from_excel(cell.value, self._sheet.parent.epoch)
            return str(moment).removesuffix(" 00:00:00")
        return unicodedata.normalize("NFC", _as_shown(cell.value, cell.number_format))

    def _survey(self) -> None:
        """Finds merged ranges and uncomputed formulas, which openpyxl does not tell of when it streams a sheet."""
        openpyxl = _openpyxl()
        # XlsxWriter, and so pandas, saves 0 for every formula and asks for them to be computed on opening.
        zero_is_a_stand_in = b'fullCalcOnLoad="1"' in self._sheet.parent._archive.read("xl/workbook.xml")
        number = 0
        with self._sheet._get_source() as xml:
            for _, element in etree.iterparse(xml, tag=["{*}row", "{*}mergeCell"], resolve_entities=False):
                if reference := element.get("ref"):
                    area = openpyxl.worksheet.cell_range.CellRange(reference)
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
                        name = cell.get("r")
                        column = openpyxl.utils.coordinate_to_tuple(name)[1] if name else element.index(cell) + 1
                        self._uncomputed[number].append(column)
                element.clear()


def _as_shown(value: Any, format: str) -> str:
    """With English names and separators. A fraction is a decimal, and a date with unknown codes in ISO 8601."""
    if isinstance(value, str):
        return re.sub(r"_x(00[01][\dA-F]|005F)_", lambda code: chr(int(code[1], 16)), value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    parts = (part[0] for part in _PART.finditer(_LOCAL_DATES.get(format, format)))
    sections: list[list[str]] = [[]]  # for positive numbers, then any for negative ones and for zero
    for part in parts:
        if part == ";":
            sections.append([])
        else:
            sections[-1].append(part)
    if isinstance(value, date | time | timedelta):
        return _show_moment(value, sections[0])
    if _CONDITION.search(format):
        chosen = next((section for section in sections if _holds(section, value)), ["General"])
    elif value < 0 and sections[1:2] not in ([], [["@"]]):
        return _show_number(-value, sections[1])
    else:
        chosen = sections[2 if value == 0 and sections[2:] else 0]
    return "-" * (value < 0) + _show_number(abs(value), chosen)


def _holds(section: list[str], value: float) -> bool:
    return all(_COMPARE[match[1]](value, float(match[2])) for match in map(_CONDITION.fullmatch, section) if match)


def _literal(part: str) -> str:
    if part.startswith("[$"):  # a currency, and then a locale
        return part[2:-1].partition("-")[0]
    return "" if part[0] in "_*[" else part.removeprefix("\\").strip('"')


def _show_number(value: float, parts: list[str]) -> str:
    general, patterns = f"{value:.15g}".upper(), [part for part in parts if re.match(r"\.?[#0?]", part)]
    if len(patterns) > 1 and "/" in parts:  # a fraction
        return general
    number = Decimal(general) * 100 ** parts.count("%")
    groups = _in_groups(_digits(number, "".join(patterns)), patterns) if patterns else []
    shown = (
        groups.pop(0) if part in patterns else general if part.lower() in ("general", "@") else _literal(part)
        for part in parts
    )
    return "".join(shown).strip()


def _in_groups(digits: str, patterns: list[str]) -> list[str]:
    """The digits for each pattern of a format such as (###) ###-#### or # ##0.00. They fill it from the point."""
    if len(patterns) == 1:
        return [digits]
    whole, point, decimals = digits.partition(".")
    last = next((index for index, pattern in enumerate(patterns) if "." in pattern), len(patterns) - 1)
    groups = [""] * len(patterns)
    for index in range(last, -1, -1):
        cut = max(len(whole) - len(patterns[index].partition(".")[0].rstrip(",")), 0) if index else 0
        whole, groups[index] = whole[:cut], whole[cut:]
    groups[last] += point
    for index in range(last, len(patterns)):
        cut = len(patterns[index].rpartition(".")[2]) if index < len(patterns) - 1 else len(decimals)
        groups[index], decimals = groups[index] + decimals[:cut], decimals[cut:]
    return groups


def _digits(number: Decimal, pattern: str) -> str:
    mantissa, _, exponent = pattern.upper().partition("E")
    whole, _, decimals = mantissa.rstrip(",").partition(".")
    if exponent:
        return f"{float(number):.{len(decimals)}E}"
    number /= 1000 ** (len(mantissa) - len(mantissa.rstrip(",")))  # for each comma at the end
    rounded = number.quantize(Decimal(10) ** -len(decimals), ROUND_HALF_UP, Context(prec=400))
    integer, _, fraction = format(rounded, ",f" if "," in whole else "f").partition(".")
    fraction = fraction.rstrip("0").ljust(decimals.count("0"), "0")
    return integer.lstrip("0").rjust(whole.count("0"), "0") + "." * bool(fraction) + fraction


def _show_moment(value: date | time | timedelta, parts: list[str]) -> str:
    if isinstance(value, timedelta):
        at = _DAY_ZERO + value
    else:
        at = datetime.combine(_DAY_ZERO, value) if isinstance(value, time) else datetime.fromisoformat(str(value))
    codes, seconds = [part.lower() for part in parts], round((at - _DAY_ZERO).total_seconds())
    hour = (at.hour - 1) % 12 + 1 if "am/pm" in codes else at.hour
    numbers = {"d": at.day, "m": at.month, "h": hour, "n": at.minute, "s": at.second}
    shown = {code * width: f"{number:0{width}}" for code, number in numbers.items() for width in (1, 2)}
    names = {"yyyy": "%Y", "yy": "%y", "mmmm": "%B", "mmm": "%b", "dddd": "%A", "ddd": "%a", "am/pm": "%p"}
    shown |= {code: at.strftime(directive) for code, directive in names.items()}
    elapsed = {"h": seconds // 3600, "m": seconds // 60, "s": seconds}
    shown |= {f"[{code * width}]": f"{count:0{width}}" for code, count in elapsed.items() for width in (1, 2)}
    units = [(index, code.strip("[")[0]) for index, code in enumerate(codes) if code in shown]
    for place, (index, _) in enumerate(units):  # an m after hours or before seconds is minutes
        neighbours = [unit for _, unit in units[max(place - 1, 0) : place + 2]]
        if codes[index] in ("m", "mm") and (neighbours[0] == "h" or neighbours[-1] == "s"):
            codes[index] = "n" * len(codes[index])
    if any(
        code[0].isascii() and (code[0].isalnum() or code[:2] == ".0") and code not in {*shown, "t", "z"}
        for code in codes
    ):
        return str(value).removesuffix(" 00:00:00")
    return "".join(shown.get(code, _literal(part)) for code, part in zip(codes, parts, strict=True))
