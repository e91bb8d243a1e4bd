import json
import pickle
import random

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

import condgen
from condgen_table.cells import Cell, numbers_in, read_cells
from condgen_table.substitution import substitute
from toy import tiny_config, untrained

ROWS = [({"name": "The Eagle", "food": "French", "rating": 5}, "a b"), ({"name": "Aromi", "rating": 1}, "b")]


def table_config(data, **encoder):
    return tiny_config(data=data, encoder={"type": "table", **encoder}, decoder={"copy": True})


@pytest.fixture(scope="module")
def describer():
    return untrained(table_config({"train": ROWS, "dev": [({"name": "Zizzi"}, "a")]}))


@pytest.mark.parametrize(
    "table",
    [
        {"rating": 5, "food": "French", "name": "The Eagle"},
        {"Name ": "The  Eagle", "FOOD": "French", "rating": "5", "near": "", "area": None, "x": float("nan")},
        "food[French], rating[5], name[The Eagle]",
        '{"food": "French", "name": "The Eagle", "rating": 5}',
    ],
)
def test_order_and_spelling_of_a_table_change_nothing(describer, table):
    assert describer.score([table], ["The Eagle a"]) == describer.score([ROWS[0][0]], ["The Eagle a"])


def test_unseen_column_is_named_and_a_table_of_only_those_is_refused(describer, caplog):
    assert describer.score([ROWS[1][0] | {"owner": "x"}], ["b"]) == describer.score([ROWS[1][0]], ["b"])
    assert "'owner' is ignored" in caplog.text
    with pytest.raises(condgen.CondgenError, match=r"input 1: .*no value for 'name'"):
        describer.generate(["just words"])


def test_batch_mates_change_nothing(describer):
    tables = [table for table, _ in ROWS]
    assert describer.score(tables, ["a", "b"]) == pytest.approx(
        [describer.score([t], [y])[0] for t, y in zip(tables, "ab", strict=True)]
    )


def test_table_model_pickles_after_use(describer):
    tables = [table for table, _ in ROWS]
    expected = describer.score(tables, ["a", "b"])
    assert pickle.loads(pickle.dumps(describer)).score(tables, ["a", "b"]) == expected


def test_integer_keys_are_read_as_their_text(tmp_path):
    def pairs(key):
        return [({key(2020): n, "2021": "x", key(7): {key(1999): n}}, f"a {n}") for n in range(6)]

    mixed, found = [{2020: n, "2021": "x", 7: {"1999": n}} for n in range(6)], []
    for key in (int, str):
        config = table_config({"train": pairs(key), "dev": pairs(key)[:2]}, substitute=["2020"])
        config["train"]["steps"] = 2
        model = condgen.train(config | {"metrics": ["stated_values"]}, tmp_path / key.__name__, progress=False)
        found.append(model.generate(mixed, max_length=4, require_fields=["2020"], details=True))
    assert [(each.text, each.log_prob) for each in found[0]] == [(each.text, each.log_prob) for each in found[1]]
    assert all(str(n) in each.text for n, each in enumerate(found[0]))


def test_each_cell_knows_its_entity_and_field():
    by_record = {"team": {"city": "Oslo"}, "players": [{"pts": 3}, {"pts": 7}]}
    by_column = {"team": {"city": "Oslo"}, "players": {"pts": {"1": 7, "0": 3}}}
    expected = [
        Cell(("players", 0), "players.pts", "3"),
        Cell(("players", 1), "players.pts", "7"),
        Cell(("team",), "team.city", "Oslo"),
    ]
    assert read_cells(by_record) == read_cells(by_column) == expected


words = st.text("abc d", min_size=1).filter(str.strip)


@given(st.dictionaries(st.text("klm", min_size=1), words, min_size=1))
def test_attribute_strings_equal_their_dicts(table):
    assert read_cells(", ".join(f"{key}[{value}]" for key, value in table.items())) == read_cells(table)


def test_numbers_as_people_write_them():
    assert numbers_in("£20-25, -3 and 1,200.5 or 2,5") == [20, 25, -3, 1200.5, 2.5]
    assert numbers_in("0,125 1.234,5 1.234.567 1.234 .5") == [0.125, 1234.5, 1234567, 1.234, 0.5]
    assert numbers_in("\u22125 -$5 1.50E+02") == [-5, -5, 150]


def test_model_learns_who_won_from_scores_that_it_never_saw(tmp_path):
    rng = random.Random(0)

    def games(scores, count):
        pairs = [rng.sample(scores, 2) for _ in range(count)]
        return [({"home": a, "away": b}, "home" if a > b else "away") for a, b in pairs]

    data = {
        "train": games(range(0, 200, 2), 400),
        "dev": games(range(0, 200, 2), 20),
        "test": games(range(1, 200, 2), 50),
    }
    config = tiny_config(data=data, encoder={"type": "table"}, steps=100) | {"metrics": ["exact_match"]}
    assert condgen.train(config, tmp_path, progress=False).evaluate().scores["exact_match"] > 95


def test_substitution_changes_table_and_text_alike():
    cells = read_cells({"name": "Rice", "near": "The Rice Boat", "food": "Thai"})
    chosen = [cell for cell in cells if cell.field in ("name", "food")]
    changed, text = substitute(cells, "Rice is by The Rice Boat.", chosen, [], np.random.default_rng(0))
    values = {cell.field: cell.value for cell in changed}
    assert (values["food"], values["near"]) == ("Thai", "The Rice Boat")
    assert values["name"] != "Rice"
    assert text == f"{values['name']} is by The Rice Boat."


def test_columns_of_a_file_form_the_table(here):
    (here / "t.csv").write_text("a,b,text\n" + "".join(f"{n},x,t\n" for n in range(12)))
    config = table_config({"path": "t.csv", "source": "*", "target": "text"})
    star, listed = (untrained(config | {"data": config["data"] | {"source": s}}) for s in ("*", ["b", "a"]))
    assert star.examples("dev") == listed.examples("dev")
    assert set(star.examples("dev")[0].source) == {"a", "b"}


def test_rotowire_game_loads_without_the_keys_that_restate_the_text(here):
    game = {
        "home_line": {"TEAM-PTS": "99"},
        "vis_line": {"TEAM-PTS": "90"},
        "box_score": {"PTS": {"0": "12", "1": "N/A"}, "PLAYER_NAME": {"0": "A B", "1": "C D"}},
        "day": "11_04_16",
        "summary": ["word"] * 25,
    }
    (here / "games.json").write_text(json.dumps([game]))
    model = untrained(
        table_config({"format": "rotowire", "train": "games.json", "dev": "games.json", "drop_overlap": False})
    )
    (example,) = model.examples("dev")
    assert len(read_cells(example.source)) == 6
    assert example.references == (" ".join(["word"] * 25),)
    assert torch.tensor(model.score([example], ["word 12"])).isfinite().all()


def test_faithfulness_metrics():
    tables = [{"name": "The Eagle", "rating": "5 out of 5", "food": "Thai"}, {"price": "£20-25"}]
    outputs = ["the eagle has 4 of 5 Thais", "It costs £20-25."]
    scores = condgen.compute_metrics(outputs, outputs, ["stated_values", "invented_numbers"], sources=tables)
    assert scores == {"stated_values": 50, "invented_numbers": 25}


def test_brackets_in_a_cell_are_text():
    assert [(cell.field, cell.value) for cell in read_cells({"title": "Paris[1]"})] == [("title", "Paris[1]")]
    assert [(cell.field, cell.value) for cell in read_cells("name[Zed]")] == [("name", "Zed")]
