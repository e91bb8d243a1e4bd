"""Excel's workbooks, with their cells as they are shown."""

import re
import zipfile
from datetime import date, datetime, time, timedelta

import openpyxl
import pytest
import yaml

import condgen

SHOWN = [
    (3, "General", "3"),
    (0.1 + 0.2, "General", "0.3"),
    (-2.5, "General", "-2.5"),
    (7, "000", "007"),
    (1.5, "0.00", "1.50"),
    (2.675, "0.00", "2.68"),
    (0.256, "0.0%", "25.6%"),
    (1234567.8, "#,##0", "1,234,568"),
    (1234567, '0.0,,"M"', "1.2M"),
    (-1200, '"$"#,##0.00_);[Red]\\("$"#,##0.00\\)', "($1,200.00)"),
    (9.9, "#,##0.00\\ [$€-407]", "9.90 €"),
    (0, '0;-0;"none"', "none"),
    (5550123, "000\\-0000", "555-0123"),
    (1234567.891, "#\\ ###\\ ##0.00", "1 234 567.89"),
    (-1234.5, '# ##0.00" kr"', "-1 234.50 kr"),
    (5.5, "#\\ ##0.00", "5.50"),
    (12.3456, "#\\ ##0.0%", "1 234.6%"),
    (3.141593, "0.000\\ 000", "3.141 593"),
    (12345, "0.00E+00", "1.23E+04"),
    (0.5, ".00", ".50"),
    (1500, '[>=1000000]0.0,,"M";[>=1000]0.0,"K";0', "1.5K"),
    (5551234567, "[<=9999999]###\\-####;\\(###\\)\\ ###\\-####", "(555) 123-4567"),
    (1.25, "# ?/?", "1.25"),
    (time(14, 7), "h:mm A/P", "14:07:00"),
    (True, "General", "TRUE"),
    (" 007_x000D_\nNA", "@", " 007\nNA"),
    (date(2024, 3, 5), "mm-dd-yy", "2024-03-05"),
    (date(2024, 3, 5), "dd.mm.yyyy", "05.03.2024"),
    (date(2024, 3, 5), "dddd, mmmm d", "Tuesday, March 5"),
    (datetime(2024, 3, 5, 14, 7), "m/d/yy h:mm AM/PM", "3/5/24 2:07 PM"),
    (time(0, 7, 9), "mm:ss", "07:09"),
    (timedelta(hours=26, minutes=3), "[h]:mm", "26:03"),
]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


def test_cells_are_read_as_the_sheet_shows_them(here):
    book = workbook(here / "a.xlsx", data=[["cell"], *([value] for value, _, _ in SHOWN)])
    for row, (_, format, _) in enumerate(SHOWN, 2):
        book["data"].cell(row, 1).number_format = format
    book.save("a.xlsx")
    assert [row.fields["cell"] for row in condgen.read_records(here / "a.xlsx", "xlsx")] == [text for *_, text in SHOWN]


def test_the_sheet_with_the_fields_is_read_below_its_title(here, caplog):
    rows = [["Our pairs"], [], ["Source ", "Target"], ["eins", "one"], [], ["zwei"]]
    workbook(here / "a.xlsx", notes=[["read", "me"], ["a", "b"]], pairs=rows)
    found = condgen.read_records(here / "a.xlsx", "xlsx", ["source", "target"])
    assert [(row.line, *row.fields.values()) for row in found] == [(4, "eins", "one"), (6, "zwei", "")]
    assert not caplog.text
    assert yaml.safe_load(condgen.draft_config(["a.xlsx"], sheet="pairs"))["data"]["target"] == "Target"
    assert yaml.safe_load(condgen.draft_config(["a.xlsx"]))["data"]["target"] == "Target"
    with pytest.raises(condgen.CondgenError, match="Did you mean 'pairs'"):
        list(condgen.read_records(here / "a.xlsx", "xlsx", sheet="pair"))


def cells(path, *wanted, **options):
    return [[row.fields[name] for name in wanted] for row in condgen.read_records(path, "xlsx", wanted, **options)]


def edit(path, old, new):
    """Replaces bytes in the workbook's XML, to make what openpyxl does not write."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    assert any(old in data for data in members.values())
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data.replace(old, new))


@pytest.mark.parametrize("wanted", [["source"], ["1", "2"]])
def test_two_sheets_with_the_fields_need_a_choice(wanted, here):
    workbook(here / "a.xlsx", may=[["source", "target"], ["a", "b"]], june=[["source", "target"], ["c", "d"]])
    with pytest.raises(condgen.CondgenError, match=r"sheets \['may', 'june'\].*--read sheet="):
        cells(here / "a.xlsx", *wanted)
    assert cells(here / "a.xlsx", *wanted, sheet="june")[-1][0] == "c"


@pytest.mark.parametrize(
    ("cell", "cause"),
    [("=A2", "formula in data!B3 has no saved value"), ("#DIV/0!", "data!B3 shows the error #DIV/0!")],
)
def test_a_cell_with_no_value_is_refused_if_its_column_is_used(cell, cause, model, here):
    workbook(here / "a.xlsx", data=[["other", "source"], ["a", "b"], [None, cell], ["c", "d"]])
    for source in ("source", "*"):
        with pytest.raises(condgen.CondgenError, match=f"a.xlsx:3: .*{cause}"):
            list(model.read("a.xlsx", source=source))
    assert cells(here / "a.xlsx", "other") == [["a"], [""], ["c"]]


def test_a_formula_gives_its_saved_value_but_no_stand_in(here):
    def with_saved(cell, *, computed):
        workbook(path := here / "a.xlsx", data=[["source", "id"], ["=B2", 1]])
        with zipfile.ZipFile(path) as archive:
            edit(path, re.search(rb'<c r="A2".*?</c>', archive.read("xl/worksheets/sheet2.xml"))[0], cell)
        edit(path, b'fullCalcOnLoad="1"', b"" if computed else b'fullCalcOnLoad="1"')
        return cells(path, "source")

    assert with_saved(b'<c r="A2" t="str"><f>""</f><v></v></c>', computed=True) == [[""]]
    zero = b'<c r="A2"><f>B2</f><v>0</v></c>'
    assert with_saved(zero, computed=True) == [["0"]]
    with pytest.raises(condgen.CondgenError, match="no saved value"):
        with_saved(zero, computed=False)


def test_a_merged_cell_stands_in_all_that_it_covers(here):
    rows = [["Our staff"], ["name", "job", "town"], ["Ann", "cook", "Rome"], [None, "poet", "Oslo"], ["Bo", "unknown"]]
    book = workbook(here / "a.xlsx", data=[*rows, ["Cy", "vet", "Bern"], [], ["Guests"]])
    for area in ("A1:C1", "A3:A4", "B5:C5", "A6:A7", "B6:B7", "C6:C7", "A8:C8"):
        book["data"].merge_cells(area)
    book.save("a.xlsx")
    assert cells(here / "a.xlsx", "name", "job", "town") == [
        ["Ann", "cook", "Rome"],
        ["Ann", "poet", "Oslo"],
        ["Bo", "unknown", "unknown"],
        ["Cy", "vet", "Bern"],
        ["Guests", "", ""],
    ]


@pytest.mark.parametrize(
    ("id", "value", "text"), [(31, 45356, "2024-03-05"), (57, 45356, "2024-03-05"), (32, 0.5, "12:00:00")]
)
def test_built_in_asian_dates_are_dates(id, value, text, here):
    book = workbook(here / "a.xlsx", data=[["day"], [value]])
    book["data"]["A2"].number_format = "0.00"
    book.save("a.xlsx")
    edit(here / "a.xlsx", b'numFmtId="2"', b'numFmtId="%d"' % id)
    assert cells(here / "a.xlsx", "day") == [[text]]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b'<row r="2"', b'<row r="2000000000"', "row 2,000,000,000"),
        (b"eins", b"a" * 2_000_000, "a cell over the limit"),
    ],
    ids=["row", "cell"],
)
def test_a_workbook_past_the_limits_is_refused(old, new, cause, here):
    workbook(here / "a.xlsx", data=[["source"], ["eins"]])
    edit(here / "a.xlsx", old, new)
    with pytest.raises(condgen.CondgenError, match=cause):
        cells(here / "a.xlsx", "source")


@pytest.mark.parametrize("name", ["a.xlsx", "a.xls"])
def test_other_workbook_gets_no_advice_about_encodings(name, here, cli):
    (here / name).write_bytes(b"\xd0\xcf\x11\xe0" + bytes(600))
    assert "Save it as .xlsx" in cli("init", name, status=2)
