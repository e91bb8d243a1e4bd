"""No full disk and no kill loses a model, or leaves a folder that blocks a retry."""

import os
import shutil
import signal
from itertools import count
from pathlib import Path

import pytest

import condgen
from toy import same_weights, tiny_config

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
