"""`update`, and the growth of a schema under `from`."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import condgen
import tiny_models
from condgen.data.examples import Example
from condgen.data.schemas import schema_of
from condgen.datasets.new_rows import hold_out, like_the_traffic
from condgen.training.preparation import prepare_run
from condgen_record.inference import infer_schema, widen_schema
from mock_llm import mock_llm
from toy import PAIRS, tiny_config, two_tasks, write_lines

STORED = Path(__file__).parent.parent / "format-3/record"
SOURCES = [source for source, _ in PAIRS]
SYSTEM = "Give the first word."
QUICK = {"overrides": {"train.steps": 0}, "progress": False}


def record_of(source):
    return {"first": source.split()[0], "kind": "long" if source.count(" ") > 2 else "short"}


def chat(source, record=None, system=SYSTEM, **more):
    turns = {"system": system, "user": source, "assistant": json.dumps(record or record_of(source))}
    return {"messages": [{"role": role, "content": content} for role, content in turns.items()], **more}


def write(path, rows):
    return write_lines(Path(path), map(json.dumps, rows))


def pairs_of(model, split, task=None):
    return {row.source: row.references for row in model.examples(split, task=task)}


def untrained(config, out="old"):
    condgen.train(config, out, overrides={"train.steps": 0, "search.beam": 1}, progress=False, calibrate=False)
    return out


def test_update_learns_a_new_label_and_field_and_keeps_the_old(here, cli):
    def rows(pairs):
        records = ({"count": s.count(" ") + 1, "first": s.split()[0], "last": t.split()[-1]} for s, t in pairs)
        return [{"source": source, "target": record} for (source, _), record in zip(pairs, records, strict=True)]

    old = {"train": write("train.jsonl", rows(PAIRS[40:100])), "dev": write("dev.jsonl", rows(PAIRS[:40]))}
    new = [chat(f"{source} ZEHN", {"last": "ten", "is_new": True}) for source in SOURCES[200:230]]
    settings = [
        "train.steps=30",
        "train.warmup=3",
        "train.learning_rate=0.02",
        *(f"data.{s}={f}" for s, f in old.items()),
    ]
    command = ["update", STORED, write("new.jsonl", new), "--out", "new", "--json"]
    assert "given in memory" in cli(*command, status=2)
    kept, learnt = json.loads(cli(*command, *(f"--set={setting}" for setting in settings)))
    assert (kept["count"], learnt["rows"], learnt["count"]) == (40, "new, held out", 2)
    assert kept["exact_match after"] > kept["exact_match before"] - 20 > 0
    assert (learnt["exact_match before"], learnt["exact_match after"]) == (0, 100)
    model = condgen.load("new")
    facts, calibration = model.facts["main"], model.calibrations["main"]
    assert (facts.system_prompt, facts.lowercase, calibration.accuracy, calibration.rows) == (SYSTEM, [""], 0.6, 42)
    assert len(pairs_of(model, "train")) == 60 + 28


def test_log_gives_only_the_job_of_the_model_and_its_last_answer_wins(here, caplog):
    data = {"path": write("log.jsonl", map(chat, SOURCES[:30])), "split": {"dev": 3, "test": 2, "share_targets": True}}
    old = condgen.load(untrained(tiny_config(data=data, decoder={"tokenizer": "record"})))
    trained, tested, fixed = next(iter(pairs_of(old, "train"))), next(iter(pairs_of(old, "dev"))), {"kind": "fixed"}
    talk = {"messages": chat("a")["messages"] + chat("b")["messages"][1:]}
    other = {"response_format": {"json_schema": {"schema": {"properties": {"mood": {}}}}}}
    log = [*(chat(source, system="Translate.") for source in SOURCES[300:309]), talk, chat("c", {"mood": 1}, **other)]
    log += [chat(trained), chat(trained, fixed), chat(tested, fixed), chat("eins eins")]
    model = condgen.update(old.folder, write("hard.jsonl", log), out="first", **QUICK).model
    corrected = (json.dumps(fixed),)
    expected = pairs_of(old, "train") | {trained: corrected, "eins eins": (json.dumps(record_of("eins eins")),)}
    assert (pairs_of(model, "train"), pairs_of(model, "dev")) == (expected, pairs_of(old, "dev") | {tested: corrected})
    assert pairs_of(model, "test") == pairs_of(old, "test")
    assert "left out 9 rows with another system prompt" in caplog.text

    Path("first").rename("moved")
    with pytest.raises(condgen.CondgenError, match="nothing new to learn"):
        condgen.update("moved", "hard.jsonl", out="second", **QUICK)
    again = condgen.update("moved", [("zwei zwei", {"kind": "last"})], out="second", **QUICK).model
    shutil.rmtree("moved")
    assert pairs_of(again, "train") == expected | {"zwei zwei": ('{"kind": "last"}',)}
    assert again.facts["main"].system_prompt == SYSTEM
    condgen.export(again.folder, "copy")
    assert str(here) not in Path("copy/condgen.json").read_text()


def test_only_a_schema_that_was_inferred_grows(here, cli, caplog):
    cli("init", write("rows.jsonl", [{"text": source, "order": record_of(source)} for source in SOURCES[:20]]))
    untrained(condgen.load_config("task.yaml", overrides={"encoder.hidden": 8, "decoder.hidden": 8}))
    new = write("new.jsonl", [{"text": "eins eins", "order": {"first": "eins", "kind": "twin"}}])

    def kinds(*files, **options):
        model = condgen.update("old", files, out="new", overwrite=True, **QUICK, **options).model
        return schema_of(model.codec().tokenizer)["properties"]["kind"]["enum"]

    assert kinds(new) == ["long", "short", "twin"]
    schema = json.loads(Path("order.schema.json").read_text())
    del schema["$comment"]
    write("order.schema.json", [schema])
    with pytest.raises(condgen.CondgenError, match=r"new.jsonl:1: the target's 'kind' is \"twin\".*--schema"):
        kinds(new)
    assert kinds(write("log.jsonl", [chat("eins eins", {"kind": "junk"}), chat("zwei zwei")])) == ["long", "short"]
    assert "Skipped 1 new row whose answer breaks the schema" in caplog.text
    schema["properties"]["kind"]["enum"] = ["twin", "short", "long"]
    assert kinds(new, schema=write("wider.json", [schema])) == ["twin", "short", "long"]
    assert len(list(Path("new").glob("rows-*"))) == 1
    schema["properties"]["kind"]["enum"] = ["twin", "short"]
    with pytest.raises(condgen.CondgenError, match='no longer has <kind="long">'):
        kinds(new, schema=write("narrower.json", [schema]))


def test_grown_schema_leaves_every_old_token_and_its_weights(here):
    old, record = condgen.load(STORED), {"count": None, "first": "ab", "last": "ten", "a": "CD"}
    data = {"train": [("ab CD", record)], "dev": [("x", {"a": "x"})]}
    model = condgen.load(untrained({"from": STORED, "data": data}))
    before, after = old.codec().tokenizer, model.codec().tokenizer
    assert after.tokens == [*before.tokens, "<count=null>", '<last="ten">', "<a>"]
    name = next(name for name, weight in old.network.weights().items() if len(weight) == len(before) + 1)
    assert torch.equal(model.network.weights()[name][: len(before)], old.network.weights()[name][:-1])
    ids = after.encode_for_copying(json.dumps(record), "ab CD")
    assert json.loads(after.decode_record(ids, "ab CD", "ab CD")) == record
    assert json.loads(after.save()["record.json"])["spans"] == [1, 3]


def test_pretrained_decoder_gains_a_field(here):
    untrained(tiny_models.config("t5", pairs=[(source, {"a": 1}) for source in SOURCES[:8]]))
    pairs = [(source, {"b": True}) for source in SOURCES[:4]]
    model = condgen.prepare({"from": "old", "data": {"train": pairs[1:], "dev": pairs[:1]}}).model
    assert list(schema_of(model.codec().tokenizer)["properties"]) == ["a", "b"]


def test_widened_schema_is_the_one_that_all_the_rows_need():
    first = [("", '{"n": 1, "tags": ["x"], "at": {"city": "a"}}')] * 9
    second = [("", '{"n": null, "tags": ["x", "y", "y"], "at": {"zip": 1.5}}')] * 9
    assert widen_schema(infer_schema(first), second) == infer_schema(first + second)


def test_hard_rows_replace_the_hard_ones_of_dev_so_that_its_mix_stays():
    dev = [(Example(f"old {number}"), number < 30) for number in range(40)]
    held_out = [(Example(f"new {number}"), number < 3) for number in range(9)]
    mixed = {row.source for row in like_the_traffic(dev, held_out)}
    assert mixed > {row.source for row, _ in (*dev[:30], *held_out)}
    assert len(mixed) == 33 + 11
    assert len(like_the_traffic([(row, False) for row, _ in dev], held_out)) == 49


@pytest.mark.parametrize(
    ("rows", "accepts", "are_all_traffic", "count"),
    [(29, False, True, 0), (3000, False, True, 1000), (3000, False, False, 300), (3000, True, True, 10)],
)
def test_only_a_log_of_the_whole_traffic_fills_up_dev(rows, accepts, are_all_traffic, count):
    assert len(hold_out(range(rows), [accepts] * 200, are_all_traffic=are_all_traffic)) == count


def test_short_update_samples_the_old_rows_and_the_next_one_knows_their_weights(here, monkeypatch):
    monkeypatch.setattr("condgen.updating._BUDGET", 2)  # 14 pairs, of the 28 that an epoch would have
    parts = [{"path": write("a.jsonl", map(chat, SOURCES[:13])), "weight": 2}]
    data = {"train": {"parts": parts}, "dev": write("dev.jsonl", map(chat, SOURCES[20:22]))}
    old = condgen.load(untrained(tiny_config(data=data, decoder={"tokenizer": "record"})))
    first = condgen.update("old", write("b.jsonl", map(chat, SOURCES[13:15])), out="first", **QUICK).model
    assert [part.weight for part in first.config.tasks["main"].data.parts] == [1.02, 2.2]
    parts[0]["weight"] = 0.5  # a part that is only sampled needs no variants
    sampled = condgen.load_config(tiny_config(data=data, decoder={"tokenizer": "record"}))
    whole, half = (len(prepare_run(c, torch.device("cpu"))[1]["main"].items) for c in (old.config, sampled))
    assert whole > half == 13
    monkeypatch.setattr("condgen.updating._BUDGET", 800)
    again = condgen.update(first.folder, [("eins eins", {"kind": "twin"})], out="second", **QUICK).model
    assert [part.weight for part in again.config.tasks["main"].data.parts] == [2, 1, 1]


def test_update_finds_moved_data_and_the_new_model_reads_files_as_the_old(here, cli):
    write_lines(here / "a.csv", [f"{target};{source}" for source, target in PAIRS[:20]])
    untrained(tiny_config(data={"path": "a.csv", "header": False, "source": 2, "target": 1}))
    Path("a.csv").rename("b.csv")
    command = ["update", "old", write_lines(here / "new.csv", ["seven;sieben"]), "--out", "new"]
    assert "--set data.train.path=FILE" in cli(*command, status=2)
    assert not Path("new").exists()
    cli(*command, "--set", "data.train.path=b.csv", "--set", "train.steps=0")
    model = condgen.load("new")
    assert [(row.source, row.references) for row in model.read("new.csv", references=True)] == [("sieben", ("seven",))]
    assert "seven" in model.codec().tokenizer.tokens


def test_update_of_one_task_from_line_files_keeps_the_other_tasks(here):
    def line_files(name, pairs):
        sides = enumerate(["source", "target"])
        return {side: write_lines(here / f"{name}.{side}", [pair[index] for pair in pairs]) for index, side in sides}

    config = two_tasks(width=8)
    for name, task in config["tasks"].items():
        task["data"] = {split: line_files(f"{name}-{split}", pairs[:9]) for split, pairs in task["data"].items()}
    old = condgen.load(untrained(config))
    new = list(line_files("new", [("eins eins", "one")]).values())
    model = condgen.update("old", new, out="new", task="first", **QUICK).model
    assert pairs_of(model, "train", "whole") == pairs_of(old, "train", "whole")
    assert pairs_of(model, "train", "first") == pairs_of(old, "train", "first") | {"eins eins": ("one",)}


def test_update_of_a_student_takes_its_answers_from_the_cache_and_calls_no_address(here, monkeypatch):
    with mock_llm(dict(PAIRS).get) as llm:
        teacher = {"address": llm.address, "model": "mock", "prompt": str(write_lines(here / "prompt.txt", [SYSTEM]))}
        part = {"source": write_lines(here / "inputs.txt", SOURCES[:6]), "targets_from": teacher}
        dev = write("dev.jsonl", [{"source": source, "target": target} for source, target in PAIRS[6:8]])
        untrained(tiny_config(data={"train": part, "dev": dev}))
        llm.requests.clear()
        model = condgen.update("old", PAIRS[8:9], out="new", **QUICK).model
        assert pairs_of(model, "train") == {source: (target,) for source, target in (*PAIRS[:6], PAIRS[8])}
        assert model.facts["main"].system_prompt == SYSTEM
        monkeypatch.setenv("CONDGEN_CACHE", str(here / "empty"))
        with pytest.raises(condgen.CondgenError, match="cache"):
            condgen.update("old", PAIRS[8:9], out="other", **QUICK)
        assert not llm.requests
