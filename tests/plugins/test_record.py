"""Records: the schema's keywords, the tokenizer and its grammar against the jsonschema library, and whole models."""

import enum
import json
import random

import jsonschema
import numpy as np
import pydantic
import pytest
import torch
from hypothesis import given, settings, strategies as st

import condgen
import tiny_models
from condgen.search.grammar import Automaton, Spans
from condgen_record.inference import infer_schema
from condgen_record.schema import canonical, parse_record
from condgen_record.tokenizer import RecordTokenizer
from toy import PAIRS, tiny_config, untrained, write_lines

NAMES = st.sampled_from(["a", "b", "a.b", "ü", "", "c d"])
TEXTS = st.text('ab "\\\n{é周▁1', max_size=6)
LABELS = st.lists(st.sampled_from(["x", "y", 1, 2.5, True, None, ["x"]]), min_size=1, max_size=3, unique_by=repr)


def objects(members):
    """Pairs of an object's schema and a strategy for its values."""

    def build(properties, flags):
        required = [name for name, flag in zip(properties, flags, strict=False) if flag]
        values = {name: values for name, (_, values) in properties.items()}
        schema = {"type": "object", "properties": {name: schema for name, (schema, _) in properties.items()}}
        optional = {name: values[name] for name in values if name not in required}
        strategy = st.fixed_dictionaries({name: values[name] for name in required}, optional=optional)
        return schema | {"required": required, "additionalProperties": False}, strategy

    return st.builds(build, st.dictionaries(NAMES, members, max_size=4), st.lists(st.booleans(), min_size=4))


def array_of(item, least, extra):
    schema = {"type": "array", "items": item[0], "minItems": least, "maxItems": least + extra}
    return schema, st.lists(item[1], min_size=least, max_size=least + extra)


SCALARS = st.sampled_from(
    [
        ({"type": "string"}, TEXTS),
        ({"type": "integer"}, st.integers()),
        ({"type": "integer", "minimum": 0}, st.integers(0)),
        ({"type": "integer", "minimum": -1, "exclusiveMaximum": 3}, st.integers(-1, 2)),
        ({"type": "number"}, st.floats(allow_nan=False, allow_infinity=False)),
        ({"type": ["boolean", "null"]}, st.none() | st.booleans()),
        (
            {"type": "array", "items": {"enum": ["p", "q", "r"]}, "uniqueItems": True, "minItems": 2},
            st.lists(st.sampled_from("pqr"), unique=True, min_size=2),
        ),
    ]
) | LABELS.map(lambda labels: ({"enum": labels}, st.sampled_from(labels)))
SCHEMAS = objects(
    st.recursive(
        SCALARS,
        lambda inner: (
            objects(inner)
            | st.builds(array_of, inner, st.integers(0, 2), st.integers(0, 2))
            | st.builds(lambda a, b: ({"anyOf": [a[0], b[0]]}, a[1] | b[1]), inner, inner)
        ),
        max_leaves=6,
    )
)


def fitted(pairs, schema=None):
    options = RecordTokenizer.Options(type="record", schema=schema)
    (tokenizer := RecordTokenizer(options)).fit_pairs([(source, json.dumps(record)) for source, record in pairs])
    (loaded := RecordTokenizer(options)).load(tokenizer.save())
    return loaded


class Walk:
    """One hypothesis in a tokenizer's grammar."""

    def __init__(self, tokenizer, source=""):
        tokens = tokenizer.locate(source)
        begins = [not index or token.start > tokens[index - 1].start for index, token in enumerate(tokens)]
        self.spans = Spans(torch.tensor([[*(token.id for token in tokens), 0]]), torch.tensor([[*begins, 2]]))
        self.automaton, self.size = Automaton(tokenizer.grammar), len(tokenizer)
        self.progress = self.automaton.start(self.spans)

    def allowed(self):
        scores = self.automaton.restrict(torch.zeros(1, 1, self.size), self.spans, self.progress)
        return scores.flatten().isfinite().nonzero().flatten().tolist()

    def take(self, id):
        self.progress = self.automaton.advance(torch.tensor([[id]]), self.spans, self.progress)


@settings(max_examples=40)
@given(SCHEMAS, st.data())
def test_a_record_that_fits_is_allowed_and_comes_back_and_so_does_no_other(schema_and_values, data):
    schema, values = schema_and_values
    record, rng = data.draw(values), random.Random(0)
    jsonschema.validate(record, schema)
    tokenizer = fitted([("", record)], schema)
    ids, walk = tokenizer.encode(json.dumps(record)), Walk(tokenizer)
    assert canonical(json.loads(tokenizer.decode(ids))) == canonical(record)
    for id in [*ids, tokenizer.stop]:
        assert id in walk.allowed()
        walk.take(id)

    validator, ids, walk = jsonschema.Draft202012Validator(schema), [], Walk(tokenizer)
    while len(ids) < 30 and tokenizer.stop not in ids:  # a random walk, cut off anywhere
        validator.validate(parse_record(tokenizer.decode(ids)))
        marks = [id for id in walk.allowed() if id >= len(tokenizer.inner) or id == tokenizer.stop]
        ids.append(rng.choice(marks if marks and rng.random() < 0.7 else walk.allowed()))
        walk.take(ids[-1])
    if ids[-1] == tokenizer.stop:  # then nothing was dropped or filled in
        again = tokenizer.encode(tokenizer.decode(ids[:-1]))
        assert sum(id >= len(tokenizer.inner) for id in again) == sum(id >= len(tokenizer.inner) for id in ids)


def test_spans_are_exactly_the_runs_of_the_inputs_words():
    tokenizer, source = fitted([("play jazz", {"v": "jazz"})]), 'l\'Oréal  "jazz" 3.5周杰'

    def values(ids):
        walk = Walk(tokenizer, source)
        for id in ids:
            walk.take(id)
        for id in walk.allowed():
            if id == tokenizer.stop:
                yield json.loads(tokenizer.decode_record(ids, source, source))["v"]
            else:
                yield from values([*ids, id])

    words = [(0, 1), (1, 2), (2, 7), (9, 10), (10, 14), (14, 15), (16, 19), (19, 20), (20, 21)]
    assert set(values([])) == {source[start:end] for start, _ in words for _, end in words if end > start}


def test_values_inside_words_are_spans_too():
    tokenizer = fitted([("서울에서 출발", {"city": "서울"}), ("부산으로", {"city": "부산"})])
    ids, walk = tokenizer.encode_for_copying('{"city": "대구"}', "대구까지"), Walk(tokenizer, "대구까지")
    for id in [*ids, tokenizer.stop]:
        assert id in walk.allowed()
        walk.take(id)


def test_fields_come_in_the_inputs_order_whatever_the_order_of_the_keys():
    record = {"b": "two", "kind": "K", "a": "one"}
    pairs = [("one two", record)] * 9
    tokenizer, other = fitted(pairs), fitted([("one two", dict(reversed(record.items())))] * 9)
    assert tokenizer.save() == other.save()
    for source, order in (("one two", ["<a>", "<b>"]), ("two one", ["<b>", "<a>"])):
        tokens = [tokenizer.tokens[id] for id in tokenizer.encode_for_copying(json.dumps(record), source)]
        assert [token for token in tokens if token[0] == "<"] == ['<kind="K">', *order]


def test_inference_tells_labels_from_names_that_repeat():
    def row(number):
        name = f"Game {'ABCDEFGHIJKLMNOPQRSTUVWXY'[number % 25]}"
        record = {
            "act": ["ask", "tell"][number % 2],
            "name": name,
            "tags": ["x", "y"][: number % 3],
            "id": f"i{number}",
        }
        extra = {"year": [None, 1999][number % 2], "price": [2, 2.5][number % 2]} if number % 5 else {}
        return f"Is {name if number % 7 else name.lower()} good?", json.dumps(record | extra)

    assert infer_schema(list(map(row, range(200)))) == {
        "type": "object",
        "properties": {
            "act": {"type": "string", "enum": ["ask", "tell"]},
            "id": {"type": "string"},
            "name": {"type": "string"},
            "price": {"type": "number"},
            "tags": {"type": "array", "items": {"type": "string", "enum": ["x", "y"]}, "uniqueItems": True},
            "year": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        },
        "required": ["act", "id", "name", "tags"],
        "additionalProperties": False,
    }


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {"type": "string"}


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ({"type": "string", "pattern": "a+"}, "at 'v': the keyword 'pattern' cannot be enforced"),
        ({"type": "string", "format": "date"}, "'format'"),
        ({"oneOf": [{"type": "string"}]}, "'oneOf'"),
        ({"enum": ["a"], "minLength": 2}, "'minLength'"),
        ({"type": "integer", "maximum": 5}, "'maximum' is enforced only"),
        ({"type": "number", "minimum": 1}, "'minimum' is enforced only"),
        ({"type": "array", "items": {"type": "string"}, "uniqueItems": True}, "'uniqueItems'"),
        ({"type": "object", "additionalProperties": {"type": "string"}}, "'additionalProperties'"),
        ({"$ref": "#"}, "hold itself"),
        ({"$ref": "other.json"}, "not in this file"),
        ({"type": "integer", "minimum": 0, "exclusiveMinimum": True}, "'exclusiveMinimum' cannot be True"),
        ({"$id": "urn:x", "type": "string"}, "'.id'"),
        ({"enum": ["e\u0301"]}, "NFC"),
        ({}, "Give it a 'type'"),
        (nested(9), "limit of 8 levels"),
        ({"enum": list(range(3000))}, "2,048 labels"),
        ({"properties": {str(n): {"type": "string"} for n in range(300)}}, "256 fields"),
    ],
)
def test_keyword_that_cannot_be_enforced_is_refused_by_name(field, message):
    with pytest.raises(condgen.CondgenError, match=message):
        fitted([], {"type": "object", "properties": {"v": field}})


class Act(enum.StrEnum):
    go = "go"
    stay = "stay"


class Stop(pydantic.BaseModel):
    city: str
    nights: int | None = None


class Trip(pydantic.BaseModel):
    act: Act
    stops: list[Stop] = pydantic.Field(min_length=1)
    urgent: bool = False


def trip(rng):
    cities = ["".join(rng.sample("bcdfgaeiou", rng.randint(3, 5))) for _ in range(rng.randint(1, 2))]
    act, nights = rng.choice(list(Act)), rng.choice([None, rng.randint(1, 99)])
    text = f"{act} at {' and '.join(cities)}" + (f" for {nights}" if nights else "")
    return text, {
        "act": act.value,
        "stops": [{"city": cities[0], "nights": nights}, *({"city": c} for c in cities[1:])],
    }


TRIPS = list(dict(trip(random.Random(seed)) for seed in range(500)).items())
DATA = {"train": TRIPS[20:], "dev": TRIPS[:20]}
SOURCES = [*(source for source, _ in TRIPS[:5]), "Ñu?", "1"]


def assert_fits(output, source):
    Trip.model_validate(output.record, strict=False)
    assert parse_record(output.text) == output.record
    assert all(stop["city"] in source for stop in output.record["stops"])


@pytest.mark.parametrize("decoder", [{"copy": True}, {"type": "transformer", "layers": 1}], ids=["lstm", "transformer"])
def test_every_output_of_an_untrained_model_fits_in_torch_and_in_the_graph(decoder, here):
    data = {"train": TRIPS[20:60], "dev": TRIPS[:4]}
    model = untrained(tiny_config(data=data, decoder=decoder | {"tokenizer": {"type": "record", "schema": Trip}}))
    model.network.float()
    model.save("model")
    condgen.export("model", "onnx", format="onnx", inputs=SOURCES)
    exported = condgen.load("onnx")
    for search in ({"n_best": 5}, {"max_length": 1}, {"max_length": 6, "n_best": 2}, {"beam": 1}, {"margin": 2}):
        outputs = model.generate(SOURCES, **search)
        assert [(o.text, o.finished) for o in exported.generate(SOURCES, **search)] == [
            (output.text, output.finished) for output in outputs
        ]
        for source, output in zip(SOURCES, outputs, strict=True):
            for candidate in output.n_best or [output]:
                assert_fits(candidate, source)
    assert not any(output.finished for output in model.generate(SOURCES, max_length=1))
    for source, output in zip(SOURCES, model.generate(SOURCES, method="sample", n_best=8, seed=0), strict=True):
        for sample in output.n_best:
            assert_fits(sample, source)


@pytest.fixture(scope="module")
def trips(tmp_path_factory):
    config = tiny_config(data=DATA, width=48, steps=120, batch_tokens=250, warmup=10, encoder={"tokenizer": "subwords"})
    config["decoder"] = {"type": "lstm", "hidden": 48, "copy": True}
    return condgen.train(config, tmp_path_factory.mktemp("trips"), progress=False)


def test_objects_as_targets_train_a_model_that_writes_records(trips):
    (output,) = trips.generate(["go at Dibo for 12"])
    assert output.record == {"act": "go", "stops": [{"city": "Dibo", "nights": 12}]}
    sources, records = zip(*TRIPS[:20], strict=True)
    scores = trips.evaluate(sources, records).scores
    assert list(scores) == ["exact_match", "field_f1"]
    assert min(scores.values()) > 70
    assert np.isfinite(trips.score(sources, records)).all()
    with pytest.raises(condgen.CondgenError, match="'prefix' is for free text"):
        trips.generate(["go"], prefix="{")


def test_reference_that_the_model_cannot_write_is_just_missed(trips):
    result = trips.evaluate(["go at dibo"], [{"act": "fly"}], metrics=["exact_match"])
    assert result.scores["exact_match"] == 0
    assert trips.score(["go at dibo"], [{"act": "fly"}]) == [-np.inf]
    assert condgen.prepare(tiny_config(data=DATA | {"dev": [("a", {"new": 1})]}, decoder={"tokenizer": "record"}))


def test_training_target_that_breaks_the_schema_is_refused_with_its_line_and_path(here, cli):
    rows = [{"text": text, "trip": record} for text, record in TRIPS[:30]]
    rows[17]["trip"] = {"act": "go", "stops": [{"city": "a"}, {"city": "b", "nights": "two"}]}
    write_lines(here / "trips.jsonl", map(json.dumps, rows))
    (here / "trip.json").write_text(json.dumps(Trip.model_json_schema()))
    data = {"train": "trips.jsonl", "dev": "dev.jsonl", "source": "text", "target": "trip"}
    write_lines(here / "dev.jsonl", [json.dumps({"text": "x", "trip": TRIPS[0][1]})])
    config = tiny_config(data=data, decoder={"tokenizer": {"type": "record", "schema": "trip.json"}})
    (here / "task.yaml").write_text(json.dumps(config))
    message = cli("check", "task.yaml", status=2)
    assert "trips.jsonl:18: the target's 'stops[1].nights' is \"two\", and must be an integer or null" in message


def test_metrics_compare_records_and_their_fields():
    outputs = ['{"b": [1, 2.0], "a": true}', '{"a": 1, "b": [2, 3]}', "no record"]
    references = [{"a": True, "b": [1, 2]}] * 3
    scores = condgen.compute_metrics(outputs, references, ["exact_match", "field_f1"])
    assert scores == pytest.approx({"exact_match": 100 / 3, "field_f1": 100 * 2 * 4 / (6 + 9)})
    assert scores.fields["b[]"] == condgen.FieldScore(precision=75, recall=50, support=6)


@pytest.mark.parametrize("name", ["t5", "gpt2"])
def test_pretrained_decoder_writes_records_in_torch_and_in_the_graph(name, here):
    pairs = [(source, {"first": source.split()[0], "count": len(source.split())}) for source, _ in PAIRS[:16]]
    config = tiny_models.config(name if name == "t5" else {"type": "text", "hidden": 16}, name, pairs=pairs, steps=2)
    sources = ["drei eins", "Łódź 7"]
    outputs = condgen.train(config, "model", progress=False).generate(sources)
    for source, output in zip(sources, outputs, strict=True):
        assert (output.record["first"] in source, type(output.record["count"])) == (True, int)
    condgen.export("model", "onnx", format="onnx", inputs=sources)
    assert [output.record for output in condgen.load("onnx").generate(sources)] == [o.record for o in outputs]


@pytest.mark.parametrize("encoder", [{"type": "table"}, {"sources": {"subject": "text", "body": "text"}}])
def test_spans_keep_their_spelling_and_stay_within_a_source_or_cell(encoder):
    rows = [({"subject": f"hi n{n}", "body": "he calls"}, {"who": f"n{n}"}) for n in range(30)]
    config = tiny_config(data={"train": rows[2:], "dev": rows[:2]}, decoder={"tokenizer": "record"})
    source = {"subject": "Hi İbrahim", "body": "McKay calls"}
    (output,) = untrained(config | {"encoder": encoder}).generate([source], method="sample", n_best=80, seed=0)
    values = {sample.record["who"] for sample in output.n_best if sample.finished}
    assert values <= {"Hi", "İbrahim", "Hi İbrahim", "McKay", "calls", "McKay calls"}
    assert {"İbrahim", "McKay"} <= values


def test_strings_are_composed_after_parsing():
    tokenizer = fitted([("", {"a": "cafe\u0301"})] * 9)
    assert tokenizer.decode(tokenizer.encode(json.dumps({"a": "cafe\u0301"}))) == '{"a": "café"}'
    assert condgen.compute_metrics([{"a": "x\n\u0301"}], [{"a": "x\n\u0301"}], ["field_f1"])["field_f1"] == 100


def test_list_of_objects_is_refused_unless_they_are_alternatives():
    rows = [{"source": f"n{n}", "target": [{"name": "Ann"}, {"name": "Bob"}]} for n in range(4)]
    with pytest.raises(condgen.CondgenError, match="the target is a list of objects"):
        condgen.check(tiny_config(data={"train": rows}))


def test_variants_swap_strings_only_where_the_other_values_agree():
    countries = {"Paris": "FR", "Lyon": "FR", "Rome": "IT", "Milan": "IT"}
    pairs = [
        (f"{verb} to {city}", {"city": city, "in": countries[city]}) for verb in ("go", "fly") for city in countries
    ]
    augment = fitted(pairs).augmentation([(source, json.dumps(record)) for source, record in pairs])
    rng = np.random.default_rng(0)
    made = {variant for _ in range(20) for variant in augment("run to Paris", json.dumps(pairs[0][1]), rng)}
    assert made == {("run to Lyon", '{"city": "Lyon", "in": "FR"}')}
    bench = condgen.prepare(tiny_config(data=DATA, decoder={"tokenizer": "record"}))
    assert sum(map(len, bench.batches())) == len(DATA["train"])
