"""No full disk, kill or second writer loses a model or blocks a retry, and a damaged model is refused."""

import json
import os
import shutil
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import condgen
from condgen.folder import ModelFolder, read_tensors
from condgen.model import frozen
from toy import PAIRS, STORED, same_weights, tiny_config, write_lines

NEW = tiny_config(steps=2, decoder={"tokenizer": "chars"})


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    return condgen.train(NEW, tmp_path_factory.mktemp("new"), progress=False)


def failing(function, call, error):
    calls = count(1)

    def wrapped(*arguments, **keywords):
        if next(calls) >= call:
            raise error
        return function(*arguments, **keywords)

    return wrapped


def writers(new):
    return {
        "save": lambda out, **how: new.save(out, **how),
        "train": lambda out, **how: condgen.train(NEW, out, progress=False, **how),
        "resume": lambda out: condgen.train(NEW, out, progress=False, resume=True),
        "export": lambda out: condgen.export(new.folder, out),
        "onnx": lambda out: condgen.export(new.folder, out, format="onnx", inputs=["eins"]),
    }


@pytest.mark.parametrize("writer", ["save", "train"])
@pytest.mark.parametrize("file", range(1, 5))
def test_overwriting_on_a_full_disk_keeps_the_old_model(writer, file, trained, model, new, tmp_path, monkeypatch):
    out = shutil.copytree(trained, tmp_path / "out")
    before = {path.name: path.read_bytes() for path in out.iterdir()}
    with monkeypatch.context() as patch, pytest.raises(condgen.CondgenError, match=f"{out}.*No space left"):
        patch.setattr(os, "fsync", failing(os.fsync, file, OSError(28, "No space left on device")))
        writers(new)[writer](out, overwrite=True)
    assert {path.name: path.read_bytes() for path in out.iterdir()} == before
    writers(new)[writer](out, overwrite=True)
    assert same_weights(condgen.load(out), new)
    assert not (out / "decoder.main.tokens.json").read_bytes().count(b"three")


@pytest.mark.parametrize(
    ("writer", "file"), [*((name, file) for name in ("save", "export", "train") for file in (1, 3, 4)), ("resume", 5)]
)
def test_a_first_write_on_a_full_disk_can_be_retried(writer, file, new, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(condgen.CondgenError, match=f"{tmp_path}.*No space left"):
        patch.setattr(os, "fsync", failing(os.fsync, file, OSError(28, "No space left on device")))
        writers(new)[writer](tmp_path / "out")
    writers(new)[writer](tmp_path / "out")
    assert same_weights(condgen.load(tmp_path / "out"), new)


@pytest.mark.parametrize("operation", ["replace", "unlink"])
def test_a_kill_at_any_point_of_a_swap_leaves_the_old_model_or_the_new(operation, trained, model, new, tmp_path):
    outcomes = []
    for call in count(1):
        out = shutil.copytree(trained, tmp_path / str(call))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Path, operation, failing(getattr(Path, operation), call, SystemExit()))
            try:
                new.save(out, overwrite=True)
                break
            except SystemExit:
                pass
        found = condgen.load(out)
        outcomes.append("new" if same_weights(found, new) else same_weights(found, model) and "old")
    assert set(outcomes) == {"old", "new"}


def test_a_replacing_run_that_crashes_before_its_first_weights_can_be_resumed(trained, model, tmp_path):
    class Crash(condgen.Callback):
        def on_update(self, update):
            assert update.step < 3

    out, config = shutil.copytree(trained, tmp_path / "out"), tiny_config(steps=4, save_every=1)
    with pytest.raises(AssertionError):
        condgen.train(config, out, overwrite=True, callbacks=[Crash()], progress=False)
    assert same_weights(condgen.load(out), model)
    condgen.train(config, out, resume=True, progress=False)
    assert same_weights(condgen.load(out), condgen.train(config, tmp_path / "whole", progress=False))


def test_an_interrupted_replacement_keeps_the_old_model_and_its_run(tmp_path):
    class Interrupt(condgen.Callback):
        def on_update(self, update):
            signal.raise_signal(signal.SIGINT)

    old = condgen.train(tiny_config(steps=2), tmp_path, progress=False)
    with pytest.raises(KeyboardInterrupt):
        condgen.train(tiny_config(steps=9, width=8), tmp_path, overwrite=True, callbacks=[Interrupt()], progress=False)
    assert same_weights(condgen.load(tmp_path), old)
    assert condgen.train(tiny_config(steps=3), tmp_path, resume=True, progress=False).config.train.steps == 3


@pytest.mark.parametrize("name", [".committed", ".staged"])
def test_a_link_in_a_received_folder_is_not_followed(name, trained, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.txt").write_text("mine")
    (shutil.copytree(trained, tmp_path / "received") / name).symlink_to(tmp_path / "mine")
    with pytest.raises(condgen.CondgenError, match="is a link"):
        condgen.load(tmp_path / "received")
    assert (tmp_path / "mine/notes.txt").read_text() == "mine"


@pytest.mark.parametrize("first", ["save", "train", "export", "onnx"])
def test_one_writer_at_a_time(first, new, tmp_path, monkeypatch):
    out, fsync, waiting = tmp_path / "out", os.fsync, list(writers(new).values())

    def interrupted(file):
        while waiting:
            with pytest.raises(condgen.CondgenError, match="Another run is training or saving in"):
                waiting.pop()(out)
        fsync(file)

    monkeypatch.setattr(os, "fsync", interrupted)
    writers(new)[first](out)
    assert not waiting
    assert condgen.load(out).generate(["eins"], max_length=3)[0].text == new.generate(["eins"], max_length=3)[0].text
    assert not list(out.glob(".*"))


def test_the_next_writer_removes_what_a_killed_one_left(new, tmp_path):
    """The killed writer stands for safetensors, which writes to a temporary file of its own beside the one named."""
    program = """
import os, pathlib, sys
from condgen.atomic import write_atomically
write_atomically(pathlib.Path(sys.argv[1]), lambda path: (path.with_name(".tmp1a2B3c").touch(), os._exit(9)))
"""
    out = shutil.copytree(new.folder, tmp_path / "out")
    before = set(out.iterdir())
    for name in ("weights.safetensors", ".staged/weights.safetensors"):
        assert subprocess.run([sys.executable, "-c", program, out / name]).returncode == 9
    assert len(list(out.rglob(".tmp*"))) == 2
    writers(new)["resume"](out)
    assert set(out.iterdir()) == before


def zero(path, start, end=1.0):
    """Overwrites a part of a file, given in shares of its size."""
    data = bytearray(path.read_bytes())
    start, end = int(start * len(data)), int(end * len(data))
    data[start:end] = bytes(end - start)
    path.write_bytes(data)


@pytest.mark.parametrize("name", ["weights", "frozen", "checkpoint"])
@pytest.mark.parametrize("part", [(0.5, 1), (0.9, 0.95)])
def test_zeroed_tensors_are_refused(name, part, tmp_path):
    config = tiny_config(encoder={"freeze": True}, steps=1)
    condgen.train(config, tmp_path, progress=False)
    zero(tmp_path / f"{name}.safetensors", *part)
    with pytest.raises(condgen.CondgenError, match=f"{name}.safetensors is damaged"):
        condgen.train(config, tmp_path, resume=True) if name == "checkpoint" else condgen.load(tmp_path)


@pytest.mark.parametrize(
    "path",
    sorted(STORED.parent.glob("format-[12]/*/*.safetensors")),
    ids=lambda path: f"{path.parent.name}-{path.stem}",
)
def test_a_zeroed_end_is_found_without_a_checksum(path, tmp_path):
    read_tensors(copy := Path(shutil.copy(path, tmp_path)))
    zero(copy, 0.5)
    with pytest.raises(condgen.CondgenError, match="is damaged"):
        read_tensors(copy)


@pytest.mark.parametrize(
    "tensors",
    [
        {"a": torch.zeros(64, 64)},
        {"a": torch.randn(64, 64), "b": torch.zeros(64, 64), "c": torch.zeros(64, 64)},
        {"a": torch.cat([torch.randn(8, 64), torch.zeros(64, 64)])},
        {"a": torch.ones(40, 2048).tril(), "b": torch.zeros(2048)},
        {"a": torch.cat([torch.randn(64), torch.zeros(2048)])},
    ],
    ids=["all", "whole tensors", "whole rows", "a mask", "a bias"],
)
def test_zeros_that_a_model_may_have_are_no_damage(tensors, tmp_path):
    safetensors.torch.save_file(tensors, tmp_path / "weights")
    assert read_tensors(tmp_path / "weights")[0].keys() == tensors.keys()


@pytest.mark.parametrize("part", [(0, 1), (0.5, 1), (0.5, 0.6)])
def test_a_zeroed_entry_of_the_feature_cache_is_not_used(part, tmp_path):
    arrays = {"states": np.ones((50, 50), np.float32), "place": np.arange(3)}
    frozen._write(tmp_path / "entry", arrays)
    assert [(name, array.tolist()) for name, array in frozen._read(tmp_path / "entry").items()] == [
        (name, array.tolist()) for name, array in arrays.items()
    ]
    zero(tmp_path / "entry", *part)
    assert frozen._read(tmp_path / "entry") is None


def test_a_resumed_run_keeps_its_choice_about_overlap(tmp_path):
    data = {"train": PAIRS[:100], "dev": PAIRS[:10]}
    other = not condgen.load_config(tiny_config(data=data)).tasks["main"].data.drop_overlap
    condgen.train(tiny_config(data=data | {"drop_overlap": other}, steps=1), tmp_path, progress=False)
    resumed = condgen.train(tiny_config(data=data, steps=2), tmp_path, resume=True, progress=False)
    assert resumed.config.tasks["main"].data.drop_overlap == other
    assert condgen.load(STORED / "text").config.tasks["main"].data.drop_overlap is False


def test_a_run_resumes_after_its_module_has_gained_an_option(new, tmp_path):
    path = shutil.copytree(new.folder, tmp_path / "run") / "condgen.json"
    manifest = json.loads(path.read_bytes())
    del manifest["config"]["decoders"]["main"]["coverage"]
    path.write_text(json.dumps(manifest))
    with pytest.raises(condgen.CondgenError, match="coverage was False and is now True"):
        condgen.train(NEW, path.parent, resume=True, overrides={"decoder.coverage": True})
    assert same_weights(writers(new)["resume"](path.parent), new)


def test_a_copy_does_not_search_otherwise_unasked(new, tmp_path):
    condgen.prepare(NEW | {"search": {"ensemble": [new.folder]}}).model.save(tmp_path / "model")
    with pytest.raises(condgen.CondgenError, match=r"--set search\.ensemble=null"):
        condgen.export(tmp_path / "model", tmp_path / "copy")
    overrides = {"search.ensemble": None, "search.beam": 2}
    assert condgen.export(tmp_path / "model", tmp_path / "copy", overrides=overrides) == []
    search = condgen.load(tmp_path / "copy").config.search
    assert (search.ensemble, search.beam) == ([], 2)


def test_distill_writes_nothing_into_a_folder_that_is_held(tmp_path):
    pairs = write_lines(tmp_path / "pairs.csv", ["source,target", *[f"{STORED / 'red.png'},a red wall"] * 2])
    encoder = {"type": "image", "backbone": "cnn", "size": 32, "hidden": 16}
    config = tiny_config(data={"train": str(pairs), "dev": str(pairs), "drop_overlap": False}) | {"encoder": encoder}
    condgen.prepare(config).model.save(tmp_path / "teacher")
    with ModelFolder(out := tmp_path / "student").locked():
        with pytest.raises(condgen.CondgenError, match="Another run"):
            condgen.distill(tmp_path / "teacher", [STORED / "red.png"], out=out)
        assert [path.name for path in out.iterdir()] == [".lock"]
