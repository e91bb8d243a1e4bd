"""An LLM at an address as a fallback, on a local mock."""

import asyncio
import json
from pathlib import Path

import pytest

import condgen
from condgen.cli.output import print_usage
from condgen.inference.endpoint import Endpoint
from condgen.inference.endpoint_answers import LlmFallback
from mock_llm import completion, error, mock_llm
from toy import PAIRS, write_lines

STORED = Path(__file__).parents[1] / "format-3/record"
SOURCES = [source for source, _ in PAIRS[:12]]


def record_of(source):
    return {"count": 99, "first": source.split()[0], "last": "six"}


@pytest.fixture
def llm():
    with mock_llm(lambda source: f"```json\n{json.dumps(record_of(source))}\n```") as server:
        yield server


@pytest.fixture(scope="module")
def student():
    """It remembers a system prompt, and accepts half of the sources."""
    model = condgen.load(STORED)
    calibration, middle = model.calibrations["main"], sorted(row.confidence for row in model.generate(SOURCES))[6]
    proof = calibration.proof.model_copy(update={"threshold": middle - 1e-4})
    model.calibrations = {"main": calibration.model_copy(update={"proof": proof})}
    model.facts = {"main": model.facts["main"].model_copy(update={"system_prompt": "Describe it."})}
    return model


@pytest.fixture(scope="module")
def unsure(student):
    return [source for source, output in zip(SOURCES, student.generate(SOURCES), strict=True) if not output.accepted]


def test_the_llm_answers_what_is_not_accepted_under_the_models_prompt_and_schema(student, unsure, llm):
    outputs = student.generate([*SOURCES, unsure[0], " "], fallback=llm.address)
    for source, output, alone in zip(SOURCES, outputs, student.generate(SOURCES), strict=False):
        expected = ("fallback", record_of(source)) if source in unsure else ("model", alone.record)
        assert (output.answered_by, output.record) == expected
        assert json.loads(output.text) == output.record
        assert (output.accepted, output.confidence) == (alone.accepted, pytest.approx(alone.confidence, abs=1e-4))
    student.generate(SOURCES, fallback=llm.address)
    assert llm.asked == dict.fromkeys(unsure, 1)
    assert llm.requests[1]["messages"][0] == {"role": "system", "content": "Describe it."}
    schema = json.loads((STORED / "decoder.main.schema.json").read_text())
    assert llm.requests[1]["response_format"]["json_schema"]["schema"] == schema


def test_an_answer_of_no_use_is_never_passed_off_as_good(student, unsure, llm, caplog):
    good = json.dumps(record_of("eins"))
    replies = [completion(good, "length"), completion(good, refusal="No."), good.replace("six", "7"), error(500), "{"]
    llm.answer = dict(zip(unsure, [*replies, good], strict=True)).get
    references = [json.dumps(record_of(source)) for source in SOURCES]
    result = student.evaluate(SOURCES, references, fallback=Endpoint(llm.address, "mock"))
    outputs = dict(zip(SOURCES, result.generations, strict=True))
    for source, alone in zip(unsure[:5], student.generate(unsure), strict=False):
        assert (outputs[source].text, outputs[source].accepted) == (alone.text, False)
    assert [source for source in SOURCES if outputs[source].answered_by == "fallback"] == unsure[5:]
    assert result.parts["fallback"].share == pytest.approx(100 / 12)
    assert caplog.text.count("The model's own output stands there") == 5


def test_the_commands_take_an_address_with_its_flags(student, unsure, llm, here, cli):
    student.save("student")
    write_lines(here / "prompt.txt", ["Be brief."])
    write_lines(here / "inputs.txt", unsure[:1])
    flags = ["--fallback", llm.address, "--fallback-model", "large", "--prompt", "prompt.txt"]
    row = json.loads(cli("generate", "student", "inputs.txt", "--json", *flags, "--request", "temperature=null"))
    assert (row["answered_by"], row["record"], row["log_prob"]) == ("fallback", record_of(unsure[0]), None)
    (request,) = llm.requests
    assert (request["model"], request["messages"][0]["content"], "temperature" in request) == (
        "large",
        "Be brief.",
        False,
    )
    assert "not its address" in cli("generate", "student", "inputs.txt", *flags[2:], status=2)


def test_the_answers_and_their_tokens_are_counted_but_not_those_from_the_cache(student, unsure, llm, capsys):
    endpoint = Endpoint(llm.address)
    for inputs in (unsure[:1], unsure[:2]):
        student.generate(inputs, fallback=endpoint)
    print_usage(endpoint)
    assert capsys.readouterr().err == "The fallback gave 2 answers, for which it read 14 tokens and wrote 6.\n"


def test_it_works_inside_a_running_event_loop_and_can_leave_the_disk_alone(student, unsure, llm, tmp_path):
    async def as_in_a_notebook():
        return student.generate(unsure[:1], fallback=Endpoint(llm.address, cache=False))

    assert asyncio.run(as_in_a_notebook())[0].answered_by == "fallback"
    assert not (tmp_path / "cache").exists()


def test_constraints_that_an_llm_would_ignore_are_refused(student, llm):
    fallback = LlmFallback(Endpoint(llm.address), student.codec(), student.facts["main"])
    with pytest.raises(condgen.CondgenError, match="cannot be held to a prefix"):
        fallback([condgen.Example("eins", prefix="one")])


def test_a_damaged_cache_is_named(student, unsure, llm, tmp_path):
    student.generate(unsure[:1], fallback=llm.address)
    next(tmp_path.glob("cache/answers/*.sqlite")).write_text("?" * 200)
    with pytest.raises(condgen.CondgenError, match=r"\.sqlite cannot be used.*Delete it"):
        student.generate(unsure[:1], fallback=llm.address)
