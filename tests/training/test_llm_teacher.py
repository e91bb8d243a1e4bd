"""An LLM at an address as a teacher, on a local mock."""

import json
import shutil
import socket
import threading
from pathlib import Path

import pytest
import yaml

import condgen
from condgen.config.address import Address, server_digest
from condgen.config.schema import LlmTeacher
from condgen.training.llm_teacher import LlmLabeller
from mock_llm import HANG, Raw, completion, error, mock_llm
from toy import PAIRS, tiny_config, write_lines

TARGETS, SOURCES = dict(PAIRS), [source for source, _ in PAIRS[10:40]]
SCHEMA = {"type": "object", "properties": {"first": {"type": "string"}}, "required": ["first"]}
TINY = {"train.steps": 1, "encoder.hidden": 16, "decoder.hidden": 16, "search.beam": 1}
SETTINGS = [word for key, value in TINY.items() for word in ("--set", f"{key}={value}")]
KEY = "sk-0123456789"


def first_word(source):
    return json.dumps({"first": source.split()[0]}, ensure_ascii=False)


@pytest.fixture
def llm(here, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    write_lines(here / "inputs.txt", SOURCES)
    (here / "prompt.txt").write_bytes("\ufeffTranslate.\r\nBe brief.\r\n".encode())
    with mock_llm(TARGETS.get) as server:
        yield server


def label(address, sources=SOURCES, say=lambda _: None, progress=lambda *_: None, **options):
    teacher = LlmTeacher(address=Address(address), server=server_digest(address), **{"model": "mock"} | options)
    return LlmLabeller(teacher, say).answers(list(map(condgen.Example, sources)), progress)


def taught_by(teacher):
    return tiny_config(data={"train": {"source": "inputs.txt", "targets_from": teacher}, "dev": PAIRS[:4]}, steps=1)


def learnt(model):
    return {row.source: row.references[0] for split in ("train", "dev") for row in model.examples(split)}


def test_distill_learns_nothing_wrong_and_loses_nothing_from_a_server_that_misbehaves(llm, here, cli, caplog):
    hopeless = [
        completion(first_word("cut"), "length"),
        completion(first_word("filtered"), "content_filter"),
        completion(None, refusal="I cannot."),
        '{"first": "eins"',
        '{"first": 1}',
        '{"first": "eins", "second": "zwei"}',
        '{"first": "eins", "first": "zwei"}',
        "<think>and never stops",
        error(500, f"the key {KEY} broke me"),
        error(400, "too long"),
    ]
    passing = [[error(429)] * 2, [error(500)] * 6, [error(503)], [Raw("<html>")], [Raw({"choices": []})]]
    passing += [[completion("{", "error")], [f"<think>Hm.</think>\n```json\n{first_word(SOURCES[16])}\n```"]]
    llm.answer = lambda source: hopeless[n] if (n := SOURCES.index(source)) < len(hopeless) else first_word(source)
    llm.first = dict(zip(SOURCES[10:], passing, strict=False))
    (here / "schema.json").write_text(json.dumps(SCHEMA))
    command = ["distill", llm.address, "inputs.txt", "--prompt", "prompt.txt", "--schema", "schema.json"]
    command += ["--out", "student", "--request", "max_tokens=9", *SETTINGS]

    assert "dev exact_match (agreement with the teacher)" in cli(*command).replace("\\", "")
    student = condgen.load("student")
    assert learnt(student) == {source: first_word(source) for source in SOURCES[10:]}
    assert student.facts["main"].system_prompt == "Translate.\nBe brief."
    for count in ("1 input whose answer was cut", "2 inputs that the LLM refused", "2 inputs whose answer breaks"):
        assert count in caplog.text
    assert "1 input for which the server answered 500" in caplog.text
    assert {headers["Authorization"] for headers in llm.headers} == {f"Bearer {KEY}"}
    assert llm.requests[-1] | {"messages": llm.requests[-1]["messages"][0]} == {
        "model": "mock",
        "messages": {"role": "system", "content": "Translate.\nBe brief."},
        "temperature": 0,
        "max_tokens": 9,
        "response_format": {"type": "json_schema", "json_schema": {"name": "record", "schema": SCHEMA}},
    }
    stored = b"".join(path.read_bytes() for path in here.rglob("*") if path.is_file())
    assert not [secret for secret in (KEY, llm.address) if secret.encode() in stored or KEY in caplog.text]

    llm.requests.clear()
    llm.answer = first_word
    cli(*command)
    assert llm.requests == []  # the run goes on with the answers that it began with
    assert "Pass --overwrite" in cli(*command, "--teacher-model", "other", status=2)
    cli(*command, "--overwrite")
    assert llm.asked.keys() == set(SOURCES[8:10])
    assert len(learnt(condgen.load("student"))) == 22


def test_distill_scores_both_on_true_dev_rows_and_keeps_them_out_of_training(llm, here):
    llm.first = {SOURCES[0]: ["wrong"]}
    write_lines(here / "dev.tsv", ["de\ten", *map("\t".join, PAIRS[10:14])])
    options = {"dev": "dev.tsv", "reading": {"source": "de", "target": "en"}, "out": "student", "progress": False}
    with pytest.raises(condgen.CondgenError, match="stepz"):
        condgen.distill(llm.address, "inputs.txt", overrides={"train.stepz": 1}, **options)
    assert llm.requests == []
    result = condgen.distill(llm.address, "inputs.txt", overrides=TINY | {"metrics": "exact_match"}, **options)
    assert result.comparison[0] == {"model": "teacher", "dev exact_match": 75}
    assert [row.source for row in result.student.examples("train")] == SOURCES[4:]


def test_a_request_that_hangs_is_given_up_and_asked_once_more(llm):
    llm.first = {SOURCES[0]: [HANG], SOURCES[1]: [HANG, HANG]}
    faults = [answer.fault for answer in label(llm.address, SOURCES[:3], timeout=1)]
    assert faults == [None, "for which the server gave no answer in 1 seconds", None]


def test_a_stopped_run_repeats_only_the_requests_in_flight(llm):
    def stop(_, done, total):
        if done == 10:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        label(llm.address, progress=stop, parallel=3)
    said = []
    assert [answer.text for answer in label(llm.address, SOURCES * 2, said.append)] == [*map(TARGETS.get, SOURCES)] * 2
    assert llm.asked.total() <= len(SOURCES) + 2
    assert "20, 8 at a time; 10 answers are cached" in said[0]
    assert "→" in said[1]
    assert "about 200 tokens" in said[4]
    assert "read 140 tokens and wrote 60" in said[5]


@pytest.mark.parametrize("change", [{"prompt": "Shout."}, {"model": "other"}, {"request": {"temperature": 1}}])
def test_another_request_is_not_answered_from_the_cache(llm, change):
    for options in ({}, change, {"parallel": 1, "timeout": 9}):
        label(llm.address, SOURCES[:1], **options)
    assert llm.asked.total() == 2


def test_requests_run_side_by_side_within_the_limit(llm):
    together, places, over = threading.Barrier(3, timeout=30), threading.Semaphore(3), []

    def answer(source):
        over.append(not places.acquire(blocking=False))
        together.wait()
        places.release()
        return source

    llm.answer = answer
    assert [answer.text for answer in label(llm.address, SOURCES[:9], parallel=3)] == SOURCES[:9]
    assert not any(over)


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (error(401, f"{KEY} is wrong"), r"answered 401 \(OPENAI_API_KEY is wrong\). Set its key"),
        (error(404), "usually ends in /v1"),
        (error(400, "no temperature"), "3 times in a row. It answered 400 .no temperature"),
        (Raw("<html>"), "in another form than OpenAI's"),
        (HANG, "gave no answer in 0.2 seconds"),
    ],
)
def test_a_server_that_answers_nothing_ends_the_run_soon(llm, reply, message):
    llm.answer = lambda _: reply
    with pytest.raises(condgen.CondgenError, match=message):
        label(llm.address, parallel=1, timeout=0.2 if reply is HANG else 30)
    assert len(llm.asked) <= 3


def test_a_server_that_is_not_running_is_named(monkeypatch):
    monkeypatch.setattr("condgen.inference.endpoint._RETRIES", 0)
    with socket.socket() as deaf, pytest.raises(condgen.CondgenError, match=r"cannot be reached.*Start it"):
        deaf.bind(("127.0.0.1", 0))
        label(f"http://127.0.0.1:{deaf.getsockname()[1]}/v1")


def test_inputs_that_always_fail_do_not_pass_for_a_dead_server_when_run_again(llm):
    llm.answer = lambda source: error(400) if source in SOURCES[:4] else source
    with pytest.raises(condgen.CondgenError, match="in a row"):
        label(llm.address, SOURCES[:6], parallel=1)
    assert [bool(answer.fault) for answer in label(llm.address, SOURCES[:6], parallel=1)] == [True] * 4 + [False] * 2


def test_a_teacher_whose_answers_are_of_no_use_is_not_paid_for_all(llm, monkeypatch):
    monkeypatch.setattr("condgen.training.llm_teacher._TRIAL", 10)
    with pytest.raises(condgen.CondgenError, match=r"Only 0 of the first 10.*no JSON object"):
        label(llm.address, schema=SCHEMA, parallel=1)
    assert len(llm.asked) == 10


def test_the_key_follows_no_redirect_and_goes_through_no_proxy(llm, monkeypatch):
    with mock_llm(str) as other:
        monkeypatch.setenv("http_proxy", other.address.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "")
        llm.answer = lambda _: Raw("", 307, {"Location": f"{other.address}/chat/completions"})
        with pytest.raises(condgen.CondgenError, match="No redirect is followed"):
            label(llm.address)
    assert other.requests == []


@pytest.mark.parametrize("form", ["http://me:secret@{}", "http://{}?key=secret"])
def test_a_key_in_an_address_is_refused_and_not_repeated(llm, cli, form):
    address = form.format(llm.address.removeprefix("http://"))
    Path("task.yaml").write_text(json.dumps(taught_by(address)))
    for command in (["distill", address, "inputs.txt"], ["train", "task.yaml"]):
        message = cli(*command, "--out", "student", status=2)
        assert "OPENAI_API_KEY" in message
        assert "secret" not in message


def test_a_server_with_several_models_needs_a_name(llm):
    llm.models = ["small", "large"]
    with pytest.raises(condgen.CondgenError, match=r"small.*large.*--teacher-model"):
        condgen.check(taught_by(llm.address))


def test_targets_from_an_address_in_yaml_and_the_stored_model_never_calls_it(llm, here, cli):
    config = taught_by({"address": llm.address, "prompt": "prompt.txt"})
    config["data"]["dev"] = str(write_lines(here / "dev.tsv", ["source\ttarget", *map("\t".join, PAIRS[:4])]))
    (here / "task.yaml").write_text(json.dumps(config))
    assert yaml.safe_load(cli("check", "task.yaml"))
    assert len(llm.asked) == 3
    cli("train", "task.yaml", "--out", "student", "--quiet")
    assert llm.asked == dict.fromkeys(SOURCES, 1)
    assert "127.0.0.1" not in (here / "student/condgen.json").read_text()

    llm.requests.clear()
    stored = condgen.load("student")
    assert stored.facts["main"].system_prompt == "Translate.\nBe brief."
    assert sum(map(len, condgen.prepare(stored.config).batches())) == len(SOURCES)  # from the cache
    shutil.rmtree(here / "cache")
    with pytest.raises(condgen.CondgenError, match=r"not in the cache.*never called"):
        condgen.prepare(stored.config)
    assert llm.requests == []
    cli("train", "task.yaml", "--out", "student", "--resume", status=2)
    assert not llm.asked


def test_the_students_schema_is_sent_and_kept_to(llm, here):
    llm.answer, llm.first = first_word, {SOURCES[0]: ['{"last": "eins"}']}
    (here / "schema.json").write_text(json.dumps(SCHEMA))
    config = taught_by(llm.address)
    config["data"]["dev"] = [("eins", {"first": "eins"})]
    config["decoder"]["tokenizer"] = {"type": "record", "schema": "schema.json"}
    assert sum(map(len, condgen.prepare(config).batches())) == len(SOURCES) - 1
    assert llm.requests[-1]["response_format"]["json_schema"]["schema"] == SCHEMA


def test_among_records_without_a_schema_a_remark_is_left_out(llm):
    llm.answer, llm.first = first_word, {SOURCES[0]: ["Sorry, no."]}
    assert [answer.fault for answer in label(llm.address, SOURCES[:3])] == [
        "whose answer is no JSON object",
        None,
        None,
    ]


@pytest.mark.parametrize(
    "train",
    [
        '{"parts": [{"source": "a", "targets_from": "URL"}]}',
        '{"parts": [{"source": "a", "targets_from": {"model": ["URL"]}}]}',
        '{"parts": [{"source": "a", "targets_from": {"model": "m", "address": "URL"}}]}',
        '{"parts": [{"source": "a", "targets_from": {"server": "0", "address": "URL"}}]}',
        '{"parts": [{"source": "a", "targets_from": {"server": "0", "address": {"url": "URL"}}}]}',
        '{"source": "a", "targets_from": "URL"}',
    ],
)
def test_an_address_that_is_written_into_a_models_folder_is_refused(llm, here, train):
    manifest = shutil.copytree(Path(__file__).parents[1] / "format-3/record", here / "model") / "condgen.json"
    values = json.loads(manifest.read_text())
    values["config"]["tasks"]["main"]["data"]["train"] = json.loads(train.replace("URL", llm.address))
    manifest.write_text(json.dumps(values))
    with pytest.raises(condgen.CondgenError, match="is damaged"):
        condgen.distill("model", out="student")
    assert llm.requests == []
