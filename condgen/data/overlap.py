"""Finds training pairs that give away a dev or test example, of their own task or of another."""

import logging
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import regex

from condgen.data.examples import Example, fingerprint
from condgen.data.splits import Splits

logger = logging.getLogger("condgen")
_NOT_A_LETTER = regex.compile(r"[^\p{L}\p{M}\p{N}]+")
_EXTENSION = regex.compile(r"\.\w{1,5}$")
_SHORTEST = 12  # letters. Shorter texts, such as labels, recur by chance.


class HeldOut:
    """The dev and test examples of all tasks, known by their texts without case, spaces and punctuation."""

    def __init__(self, tasks: Mapping[str, Splits]) -> None:
        self._sources: dict[str, set[int]] = {task: set() for task in tasks}
        self._texts: dict[int, set[tuple[str, str]]] = {}  # the tasks and splits that hold each
        for task, splits in tasks.items():
            for split in splits.data.splits[1:]:
                for example in splits.examples(split):
                    self._sources[task].add(_key(example))
                    for key in _long_texts(example):
                        self._texts.setdefault(key, set()).add((task, split))

    def holds(self, task: str, example: Example) -> bool:
        """Whether an input for a teacher to complete stands in any task's dev or test split."""
        return self.has_source(task, example) or any(key in self._texts for key in _long_texts(example))

    def has_source(self, task: str, example: Example) -> bool:
        return _key(example) in self._sources[task]

    def of_other_tasks(self, task: str, example: Example) -> set[tuple[str, str]]:
        """The other tasks' splits that share a text with an example. Within a task, targets may well recur."""
        return {place for key in _long_texts(example) for place in self._texts.get(key, ()) if place[0] != task}


def check_overlap(tasks: Mapping[str, Splits], held_out: HeldOut) -> None:
    """Warns of each task's training pairs that give an example away; under `drop_overlap`, also excludes them."""

    def overlaps(task: str, example: Example) -> bool:
        return held_out.has_source(task, example) or bool(held_out.of_other_tasks(task, example))

    for task, splits in tasks.items():
        if splits.data.drop_overlap:
            if count := sum(overlaps(task, example) for example in splits.train()):
                logger.warning(f"Task {task}: left out {count:,} training rows that overlap a dev or test split.")
            splits.excludes = partial(overlaps, task)
        elif len(tasks) > 1:
            counts = Counter(place for example in splits.train() for place in held_out.of_other_tasks(task, example))
            for (other, split), count in sorted(counts.items()):
                logger.warning(
                    f"{count:,} training rows of the task '{task}' share a text with the {split} split of '{other}', "
                    f"which flatters its score. To leave them out, set tasks.{task}.data.drop_overlap."
                )


def _long_texts(example: Example) -> Iterator[int]:
    """The keys of its texts that do not recur by chance, and of any file that it names."""
    source = _file(example) or example.source
    if isinstance(source, Path):
        yield fingerprint(source)
    texts = (_letters(text) for text in (source, *example.references) if isinstance(text, str))
    yield from (fingerprint(text) for text in texts if len(text) >= _SHORTEST)


def _key(example: Example) -> int:
    """That of its input."""
    value = _file(example) or (example.references if example.source is None else example.source)
    letters = _letters(value) if isinstance(value, str) else ""
    return fingerprint(letters if len(letters) >= _SHORTEST else value)


def _file(example: Example) -> Path | None:
    """The file that its source names, if any. It may go by several names, and a name may recur in other folders."""
    if not (isinstance(example.source, str | Path) and _EXTENSION.search(name := str(example.source).strip())):
        return None
    path = Path(example.folder or "", name)
    return path.resolve() if "\0" not in name and os.access(path, os.F_OK) else None


def _letters(text: str) -> str:
    return _NOT_A_LETTER.sub("", text.casefold())
