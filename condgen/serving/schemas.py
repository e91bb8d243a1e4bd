"""Whether a client's JSON Schema is the model's in another form, and a record put into that form."""

import json
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from itertools import count
from typing import Any
from urllib.parse import unquote

from condgen.errors import CondgenError

_MOST_PARTS = 5000  # of a schema with its references written out
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "definitions"}
_STRUCTURE = {"type", "properties", "required", "additionalProperties", "items"}
_TYPES = {bool: "boolean", int: "number", float: "number", str: "string", list: "array", dict: "object"}
# For each keyword that narrows a value: the type that it applies to, and whether a value keeps to it.
_CONSTRAINTS: dict[str, tuple[str | None, Callable[[Any, Any], bool]]] = {
    "enum": (None, lambda value, labels: _canonical(value) in labels),
    "integer": ("number", lambda value, _: value % 1 == 0),
    "minimum": ("number", operator.ge),
    "maximum": ("number", operator.le),
    "exclusiveMinimum": ("number", operator.gt),
    "exclusiveMaximum": ("number", operator.lt),
    "minLength": ("string", lambda text, least: len(text) >= least),
    "maxLength": ("string", lambda text, most: len(text) <= most),
    "minItems": ("array", lambda items, least: len(items) >= least),
    "maxItems": ("array", lambda items, most: len(items) <= most),
    "uniqueItems": ("array", lambda items, unique: not unique or len(set(map(_canonical, items))) == len(items)),
}


@dataclass(frozen=True)
class Form:
    """One alternative that a schema allows for a value. An integer is a number with a constraint."""

    type: str
    constraints: Mapping[str, Any]
    properties: Mapping[str, "Schema"]
    items: "Schema"
    absent: Mapping[str, Any]  # for each required property, what to write if the record lacks it: its default, or null


Schema = Sequence[Form]


def read_schema(root: Any) -> Schema:
    """The alternatives of a JSON Schema, without its references and annotations."""
    parts = count()

    def forms(schema: Any) -> Iterator[Form]:
        if next(parts) > _MOST_PARTS:
            raise CondgenError("the request's schema is too large")
        schema = {key: value for key, value in schema.items() if key not in _ANNOTATIONS}
        if "const" in schema:
            schema["enum"] = [schema.pop("const")]
        keywords = {key for key in schema if not key.startswith("$")}
        if "$ref" in schema and not keywords:
            yield from forms(_follow(root, schema["$ref"]))
        elif keywords == {"anyOf"} and "$ref" not in schema:
            yield from (form for choice in schema["anyOf"] for form in forms(choice))
        elif unknown := (keywords - _STRUCTURE - _CONSTRAINTS.keys()) | (schema.keys() & {"$ref", "$dynamicRef"}):
            raise CondgenError(f"it cannot keep to the keyword {min(unknown)!r:.40} of the request's schema")
        else:
            yield from (form(name, schema) for name in _types(schema))

    def form(name: str, schema: Mapping[str, Any]) -> Form:
        type = "number" if name == "integer" else name
        constraints = {key: schema[key] + 0 for key, (of, _) in _CONSTRAINTS.items() if of == type and key in schema}
        if "enum" in schema:
            constraints["enum"] = {_canonical(label) for label in schema["enum"] if _type_of(label) == type}
        if name == "integer":
            constraints["integer"] = True
        properties = schema.get("properties", {}) if type == "object" else {}
        required = schema.get("required", ()) if type == "object" else ()
        return Form(
            type,
            constraints,
            {key: list(forms(inner)) for key, inner in properties.items()},
            list(forms(schema["items"])) if type == "array" else [],
            {key: properties[key].get("default") for key in required},
        )

    try:
        return list(forms(root))
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError):  # malformed, or it holds itself
        raise CondgenError("the request's schema differs from its own") from None


def _follow(root: Any, reference: str) -> Any:
    start, *keys = reference.split("/")
    keys = [unquote(key).replace("~1", "/").replace("~0", "~") for key in keys]
    return reduce(operator.getitem, [start, *keys], {"#": root})


def _types(schema: Mapping[str, Any]) -> list[str]:
    if "type" in schema:
        return [schema["type"]] if isinstance(schema["type"], str) else list(dict.fromkeys(schema["type"]))
    return ["object"] if "properties" in schema else list(dict.fromkeys(map(_type_of, schema["enum"])))


def difference(ours: Schema, theirs: Schema, path: str = "") -> str | None:
    """Where the client's schema asks for something else than the model writes; None if it is the same.

    The fields and their types must be equal, and so must a constraint that both state, such as an enum. A constraint
    that only one states makes no difference, since an inferred schema has those that its data happened to keep. Nor
    does null, which the strict form writes for an absent field.
    """
    place, written = f"at '{path:.80}'" if path else "at its top", _without_null(ours)
    for form in written:
        causes = [_form_difference(form, other, path) for other in theirs if other.type == form.type]
        if None not in causes:
            return causes[0] if causes else f"another type {place}"
    is_wider = written and {form.type for form in _without_null(theirs)} > {form.type for form in written}
    return f"another type {place}" if is_wider else None


def _without_null(schema: Schema) -> Schema:
    return [form for form in schema if form.type != "null"]


def _form_difference(ours: Form, theirs: Form, path: str) -> str | None:
    prefix = path and f"{path}."
    if names := sorted(ours.properties.keys() ^ theirs.properties.keys()):
        return f"{'no' if names[0] in ours.properties else 'the unknown'} field '{prefix + names[0]:.80}'"
    for keyword in sorted(ours.constraints.keys() & theirs.constraints.keys()):
        if ours.constraints[keyword] != theirs.constraints[keyword]:
            return f"another '{keyword}' at '{path:.80}'"
    inner = [difference(schema, theirs.properties[name], prefix + name) for name, schema in ours.properties.items()]
    return next(filter(None, [*inner, difference(ours.items, theirs.items, f"{path}[]")]), None)


def fit(value: Any, schema: Schema) -> Any:
    """The value as the schema wants it: its keys in that order, and null or a default for what is required and absent.

    Raises a `CondgenError` if it still breaks the schema.
    """
    for form in schema:
        if form.type == _type_of(value) and all(
            _CONSTRAINTS[key][1](value, to) for key, to in form.constraints.items()
        ):
            with suppress(CondgenError):
                if form.type == "object":
                    return _fit_object(value, form)
                return [fit(item, form.items) for item in value] if form.type == "array" else value
    raise CondgenError("its answer does not fit the request's schema")


def _fit_object(record: Mapping[str, Any], form: Form) -> dict[str, Any]:
    if record.keys() - form.properties.keys():
        raise CondgenError("it is of another alternative")
    fitted = {}
    for name, schema in form.properties.items():
        may_be_null = any(choice.type == "null" for choice in schema)
        if name in record and (record[name] is not None or may_be_null):
            fitted[name] = fit(record[name], schema)
        elif name in form.absent:
            fitted[name] = fit(form.absent[name], schema)
    return fitted


def _type_of(value: Any) -> str:
    return next((name for kind, name in _TYPES.items() if isinstance(value, kind)), "null")


def _canonical(value: Any) -> str:
    return json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value, sort_keys=True)
