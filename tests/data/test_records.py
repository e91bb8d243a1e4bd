import csv
import json

import pytest
from hypothesis import given, strategies as st

import condgen
from condgen.data.readers.reading import read_examples
from condgen.data.splits import Splits
from toy import tiny_config

PAIRS = [("Hallo, du", "Hello, you"), ("NA", "null"), ("007", "1.50")]


def read(folder, name, text, **keys):
    if text is not None:
        (folder / name).write_bytes(text.encode())
    config = condgen.load_config(tiny_config(data={"path": folder / name, "dev": {}, **keys}))
    return [(row.source, *row.references) for row in Splits(config.tasks["main"]).train()]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'source,target\n"Hallo, du","Hello, you"\nNA,null\n007,1.50\n'),
        ("a.CSV", "\ufeffTarget;Source \r\nHello, you;Hallo, du\r\nnull;NA\r\n1.50;007"),
        ("a.csv", 'My pairs,\n\nsource,target\n"Hallo, du", "Hello, you"\n,\nNA,null\n\n007,1.50\n'),
        ("a.tsv", "```tsv\nsource\ttarget\nHallo, du\tHello, you\nNA\tnull\n007\t1.50\n```\n"),
        ("a.tsv", "source\ttarget\nHallo, du\tHello, you\nNA\tnull\n007\t1.50\n"),
        ("a.tsv", 'source\ttarget\r\r\n"Hallo, du"\t"Hello, you"\r\r\n"NA"\t"null"\r\r\n"007"\t"1.50"\r\r\n'),
        ("a.jsonl", '{"source":"Hallo, du","target":"Hello, you"}\n\n{"source":"NA","target":"null"}\n'
                    '{"Source":"007","target":1.50}'),
        ("a.json", json.dumps([{"source": s, "target": t} for s, t in PAIRS])),
        ("a.json", json.dumps({"version": 1, "data": [{"source": s, "target": t} for s, t in PAIRS]})),
    ],
)  # fmt: skip
def test_record_file_as_people_save_it_reads_like_a_clean_one(tmp_path, name, text):
    assert read(tmp_path, name, text) == PAIRS


def test_parquet(tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(
        pyarrow.Table.from_pylist([{"source": s, "target": t} for s, t in PAIRS]), tmp_path / "a.parquet"
    )
    assert read(tmp_path, "a.parquet", None) == PAIRS


def test_quotes_typed_into_a_tsv_are_text_and_no_rows_merge(tmp_path):
    text = '"Go\tVa\nHe said "no"\tNon"\n"Yes," he said\tOui\n'
    rows = read(tmp_path, "a.txt", text, format="tsv", header=False, source=2, target=1)
    assert rows == [("Va", '"Go'), ('Non"', 'He said "no"'), ("Oui", '"Yes," he said')]


def test_quoting_settles_a_doubtful_tsv(tmp_path):
    text = 'source\ttarget\n"Hi"\ta\nb\tc\nd\te\n'
    assert [read(tmp_path, "a.tsv", text, quoting=value)[0][0] for value in (False, True)] == ['"Hi"', "Hi"]


def test_dots_reach_into_nested_records(tmp_path):
    text = '{"translation": {"de": "ja", "en": "yes"}}'
    assert read(tmp_path, "a.jsonl", text, source="translation.de", target="translation.en") == [("ja", "yes")]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "german,english\na,b\n", "no field 'source'.*'german', 'english'"),
        ("a.csv", "source,target\na,b\nc,d,e\n", r"a.csv:3: 3 cells"),
        ("a.csv", 'source,target\na,"b\nc,d\n', r"a.csv:2: a quoted cell is not closed"),
        ("a.csv", "source,target,target\na,b,c\n", "2 columns are called 'target'"),
        ("a.jsonl", '{"source": "a", "target": "b"}\n{"source": }', r"a.jsonl:2: not valid JSON"),
        ("a.jsonl", '{"source": "a", "source": "b"}', "'source' appears twice"),
        ("a.json", '{"source": "a"}\n{"source": "b"}', "format: jsonl"),
        ("a.jsonl", '{"source": "a", "target": ["b", "c"]}', "lists: tokens"),
        ("a.txt", "a\tb\n", "Add 'format'"),
    ],
)
def test_bad_record_file_is_an_error_with_place_and_remedy(tmp_path, name, text, message):
    with pytest.raises(condgen.CondgenError, match=message):
        read(tmp_path, name, text)


CELLS = st.text('ab ,;"\t\n|é', min_size=1).map(lambda text: f"x{text}x")


@given(rows=st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5), delimiter=st.sampled_from(",;"))
def test_whatever_a_spreadsheet_writes_is_read_back(tmp_path_factory, rows, delimiter):
    folder = tmp_path_factory.mktemp("csv")
    with (folder / "a.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([("source", "target"), *rows])
    assert read(folder, "a.csv", None) == rows


@pytest.mark.parametrize(
    ("name", "text", "keys", "rows"),
    [
        ("a.tsv", 'source\ttarget\n"Yes, sir."\tJa, Herr.\n', {}, [('"Yes, sir."', "Ja, Herr.")]),
        (
            "a.tsv",
            'source\ttarget\n"Yes, sir."\t"Ja, Herr."\nNo\tNein\n',
            {},
            [("Yes, sir.", "Ja, Herr."), ("No", "Nein")],
        ),
        ("a.tsv", '"a\tb\tnote\nc"\td\t\n', {"header": False, "source": 1, "target": 2}, [('"a', "b"), ('c"', "d")]),
        ("a.tsv", "text\nYes, sir\n", {"source": "text", "target": "text"}, [("Yes, sir", "Yes, sir")]),
        ("a.csv", "My,title,\nid,q,a\n1,x,y\n", {"header": True, "source": 2, "target": 3}, [("x", "y")]),
        ("a.csv", "source\ttarget\nx,z\ty\n", {"delimiter": r"\t"}, [("x,z", "y")]),
    ],
)
def test_doubtful_layouts(tmp_path, name, text, keys, rows):
    assert read(tmp_path, name, text, **keys) == rows


@pytest.mark.parametrize(
    ("name", "text", "keys", "message"),
    [
        ("a.csv", "a, b;c\nd, e;f\n", {"header": False, "source": 1, "target": 2}, "Set 'delimiter'"),
        ("a.csv", "Hallo,Hello\n", {}, "the only row is read as the header"),
        ("a.json", '{"source": ["a", "b"], "target": ["c", "d"]}', {}, "stored by column"),
        ("a.jsonl", '{"q": "a", "r": "b"}\n{"r": "c", "q": "d"}', {"source": 1, "target": 2}, "a.jsonl:2: .* by name"),
        ("a.jsonl", '[\n{"source": "a"}\n]', {}, "format: json'"),
    ],
)
def test_ambiguous_files_are_refused(tmp_path, name, text, keys, message):
    with pytest.raises(condgen.CondgenError, match=message):
        read(tmp_path, name, text, **keys)


def first_source(data):
    return condgen.prepare(tiny_config(data=data, encoder={"type": "table"})).model.examples("dev")[0].source


def test_a_nested_target_is_no_part_of_the_source():
    rows = [{"a": str(number), "out": {"text": "the answer", "b": 1}} for number in range(3)]
    assert first_source({"train": rows, "dev": rows, "drop_overlap": False, "source": "*", "target": "out.text"}) == {
        "a": "0",
        "out": {"b": 1},
    }


@pytest.mark.parametrize(
    "lines",
    [["a,b", "Hallo, Tom,Hello", "c,d"], ["a,b", "Ja, gut,Yes", "So, so,Well"], ["a\tb", "c\td\te", "f\tg"]],
    ids=["one row", "most rows", "tab"],
)
def test_a_row_with_a_cell_too_many_is_refused_without_a_header(lines, here):
    with pytest.raises(condgen.CondgenError, match=r"a\.csv:2: 3 cells, where other rows have 2"):
        read(here, "a.csv", "\n".join(lines), header=False, source=1, target=2)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", '{"source": "de", "data": [{"source": "a"}, {"source": "b"}]}', "either could be the rows"),
        ("a.csv", "source,target\ra,b\rc,d\r\n", "carriage returns alone"),
    ],
)
def test_a_file_that_would_yield_too_few_rows_is_refused(name, text, message, here):
    (here / name).write_bytes(text.encode())
    with pytest.raises(condgen.CondgenError, match=message):
        list(condgen.read_records(here / name, name[2:], ["source"]))


def read_rows(rows, **keys):
    files = condgen.load_config(tiny_config(data={"train": rows, **keys})).tasks["main"].data.train
    return [(row.source, *row.references) for row in read_examples(files, [""])]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"source": 1, "target": "name"}, ("a", "b")),
        ({"source": "name", "target": 0}, ("b", "c")),
        ({"source": [0, "name"], "target": 1}, ({"0": "c", "name": "b"}, "a")),
        ({"source": "*", "target": 0}, ({1: "a", "name": "b", 7: {2: "d"}}, "c")),
        ({"source": 0, "target": "7.2"}, ("c", "d")),
    ],
)
def test_integer_keys_are_names_in_any_order(keys, expected):
    row = {"name": "b", 0: "c", 1: "a", 7: {2: "d"}}
    assert read_rows([row, dict(reversed(row.items()))], **keys) == [expected] * 2


def test_a_missing_integer_key_is_not_read_as_a_position():
    with pytest.raises(condgen.CondgenError, match="memory:2: field 1 would be 0 here"):
        read_rows([{0: "a", 1: "b"}, {0: "c"}], source=0, target=1)
