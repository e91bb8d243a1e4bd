import base64
import json
import logging
import math
import queue
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import uvicorn
from fastapi.testclient import TestClient

import condgen
from condgen.serving import app, batcher as batching, messages
from condgen.serving.batcher import MAX_WAITING, Batcher, Job
from toy import PAIRS, STORED, served, tiny_config, two_tasks, write_lines


@pytest.fixture(scope="module")
def client(model):
    with served(model) as client:
        yield client


@pytest.fixture
def command(cli, monkeypatch):
    """Runs `condgen serve` up to where it would block, and returns a client of the app that it built."""
    apps = []
    monkeypatch.setattr(uvicorn.Server, "run", lambda server, sockets: apps.append(server.config.app))

    def run(*arguments):
        cli("serve", *arguments, "--port", 0)
        return TestClient(apps.pop(), base_url="http://localhost")

    return run


@pytest.mark.parametrize("host", ["127.0.0.1", "LocalHost", "::1", "[::1]"])
def test_a_local_server_answers_only_to_its_local_names(command, trained, host):
    if ":" in host:
        try:
            socket.create_server(("::1", 0), family=socket.AF_INET6).close()
        except OSError:
            pytest.skip("needs IPv6")
    client = command(trained, "--host", host)
    names = {"[::1]:8000": 200, "[::1]": 200, "localhost:8000": 200, "127.0.0.1": 200, "other.test:8000": 400, "[": 400}
    assert {name: client.get("/model", headers={"Host": name}).status_code for name in names} == names


def test_the_callers_log_files_stay_open(command, trained, here):
    with closing(logging.FileHandler(here / "mine.log", "w")) as handler:
        command(trained)
        handler.emit(logging.makeLogRecord({"msg": "still here"}))
    assert (here / "mine.log").read_text() == "still here\n"


def example_of(client, task="main"):
    return client.get("/model").json()["tasks"][task]["sources"][""]["example"]


def test_a_client_gets_no_data_and_no_path(command, trained):
    client = command(trained)
    assert (example_of(client), client.get("/model").json()["name"]) == (None, "model")


def test_a_refusal_holds_no_path_of_another_model(command, trained, tmp_path):
    partner = shutil.copytree(trained, tmp_path / "partner")
    with command(trained, "--set", f"search.ensemble=['{partner}']") as client:
        shutil.rmtree(partner)
        assert client.post("/generate", json={"inputs": ["eins"]}).json()["detail"].startswith("partner is not a model")


def test_the_example_is_the_first_input_of_the_file_that_the_owner_names(command, cli, trained, here):
    assert example_of(command(trained, "--example", write_lines(here / "a=b.txt", ["drei", "vier"]))) == "drei"
    picture = example_of(command(STORED / "image", "--example", f"main={STORED / 'red.png'}"))
    assert base64.b64decode(picture["base64"]) == (STORED / "red.png").read_bytes()
    long = write_lines(here / "long.txt", ["eins " * 3000])
    assert "The example: it has 15,000 characters" in cli("serve", trained, "--example", long, status=2)


def test_each_task_has_its_own_example():
    model = condgen.prepare(two_tasks()).model
    client = TestClient(app.make_app(model, {"first": "eins"}))
    assert (example_of(client, "first"), example_of(client, "whole")) == ("eins", None)
    with pytest.raises(condgen.CondgenError, match="several tasks"):
        app.make_app(model, "eins")


def test_a_paragraph_is_split_unless_the_client_says_otherwise(client, model):
    def text(**settings):
        return client.post("/generate", json={"inputs": ["eins zwei! drei vier"], **settings}).json()["outputs"][0][
            "text"
        ]

    assert text() == " ".join(output.text for output in model.generate(["eins zwei!", "drei vier"]))
    assert text(sentences=False) == model.generate(["eins zwei! drei vier"], sentences=False)[0].text


def test_several_sources_cannot_be_split():
    rows = [{"a": source, "b": source, "target": target} for source, target in PAIRS[:4]]
    encoder = {"sources": {name: {"type": "text", "hidden": 8} for name in "ab"}}
    model = condgen.prepare(tiny_config(data={"train": rows[1:], "dev": rows[:1]}) | {"encoder": encoder}).model
    answer = TestClient(app.make_app(model)).post("/generate", json={"inputs": rows[:1], "sentences": True})
    assert (answer.status_code, "reads one text" in answer.text) == (422, True)


def test_concurrent_clients_get_what_generate_gives_and_a_bad_one_fails_alone(client, model):
    sources = [source for source, _ in PAIRS[:32]]
    with ThreadPoolExecutor(16) as pool:
        bad, *good = pool.map(
            lambda source: client.post("/generate", json={"inputs": [source]}), [{"a": {}, "b": 1}, *sources]
        )
    assert [answer.json()["outputs"][0]["text"] for answer in good] == [each.text for each in model.generate(sources)]
    assert (bad.status_code, "input 1: expected text" in bad.text) == (422, True)


def test_score_health_and_openapi(client, model):
    answer = client.post("/score", json={"inputs": ["eins", ""], "targets": ["one", "x"]}).json()
    assert answer == {"log_probs": [pytest.approx(model.score(["eins"], ["one"])[0], abs=1e-4), None]}
    assert client.get("/health").json() == {"status": "ok", "waiting": 0, "tasks": {"main": {"": []}}}
    assert set(client.get("/openapi.json").json()["paths"]) > {"/generate", "/score", "/health", "/model"}


def test_minus_infinity_is_null_whoever_writes_the_json():
    impossible = {"text": "", "log_prob": -math.inf, "score": -math.inf, "finished": False}
    output = messages.Output.model_validate(impossible | {"n_best": [impossible]}).model_dump()
    assert [output["log_prob"], output["score"], output["n_best"][0]["score"]] == [None] * 3
    assert messages.ScoreResponse(log_probs=[-1.5, -math.inf]).model_dump()["log_probs"] == [-1.5, None]


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ({"inputs": ["a"] * 65}, 422, "at most 64"),
        ({"inputs": ["a" * 10_001]}, 422, "limit of 10,000"),
        ({"inputs": ["Eins zwei! " * 201]}, 422, "input 1: it has over 200 sentences"),
        ({"inputs": ["a" * 10_000_000]}, 413, "limit of 10,000,000 bytes"),
        ({"inputs": ["a"], "search": {"beam": 21}}, 422, "search.beam: Input should be less than or equal to 20"),
        ({"inputs": ["a"], "search": {"ensemble": ["model"]}}, 422, "search.ensemble"),
        ({"inputs": ["a"], "search": {"top_k": 2}}, 422, "method 'sample'"),
        ({"inputs": ["a"], "task": "mian"}, 422, "Did you mean 'main'"),
    ],
)
def test_refusals_name_their_cause(client, body, status, message):
    answer = client.post("/generate", json=body)
    assert (answer.status_code, message in answer.json()["detail"]) == (status, True), answer.text


def test_waiting_jobs_share_a_batch_and_a_full_queue_refuses():
    batcher, started, go, sizes = Batcher(), threading.Event(), threading.Event(), []

    def run(slices):
        (values,) = slices
        started.set()
        go.wait()
        sizes.append(len(values))
        yield [2 * value for value in values]

    batcher.submit(Job("key", run, [0], [1]))
    started.wait()
    futures = [batcher.submit(Job("key", run, [number], [1])) for number in range(MAX_WAITING)]
    with pytest.raises(queue.Full):
        batcher.submit(Job("key", run, [0], [1]))
    go.set()
    batcher.close()
    assert ([future.result() for future in futures], sizes) == ([[2 * n] for n in range(MAX_WAITING)], [1, MAX_WAITING])


HEAVY = {"inputs": ["eins " * 2000] * 8, "search": {"beam": 20, "min_length": 500}}


class Gated:
    """A model that does a slice of a heavy request only when it is let."""

    def __init__(self, model):
        self.model, self.began, self.go = model, threading.Semaphore(0), threading.Semaphore(0)

    def __getattr__(self, name):
        return getattr(self.model, name)

    def stream(self, slices, task, sentences, **search):
        for examples in slices:
            if search:
                self.began.release()
                self.go.acquire(timeout=20)
            yield self.model.generate(["eins"] * len(examples))


def raw_request(client, body, length=None):
    connection = socket.create_connection((client.base_url.host, client.base_url.port), timeout=20)
    head = (
        f"POST /generate HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\nContent-Length: {length or len(body)}"
    )
    connection.sendall(f"{head}\r\n\r\n{body}".encode())
    return connection


@pytest.mark.parametrize("heavy", [HEAVY, HEAVY | {"search": {"beam": 1, "max_length": 1}}], ids=["search", "inputs"])
def test_a_short_request_passes_a_heavy_one_which_is_dropped_when_its_client_leaves(model, heavy):
    gated = Gated(model)
    with served(gated) as client:
        with raw_request(client, json.dumps(heavy)):
            assert gated.began.acquire(timeout=20)
            assert client.post("/generate", json={"inputs": ["eins"]}, timeout=10).status_code == 200
        client.get("/health")  # by its answer, the server has seen the other connection close
        gated.go.release(8)
        assert client.post("/generate", json={"inputs": ["eins"] * 64, "search": {"beam": 20}}).status_code == 200
        begun = 0
        while gated.began.acquire(blocking=False):
            begun += 1
    assert begun == 1  # the last request's only slice


def test_work_past_the_limit_is_refused_after_its_first_slice(model, monkeypatch):
    monkeypatch.setattr(batching, "MAX_SECONDS", 0)
    gated = Gated(model)
    gated.go.release()
    with served(gated) as client:
        answer = client.post("/generate", json=HEAVY)
    assert (answer.status_code, "limit of 0 seconds" in answer.text) == (422, True)


def test_slices_give_what_one_call_would(client, model, monkeypatch):
    monkeypatch.setattr(batching, "_SHORT", 0)
    monkeypatch.setattr(batching, "_SLICE", 200)
    sources, search = [source for source, _ in PAIRS[:12]], {"method": "sample", "seed": 1, "temperature": 3}
    outputs = client.post("/generate", json={"inputs": sources, "search": search}).json()["outputs"]
    assert [each["text"] for each in outputs] == [each.text for each in model.generate(sources, **search)]


def test_a_body_that_stalls_is_timed_out(client, monkeypatch):
    monkeypatch.setattr(app, "BODY_PAUSE", 0.05)
    with raw_request(client, '{"inputs"', length=100) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 408")


def test_a_picture_is_uploaded_and_never_named():
    path = STORED / "red.png"
    with served(condgen.load(STORED / "image")) as client:
        uploads = [{"base64": base64.b64encode(data).decode()} for data in (path.read_bytes(), b"no picture")]
        good, damaged, *named = (
            client.post("/generate", json={"inputs": [input]})
            for input in (*uploads, str(path), str(client.base_url), {"base64": "", "extension": "/../red.png"})
        )
    assert good.json()["outputs"][0]["text"] == "a red wall"
    assert damaged.json()["detail"].startswith("input 1: upload-1-0.jpg cannot be read as a picture")
    assert [answer.status_code for answer in named] == [422] * 3


def test_warnings_reach_the_caller(client):
    body = {"inputs": ["eins zwei"], "search": {"max_length": 1}}
    assert "cut off" in client.post("/generate", json=body).json()["outputs"][0]["warnings"][0]
    with served(condgen.load(STORED / "table")) as table:
        for _ in range(2):  # each caller, and not only the first
            body = {"inputs": [{"name": "Zed", "rating": 3, "ratin": 3}]}
            (warning,) = table.post("/generate", json=body).json()["outputs"][0]["warnings"]
            assert "'ratin' is ignored" in warning
        assert table.post("/score", json=body | {"targets": ["a"]}).json()["warnings"] == [f"input 1: {warning}"]


def test_a_body_is_read_as_a_file_would_be(client):
    assert "Content-Type" in client.post("/generate", content="{}").text
    assert client.post("/generate", content="{", headers={"Content-Type": "application/json"}).status_code == 400
    with served(condgen.load(STORED / "table")) as table:
        body = '{"inputs": [{"name": "Zed", "rating": 3.50}]}'
        assert "3.50" in table.post("/generate", content=body, headers={"Content-Type": "application/json"}).text
