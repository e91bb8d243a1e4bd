"""Every parser written here gives back what was written, and meets anything else with a clear error."""

import json
from contextlib import suppress

import pytest
from hypothesis import given, strategies as st

import condgen
from condgen.config.document import parse_value
from condgen.data.readers.structured import parse_json
from condgen.datasets.draft import _as_yaml
from condgen.training.transfer import read_vectors
from condgen_table.cells import read_cells

noise = st.text(st.sampled_from([*"ab1 ,;\t\n\r\"'[]{}:#&*!|>$-.é\\\0", "\ufeff", "\u2028"]), max_size=40)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-9999, 9999) | st.text("ab1 é:#", max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("abc", min_size=1), inner, max_size=3),
    max_leaves=8,
)
words = st.text("abé", min_size=1, max_size=5)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("parsers") / "file"


@given(values)
def test_json_and_yaml_give_back_any_value(value):
    text = json.dumps(value, ensure_ascii=False)
    assert parse_json(text, "") == parse_value(text, "") == value


@given(noise)
def test_any_name_that_init_writes_stays_that_text(text):
    assert parse_value(_as_yaml(text, None), "") == text


@pytest.mark.parametrize("format", ["lines", "csv", "tsv", "json", "jsonl", "flickr", "coco", "rotowire"])
@given(text=noise | values.map(json.dumps))
def test_a_reader_gives_numbered_records_or_a_clear_error(format, text, file):
    file.write_bytes(text.encode())
    try:
        lines = [record.line for record in condgen.read_records(file, format, ["a"])]
    except condgen.CondgenError as error:
        assert str(file) in str(error)
    else:
        assert lines == sorted(set(lines))


@given(noise)
def test_yaml_and_tables_never_crash(text):
    with suppress(condgen.CondgenError):
        json.dumps(parse_value(text, ""))
    with suppress(condgen.CondgenError):
        assert all(cell.value.strip() for cell in read_cells(text))


@given(rows=st.lists(st.tuples(words, st.text('ab #,"\t', min_size=1)), min_size=1))
def test_flickr_lines_give_back_their_rows(rows, file):
    rows = [("plain", "no tab")] * len(rows) + rows  # a tab in most lines would begin another column
    file.write_text("".join(f"{name}.jpg#0\t{caption}\n" for name, caption in rows), encoding="utf-8")
    assert [tuple(record.fields.values()) for record in condgen.read_records(file, "flickr")] == [
        (f"{n}.jpg", c) for n, c in rows
    ]


@given(table=st.dictionaries(words, st.lists(st.floats(-9, 9), min_size=2, max_size=2), min_size=1))
def test_word_vectors_give_back_their_numbers(table, file):
    file.write_text("".join(f"{word} {a} {b}\n" for word, (a, b) in table.items()), encoding="utf-8")
    assert dict(read_vectors(file, 2, table)) == table
