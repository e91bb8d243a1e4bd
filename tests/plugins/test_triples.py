"""WebNLG's files, and sets of triples, whose order changes nothing."""

import itertools
import json

import pytest

import condgen
from condgen.data.examples import Example
from condgen_table.triples import FIELDS, as_triples
from tiny_models import prepared
from toy import untrained

GRAPH = [("Zug", "country", "Alp Land"), ("Alp Land", "capital", "Bern"), ("Zug", "mayor", "Al"), ("Al", "likes", "Al")]
ORDERS = [[dict(zip(FIELDS, triple, strict=True)) for triple in order] for order in itertools.permutations(GRAPH)]


def entry(category, *texts, triple='Zug_Airport | cityServed | "Zug | Baar"'):
    original = "<originaltripleset><otriple>a | b | c</otriple></originaltripleset>"
    lexes = "".join(f"<lex comment='good'>{text}</lex>" for text in texts)
    modified = f"<modifiedtripleset><mtriple>{triple}</mtriple></modifiedtripleset>"
    return f"<entry category='{category}'>{original}{modified}{lexes}</entry>\n"


def write(path, *entries):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"<benchmark><entries>\n{''.join(entries)}</entries></benchmark>", encoding="utf-8")
    return path


def test_reader_gives_triples_as_words_with_all_references(here):
    write(here / "set/2/b.xml", entry("Artist", "<text>An enriched text.</text>"))
    write(here / "set/1/a.xml", entry("Airport", "It serves\n Zug.", "Zug &amp; Baar have it."))
    first, second = (record.fields for record in condgen.read_records(here / "set", "webnlg"))
    assert first == {
        "triples": [{"subject": "Zug Airport", "predicate": "city served", "object": "Zug | Baar"}],
        "texts": ["It serves Zug.", "Zug & Baar have it."],
        "category": "Airport",
        "domain": "seen",
    }
    assert (second["texts"], second["domain"]) == (["An enriched text."], "unseen")


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([entry("Food", "a b", triple="a | b")], "a.xml:2: expected subject"),
        (["<entry/>"], "a.xml:2: the entry has no <mtriple>"),
        (["<entry>"], "a.xml:2: not valid XML"),
        ([], "holds no <entry>"),
    ],
)
def test_bad_file_gets_its_cause(entries, message, here):
    with pytest.raises(condgen.CondgenError, match=message):
        list(condgen.read_records(write(here / "a.xml", *entries), "webnlg"))


def test_every_order_becomes_one_walk_through_the_graph():
    assert {tuple(as_triples(order)) for order in ORDERS} == {tuple(GRAPH)}


def test_order_changes_nothing_for_the_table_encoder():
    data = {"train": [(ORDERS[0], "Zug is in Alp Land")] * 2, "dev": [(ORDERS[0][:1], "Zug")]}
    model = untrained(
        {"data": data, "encoder": {"type": "table", "hidden": 8}, "decoder": {"type": "lstm", "copy": True}}
    )
    assert len({model.score([order], ["Zug is in Alp Land"])[0] for order in [*ORDERS, json.dumps(ORDERS[5])]}) == 1


def test_a_pretrained_model_reads_triples_in_one_order():
    codec = prepared("t5", pairs=[(order, "one") for order in ORDERS[:3]]).task().codec
    (ids,) = {
        tuple(item.sources[0]["tokens"].tolist())
        for item in codec.encode(list(map(Example, [*ORDERS, json.dumps(ORDERS[3])])))
    }
    assert codec.sources[""].featurizer.tokenizer.decode(ids) == "; ".join(map(" | ".join, GRAPH))


def test_seen_and_unseen_categories_are_scored_apart(here, cli):
    entries = [entry(name, f"it is {n}", triple=f"a | b | {n}") for n, name in enumerate(["Food", "Artist", "Food"])]
    path = write(here / "a.xml", *entries)
    data = {
        "format": "webnlg",
        "drop_overlap": False,
        "train": path,
        "dev": path,
        "test": {"path": path, "group_by": "domain"},
    }
    config = {"data": data, "encoder": {"type": "table", "hidden": 8}, "decoder": "lstm", "metrics": ["cer"]}
    model = condgen.train(config | {"train": {"steps": 3}}, "model", progress=False)
    seen, unseen, also_seen = model.examples("test")
    apart = [model.evaluate(examples).scores["cer"] for examples in ([seen, also_seen], [unseen])]
    scores = json.loads(cli("evaluate", "model", "--json"))["main"]
    assert scores == pytest.approx({"cer": (2 * apart[0] + apart[1]) / 3, "cer/seen": apart[0], "cer/unseen": apart[1]})
