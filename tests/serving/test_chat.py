"""The server as OpenAI's official client sees it: alone, before a mock LLM, and before another model."""

import functools
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Literal

import openai
import pydantic
import pytest
import uvicorn
from fastapi.testclient import TestClient

import condgen
from condgen.inference.endpoint import Endpoint
from condgen.serving import relay
from mock_llm import HANG, Raw, chunk, completion, mock_llm
from toy import STORED, running, two_tasks, write_lines

EXPORTED = STORED.with_name("exported-2")
JOB, SURE, UNSURE = "Count the words.", "eins zwei drei", "Wie spät ist es?"
RECORD = {"count": 3, "first": "eins", "last": "three"}
THEIRS = '{"count": 4, "first": "Wie\u2028", "last": "one"}'
OUR_KEY, THEIR_KEY = "key-of-the-server", "key-of-the-llm"
THEIR_ERROR = {"error": {"message": f"Bearer {THEIR_KEY}", "code": "c"}}


class Count(pydantic.BaseModel):
    last: Literal["one", "two", "three", "four", "five", "six"] = pydantic.Field(description="In English.")
    first: str
    count: int


class Weather(pydantic.BaseModel):
    city: str


def chat(input=SURE, /, system=JOB, **more):
    turns = {"system": system, "user": input}
    return {"model": "llm", "messages": [{"role": r, "content": text} for r, text in turns.items() if text]} | more


@functools.cache
def counter(system=JOB):
    """The exported record model, as if it had learnt from chat logs, and with a threshold that turns some away."""
    model = condgen.load(EXPORTED)
    calibration = model.calibrations["main"]
    proof = calibration.proof.model_copy(update={"threshold": 0.3})
    model.calibrations = {"main": calibration.model_copy(update={"proof": proof})}
    model.facts = {"main": model.facts["main"].model_copy(update={"system_prompt": system})}
    return model


def built(model, **options):
    """The app that `condgen.serve` would run."""
    apps = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(uvicorn.Server, "run", lambda server, sockets: apps.append(server.config.app))
        patch.setenv("CONDGEN_API_KEY", OUR_KEY)
        condgen.serve(model, port=0, **options)
    return apps[0]


@contextmanager
def serving(model, **options):
    with running(built(model, **options)) as port:
        address = f"http://127.0.0.1:{port}/v1"
        http = openai.DefaultHttpxClient(trust_env=False, verify=False)  # no certificates to load
        with openai.OpenAI(base_url=address, api_key=OUR_KEY, max_retries=0, timeout=20, http_client=http) as client:
            yield client


def generate(client, *inputs):
    address = str(client.base_url).removesuffix("v1/") + "generate"
    return client.post(address, body={"inputs": inputs}, cast_to=object)["outputs"]


@pytest.fixture(scope="module")
def alone():
    with serving(counter()) as client:
        yield client


@pytest.fixture(scope="module")
def _backed(tmp_path_factory):
    with mock_llm(None) as llm, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENAI_API_KEY", THEIR_KEY)
        llm.log = tmp_path_factory.mktemp("log") / "hard.jsonl"
        with serving(counter(), fallback=Endpoint(llm.address, "llm"), log=llm.log) as client:
            yield client, llm


@pytest.fixture
def llm(_backed):
    _, llm = _backed
    llm.requests, llm.headers, llm.answer = [], [], lambda _: THEIRS
    llm.log.unlink(missing_ok=True)
    return llm


@pytest.fixture
def backed(_backed, llm):
    return _backed[0]


def logged(path):
    return list(map(json.loads, path.read_bytes().splitlines())) if path.exists() else []


def verdict(response):
    return response.accepted, response.answered_by


def test_a_completion_is_the_models_output_with_its_confidence(alone):
    (output,) = counter().generate([SURE])
    response = alone.chat.completions.create(**chat(temperature=0.7, user="u", presence_penalty=0, logit_bias=None))
    openai.types.chat.ChatCompletion.model_validate(response.to_dict())
    assert (response.choices[0].message.content, response.choices[0].finish_reason) == (output.text, "stop")
    assert (response.confidence, *verdict(response)) == (pytest.approx(output.confidence), True, "model")
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (4, len(output.tokens))
    assert [model.id for model in alone.models.list()] == [response.model] == [alone.models.retrieve("exported-2").id]


def test_a_stream_has_the_same_answer_and_usage_only_if_asked(alone):
    whole = alone.chat.completions.create(**chat())
    for with_usage in (False, True):
        chunks = list(alone.chat.completions.create(**chat(stream=True, stream_options={"include_usage": with_usage})))
        text = "".join(choice.delta.content or "" for part in chunks for choice in part.choices)
        assert (text, chunks[-1].usage) == (whole.choices[0].message.content, whole.usage if with_usage else None)
        assert set(map(verdict, chunks)) == {(True, "model")}


def test_a_record_is_parsed_as_a_format_and_as_a_tool_call(alone):
    message = alone.chat.completions.parse(**chat(response_format=Count)).choices[0].message
    assert (message.parsed, list(json.loads(message.content))) == (Count(**RECORD), list(Count.model_fields))
    message = alone.chat.completions.create(**chat(response_format={"type": "json_object"})).choices[0].message
    assert json.loads(message.content) == RECORD
    tools = list(map(openai.pydantic_function_tool, [Weather, Count]))
    forced = chat(tools=tools, tool_choice={"type": "function", "function": {"name": "Count"}})
    with alone.chat.completions.stream(**forced) as stream:
        for response in (alone.chat.completions.parse(**forced), stream.get_final_completion()):
            assert response.choices[0].message.tool_calls[0].function.parsed_arguments == Count(**RECORD)


def test_n_stop_and_max_tokens_are_obeyed(alone):
    def first(**parameters):
        response = alone.chat.completions.create(**chat(**parameters))
        choice = response.choices[0]
        return choice.message.content, choice.finish_reason, response.accepted, response.usage.completion_tokens

    whole, _, _, tokens = first()
    assert first(max_tokens=tokens, stop="\n") == (whole, "stop", True, tokens)
    assert first(stop=["last", ', "first'])[:2] == ('{"count": 3', "stop")
    cut, *rest = first(max_completion_tokens=2)
    assert (whole.startswith(cut), len(cut) < len(whole), rest) == (True, True, ["length", False, 2])
    several = alone.chat.completions.create(**chat(n=3))
    best = [output.text for output in counter().generate([SURE], n_best=3)[0].n_best]
    assert ([choice.message.content for choice in several.choices], several.accepted) == (best, False)


TURNS = [{"role": "user", "content": "eins"}, {"role": "assistant", "content": "1"}, {"role": "user", "content": SURE}]
WEATHER = {"type": "json_schema", "json_schema": {"name": "w", "schema": Weather.model_json_schema()}}
NOT_ITS_JOB = {
    "another system prompt": chat(system="Write a poem."),
    "with a system prompt": chat(system=None),
    "a conversation": chat(messages=TURNS),
    "the unknown field 'city'": chat(response_format=WEATHER),
    "cannot choose a tool": chat(tools=[{"type": "function", "function": {"name": name}} for name in "ab"]),
    "only text": chat([{"type": "image_url", "image_url": {"url": "data:,"}}]),
    "is blank": chat(" "),
    "limit of 10,000": chat("eins " * 3000),
    "'logprobs'": chat(logprobs=True),
    "'frequency_penalty'": chat(frequency_penalty=0.5),
}


@pytest.mark.parametrize("cause", NOT_ITS_JOB)
def test_what_is_not_its_job_is_refused_or_else_passed_on_unchanged(alone, backed, llm, cause):
    with pytest.raises(openai.BadRequestError) as refused:
        alone.chat.completions.create(**NOT_ITS_JOB[cause])
    assert cause in refused.value.body["message"]
    response = backed.chat.completions.create(**NOT_ITS_JOB[cause])
    assert (response.choices[0].message.content, response.confidence) == (THEIRS, None)
    assert llm.requests == [NOT_ITS_JOB[cause]]


def test_what_is_not_accepted_is_marked_or_else_passed_on_and_logged(alone, backed, llm):
    request = chat(UNSURE, response_format={"type": "json_object"}, seed=3)
    llm.answer = lambda _: Raw(completion(THEIRS).body | {"id": "theirs", "model": "/path/llm"})
    marked, passed = (client.chat.completions.create(**request) for client in (alone, backed))
    assert (verdict(marked), verdict(passed)) == ((False, "model"), (False, "fallback"))
    assert (passed.id, passed.model, passed.confidence) == ("theirs", "llm", marked.confidence)
    assert verdict(backed.chat.completions.create(**chat())) == (True, "model")
    (headers,) = map(str, llm.headers)
    assert (llm.requests, THEIR_KEY in headers, OUR_KEY in headers) == ([request], True, False)
    messages = [*request["messages"], {"role": "assistant", "content": THEIRS}]
    assert logged(llm.log) == [{"messages": messages, "response_format": {"type": "json_object"}}]
    assert llm.log.stat().st_mode & 0o077 == 0


def test_a_client_that_names_the_model_needs_no_system_prompt_and_the_llm_is_told_it(backed, llm):
    assert verdict(backed.chat.completions.create(**chat(system=None, model="exported-2"))) == (True, "model")
    backed.chat.completions.create(**chat(UNSURE, system=None, model="exported-2"))
    assert llm.requests == [chat(UNSURE)]


def test_a_model_that_learnt_from_pairs_is_sure_only_under_the_owners_prompt(llm):
    with serving(counter(None)) as client:
        assert verdict(client.chat.completions.create(**chat(system=None))) == (True, "model")
        assert verdict(client.chat.completions.create(**chat(model="exported-2"))) == (False, "model")
        with pytest.raises(openai.BadRequestError, match="with --prompt"):
            client.chat.completions.create(**chat())
    with serving(counter(None), fallback=Endpoint(llm.address, prompt=JOB)) as client:
        assert verdict(client.chat.completions.create(**chat())) == (True, "model")
        assert verdict(client.chat.completions.create(**chat(system="Rhyme.", model="x"))) == (False, "fallback")
        assert llm.requests[0]["model"] == "x"


@pytest.mark.parametrize("tools", [{}, {"tools": [openai.pydantic_function_tool(Count)]}], ids=["text", "tool"])
def test_the_llms_stream_is_passed_back_as_it_comes_and_logged_whole(backed, llm, tools):
    def delta(text, **name):
        return {"tool_calls": [{"index": 0, "function": {"arguments": text, **name}}]} if tools else {"content": text}

    def events():
        yield chunk(delta(THEIRS[:9], name="Count"))
        go.wait(20)
        yield from (chunk(delta(THEIRS[9:]), "stop"), "[DONE]")

    go, llm.answer = threading.Event(), lambda _: Raw(events())
    stream = backed.chat.completions.create(**chat(UNSURE, stream=True, **tools))
    first = next(stream)
    assert not logged(llm.log)  # the LLM still holds back the rest
    go.set()
    assert list(map(verdict, (first, *stream))) == [(False, "fallback")] * 2
    answer = logged(llm.log)[0]["messages"][-1]
    if tools:
        assert answer["tool_calls"][0]["function"] == {"name": "Count", "arguments": THEIRS}
    else:
        assert answer["content"] == THEIRS


@pytest.mark.parametrize(("theirs", "status"), [(429, 429), (400, 400), (500, 500), (401, 502), (200, 502)])
def test_the_llms_error_comes_back_without_its_key_and_is_not_retried(backed, llm, theirs, status):
    llm.answer = lambda _: Raw([1] if theirs == 200 else THEIR_ERROR, theirs, {"Retry-After": "7"})
    with pytest.raises(openai.APIStatusError) as failed:
        backed.chat.completions.create(**chat(UNSURE))
    response = failed.value.response
    assert (response.status_code, THEIR_KEY in response.text, len(llm.requests)) == (status, False, 1)
    assert (response.headers.get("retry-after"), failed.value.code) == (("7", "c") if status != 502 else (None, None))
    assert not logged(llm.log)


def test_an_answer_that_is_cut_or_breaks_off_is_not_logged_and_the_client_can_tell(backed, llm):
    def streamed(*ending):
        llm.answer = lambda _: Raw(iter([chunk({"content": THEIRS}), *ending]))
        return list(backed.chat.completions.create(**chat(UNSURE, stream=True)))

    llm.answer = lambda _: completion(THEIRS, "length")
    assert backed.chat.completions.create(**chat(UNSURE)).choices[0].finish_reason == "length"
    assert streamed(chunk({}, "length"), "[DONE]")[-1].choices[0].finish_reason == "length"
    with pytest.raises(openai.APIError, match="broke off"):
        streamed()
    with pytest.raises(openai.APIError, match=r"^Bearer OPENAI_API_KEY$"):
        streamed(THEIR_ERROR)
    assert not logged(llm.log)


def test_an_llm_that_hangs_holds_up_no_other_request(backed, llm, monkeypatch):
    monkeypatch.setattr(relay, "MAX_WAITING", 2)
    hanging, go = threading.Semaphore(0), threading.Event()
    llm.answer = lambda _: hanging.release() or (go.wait(20) and THEIRS)
    with ThreadPoolExecutor() as pool:
        hung = pool.submit(backed.chat.completions.create, **chat("hang")), pool.submit(generate, backed, SURE, "hang")
        assert hanging.acquire(timeout=20) and hanging.acquire(timeout=20)
        assert backed.chat.completions.create(**chat()).accepted and generate(backed, SURE)[0]["accepted"]
        with pytest.raises(openai.InternalServerError, match="2 requests are waiting for the fallback"):
            backed.chat.completions.create(**chat(UNSURE))
        go.set()
    assert [row["answered_by"] for row in hung[1].result()] == ["model", "fallback"]
    assert [line["messages"][:2] for line in logged(llm.log)] == [chat("hang")["messages"]] * 2


def test_a_dead_or_silent_llm_is_an_error_that_does_not_name_it(llm, monkeypatch):
    monkeypatch.setattr("condgen.inference.endpoint._RETRIES", 0)
    llm.answer = lambda _: HANG
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        dead = f"http://127.0.0.1:{closed.getsockname()[1]}/v1"
        for address, timeout, status in ((dead, 20, 502), (llm.address, 0.05, 504)):
            with serving(counter(), fallback=Endpoint(address, "llm", timeout=timeout)) as client:
                with pytest.raises(openai.InternalServerError) as failed:
                    client.chat.completions.create(**chat("hang"))
                (row,) = generate(client, "hang")
            assert (failed.value.status_code, row["accepted"], row["answered_by"]) == (status, False, "model")
            assert "no usable answer" in row["warnings"][0] and "127.0.0.1" not in failed.value.message + str(row)


def test_a_model_as_the_fallback_takes_what_it_can_on_threads_of_its_own(tmp_path, monkeypatch):
    teacher, began, go = condgen.load(EXPORTED), threading.Event(), threading.Event()
    stream = teacher.stream
    monkeypatch.setattr(teacher, "stream", lambda *a, **k: began.set() or (go.wait(20) and stream(*a, **k)))
    with serving(counter(), fallback=teacher, log=tmp_path / "log") as client, ThreadPoolExecutor() as pool:
        slow = pool.submit(client.chat.completions.parse, **chat(UNSURE, response_format=Count))
        assert began.wait(20) and generate(client, SURE)[0]["accepted"] and not slow.done()
        go.set()
        assert verdict(slow.result()) == (False, "fallback")
        with pytest.raises(openai.BadRequestError, match="another system prompt"):
            client.chat.completions.create(**chat(system="Write a poem."))
    (line,) = logged(tmp_path / "log")
    assert json.loads(line["messages"][-1]["content"]) == teacher.generate([UNSURE])[0].record


def test_the_model_or_the_system_prompt_names_the_task():
    model = condgen.prepare(two_tasks(width=8)).model
    model.facts = dict(model.facts) | {"first": model.facts["first"].model_copy(update={"system_prompt": JOB})}
    with serving(model) as client:
        assert [entry.id for entry in client.models.list()] == ["whole", "first"]
        for task in ("whole", "first"):
            response = client.chat.completions.create(**chat(system=None, model=task))
            assert response.choices[0].message.content == model.generate([SURE], task=task)[0].text
        assert client.chat.completions.create(**chat()).model == "first"
        with pytest.raises(openai.NotFoundError, match="Did you mean 'whole'"):
            client.chat.completions.create(**chat(system=None, model="hwole"))
        with pytest.raises(openai.BadRequestError, match="not JSON"):
            client.chat.completions.create(**chat(response_format={"type": "json_object"}))


@pytest.mark.parametrize(
    ("path", "body", "headers", "status"),
    [
        ("chat/completions", chat(), {"Authorization": "Bearer wrong"}, 401),
        ("chat/completions", chat(), {"Host": "other.test"}, 400),
        ("chat/completions", chat(), {"Content-Type": "text/plain; application/json"}, 400),
        ("chat/completions", "{", {}, 400),
        ("chat/completions", {"model": "llm"}, {}, 400),
        ("chat/completions", chat(n="two"), {}, 400),
        ("chat/completions", chat("eins " * 2_000_000), {}, 413),
        ("embeddings", chat(), {}, 404),
    ],
)
def test_errors_have_openais_shape_and_cost_nothing(backed, llm, path, body, headers, status):
    content = (body if isinstance(body, str) else json.dumps(body)).encode()
    with pytest.raises(openai.APIStatusError) as refused:
        backed.post(path, content=content, options={"headers": headers}, cast_to=object)
    assert (refused.value.status_code, llm.requests) == (status, [])
    assert refused.value.response.json()["error"].keys() == {"message", "type", "param", "code"}


def test_only_the_page_needs_no_key_and_no_other_origin_is_allowed():
    client = TestClient(built(counter()), base_url="http://localhost")
    paths = {"/": 200, "/model": 401, "/health": 401, "/v1/models": 401, "/openapi.json": 401}
    assert {path: client.get(path).status_code for path in paths} == paths
    assert client.post("/generate", json={"inputs": [SURE]}).json()["detail"].startswith("The API key")
    asking = {"Origin": "http://other.test", "Access-Control-Request-Method": "POST"}
    assert "access-control-allow-origin" not in client.options("/v1/chat/completions", headers=asking).headers


def test_with_a_fallback_other_machines_need_a_key(monkeypatch):
    monkeypatch.setattr(uvicorn.Server, "run", lambda *_: None)
    monkeypatch.setenv("CONDGEN_API_KEY", " ")
    condgen.serve(counter(), host="0.0.0.0", port=0)
    with pytest.raises(condgen.CondgenError, match="Set CONDGEN_API_KEY"):
        condgen.serve(counter(), host="0.0.0.0", port=0, fallback=counter())
    built(counter(), host="0.0.0.0", fallback=counter())


def test_the_command_takes_the_jobs_prompt_with_no_llm(cli, here, monkeypatch):
    apps = []
    monkeypatch.setattr(uvicorn.Server, "run", lambda server, sockets: apps.append(server.config.app))
    cli("serve", EXPORTED, "--port", 0, "--prompt", write_lines(here / "prompt.txt", [JOB]))
    with TestClient(apps[0], base_url="http://localhost") as client:
        for system, accepted in {JOB: True, None: True, "Rhyme.": None}.items():
            assert client.post("/v1/chat/completions", json=chat(system=system)).json().get("accepted") is accepted


def test_a_log_that_cannot_work_is_refused_at_the_start(cli, here):
    table = write_lines(here / "train.csv", ["source,target"])
    assert "Name one with --fallback" in cli("serve", EXPORTED, "--port", 0, "--log", "hard.jsonl", status=2)
    for log, cause in {"no/folder.jsonl": "cannot be written", table: "something else"}.items():
        with pytest.raises(condgen.CondgenError, match=cause):
            built(counter(), fallback=counter(), log=log)


def test_a_message_far_longer_than_the_training_inputs_is_passed_on_without_a_search(backed, llm, alone):
    long = " ".join([SURE] * 2 * counter().facts["main"].longest_source)
    passed_on = backed.chat.completions.create(**chat(long))
    assert (passed_on.answered_by, passed_on.confidence, llm.asked) == ("fallback", None, {long: 1})
    assert alone.chat.completions.create(**chat(long)).answered_by == "model"
