"""An exported folder in use: the commands, its independence of torch, and what it refuses."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import condgen
import tiny_models
from condgen.exporting import run
from toy import PAIRS, STORED, tiny_config, two_tasks, untrained, write_lines

WITHOUT_TORCH = """
import sys
sys.modules.update(dict.fromkeys(["torch", "onnx", "transformers", "safetensors", "psutil", "filelock", "rich"]))
from fastapi.testclient import TestClient
import condgen
from condgen.cli import main
from condgen.serving.app import make_app

folder, source, target, picture, table = sys.argv[1:]
assert main(["evaluate", folder, "--source", source, "--target", target, "--metric", "exact_match"]) == 0
assert main(["generate", "mistyped"]) == main(["generate", "text"]) == main(["report", folder]) == 2
assert main(["generate", picture, "red.png"]) == 0
with TestClient(make_app(condgen.load(table))) as client:
    print(client.post("/generate", json={"inputs": ["name[Zed], rating[3]"]}).json()["outputs"][0]["text"])
    print(client.post("/score", json={"inputs": ["name[Zed]"], "targets": ["a"]}).status_code)
"""


@pytest.fixture(scope="module")
def folder(trained, tmp_path_factory):
    out = tmp_path_factory.mktemp("exported") / "model"
    condgen.export(trained, out, format="onnx")
    return out


def test_export_checks_itself_and_leaves_no_local_path(trained, cli, tmp_path):
    table = cli("export", trained, "--out", tmp_path / "out", "--format", "onnx", "--precision", "int8")
    head, _, ours, graph = (line.strip("| ").split(" | ") for line in table.splitlines())
    assert (head, graph[0]) == (["model", "search", "inputs", "% equal", "bleu", "MB", "inputs/s"], "onnx int8")
    assert (*graph[1:3], float(graph[4])) == ("beam 5", "20", pytest.approx(float(ours[4]), abs=5))
    for path in (tmp_path / "out").iterdir():
        assert not re.search(rb"/tmp|site-packages|\.py", path.read_bytes()), path
    assert "onnxruntime>=" in (requirements := (tmp_path / "out/requirements.txt").read_text())
    assert "torch" not in requirements
    assert "no empty folder" in cli("export", trained, "--out", tmp_path / "out", "--format", "onnx", status=2)


def test_the_commands_need_no_torch(folder, trained, tmp_path):
    condgen.export(STORED / "image", tmp_path / "image", format="onnx", inputs=[STORED / "red.png"])
    condgen.export(STORED / "table", tmp_path / "table", format="onnx", inputs=["name[Al], rating[1]"])
    arguments = [folder, *(trained.parent / f"test.{side}" for side in ("source", "target"))]
    command = [sys.executable, "-c", WITHOUT_TORCH, *arguments, tmp_path / "image", tmp_path / "table"]
    done = subprocess.run(command, cwd=STORED, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    score = condgen.load(trained).evaluate(metrics=["exact_match"]).scores["exact_match"]
    described = condgen.load(STORED / "table").generate(["name[Zed], rating[3]"])[0].text
    assert done.stdout.split("\n") == [f"exact_match  {score:6.2f}", "a red wall", described, "422", ""]


def test_the_first_format_still_opens():
    outputs = condgen.load(STORED.with_name("exported-1")).generate(["eins zwei", "drei"])
    assert [each.text for each in outputs] == [
        e.text for e in condgen.load(STORED / "text").generate(["eins zwei", "drei"])
    ]


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda model: model.generate(["eins"], method="sample"), "setting 'method' is not offered"),
        (lambda model: model.generate(["eins"], ban=["one"]), "setting 'ban'"),
        (lambda model: model.generate(["eins"], prefix=["one"]), "setting 'prefix'"),
        (lambda model: model.generate(["eins"], precision="int8"), "exported in fp32"),
        (lambda model: model.generate(["eins", "a " * 30_000]), "input 2: the text has 59,999 characters"),
        (lambda model: model.score(["eins"], ["one"]), "'score' is not offered"),
        (lambda model: model.evaluate(["eins"], ["one"], metrics=["perplexity"]), "such as perplexity"),
        (lambda model: model.evaluate(), "keeps no paths to its data"),
        (lambda model: condgen.export(model.folder, "copy"), "is an exported model"),
        (lambda model: condgen.write_report(model, "report.html"), "keeps no paths to its data"),
    ],
)
def test_refusals(folder, here, use, message):
    with pytest.raises(condgen.CondgenError, match=message):
        use(condgen.load(folder))


def test_training_does_not_write_into_an_exported_folder(folder):
    with pytest.raises(condgen.CondgenError, match="exported model"):
        condgen.train(tiny_config(steps=1), folder, progress=False)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 99}, "has format 99, and this condgen reads up to"),
        ({"files": {"../secret": ""}}, "exported.json is damaged"),
        ({"files": {"model.onnx": "0"}}, "exported.json is damaged"),
        ({"featurizers": {"encoder.main": {"type": "os:system"}, "decoder.main": None}}, "needs the featurizer"),
    ],
)
def test_a_changed_manifest_is_refused(folder, tmp_path, change, message):
    path = shutil.copytree(folder, tmp_path / "copy") / "exported.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | change))
    with pytest.raises(condgen.CondgenError, match=message):
        condgen.load(path.parent)


def test_one_task_of_several_and_a_search_that_must_change(here, cli, caplog):
    model = condgen.train(two_tasks(steps=30) | {"search": {"ban": ["six"]}}, "both", progress=False)
    export = "export", "both", "--out", "first", "--format", "onnx"
    assert "Choose one (--task)" in cli(*export, status=2)
    assert "--set search.ban=null" in cli(*export, "--task", "first", status=2)
    cli(*export, "--task", "first", "--set", "search.ban=null")
    assert "synthetic inputs" in caplog.text  # the data was in memory
    sources = [source for source, _ in PAIRS[:5]]
    wanted = [each.text for each in model.generate(sources, task="first", ban=None)]
    assert cli("generate", "first", write_lines(here / "in.txt", sources)).splitlines() == wanted
    assert sorted(path.name for path in here.iterdir() if path.is_dir() and path.name != "cache") == ["both", "first"]


def test_an_unregistered_featurizer_comes_from_its_encoders_plugin(here, caplog):
    class Shouting(condgen.TextFeaturizer):
        def featurize(self, value):
            return super().featurize(value.lower())

    from condgen_text.encoder import TextEncoder

    condgen.register("shouting")(type("Encoder", (TextEncoder,), {"featurizer": Shouting, "__module__": __name__}))
    model = condgen.train(tiny_config(encoder={"type": "shouting"}, steps=20), "model", progress=False)
    condgen.export("model", "out", format="onnx", inputs=["eins"])
    assert "is not registered" in caplog.text
    found = condgen.load("out").generate(["EINS ZWEI"])[0]
    assert found.log_prob == pytest.approx(model.generate(["eins zwei"])[0].log_prob, abs=1e-4)


@pytest.mark.parametrize("out", [".", "link", "dangling"])
def test_export_fills_a_folder_that_it_cannot_replace(out, folder, trained, here, monkeypatch):
    monkeypatch.setattr(run, "_graph", lambda *_: onnx.load(folder / "model.onnx"))  # to save time
    (disk := here / "disk").mkdir()
    (disk / "lost+found").mkdir()  # as at a mount point
    (disk / ".staged").mkdir()  # as after a kill
    (disk / ".staged/model.onnx").touch()
    (here / "link").symlink_to(disk)
    (here / "dangling").symlink_to(here / "later")
    monkeypatch.chdir(disk if out == "." else here)
    identity = disk.stat().st_ino
    condgen.export(trained, out, format="onnx", inputs=["eins"])
    assert condgen.load(out).generate(["eins zwei"])[0].text == "one two"
    assert (disk.stat().st_ino, list(Path(out).glob(".*"))) == (identity, [])


@pytest.mark.parametrize("name", ["lstm", "t5"])
def test_a_graph_that_is_too_large_is_refused_before_it_is_traced(name, here, monkeypatch):
    """Tied embeddings make the graph's matrices alone larger than all of the model's weights."""
    words = [("eins", f"a{index} b{index} c{index}") for index in range(99)] * 2
    lstm = tiny_config(data={"train": words, "dev": PAIRS[:1]})
    model = condgen.prepare(lstm if name == "lstm" else tiny_models.config(tiny_models.half(name))).model
    model.save("model")
    condgen.export("model", "out", format="onnx", inputs=["eins"], overrides={"search.max_length": 2})
    arrays = onnx.load("out/model.onnx").graph.initializer
    matrices = sum(len(array.raw_data) for array in arrays if len(array.dims) > 1)
    assert matrices > sum(weight.nbytes for weight in model.network.parameters())
    monkeypatch.setattr(run, "_graph", lambda *_: pytest.fail("traced"))
    monkeypatch.setattr(run, "_MAX_BYTES", matrices)
    with pytest.raises(condgen.CondgenError, match="one ONNX file holds less than 2"):
        condgen.export("model", "large", format="onnx", inputs=["eins"])
    assert not Path("large").exists()


def test_a_graph_that_gives_other_outputs_is_not_kept(folder, trained, here, monkeypatch):
    monkeypatch.setattr(run, "_graph", lambda *_: onnx.load(folder / "model.onnx"))
    changed = condgen.load(trained)
    changed.task().decoder.output.bias.data[3] += 30
    changed.save("changed")
    with pytest.raises(condgen.CondgenError, match="other outputs than the model for 2 of 2 inputs"):
        condgen.export("changed", "out", format="onnx", inputs=["eins zwei", "drei vier"])
    assert not Path("out").exists()


def test_an_export_holds_no_counts_and_no_input_word_that_was_seen_once(here):
    rows = [({"name": f"Zq{'x' * number}", "team": "Reds"}, f"a player Zq{'x' * number}") for number in range(1, 300)]
    encoder = {"type": "table", "substitute": ["name"]}
    untrained(tiny_config(data={"train": rows[4:], "dev": rows[:4]}, encoder=encoder, decoder={"copy": True})).save(
        "model"
    )
    condgen.export("model", "onnx", format="onnx", inputs=[row for row, _ in rows[:4]])
    assert not any(b"Zqx" in path.read_bytes() for path in Path("onnx").iterdir())
    assert json.loads(Path("onnx/encoder.main.tokens.json").read_bytes()) == ["Reds"]
    assert not list(Path("onnx").glob("*count*"))
