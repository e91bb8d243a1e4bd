"""Pairs the outputs in one file with the references in others: in order, or by a key such as an id."""

import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from condgen.config.data_section import describe_file, guess_format
from condgen.data.examples import Example, as_text, fingerprint
from condgen.data.readers.fields import has
from condgen.data.readers.lines import aligned_lines, columns_of
from condgen.data.readers.reading import read_examples, read_records
from condgen.errors import CondgenError
from condgen.evaluation.fields import are_records
from condgen.textfile import extension

logger = logging.getLogger("condgen")
_ID = re.compile(r"(?i:(.*[-_ ])?id)|.*[a-z]I[dD]")


def read_outputs(
    outputs: Path,
    references: Sequence[Path],
    *,
    sources: Path | None = None,
    output_field: str | None = None,
    reference_field: str | None = None,
    key: str | None = None,
    options: Mapping[str, Any],
    in_order_of_references: bool = False,
) -> tuple[list[str], list[list[str]], list[Any] | None]:
    """The outputs, the references of each, and the source of each: a line of `sources`, or else its key.

    When records are joined on `key`, a file of lines must follow the order in which the keys first appear: among
    the outputs, unless `in_order_of_references`.
    """
    encoding, format = options.get("encoding", "utf-8"), options.get("format")
    paths, fields = [outputs, *references], [output_field, *[reference_field] * len(references)]
    if not (key or output_field or reference_field) and all(_is_keyed(path, encoding) for path in paths):
        key = "key"
    first = _first_record(outputs, output_field, options)
    if output_field is None and (guess := _output_field(outputs, first)):
        fields[0] = guess
        for index, path in enumerate(references, 1):
            if reference_field is None and not has(_first_record(path, guess, options), "target"):
                fields[index] = guess if guess_format(path) else None
    key = key or _shared_id(first, paths, fields, options)
    tables = [_records(path, field, key, options) for path, field in zip(references, fields[1:], strict=True)]
    wanted = [text for row in tables[0] or () for text in row.references]
    is_whole = not (key or fields[0] or has(first, "target")) and are_records(wanted)  # each line is an output
    tables.insert(0, None if is_whole else _records(outputs, fields[0], key, options))
    leading = [*tables[1:], tables[0]] if in_order_of_references else tables
    keyed = [table for table in leading if table is not None and key]
    keys = list({fingerprint(row.source): row.source for row in keyed[0]}.values()) if keyed else None
    columns: list[list[tuple[str, ...]]]
    if all(table is None for table in tables):
        if key or output_field or reference_field or options.keys() - {"encoding", "format"}:
            raise CondgenError("Options for records are given, but no file's extension tells a format. Pass --format.")
        lines = list(aligned_lines(paths, encoding, format=format))
        columns = [[row[:1] for row in lines], [row[1:] for row in lines]]
    else:
        count = len(keys if keys is not None else next(table for table in tables if table is not None))
        columns = [
            _column(path, table, keys, count, encoding, format) for path, table in zip(paths, tables, strict=True)
        ]
    return (
        _single(outputs, columns[0]),
        [[text for texts in row for text in texts] for row in zip(*columns[1:], strict=True)],
        [texts[0] for texts in _column(sources, None, None, len(columns[0]), encoding, format)] if sources else keys,
    )


def read_outputs_for(path: Path, sources: list[Any], field: str | None, key: str | None, encoding: str) -> list[str]:
    """The output for each of `sources`: the row whose `key` is that source, or else the rows in order."""
    keys = list(map(_key, sources)) if key else None
    table = _records(path, field, key, {"encoding": encoding})
    return _single(path, _column(path, table, keys, len(sources), encoding))


def _single(path: Path, column: list[tuple[str, ...]]) -> list[str]:
    for number, texts in enumerate(column, 1):
        if len(set(texts)) > 1:
            raise CondgenError(f"{path} has {len(set(texts))} different outputs for input {number}. Keep one.")
    return [texts[0] if texts else "" for texts in column]


def _is_keyed(path: Path, encoding: str) -> bool:
    """Whether this is JSON of the form {id: [texts]}, which must be joined on its ids."""
    first = next(read_records(path, "json", encoding=encoding), None) if extension(path) == "json" else None
    return first is not None and list(first.fields) == ["key", "target"]


def _first_record(path: Path, field: str | None, options: Mapping[str, Any]) -> Mapping[str, Any]:
    """The fields of the first record; none for a file of lines."""
    with suppress(CondgenError):  # it is reported once the file is read in earnest
        if files := describe_file(path, options, {}):
            for record in read_records(path, str(files.format), [field] if field else (), **files.model_extra or {}):
                return record.fields
    return {}


def _output_field(path: Path, record: Mapping[str, Any]) -> str | None:
    """The outputs' field, if it is not `target`: `hyp` in a test set of WMT, or the only field beside an id."""
    if guess_format(path) == "sgml":
        return "hyp" if "hyp" in record else None
    ids, texts = ([name for name in record if bool(_ID.fullmatch(name)) == is_id] for is_id in (True, False))
    return texts[0] if ids and len(texts) == 1 and not has(record, "target") else None


def _shared_id(
    record: Mapping[str, Any], paths: Sequence[Path], fields: Sequence[str | None], options: Mapping[str, Any]
) -> str | None:
    """A field such as picture_id that tells all outputs apart, and that the references have in another order.

    Raises if the ids show that rows would be mispaired in their order, and yet cannot join them.
    """
    repeated = None
    for name in sorted((name for name in record if _ID.fullmatch(name) and name not in fields), key=len, reverse=True):
        try:
            tables = [_records(path, field, name, options) for path, field in zip(paths, fields, strict=True)]
        except CondgenError:  # a file lacks the field
            continue
        ids, *others = ([fingerprint(row.source) for row in table] for table in tables if table is not None)
        in_order = all(other == ids for other in others)
        if len(set(ids)) < len(ids):
            repeated = repeated if in_order else name
        elif in_order:
            return None
        else:
            logger.warning(f"The rows are joined on '{name}', and not paired in their order.")
            return name
    if repeated:
        raise CondgenError(
            f"{paths[0]} and its references differ in '{repeated}', and it recurs, so their rows cannot be paired. "
            "Put them in the same order, or pass a field that tells the outputs apart as --key."
        )
    return None


def _records(path: Path, field: str | None, key: str | None, options: Mapping[str, Any]) -> list[Example] | None:
    """The rows of a record file, each with its key as the source; None for a file of lines."""
    files = describe_file(path, options, {"source": key, "target": field})
    if files is None:
        return None
    rows = read_examples(files, [""] if key else [])
    return [Example(_key(row.source), row.references, place=row.place) for row in rows]


def _key(value: Any) -> Any:
    return as_text(value) if isinstance(value, str | int) else value  # an id is 7 in one file and "7" in another


def _column(
    path: Path,
    table: list[Example] | None,
    keys: list[Any] | None,
    count: int,
    encoding: str,
    format: str | None = None,
) -> list[tuple[str, ...]]:
    """The texts that one file holds for each of `count` inputs."""
    if table is None:
        lines = list(columns_of(path, encoding, is_source=True, format=format)[0])
        while len(lines) > count and not lines[-1].strip():
            lines.pop()
        column: list[tuple[str, ...]] = [(line,) for line in lines]
    elif keys is None:
        column = [row.references for row in table]
    else:
        column = _by_key(path, table, keys)
    if len(column) != count:
        remedy = "They must match." if keys else "They must match, or be joined with --key."
        raise CondgenError(f"{path} has {len(column):,} entries, but another file has {count:,}. {remedy}")
    return column


def _by_key(path: Path, table: list[Example], keys: list[Any]) -> list[tuple[str, ...]]:
    groups: dict[int, list[str]] = {}
    for row in table:
        groups.setdefault(fingerprint(row.source), []).extend(row.references)
    for key in keys:
        if fingerprint(key) not in groups:
            raise CondgenError(
                f"{path} has no row for the key {key!r:.80}. Add it, or join on another field with --key."
            )
    if len(groups) > len(keys):
        raise CondgenError(
            f"{path} has {len(groups):,} keys, but there are outputs for {len(keys):,}. They must match."
        )
    return [tuple(groups[fingerprint(key)]) for key in keys]
