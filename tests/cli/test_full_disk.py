"""On a full disk, a command names the path, leaves older files whole, and works when it is run again."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

import condgen
from condgen.datasets import corpora
from condgen.demo import JOBS
from toy import STORED, tiny_config, write_lines

resource = pytest.importorskip("resource")


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def fails_then_works(cli, here, monkeypatch):
    """Runs a command while no file may grow past 16 bytes, and then without that limit."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run(*command):
        before, limits = files_in("out"), resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (16, limits[1]))
        try:
            error = cli(*command, status=2)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert re.search(r"error: out/\S+ could not be written: .*File too large", error)
        assert files_in("out") == before
        cli(*command)
        assert files_in("out") != before

    return run


@pytest.mark.parametrize(
    "command",
    [
        ["report", STORED / "text", "--source", "a", "--target", "b", "--out", "out/old.html"],
        ["attention", STORED / "text", "eins", "--out", "out/old.svg"],
        ["evaluate", STORED / "text", "--source", "a", "--target", "b", "--output", "out/old.csv"],
    ],
    ids=lambda command: command[0],
)
def test_an_older_file_stays_whole(command, fails_then_works, cli, here):
    write_lines(here / "a", ["eins zwei"])
    write_lines(here / "b", ["one two"])
    (here / "out").mkdir()
    cli(*command)
    Path(command[-1]).write_text("older")
    fails_then_works(*command)


def test_init_and_demo_leave_no_partial_file(fails_then_works, here, monkeypatch):
    fails_then_works("init", write_lines(here / "a.csv", ["source,target", "a,b"]), "--out", "out/task.yaml")
    monkeypatch.delitem(JOBS, "caption")  # its hundreds of files are written in the same way
    fails_then_works("demo", "--untrained", "--out", "out")


def test_sweep_keeps_its_scores(fails_then_works, cli, here):
    (here / "task.yaml").write_text(json.dumps(tiny_config(steps=1) | {"metrics": ["perplexity"]}))
    cli("sweep", "task.yaml", "--out", "out")
    fails_then_works("sweep", "task.yaml", "--out", "out", "--split", "train")


def test_data_get_leaves_no_partial_file_or_folder(fails_then_works, here, monkeypatch):
    files = {"files": {"pictures": {}, "captions.txt": {}}, "recipes": ["flickr8k"]}
    corpus = condgen.PublicCorpus(about="Synthetic", credit="", licence="", **files)
    monkeypatch.setattr(corpora, "list_corpora", lambda: {"flickr8k": corpus})
    (here / "mirror/pictures").mkdir(parents=True)
    shutil.copy(STORED / "red.png", "mirror/pictures")
    write_lines(here / "mirror/captions.txt", ["red.png, a red square"])
    command = ["data", "get", "flickr8k", "--from", "mirror", "--out", "out"]
    fails_then_works(*command)
    for name in ("flickr8k/captions.txt", "flickr8k.yaml"):
        (here / "out" / name).unlink()
        fails_then_works(*command)
