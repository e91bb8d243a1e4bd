import copy
import gc
import os
import shutil
from unittest import mock

import hypothesis
import pytest

import condgen
from condgen.cli import main
from condgen.registry import registry
from toy import PAIRS, tiny_config, write_lines

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
hypothesis.settings.load_profile("seeded")
gc.set_threshold(50_000)  # the libraries' imports make millions of objects, and hardly any garbage


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(autouse=True)
def _registry_is_restored():
    registry.failures()  # finds the installed plugins
    saved = {name: copy.copy(value) for name, value in vars(registry).items()}
    saved["_entries"] = {key: dict(rivals) for key, rivals in saved["_entries"].items()}
    yield
    vars(registry).update(saved)


@pytest.fixture(autouse=True)
def _cache_is_private(tmp_path, monkeypatch):
    monkeypatch.setenv("CONDGEN_CACHE", str(tmp_path / "cache"))


@pytest.fixture(autouse=True, scope="session")
def _no_waiting_for_the_disk():
    """A test's files need not outlast a power cut."""
    with mock.patch("os.fsync", lambda descriptor: None):
        yield


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def cli(capsys):
    """Runs a command, checks its exit status, and returns its output; or its error, for a status other than 0."""

    def run(*arguments, status=0):
        capsys.readouterr()
        found = main([str(argument) for argument in arguments])
        captured = capsys.readouterr()
        assert found == status, captured.err
        return captured.err if status else captured.out

    return run


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """The folder of a model that has learnt the toy language from line-aligned files."""
    folder = tmp_path_factory.mktemp("trained")
    data = {}
    for split, pairs in {"train": PAIRS[40:], "dev": PAIRS[:20], "test": PAIRS[20:40]}.items():
        data[split] = {
            side: write_lines(folder / f"{split}.{side}", [pair[index] for pair in pairs])
            for index, side in enumerate(["source", "target"])
        }
    config = tiny_config(data=data, width=48, steps=250, batch_tokens=200, dropout=0.0)
    condgen.train(config, folder / "model", progress=False)
    return folder / "model"


@pytest.fixture(scope="session")
def model(trained):
    return condgen.load(trained, device="cpu")


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def width():
    """Of the browser's window, in pixels."""
    return 390


@pytest.fixture
def device():
    """What a page is worked with: the keyboard or the mouse."""
    return "keyboard"
