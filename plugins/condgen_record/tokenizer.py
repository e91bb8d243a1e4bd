"""Spells a record in tokens, and reads one back from any start of such a spelling."""

import json
import math
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from pydantic import Field, PydanticUserError, field_validator

import condgen
from condgen_record.grammar import Mark, compile_grammar, marks_of
from condgen_record.inference import infer_schema, is_marked_inferred, widen_schema
from condgen_record.schema import Member, Shape, canonical, members_of, parse_record, read_schema, type_of
from condgen_record.substitution import Substitution
from condgen_record.words import CHARACTER, WORD, cuts_word, occurrences, place_values

T = TypeVar("T")
_MOSTLY = 0.8  # a field whose values stand in the input this often is ordered by their place in it
_NUMBER = re.compile(r"-?\d{1,4000}(\.\d+)?(e[+-]?\d+)?")


@dataclass
class _Node:
    """A member of one record."""

    mark: Mark
    value: Any = None
    children: list["_Node"] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)  # of a string or a number that is being read
    place: float = -math.inf  # in the input

    def leaves(self) -> Iterator["_Node"]:
        if self.mark.shape.kind not in ("object", "array"):
            yield self
        for child in self.children:
            yield from child.leaves()


@dataclass
class _Tally:
    """Counts how one field's training values stand in their inputs."""

    values: int = 0  # strings and numbers
    found: int = 0  # in the input, in any letter case
    strings: int = 0
    spans: int = 0  # strings that stand there letter for letter
    empty: int = 0
    inside_word: int = 0  # strings that begin or end inside one of its words

    def add(self, value: Any, source: str) -> None:
        if value is None or isinstance(value, bool):
            return
        places = occurrences(str(value), source)
        self.values, self.found = self.values + 1, self.found + bool(places)
        if isinstance(value, str):
            self.strings += 1
            self.spans += value == value.strip() and value in source
            self.empty += not value
            self.inside_word += bool(places) and any(cuts_word(source, position) for position in places[0])

    @property
    def is_span(self) -> bool:
        return self.spans == self.strings and self.spans > self.empty

    @property
    def is_placed(self) -> bool:
        return self.found > _MOSTLY * self.values


class RecordTokenizer(condgen.Tokenizer):
    """A token for each field's name and each label. Strings and numbers are spelt in subwords.

    Fields that the input spells out follow the others, in the input's order, which is the order that learns best.
    """

    class Options(condgen.TokenizerOptions):
        json_schema: Path | dict[str, Any] | None = Field(default=None, alias="schema")
        """A JSON Schema: its file, or the schema itself; in Python also a pydantic class. By default inferred."""
        inner: condgen.TokenizerOptions = condgen.TokenizerOptions()
        """What spells strings and numbers: subwords, with any options. A pretrained decoder brings its own."""
        variants: int = Field(default=3, ge=0, le=100)
        """Data augmentation: this many more pairs are made from each, by swapping spans with other pairs in the input
        and the record alike. An epoch keeps its size, and draws from them all."""

        @field_validator("json_schema", mode="before")
        @classmethod
        def _from_pydantic(cls, value: Any) -> Any:
            try:
                value = value.model_json_schema() if hasattr(value, "model_json_schema") else value
                return json.loads(json.dumps(value)) if isinstance(value, Mapping) else value
            except (TypeError, ValueError, RecursionError, PydanticUserError) as error:
                raise ValueError(f"it is no JSON Schema ({error!s:.120})") from None

    writes_records = True
    default_metrics = "exact_match", "field_f1"
    lossless = True
    inner: condgen.Tokenizer
    _marks: list[Mark]  # in the order of their ids

    def __init__(self, options: Any) -> None:
        super().__init__(options)
        self.inner = condgen.TextFeaturizer(condgen.TextOptions(tokenizer=options.inner)).tokenizer
        self.dropout, self.requirements = self.inner.dropout, self.inner.requirements
        if options.size:
            raise condgen.CondgenError(
                "The size of a record's vocabulary is that of its subwords. Set it under 'inner'."
            )
        if options.lowercase or options.inner.lowercase or options.inner.type in ("words", "chars"):
            raise condgen.CondgenError("A record's values must come back as they are. Keep to subwords, in their case.")

    def around(self, inner: condgen.Tokenizer) -> condgen.Tokenizer:
        self.options = self.options.model_copy(update={"inner": inner.options})
        self.inner, self.requirements = inner, inner.requirements
        return self

    def fit(self, texts: Iterable[str]) -> None:
        self.fit_pairs([("", text) for text in texts])

    def fit_pairs(self, pairs: Iterable[tuple[str, str]]) -> None:
        schema = self._given_schema()
        self._use_schema(infer_schema(pairs) if schema is None else schema)
        tallies = self._tally(pairs)
        spans = {number: tally for number, tally in enumerate(tallies.values()) if tally.is_span}
        self._use_fields(
            {
                "spans": list(spans),
                "empty": [number for number, tally in spans.items() if tally.empty],
                "placed": [number for number, tally in enumerate(tallies.values()) if tally.is_placed],
                "by_character": 20 * sum(t.inside_word for t in spans.values()) > sum(t.spans for t in spans.values()),
            }
        )
        self.inner.fit(self._texts(pairs))
        self._use_text()

    def extend_pairs(self, pairs: Iterable[tuple[str, str]]) -> None:
        """Widens an inferred schema, and reads a given one anew. The tokens that it gains follow all the others."""
        given = self.options.json_schema
        given = self.schema if isinstance(given, Path) and not given.exists() else self._given_schema()
        is_inferred = given is None or is_marked_inferred(given)
        old_marks, old_members, fields = _by_name(self._marks, _mark_name), self._members_by_path(), dict(self._fields)
        self._use_schema(widen_schema(self.schema, pairs) if is_inferred else given)

        numbers = {name: number for number, name in enumerate(_by_name(self._marks, _mark_name))}
        if lost := next((mark for name, mark in old_marks.items() if name not in numbers), None):
            raise condgen.CondgenError(
                f"The schema no longer has {lost.spelling}, which the saved model writes. Put that back, or train anew."
            )
        fields["order"] = [numbers[name] for name in {**old_marks, **numbers}]
        self._marks = [self._marks[number] for number in fields["order"]]

        tallies, found = self._tally(pairs, recased=True), {name: list[int]() for name in ("spans", "empty", "placed")}
        for number, (path, member) in enumerate(self._members_by_path().items()):
            tally, old = tallies[member], old_members.get(path)
            is_span = tally.is_span if old is None else old in self._spans and tally.spans == tally.strings
            found["spans"] += [number] * is_span
            found["empty"] += [number] * (is_span and (tally.empty > 0 or old in self._may_be_empty))
            found["placed"] += [number] * (tally.is_placed if old is None else old in self._placed)
        self._use_fields(fields | found)
        self._use_text()

    def _members_by_path(self) -> dict[tuple[str, int], Member]:
        return _by_name(members_of(self._root), lambda member: member.path)

    def _tally(self, pairs: Iterable[tuple[str, str]], *, recased: bool = False) -> dict[Member, _Tally]:
        """If inputs may have been `recased`, a value counts as a span of a lowercase one in any letter case."""
        tallies = {member: _Tally() for member in members_of(self._root)}
        for source, target in pairs:
            lowers = recased and source.islower()
            for leaf in self._leaves(target):
                value = leaf.value.lower() if lowers and isinstance(leaf.value, str) else leaf.value
                tallies[leaf.mark.member].add(value, source)
        return tallies

    def _texts(self, pairs: Iterable[tuple[str, str]]) -> Iterator[str]:
        """What the text tokenizer will have to spell."""
        for _, target in pairs:
            for leaf in self._leaves(target):
                if self._is_span(leaf.mark):
                    yield " ".join(self._word.findall(leaf.value))
                elif leaf.mark.shape.kind != "labels":
                    yield _as_text(leaf)

    def augmentation(self, pairs: Iterable[tuple[str, str]]) -> Substitution | None:
        paths = {member.path for member in self._spans}
        return Substitution(pairs, self.options.variants, paths) if self.options.variants and paths else None

    def tokenize(self, text: str) -> list[int]:
        return self.encode_for_copying(text, "")

    def encode_for_copying(self, text: str, source: str) -> list[int]:
        nodes = self._members(self._root, parse_record(text), "")
        leaves = [leaf for node in nodes for leaf in node.leaves() if leaf.mark.member in self._placed]
        places = place_values([leaf.value for leaf in leaves], source)
        for index, leaf in enumerate(leaves):
            start, end = places.get(index, (math.inf, 0))
            leaf.place = start
            if index in places and self._is_span(leaf.mark) and leaf.value not in source:  # the input was recased
                leaf.value = source[int(start) : end]
        return list(self._spell(nodes, " ".join(self._word.findall(source)), in_any_order=True))

    def _spell(self, nodes: list[_Node], source: str, *, in_any_order: bool) -> Iterator[int]:
        def turn(node: _Node) -> tuple[float, str]:
            places = [leaf.place for leaf in node.leaves() if leaf.place > -math.inf]
            return min(places, default=-math.inf), node.mark.member.name

        for node in sorted(nodes, key=turn) if in_any_order else nodes:
            yield self._ids[node.mark]
            if (kind := node.mark.shape.kind) in ("object", "array"):
                yield from self._spell(node.children, source, in_any_order=kind == "object")
                yield self._ids[node.mark] + 1
            elif self._is_span(node.mark):
                yield from (token.id for token in self.locate(node.value))
            elif kind == "string":
                yield from self.inner.encode_for_copying(node.value, source)
            elif kind != "labels":
                yield from self.inner.encode(_as_text(node))

    def locate(self, text: str) -> list[condgen.Token]:
        """The tokens of an input, as a span would have them: each word's, as if a space stood before it."""
        return [
            condgen.Token(id, self.tokens[id], word.start())
            for word in self._word.finditer(self.normalize(text))
            for id in self._word_ids(word[0])
        ]

    def _word_ids(self, word: str) -> list[int]:
        if (ids := self._known_words.get(word)) is None:
            ids = self.inner.encode(word)
            if len(self._known_words) < 2**16:
                self._known_words[word] = ids
        return ids

    def _leaves(self, target: str) -> Iterator[_Node]:
        return (leaf for node in self._members(self._root, parse_record(target), "") for leaf in node.leaves())

    def _members(self, shape: Shape, value: Any, path: str) -> list[_Node]:
        """The members of an object or an array. Refuses one that breaks the schema, with its `path`."""
        if shape.kind == "array":
            (items,) = shape.members
            if not items.least <= len(value) <= items.most:
                raise _misfit(path, f"has {len(value)} items, which 'minItems', 'maxItems' or 'uniqueItems' forbids")
            if items.unique and len(set(map(canonical, value))) < len(value):
                raise _misfit(path, "repeats an item, which 'uniqueItems' forbids")
            return [self._node(items, item, f"{path}[{index}]") for index, item in enumerate(value)]
        members, prefix = {member.name: member for member in shape.members}, path and f"{path}."
        if unknown := sorted(value.keys() - members.keys()):
            raise _misfit(prefix + unknown[0], "is no property of the schema")
        if missing := [name for name, member in members.items() if member.least and name not in value]:
            raise _misfit(prefix + missing[0], "is required, and missing")
        return [self._node(members[name], value[name], prefix + name) for name in sorted(value)]

    def _node(self, member: Member, value: Any, path: str) -> _Node:
        """The value in the first of the member's shapes that it fits."""
        kind, error = type_of(value), None
        for shape in member.shapes:
            if shape.kind == "labels":
                if mark := self._labels.get((shape, canonical(value))):
                    return _Node(mark, value)
            elif kind == shape.kind or (kind, shape.kind) == ("integer", "number"):
                try:
                    children = self._members(shape, value, path) if kind in ("object", "array") else []
                except condgen.Unwritable as misfit:
                    error = error or misfit
                    continue
                if not (shape.unsigned and value < 0):
                    return _Node(self._openings[shape], value, children)
        allowed = [text for shape in member.shapes for text in _descriptions(shape)]
        raise error or _misfit(path, f"is {canonical(value):.60}, and must be {' or '.join(allowed)}")

    def decode(self, ids: Sequence[int], unseen: Mapping[int, str] | None = None) -> str:
        return self.decode_record(ids, "", "")

    def decode_record(self, ids: Sequence[int], source: str, given: str) -> str:
        """The record as JSON. If `ids` were cut off, what the schema still requires gets its plainest value."""
        top: list[_Node] = []
        scopes = [top]
        for id in ids:
            if id < len(self.inner):
                if scopes[-1]:
                    scopes[-1][-1].tokens.append(id)
            elif (mark := self._marks[id - len(self.inner)]).closes:
                scopes = scopes[:-1] or scopes
            else:
                scopes[-1].append(node := _Node(mark))
                scopes += [node.children] * (mark.shape.kind in ("object", "array"))
        located = self.locate(source) if self._spans else []
        for leaf in (leaf for node in top for leaf in node.leaves() if leaf.mark.shape.kind != "labels"):
            span = self._find_span(leaf.tokens, located, source) if self._is_span(leaf.mark) else None
            leaf.value = self.inner.decode(leaf.tokens) if span is None else _respelt(span, given)
        return json.dumps(_value(self._root, top), ensure_ascii=False)

    def _find_span(self, ids: list[int], located: Sequence[condgen.Token], source: str) -> str | None:
        """The input's own text for a run of its tokens. One that was cut off inside a word gets all of that."""
        text, all_ids, found = self.normalize(source), [token.id for token in located], []
        for first in (index for index, id in enumerate(all_ids) if ids and id == ids[0]):
            end, start = first + len(ids), located[first].start
            if all_ids[first:end] == ids and not (first and located[first - 1].start == start):
                span = text[start : next(self._word.finditer(text, located[end - 1].start)).end()]
                is_cut = end < len(located) and located[end].start == located[end - 1].start
                found.append(("\u2029" in span, is_cut, start, span))  # a span does not run across sources
        return min(found)[-1] if found else None

    def written(self, token: str, id: int | None) -> str:
        if id is not None and id >= len(self.inner):
            return self._marks[id - len(self.inner)].words
        return self.inner.written(token, id)

    def perturb(self, ids: list[int], rng: np.random.Generator) -> list[int]:
        return [piece for id in ids for piece in (self.inner.perturb([id], rng) if id < len(self.inner) else [id])]

    def spell_out(self, id: int, rng: np.random.Generator) -> list[int]:
        return self.inner.spell_out(id, rng)

    @cached_property
    def grammar(self) -> condgen.Grammar:
        special = {
            self.stop,
            self.pad,
            self.unknown if self.inner.lossless else None,
        }  # a span may hold an unknown word
        texts = [None if id in special else self.inner.written(token, id) for id, token in enumerate(self.inner.tokens)]
        return compile_grammar(self._root, self._marks, texts, self.stop, self._spans, self._may_be_empty)

    def save(self) -> Mapping[str, bytes]:
        files = {"schema.json": self.schema, "record.json": self._fields}
        return {**self.inner.save(), **{name: json.dumps(data, indent=2).encode() for name, data in files.items()}}

    def load(self, files: Mapping[str, bytes]) -> None:
        self._use_schema(json.loads(files["schema.json"]))
        self._use_fields(fields := json.loads(files["record.json"]))
        self._marks = [self._marks[number] for number in fields.get("order", range(len(self._marks)))]
        self.inner.load({name: data for name, data in files.items() if name not in ("schema.json", "record.json")})
        self._use_text()

    def javascript(self) -> condgen.JavaScript:
        """Names and values are given as their JSON, and a member by its number."""
        numbers = {member: number for number, member in enumerate(members_of(self._root))}
        as_json = json.JSONEncoder(ensure_ascii=False).encode
        members = [
            {
                "name": as_json(member.name),
                "least": member.least,
                "unique": member.unique,
                "fillers": list(map(as_json, member.shapes[0].labels if member.unique else _filled(member, [])[:1])),
            }
            for member in numbers
        ]
        marks = [
            {"kind": "close" if mark.closes else mark.shape.kind, "member": numbers[mark.member]}
            | ({"label": as_json(mark.label)} if mark.shape.kind == "labels" else {"span": self._is_span(mark)})
            | ({"members": [numbers[member] for member in mark.shape.members]} if mark.shape.members else {})
            for mark in self._marks
        ]
        settings = {
            "root": {"kind": "object", "members": [numbers[member] for member in self._root.members]},
            "members": members,
            "marks": marks,
            "first_mark": len(self.inner),
            "by_character": self._word is CHARACTER,
        }
        return condgen.JavaScript(Path(__file__).with_name("record.js"), settings=settings, parts={"inner": self.inner})

    def _given_schema(self) -> Any:
        if not isinstance(path := self.options.json_schema, Path):
            return path
        schema = condgen.read_json(path)
        try:
            read_schema(schema)
        except condgen.CondgenError as error:
            raise condgen.CondgenError(f"{path}: {error}") from None
        return schema

    def _use_schema(self, schema: Any) -> None:
        self.schema = schema
        self._root = read_schema(self.schema)
        self._marks = marks_of(self._root)
        self._labels = {(mark.shape, canonical(mark.label)): mark for mark in self._marks}
        self._openings = {mark.shape: mark for mark in self._marks if not mark.closes}

    def _use_fields(self, fields: Mapping[str, Any]) -> None:
        """`fields` lists members by their number: those that are spans, may be empty, and mostly stand in the input."""
        members, self._fields = list(members_of(self._root)), fields
        self._spans, self._may_be_empty, self._placed = (
            {members[number] for number in fields[name]} for name in ("spans", "empty", "placed")
        )
        self._word = CHARACTER if fields["by_character"] else WORD

    def _use_text(self) -> None:
        self.stop, self.pad, self.unknown = self.inner.stop, self.inner.pad, self.inner.unknown
        self.tokens = [*self.inner.tokens, *(mark.spelling for mark in self._marks)]
        self._ids = {mark: id for id, mark in enumerate(self._marks, len(self.inner))}
        self._known_words: dict[str, list[int]] = {}
        vars(self).pop("grammar", None)

    def _is_span(self, mark: Mark) -> bool:
        return mark.shape.kind == "string" and mark.member in self._spans


def _by_name(things: Iterable[T], name_of: Callable[[T], str]) -> dict[tuple[str, int], T]:
    """Each thing by a name that holds across schemas, with a count for those that alternatives have in common."""
    counts, named = Counter[str](), {}
    for thing in things:
        counts[name := name_of(thing)] += 1
        named[name, counts[name]] = thing
    return named


def _mark_name(mark: Mark) -> str:
    return f"{mark.spelling} {mark.shape.kind}" if mark.shape.kind in ("object", "array") else mark.spelling


def _as_text(leaf: _Node) -> str:
    if leaf.mark.shape.kind == "string":
        return leaf.value
    return canonical(leaf.value) if leaf.mark.shape.kind == "integer" else json.dumps(leaf.value + 0)


def _respelt(span: str, given: str) -> str:
    """The span as the caller wrote it, whose letter case may have been changed for the model."""
    places = occurrences(span, given)
    return given[slice(*places[0])] if places else span


def _value(shape: Shape, children: Sequence[_Node] = (), text: str = "") -> Any:
    """The value of a shape, from what was read of it. With nothing read, it is the plainest one."""
    if shape.kind in ("object", "array"):
        values: dict[Member, list[Any]] = {member: [] for member in shape.members}
        for child in children:
            is_label = child.mark.shape.kind == "labels"
            value = child.mark.label if is_label else _value(child.mark.shape, child.children, child.value or "")
            values.setdefault(child.mark.member, []).append(value)
        filled = {member: _filled(member, values[member]) for member in shape.members}
        if shape.kind == "array":
            return filled[shape.members[0]]
        return {member.name: found[0] for member, found in filled.items() if found}
    if shape.kind in ("labels", "string"):
        return shape.labels[0] if shape.labels else text
    number = json.loads(match[0]) if (match := _NUMBER.match(text.strip())) else 0
    return math.copysign(sys.float_info.max, number) if number in (math.inf, -math.inf) else number


def _filled(member: Member, values: list[Any]) -> list[Any]:
    """`values`, with as many more as the member needs: null if it may be."""
    missing = max(member.least - len(values), 0)
    if member.unique:
        unused = [label for label in member.shapes[0].labels if canonical(label) not in map(canonical, values)]
        return values + unused[:missing]
    nullable = any(None in shape.labels for shape in member.shapes)
    return values + [None if nullable else _value(member.shapes[0]) for _ in range(missing)]


def _descriptions(shape: Shape) -> list[str]:
    if len(labels := shape.labels) > 8:
        is_range = type(labels[0]) is int and labels == tuple(range(labels[0], labels[0] + len(labels)))
        listed = f"one of {len(labels):,} labels, such as {', '.join(map(canonical, labels[:3]))}"
        return [f"an integer from {labels[0]} to {labels[-1]}" if is_range else listed]
    article = "an" if shape.kind[0] in "aio" else "a"
    return list(map(canonical, shape.labels)) or [f"{article} {shape.kind}" + " of 0 or more" * shape.unsigned]


def _misfit(path: str, cause: str) -> condgen.Unwritable:
    return condgen.Unwritable(f"the target's {path!r:.80} {cause}. Mend the target, or the schema.")
