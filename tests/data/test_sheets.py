"""Excel's workbooks, with their cells as they are shown."""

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
    list(condgen.read_records(here / "a.xlsx", "xlsx"))
    assert "only the sheet 'notes' is read, and not ['pairs']" in caplog.text
    with pytest.raises(condgen.CondgenError, match="Did you mean 'pairs'"):
        list(condgen.read_records(here / "a.xlsx", "xlsx", sheet="pair"))


@pytest.mark.parametrize("name", ["a.xlsx", "a.xls"])
def test_other_workbook_gets_no_advice_about_encodings(name, here, cli):
    (here / name).write_bytes(b"\xd0\xcf\x11\xe0" + bytes(600))
    assert "Save it as .xlsx" in cli("init", name, status=2)
