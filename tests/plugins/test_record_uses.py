"""Records in the commands, the report and the server; and with teachers, several tasks, transfer and export."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import yaml
from PIL import Image

import condgen
import tiny_models
from condgen.data.schemas import schema_of
from condgen_record.tokenizer import RecordTokenizer
from toy import ATTACK, PAIRS, same_weights, served, tiny_config, tone, write_lines


def record_of(source):
    first, *others = source.split()
    return {"first": first, "size": {"is_long": len(others) > 2}}


SOURCES = [source for source, _ in PAIRS]
ROWS = [{"order": record_of(source), "text": source} for source in SOURCES]
SCHEMA = {
    "type": "object",
    "properties": {
        "first": {"type": "string"},
        "size": {"type": "object", "properties": {"is_long": {"type": "boolean"}}, "required": ["is_long"]},
        "source": {"enum": ["never seen"]},  # so that an inferred schema is another
    },
    "required": ["first", "size"],
}
QUICK = {"train.steps": 2, "train.device": "cpu"}


def write_rows(path, rows):
    return write_lines(path, map(json.dumps, rows))


def configure(folder, **train):
    (folder / "order.json").write_text(json.dumps(SCHEMA))
    splits = {"dev": ROWS[:5], "train": ROWS[10:110]}
    data = {name: write_rows(folder / f"{name}.jsonl", rows) for name, rows in splits.items()}
    decoder = {"copy": True, "tokenizer": {"type": "record", "schema": folder / "order.json"}}
    return tiny_config(data=data | {"source": "text", "target": "order"}, width=32, decoder=decoder, **train)


@pytest.fixture(scope="module")
def orders(tmp_path_factory):
    """A trained model, whose schema's file is gone."""
    folder = tmp_path_factory.mktemp("orders")
    condgen.train(configure(folder, steps=100, batch_tokens=200, dropout=0), folder / "model", progress=False)
    (folder / "order.json").unlink()
    return condgen.load(folder / "model", device="cpu")


@pytest.fixture
def marked(here):
    """Three rows. By the second's reference the model has a wrong field, and by the third's two."""
    first, second, third = ROWS[10:13]
    second = second | {"order": second["order"] | {"first": ATTACK}}
    third = third | {"order": third["order"] | {"first": "x", "source": None}}
    return write_rows(here / "marked.jsonl", [first, second, third])


def schema(model, task=None):
    return schema_of(model.codec(task).tokenizer)


@pytest.mark.parametrize("name", ["objects.jsonl", "strings.jsonl", "strings.csv"])
def test_init_writes_the_schema_of_all_rows_beside_a_draft_that_passes_the_check(name, here, cli):
    rows = [*ROWS[:80], ROWS[80] | {"order": ROWS[80]["order"] | {"läte": 1}}]
    rows = rows if name == "objects.jsonl" else [row | {"order": json.dumps(row["order"])} for row in rows]
    write_rows(here / name, rows)
    if name.endswith(".csv"):
        with (here / name).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    cli("init", name, "--out", "job/task.yaml")
    draft = yaml.safe_load((here / "job/task.yaml").read_text(encoding="utf-8"))
    assert (draft["data"]["source"], draft["data"]["target"]) == ("text", "order")
    assert (draft["decoder"]["copy"], draft["metrics"]) == (True, ["exact_match", "field_f1"])
    assert draft["decoder"]["tokenizer"] == {"type": "record", "schema": "order.schema.json"}
    assert '"läte"' in (here / "job/order.schema.json").read_text(encoding="utf-8")
    assert "type: record" in cli("check", "job/task.yaml")


def test_init_leaves_an_edited_schema_and_draft_config_writes_no_file(here, cli, caplog):
    path = write_rows(here / "a.jsonl", ROWS[:30])
    assert yaml.safe_load(condgen.draft_config([path]))["decoder"]["tokenizer"] == "record"
    assert not list(here.glob("*.json"))
    (here / "order.schema.json").write_text("mine")
    for out in ("a.yaml", "b.yaml"):
        cli("init", path, "--out", out)
        assert "order-2.schema.json" in (here / out).read_text(encoding="utf-8")
    assert (here / "order.schema.json").read_text() == "mine"


def test_init_names_the_line_of_a_target_that_is_no_record(here, cli):
    write_rows(here / "a.jsonl", [*ROWS[:60], {"order": '{"first": ', "text": "cut"}])
    assert "a.jsonl:61: the target" in cli("init", "a.jsonl", status=2)
    assert not (here / "task.yaml").exists()


@pytest.mark.parametrize(("name", "keys"), [("table", {}), ("input", {}), ("order", {"source": "order"})])
def test_objects_are_the_source_where_a_name_says_so(name, keys, here):
    path = write_rows(here / "a.jsonl", [{name: row["order"], "text": row["text"]} for row in ROWS[:9]])
    draft = yaml.safe_load(condgen.draft_config([path], **keys))
    assert (draft["data"]["source"], draft["data"]["target"], draft["encoder"]) == (name, "text", "table")


@pytest.mark.parametrize(("name", "encoder"), [("{}.wav", "audio"), ("{}.png", "image")])
def test_init_drafts_records_of_recordings_and_pictures(name, encoder, here, cli):
    for number in range(2):
        tone(here / f"{number}.wav"), Image.new("RGB", (8, 8)).save(here / f"{number}.png")
    write_rows(here / "a.jsonl", [{"about": {"kind": str(n % 2)}, "file": name.format(n % 2)} for n in range(20)])
    cli("init", "a.jsonl")
    config = condgen.load_config("task.yaml")
    assert (config.encoders["main"].type, config.decoders["main"].model_extra["copy"]) == (encoder, False)
    assert json.loads((here / "about.schema.json").read_text())["properties"]["kind"]["enum"] == ["0", "1"]


def test_evaluate_and_metrics_show_each_field(orders, marked, cli):
    table = [line.split() for line in cli("evaluate", orders.folder, marked, "--output", "x.json").splitlines()]
    assert table[3:] == [
        ["field", "precision", "recall", "support"],
        ["first", "33.33", "33.33", "3"],
        ["size.is_long", "100.00", "100.00", "3"],
        ["source", "-", "0.00", "1"],
    ]
    rows = json.loads(Path("x.json").read_text(encoding="utf-8"))
    assert [row["wrong_fields"] for row in rows] == [[], ["first"], ["first", "source"]]
    assert [rows[0]["output"]] == rows[0]["references"] == [ROWS[10]["order"]]
    scores = json.loads(cli("evaluate", orders.folder, marked, "--json"))["main"]
    assert scores["fields"]["source"] == {"precision": None, "recall": 0, "support": 1}
    Path("y.jsonl").write_text(cli("generate", orders.folder, marked, "--json"), encoding="utf-8")
    assert json.loads(cli("metrics", "y.jsonl", marked, "--hyp-field=record", "--ref-field=order", "--json")) == scores
    Path("z.jsonl").write_text(cli("generate", orders.folder, marked), encoding="utf-8")
    assert json.loads(cli("metrics", "z.jsonl", marked, "--ref-field=order", "--json")) == scores


def test_table_of_outputs_has_a_column_for_each_field(orders, marked, cli):
    cli("evaluate", orders.folder, marked, "--output", "x.csv", "--metric", "exact_match")
    *_, row = csv.DictReader(Path("x.csv").read_text(encoding="utf-8").splitlines())
    record = ROWS[12]["order"]
    assert json.loads(row.pop("output")) == record != json.loads(row.pop("reference 1"))
    assert row == {
        "source": SOURCES[12],
        "wrong_fields": "first, source",
        "first": record["first"],
        "size.is_long": json.dumps(record["size"]["is_long"]),
        "output.source": "",
    }


def test_report_shows_the_fields_and_the_most_wrong_case_first(orders, marked, cli, browser):
    cli("report", orders.folder, marked, "--out", "report.html")
    with browser.new_page() as page:
        page.goto(Path("report.html").absolute().as_uri())
        assert page.locator(".fields tr").nth(1).inner_text().split() == ["first", "33.3", "33.3", "3"]
        wrong = [case.locator(".wrong td:first-child").all_inner_texts() for case in page.locator(".case").all()]
        assert wrong == [["first", "source"], ["first"], []]
        assert (ATTACK in page.inner_text("body"), page.evaluate("window.attacked")) == (True, None)


def test_server_gives_and_scores_records(orders, model):
    source, record = SOURCES[10], ROWS[10]["order"]
    with served(orders) as client:
        found, blank = client.post("/generate", json={"inputs": [source, ""], "search": {"n_best": 2}}).json()[
            "outputs"
        ]
        assert (found["record"], found["n_best"][0]["record"], blank["record"]) == (record, record, None)
        scored = client.post("/score", json={"inputs": [source] * 3, "targets": [record, found["text"], {"new": 1}]})
        assert scored.json()["log_probs"] == [*[pytest.approx(found["log_prob"], abs=1e-3)] * 2, None]
        long = client.post("/score", json={"inputs": [source], "targets": [{"first": "a" * 3000}]})
        assert (long.status_code, "limit of 2,500" in long.text) == (422, True)
    with served(model) as client:
        assert "writes text" in client.post("/score", json={"inputs": [source], "targets": [record]}).text


def test_student_gets_its_teachers_schema_and_labelled_inputs(orders, here):
    unlabelled = write_lines(here / "more.txt", SOURCES[200:210])
    result = condgen.distill(orders.folder, [unlabelled], out="student", overrides=QUICK, progress=False)
    assert schema(result.student) == SCHEMA
    assert result.comparison[0]["dev exact_match"] > 50
    (labels,) = (path for path in here.glob("cache/labels/*.jsonl") if SOURCES[200] + '"' in path.read_text("utf-8"))
    assert len(labels.read_text(encoding="utf-8").splitlines()) == 10


def test_pretrained_teacher_passes_on_its_schema(here):
    config = configure(here, steps=1)
    halves = tiny_models.config("t5")
    config |= {
        "encoder": halves["encoder"],
        "decoder": halves["decoder"] | {"tokenizer": config["decoder"]["tokenizer"]},
    }
    config["data"]["train"] = write_rows(here / "train.jsonl", ROWS[10:22])
    condgen.train(config, "teacher", progress=False)
    student = condgen.distill("teacher", out="student", overrides=QUICK, progress=False).student
    assert (schema(student), student.codec().tokenizer.inner.options.type) == (SCHEMA, "subwords")


def test_copy_and_graph_need_no_schema_file_and_the_graph_can_teach(orders, here):
    condgen.export(orders.folder, "copy")
    condgen.export("copy", "onnx", format="onnx", inputs=SOURCES[:3])
    for name in ("copy", "onnx"):
        assert condgen.load(name).generate(SOURCES[10:11])[0].record == ROWS[10]["order"]
        assert not any(str(orders.folder.parent) in path.read_text("utf-8") for path in (here / name).glob("*.json"))
    data = {
        "train": {"parts": [{"source": write_lines(here / "more.txt", SOURCES[20:60]), "targets_from": "onnx"}]},
        "dev": [(source, record_of(source)) for source in SOURCES[:3]],
    }
    student = condgen.prepare(tiny_config(data=data) | {"decoder": "lstm"}).model
    assert (schema(student), student.config.tasks["main"].metrics[0].type) == (SCHEMA, "exact_match")


def test_record_task_shares_an_encoder_with_a_text_task_and_can_teach(here, cli):
    single = configure(here, steps=2)
    text = {"train": PAIRS[10:40], "dev": PAIRS[:3]}
    config = {
        "encoders": {"german": single["encoder"]},
        "tasks": {
            "text": {"data": text, "encoder": "german", "decoder": {"type": "lstm", "hidden": 32}},
            "order": {"data": single["data"], "encoder": "german", "decoder": single["decoder"]},
        },
        "train": single["train"],
        "search": {"no_repeat_ngram": 2},  # which only the text task can follow
    }
    model = condgen.train(config, "model", progress=False)
    assert [model.generate(["eins"], task=task)[0].record is None for task in config["tasks"]] == [True, False]
    metrics = [list(model.evaluate(split="dev", task=task).scores) for task in config["tasks"]]
    assert metrics == [["bleu", "chrf"], ["exact_match", "field_f1"]]
    condgen.export("model", "onnx", format="onnx", task="order")
    assert condgen.load("onnx").generate(["eins"])[0].record == model.generate(["eins"], task="order")[0].record
    student = condgen.distill("model", task="order", out="student", overrides=QUICK, progress=False).student
    assert schema(student) == SCHEMA


def test_training_goes_on_from_a_record_model_within_its_schema(orders, here):
    pairs = [(source, record_of(source)) for source in SOURCES[200:230]]
    config = {"from": orders.folder, "data": {"train": pairs[3:], "dev": pairs[:3]}}
    tuned = condgen.train(config, "tuned", overrides=QUICK, progress=False)
    assert (schema(tuned), tuned.generate(SOURCES[10:11])[0].record) == (SCHEMA, ROWS[10]["order"])
    config["data"]["train"] = [*pairs[3:], ("eins", record_of("eins") | {"new": 1})]
    with pytest.raises(condgen.CondgenError, match="'new' is no property"):
        condgen.check(config, progress=False)


def test_new_decoder_beside_a_saved_encoder_takes_a_new_field(here):
    config = configure(here, steps=1) | {"encoder": {"type": "text", "hidden": 16}}
    condgen.train(config, "old", progress=False)
    pairs = [(source, {"new": 1}) for source in SOURCES[:9]]
    model = condgen.prepare({"from": "old", "data": {"train": pairs[2:], "dev": pairs[:2]}, "decoder": "lstm"}).model
    assert list(schema(model)["properties"]) == ["new"]


def test_resumed_run_ends_as_an_unbroken_one_without_the_schema_file(here):
    class Interrupt(condgen.Callback):
        def on_update(self, update):
            if update.step == 3:
                raise KeyboardInterrupt

    config = configure(here, steps=4, validate_every=2)
    whole = condgen.train(config, "whole", progress=False)
    with pytest.raises(KeyboardInterrupt):
        condgen.train(config, "broken", callbacks=[Interrupt()], progress=False)
    (here / "order.json").unlink()
    assert same_weights(condgen.train(config, "broken", resume=True, progress=False), whole)


def test_sweep_scores_records_and_trains_again_for_an_edited_schema(here):
    config = configure(here, steps=1)
    before = condgen.sweep(config, "runs", progress=False)
    assert [result.metric for result in before] == ["exact_match", "field_f1"]
    (here / "order.json").write_text(json.dumps(SCHEMA | {"required": ["first"]}))
    assert condgen.sweep(config, "runs", progress=False)[0].folders != before[0].folders


def test_compare_takes_the_metrics_of_records(orders, marked, cli):
    Path("a.txt").write_text(cli("generate", orders.folder, marked), encoding="utf-8")
    shutil.copy("a.txt", "b.txt")
    for arguments in ([orders.folder, "a.txt"], ["a.txt", "b.txt", "--ref-field", "order"]):
        rows = json.loads(cli("compare", *arguments, "--data", marked, "--json", "--trials", 9))
        assert [(row["metric"], round(row["score"])) for row in rows[:2]] == [("exact_match", 33)] * 2


def test_contract_of_a_tokenizer_of_records():
    class Forgetful(RecordTokenizer):
        def decode_record(self, ids, source, given):
            return "{}"

    class Unready(RecordTokenizer):
        def encode_for_copying(self, text, source):
            return super().encode_for_copying(text, source) * 2

    condgen.testing.check(RecordTokenizer)
    condgen.testing.check(RecordTokenizer, [row["order"] for row in ROWS[:3]], schema=SCHEMA)
    for broken, message in ((Forgetful, "decode_record"), (Unready, "'grammar' forbids")):
        with pytest.raises(condgen.testing.ContractError, match=message):
            condgen.testing.check(broken)


def test_example_makes_records_of_transcripts(here, cli):
    condgen.load_config(tiny_config(), plugins=[Path(__file__).parents[2] / "examples/counted_words.py"])
    (here / "etc").mkdir()
    (row,) = condgen.read_records(write_lines(here / "etc/a.transcription", ["<s> GO ON </s> (a)"]), "counted_words")
    assert row.fields["record"] == {"transcript": ["GO", "ON"], "word_count": 2}
