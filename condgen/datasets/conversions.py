"""Turns the published files of SNIPS and ViGGO into rows whose targets are records."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from typing import Any

Row = dict[str, Any]
_ATTRIBUTE = re.compile(r"(\w+)\[([^\]]*)\]")
_LISTS = "genres", "platforms", "player_perspective"


def snips(sentences: str, tags: str, intents: str, *held_out: str) -> Iterator[Row]:
    """From line-aligned words, BIO tags and intents. A slot that is repeated keeps its first value.

    Given the `held_out` sentences, this is the training split: it leaves out those, and the rows that repeat a slot.
    """
    taken = {" ".join(line.split()) for file in held_out for line in file.splitlines()}
    for sentence, line, intent in zip(sentences.splitlines(), tags.splitlines(), intents.splitlines(), strict=True):
        spans: list[tuple[str, list[str]]] = []
        for word, tag in zip(sentence.split(), line.split(), strict=True):
            if tag.startswith("B-"):
                spans.append((tag[2:], [word]))
            elif tag != "O":
                spans[-1][1].append(word)
        text, command = " ".join(sentence.split()), {"intent": intent.strip()}
        for slot, words in spans:
            command.setdefault(slot, " ".join(words))
        if not held_out or (text not in taken and len(command) > len(spans)):
            yield {"text": text, "command": command}


def viggo(table: str) -> Iterator[Row]:
    """From a CSV file of sentences, each with a meaning such as "confirm(name[Anthem], platforms[Xbox, PC])"."""
    for row in csv.DictReader(io.StringIO(table)):
        act, attributes = row["mr"].split("(", 1)
        values = {name: _typed(name, value) for name, value in _ATTRIBUTE.findall(attributes)}
        yield {"text": row["ref"], "meaning": {"act": act, **values}}


def _typed(name: str, value: str) -> Any:
    if not value:  # the sentence asks for it
        return None
    if name in _LISTS:
        return sorted(value.split(", "))
    return int(value) if name == "release_year" else {"yes": True, "no": False}.get(value, value)


CONVERSIONS: dict[str, Callable[..., Iterator[Row]]] = {"snips": snips, "viggo": viggo}
