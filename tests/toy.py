"""A synthetic language of number words, and small models to test with."""

import random
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import pytest
import soundfile
import torch
import uvicorn

import condgen
from condgen.data.examples import Example

STORED = Path(__file__).parent / "format-1"
ATTACK = "<script>window.attacked=1</script><img/src/onerror=window.attacked=1>"
WORDS = {"eins": "one", "zwei": "two", "drei": "three", "vier": "four", "fünf": "five", "sechs": "six"}
_rng = random.Random(0)
_sources = dict.fromkeys(" ".join(_rng.sample(list(WORDS), _rng.randint(2, 6))) for _ in range(700))
PAIRS = [(source, " ".join(WORDS[word] for word in source.split())) for source in _sources]
on_phone_and_desk = pytest.mark.parametrize(("width", "device"), [(390, "keyboard"), (1280, "mouse")])


def write_lines(path, lines):
    path.write_text("".join(line + "\n" for line in lines), encoding="utf-8")
    return path


@contextmanager
def running(app, port=0):
    """Serves the app from a thread, and gives its local port."""
    server = uvicorn.Server(uvicorn.Config(app, port=port, log_config=None, log_level="critical"))
    thread = threading.Thread(target=server.run)
    thread.start()
    while not server.started and thread.is_alive():
        time.sleep(0.01)
    try:
        yield server.servers[0].sockets[0].getsockname()[1]
    finally:
        server.should_exit = True
        thread.join()


@contextmanager
def served(model):
    """A client of a server for the model, on a free local port."""
    from condgen.serving.app import make_app

    with (
        running(make_app(model)) as port,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client,
    ):
        yield client


def tone(path, *, seconds=0.5, rate=16000, hertz=440):
    soundfile.write(path, 0.5 * np.sin(2 * np.pi * hertz * np.arange(int(seconds * rate)) / rate), rate)
    return path


def tiny_config(*, data=None, width=16, encoder=(), decoder=(), **train):
    return {
        "data": data or {"train": PAIRS[10:110], "dev": PAIRS[:10]},
        "encoder": {"type": "text", "hidden": width, "tokenizer": "words", **dict(encoder)},
        "decoder": {"type": "lstm", "hidden": width, "tokenizer": "words", **dict(decoder)},
        "train": {"device": "cpu", "precision": "fp32", **train},
    }


def untrained(config, *, spread=0.3, seed=0):
    """A model in float64 whose weights are all random, and large enough that every one of them matters."""
    model = condgen.prepare(config).model
    model.network.double().eval()
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.network.parameters():
            parameter.copy_(spread * torch.randn(parameter.shape, generator=generator))
    return model


def batch_of(task, pairs):
    codec = task.codec
    return task.collate([codec.with_target(codec.encode([Example(source)])[0], target) for source, target in pairs])


def same_weights(first, second):
    ours, theirs = first.network.weights(), second.network.weights()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)


def two_tasks(width=32, **train):
    """`whole` translates a sentence, and `first` only its first word."""
    single = tiny_config(width=width, **train)
    tasks = {"whole": PAIRS, "first": [(source, target.split()[0]) for source, target in PAIRS]}
    return {
        "encoders": {"german": single["encoder"]},
        "decoders": {"english": single["decoder"]},
        "tasks": {
            name: {"data": {"train": pairs[10:], "dev": pairs[:10]}, "encoder": "german", "decoder": "english"}
            for name, pairs in tasks.items()
        },
        "train": single["train"],
    }
