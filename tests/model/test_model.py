import json
import shutil

import pytest
import torch

import condgen
from toy import PAIRS, tiny_config, write_lines

SOURCES = [source for source, _ in PAIRS[:60]]


def test_model_has_learnt_the_language(model):
    assert model.evaluate(metrics=["exact_match"]).scores["exact_match"] >= 90


def test_outputs_keep_their_order_whatever_the_batches(model):
    together = model.generate(SOURCES)
    for others in (model.generate(SOURCES, batch_size=1), model.generate(SOURCES[::-1])[::-1]):
        assert [each.text for each in others] == [each.text for each in together]
    assert model.score(SOURCES, together) == pytest.approx([each.log_prob for each in together], abs=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.generate("eins"), "Put it in brackets"),
        (lambda model: model.generate(["eins"], beem=3), "Did you mean 'beam'"),
        (lambda model: model.generate(["eins"], beam=2, n_best=3), "Widen the beam"),
        (lambda model: model.generate(["eins", {"a": 1}]), "input 2: expected text"),
        (lambda model: model.generate(["eins"], task="other"), "no task 'other'"),
        (lambda model: model.score(["eins"], []), "1 sources but 0 targets"),
    ],
)
def test_bad_call_says_what_to_do(model, call, message):
    with pytest.raises(condgen.CondgenError, match=message):
        call(model)


def test_moved_folder_generates_without_its_training_state(trained, model, tmp_path):
    moved = shutil.copytree(trained, tmp_path / "moved", ignore=shutil.ignore_patterns("checkpoint*", "log*"))
    before = torch.get_rng_state()
    assert condgen.load(moved, device="cpu").generate(SOURCES) == model.generate(SOURCES)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("name", ["condgen.json", "weights.safetensors", "decoder.main.tokens.json"])
def test_damaged_file_is_named(trained, tmp_path, name):
    path = shutil.copytree(trained, tmp_path / "copy") / name
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(condgen.CondgenError, match=f"{name} is damaged"):
        condgen.load(path.parent)


def test_newer_format_is_refused_and_plugins_named_in_a_folder_are_never_run(trained, tmp_path):
    path = shutil.copytree(trained, tmp_path / "copy") / "condgen.json"
    (tmp_path / "trap.py").write_text("raise SystemExit('it ran')")
    manifest = json.loads(path.read_text(encoding="utf-8"))
    manifest["config"]["plugins"] = [str(tmp_path / "trap.py")]
    path.write_text(json.dumps(manifest))
    assert condgen.load(path.parent).generate(["eins zwei"])[0].finished
    path.write_text(json.dumps(manifest | {"format": 99}))
    with pytest.raises(condgen.CondgenError, match=r"format 99.*Upgrade"):
        condgen.load(path.parent)


def test_split_is_not_cut_again_from_changed_data(here):
    rows = [f"{source}\t{target}" for source, target in PAIRS[:60]]
    config = tiny_config(
        data={"path": write_lines(here / "a.tsv", ["source\ttarget", *rows]), "split": {"test": 9}}, steps=1
    )
    held_out = condgen.train(config, "model", progress=False).examples("test")
    write_lines(here / "a.tsv", ["source\ttarget", *rows[::-1]])
    assert {each.source for each in condgen.load("model").examples("test")} == {each.source for each in held_out}
    write_lines(here / "a.tsv", ["source\ttarget", *rows[:30]])
    with pytest.raises(condgen.CondgenError, match="has changed since training"):
        condgen.load("model").examples("test")


def test_only_search_data_and_metrics_of_a_saved_model_can_be_set(trained, here, cli):
    write_lines(here / "new.csv", ["source,target", "eins,one"])
    assert [each.source for each in condgen.load(trained, overrides={"data.test": "new.csv"}).examples("test")] == [
        "eins"
    ]
    assert "cannot be changed" in cli("evaluate", trained, "--set", "decoder.hidden=8", status=2)
    assert "an input" in cli("evaluate", trained, "--output", trained.parent / "test.target", status=2)


def test_decomposed_text_is_the_same_text(model, here):
    (here / "a.jsonl").write_text('{"source": "fu\\u0308nf eins"}')
    outputs = model.generate(["fu\u0308nf eins", *model.read("a.jsonl")])
    assert [output.text for output in outputs] == ["five one"] * 2


def test_examples_without_a_reference_are_announced(model, caplog):
    model.evaluate(["eins", "zwei"], ["one", ""])
    assert "1 examples have no reference" in caplog.text
