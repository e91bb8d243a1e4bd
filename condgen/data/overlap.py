"""Keeps dev and test examples out of training: finds the rows that give one away, in their own task or in another."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Set
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from statistics import median
from typing import Any

import regex

from condgen.config.schema import TaskConfig, TrainingPart
from condgen.data.examples import Example, fingerprint
from condgen.data.splits import Rereadable, Splits
from condgen.errors import CondgenError

logger = logging.getLogger("condgen")
Rows = Iterable[tuple[TrainingPart, Example]]  # a task's training rows, each with its part
_NOT_A_LETTER = regex.compile(r"[^\p{L}\p{M}\p{N}]+")
_EXTENSION = regex.compile(r"\.\w{1,5}$")
_SHORTEST = 12  # letters. Shorter texts, such as labels, recur by chance.
_FREQUENT = 10  # training rows. A text in this many is a stock phrase, not a leak.


class HeldOut:
    """The dev and test examples of all tasks, as hashes of their sources and of their long texts."""

    def __init__(self, tasks: Mapping[str, Splits]) -> None:
        self._tasks = tasks
        self._sources: dict[tuple[str, str], set[int]] = {}  # by task and split
        self._texts: dict[tuple[str, str], set[int]] = {}
        for task, splits in tasks.items():
            for split in splits.data.splits[1:]:
                examples = splits.examples(split)
                self._sources[task, split] = set(map(source_key, examples))
                self._texts[task, split] = set(chain.from_iterable(map(_text_keys, examples)))

    def holds(self, task: str, example: Example) -> bool:
        """Whether an input for a teacher to complete stands in any task's dev or test split."""
        source, texts = source_key(example), _text_keys(example)
        return any(
            (owner == task and source in sources) or texts & self._texts[owner, split]
            for (owner, split), sources in self._sources.items()
        )

    def shared_keys(self, task: str, example: Example) -> set[int]:
        """What a training row has in common with held-out examples. Within its own task, only its source counts."""
        splits, shared = self._tasks[task], set()
        is_auto = splits.data.drop_overlap == "auto"
        if is_auto and not splits.is_pair(example):
            return set()
        source, texts = source_key(example), _text_keys(example) if len(self._tasks) > 1 else set()
        for (owner, split), sources in self._sources.items():
            if source in sources and (owner == task or is_auto):
                shared.add(source)
            if owner != task:
                shared |= texts & self._texts[owner, split]
        return shared

    def recurring(self, task: str, counts: Mapping[str, Counter[int]]) -> set[int]:
        """The keys that give no example away: stock phrases, and the sources of a task that has few distinct ones.

        `counts` has, for each task, the number of its training rows that share each key.
        """
        keys = {key for key, count in counts[task].items() if count >= _FREQUENT}
        for (owner, _), sources in self._sources.items():
            if sources and self._tasks[owner].sources:
                are_few = median(counts[owner][key] for key in sources) >= _FREQUENT
                keys = keys | sources if are_few else keys - sources
        return keys


def without_leaks(tasks: Mapping[str, Splits], rows: Mapping[str, Rows], held_out: HeldOut) -> dict[str, Rows]:
    """Each task's training `rows`, less those that its `drop_overlap` leaves out. All overlap is counted aloud."""
    shared = {task: [held_out.shared_keys(task, example) or None for _, example in rows[task]] for task in tasks}
    counts = {task: Counter(chain.from_iterable(filter(None, keys))) for task, keys in shared.items()}
    kept = {}
    for task, splits in tasks.items():
        mode, prefix = splits.data.drop_overlap, f"Task {task}: " * (len(tasks) > 1)
        harmless = held_out.recurring(task, counts) if mode == "auto" else set()
        overlap = {number: keys for number, keys in enumerate(shared[task]) if keys}
        leaks = {number for number, keys in overlap.items() if mode and keys - harmless}
        found = "training rows that overlap a dev or test split"
        if mode == "auto" and len(leaks) > len(shared[task]) / 2:
            raise CondgenError(
                f"{prefix}{len(leaks):,} of the {len(shared[task]):,} training rows overlap a dev or test split, so "
                "its scores would measure memory. Give other examples, or leave dev and test out to have them cut "
                "from train. To train on them all the same, set data.drop_overlap to false."
            )
        if leaks:
            first = next(example for number, (_, example) in enumerate(rows[task]) if number in leaks)
            logger.warning(f"{prefix}Left out {len(leaks):,} {found}; the first is at {first.place}.")
        if stay := len(overlap) - len(leaks):
            cause = "their texts recur all through the data" if mode else "data.drop_overlap is false"
            logger.warning(f"{prefix}Kept {stay:,} {found}, since {cause}. The scores are in part on what was learnt.")
        kept[task] = _without(rows[task], leaks)
    return kept


def mark_seen(task: TaskConfig, examples: list[Example]) -> list[Example]:
    """Dev or test examples, in the groups "seen" and "unseen" if the model was let train on some of their sources.

    Groups that the data names stay as they are. Without the training data, nothing can be told.
    """
    if task.data.drop_overlap:
        return examples
    keys, seen = list(map(source_key, examples)), set()
    with suppress(CondgenError):
        seen = set(keys).intersection(map(source_key, Splits(task).train()))
    if not seen:
        return examples
    logger.warning(
        f"{sum(key in seen for key in keys):,} of these {len(examples):,} examples also stand in the model's training "
        "data, which inflates a score over them all."
    )
    if any(example.group is not None for example in examples):
        return examples
    groups = ["seen" if key in seen else "unseen" for key in keys]
    return [replace(example, group=group) for example, group in zip(examples, groups, strict=True)]


def _without(rows: Rows, numbers: Set[int]) -> Rows:
    return Rereadable(lambda: (row for number, row in enumerate(rows) if number not in numbers))


def source_key(example: Example) -> int:
    """A long text is known without its case, spaces and punctuation. A language model's example is its target."""
    value = example.references if example.source is None else _with_paths(example.source, example.folder)
    letters = _letters(value) if isinstance(value, str) else ""
    return fingerprint(letters if len(letters) >= _SHORTEST else value)


def _text_keys(example: Example) -> set[int]:
    """The keys of its texts that do not recur by chance, and of any file that it names."""
    source = _with_paths(example.source, example.folder)
    texts = (_letters(text) for text in (source, *example.references) if isinstance(text, str))
    files = [source] if isinstance(source, Path) else []
    return set(map(fingerprint, [*files, *(text for text in texts if len(text) >= _SHORTEST)]))


def _with_paths(source: Any, folder: Path | None) -> Any:
    """The source, with the real path of each file that it names: a name may recur in other folders."""
    if isinstance(source, dict):
        return {name: _with_paths(value, folder) for name, value in source.items()}
    if not (isinstance(source, str | Path) and _EXTENSION.search(name := str(source).strip())):
        return source
    path = Path(folder or "", name)
    return path.resolve() if "\0" not in name and os.access(path, os.F_OK) else source


def _letters(text: str) -> str:
    return _NOT_A_LETTER.sub("", text.casefold())
