"""Pairs the outputs in one file with the references in others: in order, or by a key such as an id."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from condgen.config.data_section import describe_file, guess_format
from condgen.data.examples import Example, as_text, fingerprint
from condgen.data.readers.lines import aligned_lines, plain_lines
from condgen.data.readers.reading import read_examples, read_records
from condgen.errors import CondgenError
from condgen.textfile import extension

_ID = re.compile(r"(.*[_ ])?id", re.IGNORECASE)


def read_outputs(
    outputs: Path,
    references: Sequence[Path],
    *,
    sources: Path | None = None,
    output_field: str | None = None,
    reference_field: str | None = None,
    key: str | None = None,
    options: Mapping[str, Any],
) -> tuple[list[str], list[list[str]], list[Any] | None]:
    """The outputs, the references of each, and the source of each: a line of `sources`, or else its key.

    When records are joined on `key`, a file of lines must follow the order in which the keys first appear.
    """
    encoding = options.get("encoding", "utf-8")
    paths, fields = [outputs, *references], [output_field, *[reference_field] * len(references)]
    if not (key or output_field or reference_field) and all(_is_keyed(path, encoding) for path in paths):
        key = "key"
    first = _first_record(outputs, output_field, options)
    if output_field is None and (guess := _output_field(first)):
        fields = [guess, *(field or (guess if "target" not in first else None) for field in fields[1:])]
    key = key or _shared_id(first, paths, fields, options)
    tables = [_records(path, field, key, options) for path, field in zip(paths, fields, strict=True)]
    keyed = [table for table in tables if table is not None and key]
    keys = list({fingerprint(row.source): row.source for row in keyed[0]}.values()) if keyed else None
    columns: list[list[tuple[str, ...]]]
    if all(table is None for table in tables):
        if key or output_field or reference_field or options.keys() - {"encoding", "format"}:
            raise CondgenError("Options for records are given, but no file's extension tells a format. Pass --format.")
        lines = list(aligned_lines(paths, encoding))
        columns = [[row[:1] for row in lines], [row[1:] for row in lines]]
    else:
        count = len(keys if keys is not None else next(table for table in tables if table is not None))
        columns = [_column(path, table, keys, count, encoding) for path, table in zip(paths, tables, strict=True)]
    return (
        _single(outputs, columns[0]),
        [[text for texts in row for text in texts] for row in zip(*columns[1:], strict=True)],
        [texts[0] for texts in _column(sources, None, None, len(columns[0]), encoding)] if sources else keys,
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
    """Empty for a file of lines, or one whose fields its reader alone knows."""
    if options.keys() - {"encoding"} or (format := guess_format(path)) not in ("json", "jsonl", "csv", "tsv", "sgml"):
        return {}
    record = next(read_records(path, str(format), [field] if field else (), **options), None)
    return record.fields if record else {}


def _output_field(record: Mapping[str, Any]) -> str | None:
    """If it is not `target`: a field called hyp, or the only one beside the ids."""
    texts = [name for name in record if not _ID.fullmatch(name)]
    return "hyp" if "hyp" in record else texts[0] if len(texts) == 1 < len(record) and "target" not in record else None


def _shared_id(
    record: Mapping[str, Any], paths: Sequence[Path], fields: Sequence[str | None], options: Mapping[str, Any]
) -> str | None:
    """A field such as picture_id that tells all outputs apart, and that the references have for each of them."""
    for name in sorted(filter(_ID.fullmatch, record), key=len, reverse=True):
        with suppress(CondgenError):  # a file that lacks the field
            tables = [_records(path, field, name, options) or [] for path, field in zip(paths, fields, strict=True)]
            own, *others = ({fingerprint(row.source) for row in table} for table in tables)
            if len(own) == len(tables[0]) and all(own <= other for other in others):
                return name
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
    path: Path, table: list[Example] | None, keys: list[Any] | None, count: int, encoding: str
) -> list[tuple[str, ...]]:
    """The texts that one file holds for each of `count` inputs."""
    if table is None:
        lines = list(plain_lines(path, encoding))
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
            raise CondgenError(f"{path} has no row for the key {key!r:.80}. Every output needs a reference.")
    if len(groups) > len(keys):
        raise CondgenError(
            f"{path} has {len(groups):,} keys, but there are outputs for {len(keys):,}. They must match."
        )
    return [tuple(groups[fingerprint(key)]) for key in keys]
