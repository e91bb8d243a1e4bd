"""What released versions stored must keep working."""

import json
import shutil

import pytest

import condgen
from toy import STORED, tiny_config

EXPECTED = {
    path.parent.name: json.loads(path.read_bytes()) for path in sorted(STORED.parent.glob("format-*/expected.json"))
}


@pytest.mark.parametrize(("folder", "name"), [(folder, name) for folder, models in EXPECTED.items() for name in models])
def test_stored_model_gives_its_outputs(folder, name, monkeypatch):
    monkeypatch.chdir(STORED.with_name(folder))
    found = condgen.load(name, device="cpu").generate([row["input"] for row in EXPECTED[folder][name]])
    assert [(each.text, each.log_prob) for each in found] == [
        (row["text"], pytest.approx(row["log_prob"], abs=1e-3)) for row in EXPECTED[folder][name]
    ]


def test_stored_calibration_still_holds():
    model = condgen.load(STORED.with_name("format-3") / "record", device="cpu")
    assert model.setup() == model.calibrations["main"].setup


def test_checkpoint_of_format_1_resumes(tmp_path):
    shutil.copytree(STORED / "text", tmp_path / "text")
    steps = []

    class Steps(condgen.Callback):
        def on_update(self, update):
            steps.append((update.step, update.loss < 1.5))

    condgen.train(
        STORED / "text.yaml",
        tmp_path / "text",
        resume=True,
        overrides={"train.steps": 302},
        callbacks=[Steps()],
        progress=False,
    )
    assert steps == [(301, True), (302, True)]


def test_checkpoint_of_format_2_resumes(tmp_path):
    shutil.copytree(STORED.with_name("format-2") / "transformer", tmp_path / "run")
    small = {"type": "transformer", "layers": 1}
    config = tiny_config(
        encoder=small,
        decoder=small | {"tokenizer": {"type": "words", "min_count": 1}},
        dropout=0,
        batch_tokens=200,
        steps=201,
    )
    condgen.train(config, tmp_path / "run", resume=True, progress=False)
    update = json.loads((tmp_path / "run/log.jsonl").read_text().splitlines()[0])
    assert (update["step"], update["loss"] < 1) == (201, True)


def test_export_of_format_2_gives_the_outputs_of_its_model():
    rows = EXPECTED["format-3"]["record"]
    outputs = condgen.load(STORED.with_name("exported-2")).generate([row["input"] for row in rows])
    assert [output.text for output in outputs] == [row["text"] for row in rows]
    assert all(0 <= output.confidence <= 1 for output in outputs)
