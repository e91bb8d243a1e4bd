"""Finds phrases in outputs as whole words, however their tokens happen to spell them.

Text is matched as bytes, with a mark on both sides of every character that is no part of a word, and at
both ends. A phrase stands in it as whole words exactly where the phrase, marked at both ends, is a substring.
"""

from collections import deque
from collections.abc import Iterable, Mapping

import numpy as np
import regex
from numpy.typing import NDArray

from condgen.interfaces.tokens import UNSPACED, Tokenizer

MARK = b"\0"
_APART = regex.compile(rf"[^\w\udc80-\udcff]|{UNSPACED}")  # half a character counts as part of a word

States = NDArray[np.int32]


class Spellings:
    """What each token of a vocabulary adds to the marked text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.tokens = [self.mark(tokenizer.written(token, id)) for id, token in enumerate(tokenizer.tokens)]
        self.tokens[tokenizer.stop] = MARK
        self.order = np.argsort([-len(token) for token in self.tokens], kind="stable")
        longest_first = [self.tokens[id] for id in self.order]
        self.columns = [
            np.array([token[at] for token in longest_first if at < len(token)], np.int32)
            for at in range(len(longest_first[0]))
        ]

    @staticmethod
    def mark(text: str) -> bytes:
        return _APART.sub("\0\\g<0>\0", text).encode(errors="surrogateescape")

    def of_word(self, word: str) -> bytes:
        """For a token that the vocabulary lacks."""
        return self.mark(self.tokenizer.written(word, None))

    def pattern(self, phrase: str) -> bytes:
        tokens = self.tokenizer.locate(phrase)
        text = b"".join(
            self.tokens[t.id] if self.tokenizer.tokens[t.id] == t.spelling else self.of_word(t.spelling) for t in tokens
        )
        text = text.removeprefix(self.mark(" ")).removesuffix(self.mark(" "))
        return MARK + text.removeprefix(MARK).removesuffix(MARK) + MARK


class Matcher:
    """An Aho-Corasick automaton over tokens. Once any pattern has been read, it stays in the state `found`.

    With one pattern, a state is the number of its bytes that were last read.
    """

    def __init__(self, patterns: Iterable[bytes], spellings: Spellings) -> None:
        self.spellings = spellings
        self.table, self.found = _automaton(patterns)
        self.first = int(self.table[0, MARK[0]])
        self._rows: dict[int, States] = {}

    def read(self, state: int, text: bytes) -> int:
        for byte in text:
            state = self.table[state, byte]
        return int(state)

    def following(self, state: int, size: int, unseen: Mapping[str, int]) -> States:
        """The state after each of `size` tokens, among which are the input's `unseen` words."""
        if state not in self._rows:
            states = np.full(len(self.spellings.tokens), state, np.int32)
            for column in self.spellings.columns:
                states[: len(column)] = self.table.take(states[: len(column)] * 256 + column)
            self._rows[state] = np.empty_like(states)
            self._rows[state][self.spellings.order] = states
        row = np.concatenate([self._rows[state], np.full(size - len(self._rows[state]), state, np.int32)])
        for word, id in unseen.items():
            row[id] = self.read(state, self.spellings.of_word(word))
        return row


def _automaton(patterns: Iterable[bytes]) -> tuple[States, int]:
    """The next state for each state and byte, and the state that every whole pattern leads to."""
    children: list[dict[int, int]] = [{}]
    ends = set()
    for pattern in patterns:
        state = 0
        for byte in pattern:
            if byte not in children[state]:
                children[state][byte] = len(children)
                children.append({})
            state = children[state][byte]
        ends.add(state)
    table, found = np.zeros((len(children), 256), np.int32), max(ends)
    waiting = deque([(0, 0)])  # a state, and that of its longest proper suffix
    while waiting:
        state, suffix = waiting.popleft()
        fallback = table[suffix].copy()
        table[state] = fallback
        for byte, child in children[state].items():
            table[state, byte] = found if child in ends or fallback[byte] == found else child
            waiting.append((child, int(fallback[byte])))
    table[found] = found
    return table, found
