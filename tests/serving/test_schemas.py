"""When a client's schema is the model's, and that a fitted record passes jsonschema's own check of it."""

from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from condgen import CondgenError
from condgen.serving.schemas import difference, fit, read_schema


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
FIELDS = {
    "kind": {"type": "string", "enum": ["rail", "air"]},
    "note": TEXT,
    "seats": WHOLE,
    "stops": {"type": "array", "items": record(["city"], city=TEXT, nights={"type": ["integer", "null"]})},
}
OURS = record(["kind"], **FIELDS)
TRIP = {"kind": "air", "stops": [{"city": "Oslo"}, {"city": "Rome", "nights": None}]}


class Stop(pydantic.BaseModel):
    """Where the trip pauses."""

    nights: int | None = pydantic.Field(None, description="How long.")
    city: str


class Trip(pydantic.BaseModel):
    stops: list[Stop] = []
    seats: int = 1
    note: str | None = None
    kind: Literal["air", "rail"]


STRICT = openai.pydantic_function_tool(Trip)["function"]["parameters"]


def changed(**properties):
    return record(["kind"], **FIELDS | properties)


@pytest.mark.parametrize(
    "theirs",
    [
        OURS,
        STRICT,
        Trip.model_json_schema(),
        changed(kind=TEXT),
        changed(seats={"type": "number", "minimum": 1}),
        changed(stops={"type": "array", "items": record(city={"enum": ["Oslo", "Rome"]}, nights=WHOLE), "maxItems": 2}),
    ],
)
def test_another_form_is_the_same_schema_and_the_record_then_fits_it(theirs):
    assert difference(read_schema(OURS), read_schema(theirs)) is None
    jsonschema.validate(fit(TRIP, read_schema(theirs)), theirs)


def test_the_strict_form_gets_its_order_its_defaults_and_null_for_what_is_absent():
    stops = [{"nights": None, "city": "Oslo"}, {"nights": None, "city": "Rome"}]
    expected = {"stops": stops, "seats": 1, "note": None, "kind": "air"}
    assert list(fit(TRIP, read_schema(STRICT)).items()) == list(expected.items())


def test_a_field_that_training_saw_only_as_null_may_have_any_type():
    assert difference(read_schema(changed(note={"type": "null"})), read_schema(STRICT)) is None


@pytest.mark.parametrize(
    ("theirs", "cause"),
    [
        (changed(price=WHOLE), "the unknown field 'price'"),
        (record(kind=TEXT), "no field 'note'"),
        (changed(kind={"enum": ["rail", "air", "sea"]}), "another 'enum' at 'kind'"),
        (changed(kind={"const": "air"}), "another 'enum' at 'kind'"),
        (changed(note=WHOLE), "another type at 'note'"),
        (changed(note={"type": ["string", "integer"]}), "another type at 'note'"),
        (changed(stops={"type": "array", "items": record(city=TEXT)}), "no field 'stops[].nights'"),
        (TEXT, "another type at its top"),
    ],
)
def test_a_difference_is_named(theirs, cause):
    assert difference(read_schema(OURS), read_schema(theirs)) == cause


@pytest.mark.parametrize(
    "theirs",
    [
        record(["kind", "note"], **FIELDS),
        changed(stops=FIELDS["stops"] | {"maxItems": 1}),
        changed(stops={"type": "array", "items": record(city={"enum": ["Oslo"]}, nights=WHOLE)}),
        changed(kind=TEXT | {"minLength": 4}),
    ],
)
def test_a_record_that_breaks_the_clients_form_is_refused(theirs):
    assert not jsonschema.Draft202012Validator(theirs).is_valid(TRIP)
    with pytest.raises(CondgenError, match="does not fit"):
        fit(TRIP, read_schema(theirs))


DOUBLING = {"$defs": {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)} | {"d40": TEXT}}


@pytest.mark.parametrize(
    "theirs",
    [
        changed(note=TEXT | {"pattern": "^a"}),
        changed(note={"$ref": "#"}),
        changed(note={"$ref": "other.json"}),
        changed(note={"$ref": "#/$defs/d0"}) | DOUBLING,
        changed(seats=WHOLE | {"minimum": "one"}),
        changed(note=True),
        {"type": {"not": "a name"}, "properties": 3},
        {"type": [None]},
        {},
    ],
)
def test_a_schema_that_cannot_be_checked_is_not_the_models(theirs):
    try:
        assert difference(read_schema(OURS), read_schema(theirs))
    except CondgenError as error:
        assert "the request's schema" in str(error)
