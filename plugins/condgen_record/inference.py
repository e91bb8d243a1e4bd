"""Infers a JSON Schema from training pairs, and widens one for more of them."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import condgen
from condgen_record.schema import MAX_DEPTH, MAX_FIELDS, MAX_LABELS, canonical, parse_record, type_of

_MOST_LABELS = MAX_LABELS // 4  # of one field
_FEW_LABELS = 20  # so few are a closed set, even if the inputs mostly spell them out
_RARE = 0.02  # the share of values that stand only once, which estimates how often a new one will come (Good–Turing)


def infer_schema(pairs: Iterable[tuple[str, str]]) -> dict[str, Any]:
    """The narrowest schema that the targets fit, and that is likely to fit new ones. A pair is two texts."""
    root = _values_of(pairs)
    return root.schema() if root.types else {"type": "object", "properties": {}}


def widen_schema(schema: dict[str, Any], pairs: Iterable[tuple[str, str]]) -> dict[str, Any]:
    """An inferred schema with the fields, labels and types that the targets need. It still allows all that it did."""
    return _values_of(pairs).widened(schema)


def is_marked_inferred(schema: Any) -> bool:
    """Whether it has the comment that `condgen init` puts in the file of a schema which it inferred."""
    return isinstance(schema, dict) and str(schema.get("$comment")).startswith("Inferred.")


def _values_of(pairs: Iterable[tuple[str, str]]) -> "_Values":
    root, fields = _Values(), set[str]()
    for source, target in pairs:
        root.add(parse_record(target), source, source.casefold(), "", 0, fields)
    return root


class _Values:
    """What stood at one path of the records."""

    def __init__(self) -> None:
        self.types: Counter[str] = Counter()
        self.properties: dict[str, _Values] = defaultdict(_Values)
        self.items: _Values | None = None
        self.has_repeats = False  # in one array
        self.strings: Counter[str] = Counter()
        self.spans = self.mentions = 0  # strings that stood in their source: as they are, and in any letter case

    def add(self, value: Any, source: str, folded: str, path: str, depth: int, fields: set[str]) -> None:
        fields.add(path)
        if len(fields) > MAX_FIELDS + 1:
            raise condgen.CondgenError(
                f"with '{path:.60}' the records have over {MAX_FIELDS} fields, which is the limit. If keys are data, "
                "as names are, write them as values: [{'name': ..., 'value': ...}]."
            )
        if isinstance(value, dict | list) and depth >= MAX_DEPTH:
            raise condgen.CondgenError(f"'{path:.60}' is nested over the limit of {MAX_DEPTH} levels. Flatten it.")
        self.types[type_of(value)] += 1
        if isinstance(value, dict):
            for name, inner in value.items():
                self.properties[name].add(inner, source, folded, f"{path}.{name}" if path else name, depth + 1, fields)
        elif isinstance(value, list):
            self.items = self.items or _Values()
            for item in value:
                self.items.add(item, source, folded, f"{path}[]", depth + 1, fields)
            self.has_repeats |= len(set(map(canonical, value))) < len(value)
        elif isinstance(value, str):
            if value in self.strings or len(self.strings) <= _MOST_LABELS:
                self.strings[value] += 1
            self.spans += value in source
            self.mentions += value.casefold() in folded

    def schema(self) -> dict[str, Any]:
        types = self.types.keys() - ({"integer"} if "number" in self.types else set())
        choices = [self._schema_of(name) for name in sorted(types, key=lambda name: (name == "null", name))]
        return {"anyOf": choices} if len(choices) > 1 else choices[0] if choices else {"type": "string"}

    def widened(self, schema: dict[str, Any]) -> dict[str, Any]:
        """Forms that inference never writes, and so the user did, stay as they are."""
        choices = list(schema.get("anyOf", [schema]))
        kinds = [choice.get("type") for choice in choices]
        if not all(isinstance(kind, str) for kind in kinds):
            return schema
        for type in sorted(self.types):
            if type in kinds:
                choices[kinds.index(type)] = self._widened_as(type, choices[kinds.index(type)])
            elif not (type == "integer" and "number" in (*kinds, *self.types)):
                choices.append(self._schema_of(type))
        return schema | {"anyOf": choices} if "anyOf" in schema else {"anyOf": choices} if choices[1:] else choices[0]

    def _widened_as(self, type: str, schema: dict[str, Any]) -> dict[str, Any]:
        if type == "object":
            known, seen = schema.get("properties", {}), sorted(self.properties.items())
            changed = {name: values.widened(known[name]) if name in known else values.schema() for name, values in seen}
            always = {name for name, values in seen if values.types.total() == self.types[type]}
            required = [name for name in schema.get("required", []) if name in always]
            return schema | {"properties": known | changed, "required": required}
        if type == "array" and self.items:
            schema = schema | {"items": self.items.widened(schema["items"])}
            is_set = "enum" in schema["items"] and not self.has_repeats
            return {key: value for key, value in schema.items() if key != "uniqueItems" or is_set}
        if "enum" in schema and type == "string":
            return schema | {"enum": [*schema["enum"], *sorted(self.strings.keys() - set(schema["enum"]))]}
        return schema

    def _schema_of(self, type: str) -> dict[str, Any]:
        if type == "object":
            names = sorted(self.properties)
            return {
                "type": type,
                "properties": {name: self.properties[name].schema() for name in names},
                "required": [name for name in names if self.properties[name].types.total() == self.types[type]],
                "additionalProperties": False,
            }
        if type == "array" and self.items:
            items = self.items.schema()
            is_set = "enum" in items and not self.has_repeats
            return {"type": type, "items": items} | ({"uniqueItems": True} if is_set else {})
        return {"type": type} | ({"enum": sorted(self.strings)} if type == "string" and self._is_closed() else {})

    def _is_closed(self) -> bool:
        """Whether the strings are labels. Names repeat as labels do, but the inputs spell them out."""
        count, distinct = self.types["string"], len(self.strings)
        seen_once = sum(times == 1 for times in self.strings.values())
        if distinct > _MOST_LABELS or count < 5 * distinct or seen_once > _RARE * count or self.spans == count:
            return False
        return distinct <= _FEW_LABELS or self.mentions < 0.75 * count
