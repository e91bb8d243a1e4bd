"""Reads the examples of one split: from line-aligned files, a record file, or rows in memory."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import Any

from condgen.config.schema import Choice, Fields, SplitFiles
from condgen.data.examples import Example, RecordText, as_rows, as_target, as_text
from condgen.data.readers.fields import References, find_key, has, pick, without
from condgen.data.readers.lines import aligned_lines
from condgen.errors import CondgenError, at
from condgen.interfaces.reader import Reader, Record
from condgen.textfile import read_lines

_MIN_TOKENS = 20  # a list of this many single words is a tokenized text, not references


def read_examples(files: SplitFiles, sources: Sequence[str], *, targets: bool = True) -> Iterable[Example]:
    """The split's examples, read again on each pass, so that a corpus need not fit in memory.

    `sources` are the names of the task's sources: [""] for one, and none for a plain language model.
    """
    examples = _LineExamples(files, sources) if files.line_aligned else _RecordExamples(files, sources, targets)
    listed = examples if files.only is None else _FilteredExamples(examples, files.only)
    return listed if files.first is None else _First(listed, files.first)


def read_records(path: Path, format: str, wanted: Sequence[str] = (), **options: Any) -> Iterator[Record]:
    """Yields the records of a file, read by the reader called `format` with its `options`.

    `wanted` names the fields that you will ask for, which helps a reader to find the header or the rows.
    """
    reader, checked = Choice(type=format, **options).load("reader")
    return reader(checked).read(path, wanted)


def join_sources(names: Sequence[str], values: Sequence[Any]) -> Any:
    """The `source` of an example, from a value for each of the task's sources."""
    if not names:
        return None
    return values[0] if list(names) == [""] else dict(zip(names, values, strict=True))


def _source_fields(files: SplitFiles, names: Sequence[str], default: Fields) -> list[Fields]:
    if isinstance(files.source, dict):
        return [files.source[name] for name in names]
    return [name or files.source or default for name in names]


def _as_list(fields: Fields | None) -> list[str]:
    return [fields] if isinstance(fields, str) else fields or []


@dataclass(frozen=True)
class _First:
    examples: Iterable[Example]
    count: int

    def __iter__(self) -> Iterator[Example]:
        return islice(self.examples, self.count)


class _FilteredExamples:
    """The examples whose source is listed in the file that `only` names."""

    def __init__(self, examples: Iterable[Example], path: Path) -> None:
        self.examples, self.path = examples, path

    def __iter__(self) -> Iterator[Example]:
        lines = {line.strip(): number for number, line in enumerate(read_lines(self.path), 1) if line.strip()}
        unmatched = dict(lines)
        for example in self.examples:
            values = example.source.values() if isinstance(example.source, Mapping) else [example.source]
            for name in {str(value).strip() for value in values} & lines.keys():
                unmatched.pop(name, None)
                yield example
                break
        if unmatched:
            name, number = next(iter(unmatched.items()))
            raise CondgenError(
                f"{self.path}:{number}: the data has no row for '{name:.80}' (nor for {len(unmatched) - 1:,} other "
                "lines). List sources as the data spells them."
            )


class _LineExamples:
    def __init__(self, files: SplitFiles, sources: Sequence[str]) -> None:
        self.sources, self.format = sources, files.format
        self.paths = [Path(str(name)) for name in [*_source_fields(files, sources, ""), *_as_list(files.target)]]
        self.encoding = Reader.Options.model_validate(files.model_extra).encoding
        self.folder = files.root or self.paths[0].parent

    def __iter__(self) -> Iterator[Example]:
        count, name = len(self.sources), str(self.paths[0])
        for number, lines in enumerate(aligned_lines(self.paths, self.encoding, count, self.format), 1):
            references = tuple(filter(None, map(str.strip, lines[count:])))
            source = join_sources(self.sources, lines[:count])
            yield Example(source, references, place=f"{name}:{number}", folder=self.folder)


class _RecordExamples:
    def __init__(self, files: SplitFiles, sources: Sequence[str], targets: bool) -> None:
        self.files, self.sources, self.read_targets = files, sources, targets
        defaults: Any = Reader
        if files.path is not None:
            defaults, options = Choice(type=files.format or "", **(files.model_extra or {})).load("reader")
            self.reader: Reader = defaults(options)
        self.keeps_spaces = defaults.keeps_spaces
        self.source_fields = _source_fields(files, sources, defaults.source)
        self.target_fields = _as_list(files.target or defaults.target)

    def __iter__(self) -> Iterator[Example]:
        name = self.files.path or "the data in memory"
        folder = self.files.root or (self.files.path.parent if self.files.path else None)
        unseen = {field for fields in self.source_fields if isinstance(fields, list) for field in fields}
        numbered = [field for field in self._wanted() if field.isdecimal()]
        keys: dict[str, Any] = {}  # a number names a key or a position, and must mean the same field in every row
        record = None
        for record in self._records():
            place = f"{name}:{record.line}"
            for field in numbered:
                if (key := find_key(record.fields, field)) is not None and keys.setdefault(field, key) != key:
                    raise CondgenError(
                        f"{place}: field {field} would be {key!r} here, but is {keys[field]!r} in earlier rows. "
                        "Give every row the same fields in the same order, or give them by name."
                    )
            unseen = {field for field in unseen if not has(record.fields, field)}
            with at(place):
                values = [self._select(record.fields, fields) for fields in self.source_fields]
                targets = [pick(record.fields, field) for field in self.target_fields if self.read_targets]
                references = tuple(text for target in targets for text in self._references(target) if text)
                group = self._group(record.fields)
            yield Example(join_sources(self.sources, values), references, place=place, folder=folder, group=group)
        for field in sorted(unseen) if record else ():  # some rows may lack a field of a list, but not all
            with at(name):
                pick(record.fields if record else {}, field)

    def _group(self, record: Mapping[str, Any]) -> str | None:
        field = self.files.group_by
        return as_text(pick(record, field)) if field and self.read_targets else None

    def _wanted(self) -> list[str]:
        sources = [name for fields in self.source_fields for name in _as_list(fields) if name != "*"]
        return sources + self.target_fields * self.read_targets

    def _records(self) -> Iterator[Record]:
        if self.files.path is not None:
            return self.reader.read(self.files.path, self._wanted())
        if self.files.records is None:
            raise CondgenError("This split was given in memory, and is not saved with the model. Pass the data.")
        rows = as_rows(self.files.records.rows)
        return (Record(self._as_fields(row, number), number) for number, row in enumerate(rows, 1))

    def _as_fields(self, row: Any, number: int) -> Mapping[str, Any]:
        if isinstance(row, Mapping):
            return row
        if not self.read_targets:
            return {"source": row}
        if isinstance(row, str) and not self.sources:
            return {"target": row}
        if isinstance(row, str | os.PathLike) and Path(row).suffix:
            raise CondgenError(f"A split is one file, not a list of them such as {row!s:.60}. Join the files.")
        if isinstance(row, tuple | list) and len(row) == 2:
            several = isinstance(row[0], Mapping) and list(self.sources) != [""]
            return {**(row[0] if several else {"source": row[0]}), "target": row[1]}
        raise CondgenError(f"Row {number} of the data must be a dict or a (source, target) pair, not {row!r:.60}.")

    def _select(self, record: Mapping[str, Any], fields: Fields) -> Any:
        if fields == "*":
            return reduce(without, [str(find_key(record, name) or name) for name in self.target_fields], record)
        if isinstance(fields, str):
            return pick(record, fields)
        return {name: pick(record, name) for name in fields if has(record, name)}

    def _references(self, target: Any) -> list[str]:
        if not isinstance(target, list | tuple) or self.files.lists == "tokens":
            return [self._reference(target)]
        texts = [self._reference(item) for item in target]
        if texts and all(isinstance(text, RecordText) for text in texts):
            if self.files.lists is None and not isinstance(target, References):
                raise CondgenError(
                    'the target is a list of objects. To have it written whole, put it in one, as in {"items": [...]}. '
                    "If any of them would be right, set 'lists: references'."
                )
            return texts
        spaced = sum(len(text.split()) > 1 for text in texts)
        is_unclear = self.files.lists is None and not isinstance(target, References)
        if is_unclear and len(texts) > 1 and spaced < len(texts) / 4:
            if len(texts) >= _MIN_TOKENS:
                return [" ".join(texts)]
            raise CondgenError("the target is a list of words. Set 'lists: tokens' or 'lists: references'.")
        return texts

    def _reference(self, value: Any) -> str:
        """In memory, a text keeps its indentation but not its end, where `readlines` leaves a line break."""
        if isinstance(text := as_target(value, strip=False), RecordText):
            return text
        return text.rstrip() if self.files.path is None else text if self.keeps_spaces else text.strip()
