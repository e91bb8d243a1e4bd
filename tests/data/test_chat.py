"""An LLM's logs as data: the forms that they come in, and the rows that must not be learnt."""

import json
from pathlib import Path

import pytest
import yaml

import condgen
from condgen.data.chat import Prompt, read_answer, read_prompt
from toy import PAIRS, tiny_config, write_lines

STORED = Path(__file__).parent.parent / "format-3/record"
SYSTEM = "Name the dish.\nAnswer in JSON."
SCHEMA = {"type": "object", "properties": {"dish": {"enum": ["soup", "tea", "pie"]}}, "required": ["dish"]}
FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"name": "order", "schema": SCHEMA}}}
SOUP = '{"dish": "soup"}'


def ask(text="some soup", system=SYSTEM):
    return [{"role": "system", "content": system}, {"role": "user", "content": text}]


def say(content=SOUP, **more):
    return {"role": "assistant", "content": content, **more}


def call(name="order", arguments=SOUP):
    return say(None, tool_calls=[{"type": "function", "function": {"name": name, "arguments": arguments}}])


def chat(text="some soup", answer=SOUP, system=SYSTEM, **more):
    return {"messages": [*ask(text, system), say(answer) if isinstance(answer, str) else answer], **more}


def response(message=None, reason="stop"):
    return {"choices": [{"message": message or say(), "finish_reason": reason}]}


def write(path, rows):
    return write_lines(Path(path), [row if isinstance(row, str) else json.dumps(row) for row in rows])


def read(rows, **options):
    records = condgen.read_records(write("log.jsonl", rows), "chat", **options)
    return [(record.fields["source"], record.fields["target"]) for record in records]


@pytest.mark.parametrize(
    "row",
    [
        chat(),
        chat([{"type": "text", "text": "some soup"}], say([{"type": "text", "text": SOUP}])),
        chat(system=SYSTEM.replace("\n", "\r\n") + "\n"),
        {"messages": [{"role": "developer", "content": SYSTEM}, ask()[1], say()]},
        {"system": SYSTEM, "messages": [ask()[1], say()]},
        chat(answer=f"<think>Not tea.</think>\nHere it is:\n```json\n{SOUP}\n```"),
        chat(answer=say(reasoning_content="Not tea.")),
        chat(answer=call()),
        chat(answer=call(arguments={"dish": "soup"})),
        chat(answer=say(None, function_call={"name": "order", "arguments": SOUP})),
        {"request": {"messages": ask()}, "response": response()},
        {"request": {"body": {"messages": ask()}}, "response": {"status_code": 200, "body": response()}},
        {"messages": ask(), **response()},
        {"messages": ask(), "response": SOUP},
    ],
)
def test_every_form_of_an_exchange_gives_the_same_pair(here, row):
    assert read([chat(), row]) == [("some soup", {"dish": "soup"})] * 2


@pytest.mark.parametrize(
    ("content", "answer"),
    [
        ("```sql\nSELECT 1\n```", "SELECT 1"),
        ("```two words```", "two words"),
        ("Run this:\n```sh\nls\n```", "Run this:\n```sh\nls\n```"),
        ("Hm.\n</think>\n\nYes.", "Yes."),
        ("It ends in </think>, always.", "It ends in </think>, always."),
        ("<think>Hm, and so", ""),
    ],
)
def test_answer_loses_only_its_reasoning_and_a_fence_around_it(content, answer):
    assert read_answer(say(content)) == answer


def test_prompt_joins_its_system_messages():
    assert read_prompt([{"role": "developer", "content": "Be brief. "}, *ask("hi", "Translate.")]) == Prompt(
        "Be brief.\n\nTranslate.", "hi"
    )


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (chat(system=SYSTEM + " Today is Monday."), "Today is Monday"),
        ({"messages": [ask()[1], say()]}, "system prompt has ''"),
        ({"messages": [*ask(), say(), ask("and tea")[1], say()]}, "conversation"),
        (chat([{"type": "image_url", "image_url": {"url": "a.png"}}]), "image_url"),
        (chat(answer=call("cancel")), "calls 'cancel'"),
        (chat(response_format={"json_schema": {"schema": {"properties": {"mood": {}}}}}), "another schema"),
        ('{"messages": [{"role": "us', "not valid JSON"),
        ({"error": "timeout"}, "no 'messages'"),
    ],
)
def test_row_of_another_job_is_refused_or_on_request_counted(here, caplog, row, cause):
    rows = [row, chat(answer=call(), **FORMAT), chat(answer=call(), **FORMAT)]
    with pytest.raises(condgen.CondgenError, match=f"^log.jsonl:1: .*{cause}.*skip_others"):
        read(rows)
    assert len(read(rows, skip_others=True)) == 2
    assert "log.jsonl:1: left out 1 row with" in caplog.text


def test_job_of_free_text_keeps_its_answers_as_they_are_and_has_no_request_for_json(here):
    rows = [chat(), chat(answer=call()), chat(response_format={"type": "json_object"})]
    assert read(rows, fields=[], skip_others=True) == [("some soup", SOUP)]


def test_bad_answers_are_counted_and_not_learnt_but_their_inputs_stay_inputs(here, caplog, cli):
    bad = [
        {"request": {"messages": ask()}, "response": response(reason="length")},
        {"request": {"messages": ask()}, "response": {"status_code": 500, "body": {"error": {}}}},
        chat(answer=say(None, refusal="No.")),
        chat(answer=say(None, tool_calls=call()["tool_calls"] * 2)),
        chat(answer="Sorry, which dish?"),
    ]
    assert len(read([*bad, chat(), chat()])) == 2
    for cause in ("cut off", "without an answer", "refused", "several tools", "no JSON object"):
        assert cause in caplog.text
    assert len(cli("generate", STORED, "log.jsonl").splitlines()) == 7


def test_init_joins_a_batch_on_its_ids_and_takes_the_schema_of_the_requests(here, cli):
    dishes = ["soup", "tea"] * 15
    write("in.jsonl", [{"custom_id": n, "body": {"messages": ask(f"{n} {d}"), **FORMAT}} for n, d in enumerate(dishes)])
    outputs = [
        {"custom_id": n, "response": {"body": response(say(f'{{"dish": "{d}"}}'))}} for n, d in enumerate(dishes)
    ]
    write("out.jsonl", outputs[:0:-1])
    assert "only the answers of a batch" in cli("init", "out.jsonl", status=2)
    cli("init", "in.jsonl", "out.jsonl")
    assert json.loads(Path("target.schema.json").read_text()) == SCHEMA
    model = condgen.prepare("task.yaml").model
    rows = [row for split in ("train", "dev", "test") for row in model.examples(split)]
    assert sorted((row.source, *row.references) for row in rows) == sorted(
        (f"{n} {dish}", f'{{"dish": "{dish}"}}') for n, dish in enumerate(dishes) if n
    )
    assert model.facts["main"].system_prompt == SYSTEM


def test_init_infers_a_schema_where_the_answers_break_that_of_the_requests(here, cli, caplog):
    cli("init", write("log.jsonl", [chat(f"dish {n}", f'{{"dish": {n}}}', **FORMAT) for n in range(9)]))
    assert json.loads(Path("target.schema.json").read_text())["properties"] == {"dish": {"type": "integer"}}
    assert "log.jsonl:1: the target's 'dish' is 0" in caplog.text


def test_model_of_text_logs_reads_logs_and_plain_pairs_alike(here, cli):
    cli("init", write("log.jsonl", [chat(*pair) for pair in PAIRS[:30]]))
    draft = yaml.safe_load(Path("task.yaml").read_text())
    assert (draft["data"]["format"], draft["metrics"]) == ("chat", ["chrf", "bleu"])
    model = condgen.prepare(tiny_config(data={"path": "log.jsonl"})).model
    write("pairs.jsonl", [{"source": "eins", "target": "one", "messages": []}])
    Path("array.json").write_text(json.dumps([chat("eins", "one")], indent=2))
    for file in ("pairs.jsonl", "array.json", write("served.log", [chat("eins", "one")])):
        assert [(row.source, row.references) for row in model.read(file, references=True)] == [("eins", ("one",))]


def test_records_that_have_messages_beside_the_named_fields_are_no_log(here):
    rows = [chat() | {"text": source, "label": target} for source, target in PAIRS[:20]]
    model = condgen.prepare(
        tiny_config(data={"path": write("a.jsonl", rows), "source": "text", "target": "label"})
    ).model
    assert model.facts["main"].system_prompt is None
    assert next(iter(model.read(write("b.jsonl", rows)))).source == PAIRS[0][0]


def test_splits_under_different_prompts_are_refused(here):
    data = {"train": write("a.jsonl", [chat("a", "b")]), "dev": write("b.jsonl", [chat("c", "d", "Translate.")])}
    with pytest.raises(condgen.CondgenError, match="different system prompts"):
        condgen.prepare(tiny_config(data=data))
