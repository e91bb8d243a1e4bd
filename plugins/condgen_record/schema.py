"""Reads a JSON Schema into a tree of members and shapes, and refuses each keyword that a grammar cannot enforce."""

import json
import math
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import unquote

import condgen

MAX_DEPTH = 8
MAX_FIELDS = 256
MAX_LABELS = 2048
MAX_RANGE = 256  # integers between a minimum and a maximum, which become labels
UNLIMITED = 2**31

_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "$comment"}
_ANNOTATIONS |= {"$schema", "$defs", "definitions"}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_KEYWORDS = {
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items", "minItems", "maxItems", "uniqueItems"},
    "integer": _BOUNDS,
    "number": {"minimum"},
    "string": set(),
    "boolean": set(),
    "null": set(),
}
Kind = Literal["object", "array", "string", "integer", "number", "labels"]


@dataclass(frozen=True, eq=False)
class Shape:
    """One form that a value may take. Enums, booleans, null and small ranges of integers are all labels."""

    kind: Kind
    members: tuple["Member", ...] = ()  # an object's properties, or the one that stands for an array's items
    labels: tuple[Any, ...] = ()
    unsigned: bool = False


@dataclass(frozen=True, eq=False)
class Member:
    """A property of an object, or the items of an array. `least` and `most` say how often it may occur there."""

    name: str
    path: str  # as in "stops[].city"
    shapes: tuple[Shape, ...]
    least: int
    most: int
    unique: bool = False


def members_of(shape: Shape) -> Iterator[Member]:
    """All members at any depth, each before those inside it."""
    for member in shape.members:
        yield member
        for inner in member.shapes:
            yield from members_of(inner)


def type_of(value: Any) -> str:
    """The value's JSON type. As in JSON Schema, 3.0 is an integer."""
    if isinstance(value, float) and value.is_integer():
        return "integer"
    names = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
    return names.get(type(value), "null")


def canonical(value: Any) -> str:
    """A text that is equal for equal JSON values: 3.0 is 3, but true is not 1, and keys have no order."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{canonical(key)}: {canonical(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(canonical, value)) + "]"
    return json.dumps(int(value) if type_of(value) == "integer" else value, ensure_ascii=False)


def parse_record(text: str) -> dict[str, Any]:
    """The JSON object that a target holds."""

    def refuse(constant: str) -> Any:
        raise ValueError(f"{constant} is no JSON number")

    def finite(number: str) -> float:
        return value if math.isfinite(value := float(number)) else refuse(number)

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(record := dict(pairs)) < len(pairs):
            raise ValueError("a key stands twice")
        return record

    try:
        record = json.loads(text, parse_constant=refuse, parse_float=finite, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise condgen.CondgenError(f"the target {text!r:.60} is no record ({error}). Give a JSON object.") from None
    if not isinstance(record, dict):
        raise condgen.CondgenError(f"the target {text!r:.60} is no record. Give a JSON object.")
    return _composed(record)


def _composed(value: Any, depth: int = 64) -> Any:
    """The value with its strings and keys in NFC, as all text is read."""
    if isinstance(value, dict) and depth:
        return {_composed(key): _composed(inner, depth - 1) for key, inner in value.items()}
    if isinstance(value, list) and depth:
        return [_composed(item, depth - 1) for item in value]
    return unicodedata.normalize("NFC", value) if isinstance(value, str) else value


def read_schema(schema: Any) -> Shape:
    """The shape of a whole record."""
    shapes = _Reader(schema).shapes(schema, "", 0)
    if [shape.kind for shape in shapes] != ["object"]:
        raise condgen.CondgenError("the schema must describe one object. Give it 'type: object' and 'properties'.")
    return shapes[0]


class _Reader:
    def __init__(self, root: Any) -> None:
        self.root, self.fields, self.labels, self.read = root, 0, 0, 0

    def shapes(self, schema: Any, path: str, depth: int, refs: tuple[str, ...] = ()) -> tuple[Shape, ...]:
        self.read += 1
        if self.read > 16 * MAX_FIELDS or len(refs) > 4 * MAX_DEPTH:
            raise _refusal(path, "it has too many alternatives or references. Simplify it")
        if not isinstance(schema, Mapping):
            raise _refusal(path, f"{schema!r:.40} says nothing of the value. Give it a 'type'")
        keywords = schema.keys() - _ANNOTATIONS - ({"$id"} if schema is self.root else set())
        if "$ref" in schema:
            _refuse_others(keywords - {"$ref"}, path, "beside '$ref'")
            if schema["$ref"] in refs:
                raise _refusal(path, f"'$ref' makes it hold itself. Write out up to {MAX_DEPTH} levels")
            return self.shapes(self._target(schema["$ref"], path), path, depth, (*refs, schema["$ref"]))
        if "anyOf" in schema:
            _refuse_others(keywords - {"anyOf"}, path, "beside 'anyOf'")
            choices = _keyword(schema, "anyOf", list, path) or [None]
            return tuple(shape for choice in choices for shape in self.shapes(choice, path, depth, refs))
        types = schema.get("type", "object" if "properties" in schema else [])
        types = types if isinstance(types, list) else [types]
        if unknown := [name for name in types if not isinstance(name, str) or name not in _KEYWORDS]:
            raise _refusal(
                path, f"{unknown[0]!r:.40} is no 'type'. Choose from {', '.join(map(repr, _KEYWORDS))}, in quotes"
            )
        if keywords & {"enum", "const"}:
            _refuse_others(keywords - {"type", "enum" if "enum" in schema else "const"}, path, "beside 'enum'")
            labels = _keyword(schema, "enum", list, path) if "enum" in schema else [schema["const"]]
            allowed = {*types, *["integer"] * ("number" in types)}
            return (self._labels([label for label in labels if not types or type_of(label) in allowed], path),)
        _refuse_others(keywords.difference({"type"}, *(_KEYWORDS[name] for name in types)), path)
        if not types:
            raise _refusal(path, "it says nothing of the value. Give it a 'type'")
        return tuple(self._shape(name, schema, path, depth, refs) for name in dict.fromkeys(types))

    def _shape(self, type: Any, schema: Mapping[str, Any], path: str, depth: int, refs: tuple[str, ...]) -> Shape:
        if type in ("object", "array") and depth >= MAX_DEPTH:
            raise _refusal(path, f"it is nested over the limit of {MAX_DEPTH} levels. Flatten it")
        if type == "object":
            return self._object(schema, path, depth + 1, refs)
        if type == "array":
            return self._array(schema, path, depth + 1, refs)
        if type in ("boolean", "null"):
            return self._labels([False, True] if type == "boolean" else [None], path)
        bounds = {name: _keyword(schema, name, int | float, path) for name in _BOUNDS & schema.keys()}
        if type == "string" or bounds in ({}, {"minimum": 0}):
            return Shape(type, unsigned=bool(bounds))
        low = max(math.ceil(bounds.get("minimum", -1e300)), math.floor(bounds.get("exclusiveMinimum", -1e300)) + 1)
        high = min(math.floor(bounds.get("maximum", 1e300)), math.ceil(bounds.get("exclusiveMaximum", 1e300)) - 1)
        if type == "number" or high - low >= MAX_RANGE:
            cause = f"is enforced only as 'minimum: 0', or for a range of up to {MAX_RANGE} integers"
            raise _refusal(path, f"'{min(bounds)}' {cause}. Leave it out")
        return self._labels(list(range(low, high + 1)), path)

    def _object(self, schema: Mapping[str, Any], path: str, depth: int, refs: tuple[str, ...]) -> Shape:
        properties = _keyword(schema, "properties", Mapping, path, {})
        required, others = _keyword(schema, "required", list, path, []), schema.get("additionalProperties")
        if not isinstance(others, bool | None) or ("properties" not in schema and others is not False):
            raise _refusal(path, "'additionalProperties' cannot be written. Name every key under 'properties'")
        if unknown := [name for name in required if not isinstance(name, str) or name not in properties]:
            raise _refusal(path, f"'required' names {unknown[0]!r:.40}, which 'properties' lacks. Add it there")
        members = []
        for name, inner in properties.items():
            inner_path = f"{path}.{name}" if path else name
            members.append(
                self._member(name, inner_path, self.shapes(inner, inner_path, depth, refs), name in required)
            )
        return Shape("object", tuple(members))

    def _array(self, schema: Mapping[str, Any], path: str, depth: int, refs: tuple[str, ...]) -> Shape:
        shapes = self.shapes(schema.get("items", {}), f"{path}[]", depth, refs)
        least, most = _keyword(schema, "minItems", int, path, 0), _keyword(schema, "maxItems", int, path, UNLIMITED)
        if unique := _keyword(schema, "uniqueItems", bool, path, False):
            if any(shape.kind != "labels" for shape in shapes):
                raise _refusal(path, "'uniqueItems' is enforced only for the items of an enum. Leave it out")
            shapes = (self._labels([label for shape in shapes for label in shape.labels], path),)
            most = min(most, len(shapes[0].labels))
        if min(least, most) < 0:
            raise _refusal(path, "'minItems' and 'maxItems' cannot be negative. Mend them")
        if least > min(most, MAX_FIELDS):
            raise _refusal(path, f"'minItems' is {least}, and at most {min(most, MAX_FIELDS)} can be written. Lower it")
        return Shape("array", (self._member("", f"{path}[]", shapes, least, min(most, UNLIMITED), unique),))

    def _member(
        self, name: str, path: str, shapes: tuple[Shape, ...], least: int, most: int = 1, unique: bool = False
    ) -> Member:
        self.fields += 1
        if _composed(name) != name or any(_composed([*shape.labels]) != [*shape.labels] for shape in shapes):
            raise _refusal(path, "a key or a label is not in Unicode's composed form, as outputs are. Save it in NFC")
        if self.fields > MAX_FIELDS:
            raise _refusal("", f"it has over {MAX_FIELDS} fields, which is the limit. Train a model for each part")
        return Member(name, path, shapes, int(least), most, unique)

    def _labels(self, labels: list[Any], path: str) -> Shape:
        distinct = {canonical(label): label for label in labels}
        self.labels += len(distinct)
        if not distinct:
            raise _refusal(path, "it allows no value. Mend its 'enum' or its bounds")
        if self.labels > MAX_LABELS:
            raise _refusal(path, f"the enums have over {MAX_LABELS:,} labels, which is the limit. Make this a string")
        return Shape("labels", labels=tuple(distinct.values()))

    def _target(self, ref: Any, path: str) -> Any:
        if not isinstance(ref, str) or not (ref == "#" or ref.startswith("#/")):
            raise _refusal(path, f"the '$ref' {ref!r:.60} is not in this file. Copy what it names into '$defs'")
        target = self.root
        for key in ref.split("/")[1:]:
            key = unquote(key).replace("~1", "/").replace("~0", "~")
            if not isinstance(target, Mapping) or key not in target:
                raise _refusal(path, f"the '$ref' {ref!r:.60} names nothing. Mend it")
            target = target[key]
        return target


def _keyword(schema: Mapping[str, Any], name: str, kind: Any, path: str, default: Any = None) -> Any:
    value = schema.get(name, default)
    is_no_number = (isinstance(value, bool) and kind is not bool) or (
        isinstance(value, float) and not math.isfinite(value)
    )
    if is_no_number or not isinstance(value, kind):
        raise _refusal(path, f"'{name}' cannot be {value!r:.40}. Mend it")
    return value


def _refuse_others(keywords: set[str], path: str, where: str = "") -> None:
    if keywords:
        raise _refusal(path, f"the keyword '{min(keywords)}' cannot be enforced{where and ' ' + where}. Leave it out")


def _refusal(path: str, cause: str) -> condgen.CondgenError:
    return condgen.CondgenError(f"the schema{f', at {path!r}' if path else ''}: {cause}.")
