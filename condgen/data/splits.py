"""A task's train, dev and test examples: as given, or cut from the training data without leaks."""

from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from condgen.config.schema import IN_MEMORY, SPLITS, Cut, SplitFiles, TaskConfig, TrainingPart
from condgen.data.examples import Example, bare_references, fingerprint, group_by_source, is_blank
from condgen.data.readers.reading import read_examples
from condgen.errors import CondgenError, suggest

T = TypeVar("T")
MAX_HELD_OUT = 500
NO_EXAMPLES = "has no examples: it is empty, or holds only a header. Add some."


@dataclass(frozen=True)
class Rereadable(Generic[T]):
    """Rows that are read afresh on each pass."""

    read: Callable[[], Iterable[T]]

    def __iter__(self) -> Iterator[T]:
        return iter(self.read())


class Splits:
    def __init__(self, task: TaskConfig, *, keep_spaces: bool = True) -> None:
        """Without `keep_spaces`, targets lose the white space around them, as a model that never saw any needs."""
        self.task, self.data, self._keep_spaces = task, task.data, keep_spaces
        self.sources = list(task.encoders)
        self._given = [(part, self._read(part)) for part in self.data.parts if not part.teacher]
        self.progress: Callable[[str], None] = lambda _: None

    @property
    def cut_digest(self) -> str:
        """Changes when the held-out rows of the training data do, whatever their order."""
        rows = [row for name in self.data.splits[1:] if self.is_cut(name) for row in self._rows(name)]
        return format(sum(fingerprint([row.source, bare_references(row)]) for row in rows) % 2**64, "x")

    def require_pairs(self) -> None:
        """Raises if the training data has none, before a later step can blame something else."""
        if len(self._given) == len(self.data.parts) and not any(self.is_pair(row) for _, row in _rows_of(self._given)):
            raise CondgenError(f"There is nothing to train on. {why_no_pairs(*self._given[0], 'training')}")

    def is_cut(self, name: str) -> bool:
        """Whether the split depends on how the training data is cut."""
        return bool(self.data.split or not self.data.dev) if name == "train" else not getattr(self.data, name, True)

    def train(self) -> Iterable[Example]:
        """The training rows."""
        return Rereadable(lambda: (example for _, example in self.train_with_parts()))

    def train_with_parts(self) -> Iterator[tuple[TrainingPart, Example]]:
        """Each training row with its part. Splits are cut only from the parts that no model wrote."""
        rows = self._given_rows()
        return compress(rows, self._assignment == 0) if self.is_cut("train") else rows

    def examples(self, name: str) -> list[Example]:
        """A split as it is scored: in a record file, rows with the same source form one example."""
        if name not in self.data.splits:
            raise CondgenError(
                f"The data has no split '{name}'. {suggest(name, self.data.splits)} Pass one as --split."
            )
        given = getattr(self.data, name) if name != "train" else None
        if given:
            return for_scoring(self._read(given), given, self.sources)
        rows = self.train() if name == "train" else self._rows(name)
        return for_scoring(rows, self.data.parts[0], self.sources)

    def is_pair(self, example: Example) -> bool:
        """Whether an example has both sides, so that it can be trained on."""
        return bool(example.references) and not self.lacks_source(example)

    def lacks_source(self, example: Example) -> bool:
        return bool(self.sources) and is_blank(example.source)

    def _read(self, files: SplitFiles) -> Iterable[Example]:
        rows = read_examples(files, self.sources)
        if self._keep_spaces:
            return rows
        return Rereadable(lambda: (replace(row, references=bare_references(row)) for row in rows))

    def _given_rows(self) -> Iterator[tuple[TrainingPart, Example]]:
        for number, row in enumerate(_rows_of(self._given), 1):
            if number % 1000 == 0:
                self.progress(f"reading row {number:,} of the training data")
            yield row

    def _rows(self, name: str) -> Iterable[Example]:
        return (example for _, example in compress(self._given_rows(), self._assignment == SPLITS.index(name)))

    @cached_property
    def _assignment(self) -> NDArray[np.int8]:
        """For each row of the training data, the index of its split."""
        cut, count = self.data.split or Cut(share_targets=True), 0
        rows, sources, links = array("i"), array("Q"), array("Q")
        for count, (_, example) in enumerate(self._given_rows(), 1):
            for reference in example.references if self.is_pair(example) else ():
                rows.append(count - 1)
                sources.append(fingerprint(example.source if self.sources else reference))
                if example.group is not None:
                    links.append(fingerprint(example.group))
                else:
                    links.append(sources[-1] if cut.share_targets else fingerprint(reference))
        assignment, is_grouped = np.zeros(count, np.int8), any(part.group_by for part, _ in self._given)
        if rows:
            found = _cut(np.asarray(sources), np.asarray(links), cut, not self.data.dev, is_grouped)
            assignment[np.asarray(rows)] = found
        return assignment


def why_no_pairs(files: SplitFiles | None, rows: Iterable[Example], split: str) -> str:
    """A message with the cause, for rows among which none has both sides."""
    count, has_target = 0, False
    for row in rows:
        count, has_target = count + 1, has_target or bool(row.references)
    side = "source" if has_target else "target"
    name, where = f"The {split} data", ""
    if files and files.format != IN_MEMORY:
        name = str(files.path or getattr(files, side))
        where = f" in the field '{getattr(files, side) or side}'" if files.path else ""
    if not count:
        return f"{name} {NO_EXAMPLES}"
    return f"{name}: every {side} is empty{where}, in all {count:,} rows. Fill them in, or name another."


def _rows_of(parts: Iterable[tuple[TrainingPart, Iterable[Example]]]) -> Iterator[tuple[TrainingPart, Example]]:
    return ((part, example) for part, examples in parts for example in examples)


def for_scoring(examples: Iterable[Example], files: SplitFiles, sources: list[str]) -> list[Example]:
    return group_by_source(examples) if sources and not files.line_aligned else list(examples)


def _cut(
    sources: NDArray[np.uint64], links: NDArray[np.uint64], cut: Cut, needs_dev: bool, is_grouped: bool
) -> NDArray[np.int8]:
    """Assigns whole groups of linked pairs to test, then dev, in an order that the rows' order cannot change.

    Pairs are linked by their source, and by their entry in `links`: a hash of their target or of their group.
    """
    source_ids = _ranks(sources)
    groups = _link(np.arange(source_ids.max() + 1, dtype=np.int32), source_ids, _ranks(links))  # for each source
    total = len(groups)
    sizes = np.bincount(groups, minlength=total)
    candidates = np.random.default_rng(cut.seed).permutation(np.flatnonzero(sizes))
    wanted = {name: _count(getattr(cut, name), total) for name in ("test", "dev")}
    if needs_dev and not wanted["dev"]:
        wanted["dev"] = min(max(total // 10, 1), MAX_HELD_OUT)
    if sum(wanted.values()) >= total:
        raise CondgenError(
            f"The training data has {total:,} distinct sources, too few to hold out {sum(wanted.values()):,}. "
            "Add data, ask for fewer under 'split', or give a dev split."
        )
    split_of = np.zeros(total, np.int8)
    for name, missing in wanted.items():
        for group in candidates:
            if not missing:
                break
            if not split_of[group] and sizes[group] <= missing:
                split_of[group] = SPLITS.index(name)
                missing -= int(sizes[group])
        if missing > wanted[name] // 2 and is_grouped:
            raise CondgenError(
                f"{name} cannot be cut with {wanted[name]:,} sources, because the groups of 'group_by' are too "
                "large, or share sources. Ask for more under 'split', or group by another field."
            )
        if missing > wanted[name] // 2:
            raise CondgenError(
                f"{name} cannot be cut so that no target crosses splits, because many sources share their "
                "targets. Set 'share_targets: true' under 'split'."
            )
    return split_of[groups[source_ids]]


def _count(size: float, total: int) -> int:
    return max(1, round(size * total)) if 0 < size < 1 else int(size)


def _ranks(hashes: NDArray[np.uint64]) -> NDArray[np.int32]:
    return np.unique(hashes, return_inverse=True)[1].astype(np.int32)


def _link(groups: NDArray[np.int32], sources: NDArray[np.int32], targets: NDArray[np.int32]) -> NDArray[np.int32]:
    """Connected components: sources that share a target, however indirectly, get the same group."""
    while True:
        lowest = np.full(targets.max() + 1, len(groups), np.int32)
        np.minimum.at(lowest, targets, groups[sources])
        linked = groups.copy()
        np.minimum.at(linked, groups[sources], lowest[targets])
        while not np.array_equal(jumped := linked[linked], linked):
            linked = jumped
        if np.array_equal(linked, groups):
            return groups
        groups = linked
