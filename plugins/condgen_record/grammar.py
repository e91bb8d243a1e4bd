"""The tokens that spell a schema's structure, and the grammar in which they and the text tokens may follow each other.

A record is spelt as its members, and then STOP. A member is one token that names it and its label; or one that names
it, and then the text of its string or number; or one that opens its object or array, the members of that, and one
that closes it.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import condgen
from condgen_record.schema import UNLIMITED, Member, Shape, canonical, members_of

# A JSON number, character by character: for each state, the state that each pattern leads to.
_NUMBER = {
    "start": {" ": "space", "-": "sign", "0": "zero", "[1-9]": "whole"},
    "space": {"-": "sign", "0": "zero", "[1-9]": "whole"},
    "sign": {"0": "zero", "[1-9]": "whole"},
    "zero": {r"\.": "point", "e": "e"},
    "whole": {"[0-9]": "whole", r"\.": "point", "e": "e"},
    "point": {"[0-9]": "fraction"},
    "fraction": {"[0-9]": "fraction", "e": "e"},
    "e": {"[+-]": "exponent sign", "[0-9]": "exponent"},
    "exponent sign": {"[0-9]": "exponent"},
    "exponent": {"[0-9]": "exponent"},
}
_COMPLETE = "zero", "whole", "fraction", "exponent"
_NEVER, _STOP, _TEXT = range(3)  # the first classes: ids that no output holds, STOP, and text that no number holds
_Moves = tuple[tuple[str, ...], ...]  # from each state of a number, the states that a token passes; none if it may not


@dataclass(frozen=True, eq=False)
class Mark:
    """A token of the structure: it begins a member in one of its shapes, or closes that."""

    member: Member
    shape: Shape
    label: Any = None
    closes: bool = False

    @property
    def spelling(self) -> str:
        path, kind = self.member.path, self.shape.kind
        return f"<{path}={canonical(self.label)}>" if kind == "labels" else f"</{path}>" if self.closes else f"<{path}>"

    @property
    def words(self) -> str:
        """What it stands for, as a reader and a pretrained model know it."""
        name = self.member.path.replace("[]", "").rpartition(".")[2]
        if self.closes:
            return f" end of {name}"
        label = self.label if isinstance(self.label, str) else canonical(self.label)
        return f" {name}: {label}" if self.shape.kind == "labels" else f" {name}:"


def marks_of(root: Shape) -> list[Mark]:
    marks = []
    for member in members_of(root):
        for shape in member.shapes:
            marks += [Mark(member, shape, label) for label in shape.labels] or [Mark(member, shape)]
            marks += [Mark(member, shape, closes=True)] * (shape.kind in ("object", "array"))
    return marks


def compile_grammar(
    root: Shape,
    marks: Sequence[Mark],
    texts: Sequence[str | None],
    stop: int,
    spans: Collection[Member],
    may_be_empty: Collection[Member],
) -> condgen.Grammar:
    """`texts` has what each text token writes, or None for a special one. The ids of `marks` follow those."""
    builder = _Builder(texts, stop, marks, spans, may_be_empty)
    builder.add_scope(root, [(_STOP, 0)])
    return builder.grammar()


class _Builder:
    def __init__(
        self,
        texts: Sequence[str | None],
        stop: int,
        marks: Sequence[Mark],
        spans: Collection[Member],
        may_be_empty: Collection[Member],
    ) -> None:
        self.span_members, self.may_be_empty = spans, may_be_empty
        self.numeric: dict[_Moves, int] = {}  # text tokens share a class if they do the same to a number
        self.classes = [self._class_of_text(text) for text in texts]
        self.classes[stop] = _STOP
        self.text_classes = [_TEXT, *self.numeric.values()]
        self.raises, self.closing = [(0, 0)] * (_TEXT + 1 + len(self.numeric)), [_STOP]
        self.marks: dict[Shape, list[tuple[int, Mark]]] = {}
        for id, mark in enumerate(marks, len(texts)):
            self.marks.setdefault(mark.shape, []).append((id, mark))
        self.classes += [_NEVER] * len(marks)
        self.moves: list[dict[int, int]] = []  # for each state: the state after each class
        self.state_scopes: list[Shape] = []
        self.span_states: list[int] = []
        self.counters: list[tuple[Shape | None, int, int]] = [(None, 0, UNLIMITED)]  # a scope, least and most

    def add_scope(self, scope: Shape, exits: list[tuple[int, int]]) -> int:
        """Adds the states of an object or an array, and returns the one between its members.

        `exits` holds the class that closes it, with the state that this leads to.
        """
        between = self._state(scope)
        moves, complete = dict(exits), [between]  # the states in which a member has ended, or may end
        for member in scope.members:
            counter = self._counter(scope, member.least, member.most)
            for shape in member.shapes:
                (first, _), *others = self.marks[shape]
                if shape.kind == "labels":
                    shared = self._class(first, counter)
                    for id, _ in self.marks[shape]:
                        self.classes[id] = (
                            self._class(id, counter, self._counter(scope, 0, 1)) if member.unique else shared
                        )
                        moves[self.classes[id]] = between
                elif others:
                    self.closing.append(self._class(others[0][0]))
                    moves[self._class(first, counter)] = self.add_scope(shape, [(self.closing[-1], between)])
                else:
                    start, ends = self._string(scope, member) if shape.kind == "string" else self._number(scope, shape)
                    moves[self._class(first, counter)] = start
                    complete += ends
        for state in complete:
            self.moves[state] |= moves
        return between

    def _string(self, scope: Shape, member: Member) -> tuple[int, list[int]]:
        """The first state of a string, and those in which it may end."""
        empty, begun = self._state(scope), self._state(scope)
        for state in (empty, begun):
            self.moves[state] = dict.fromkeys(self.text_classes, begun)
        if member not in self.span_members:
            return empty, [empty, begun]
        self.span_states += [empty, begun]
        return empty, [empty, begun] if member in self.may_be_empty else [begun]

    def _number(self, scope: Shape, shape: Shape) -> tuple[int, list[int]]:
        """The first state of a number, and those in which it may end."""
        names = list(_NUMBER)[:5] if shape.kind == "integer" else list(_NUMBER)
        states = {name: self._state(scope) for name in names if not (shape.unsigned and name == "sign")}
        for moves, text_class in self.numeric.items():
            for name, passed in zip(_NUMBER, moves, strict=True):
                if passed and {name, *passed} <= states.keys():
                    self.moves[states[name]][text_class] = states[passed[-1]]
        return states["start"], [states[name] for name in _COMPLETE if name in states]

    def _class_of_text(self, text: str | None) -> int:
        if text is None:
            return _NEVER
        if not re.fullmatch(r"[ 0-9e.+-]+", text):
            return _TEXT
        moves = tuple(_read_number(text, state) for state in _NUMBER)
        return self.numeric.setdefault(moves, _TEXT + 1 + len(self.numeric)) if any(moves) else _TEXT

    def _class(self, id: int, first: int = 0, second: int = 0) -> int:
        """A new class for the token, which raises these counters."""
        self.raises.append((first, second))
        self.classes[id] = len(self.raises) - 1
        return self.classes[id]

    def _state(self, scope: Shape) -> int:
        self.moves.append({})
        self.state_scopes.append(scope)
        return len(self.moves) - 1

    def _counter(self, scope: Shape, least: int, most: int) -> int:
        self.counters.append((scope, least, most))
        return len(self.counters) - 1

    def grammar(self) -> condgen.Grammar:
        transitions, classes = np.full((len(self.moves), len(self.raises)), -1), np.arange(len(self.raises))
        for state, moves in enumerate(self.moves):
            transitions[state, list(moves)] = list(moves.values())
        owners, least, most = zip(*self.counters, strict=True)
        return condgen.Grammar(
            classes=np.array(self.classes),
            transitions=transitions,
            raises=np.array(self.raises),
            closes=np.isin(classes, self.closing),
            is_text=np.isin(classes, self.text_classes),
            scopes=np.array([[owner is scope for owner in owners] for scope in self.state_scopes]),
            spans=np.isin(np.arange(len(self.moves)), self.span_states),
            least=np.array(least),
            most=np.array(most),
        )


def _read_number(text: str, state: str) -> tuple[str, ...]:
    """The distinct states of a number that `text` passes from `state`, with the last one last; none if it may not."""
    passed: list[str] = []
    for character in text:
        following = [after for pattern, after in _NUMBER[state].items() if re.fullmatch(pattern, character)]
        if not following:
            return ()
        state = following[0]
        passed += [state] * (passed[-1:] != [state])
    return tuple(passed)
