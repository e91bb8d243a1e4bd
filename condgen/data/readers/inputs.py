"""Reads files that are given to a trained model, in the way that its training data was read."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from condgen.config.data_section import describe_file, guess_format
from condgen.config.schema import SplitFiles, TaskConfig
from condgen.data.examples import Example
from condgen.data.readers.lines import aligned_lines, plain_lines
from condgen.data.readers.reading import read_examples
from condgen.errors import CondgenError

logger = logging.getLogger("condgen")


def read_inputs(
    task: TaskConfig, path: Path | None, targets: bool | Sequence[Path], options: Mapping[str, Any]
) -> Iterable[Example]:
    """The rows of `path`. Their references come from the line files `targets`; or, if it is True, from `path`."""
    sources, encoding = list(task.encoders), options.get("encoding", "utf-8")
    if path is None and sources:
        raise CondgenError("This model has an encoder, so it needs sources (--source).")
    files = None if path is None else describe_inputs(task, path, options)
    format = "lines" if options.get("format") == "lines" else None
    has_ids = files and not isinstance(targets, bool) and files.format == guess_format(files.path or "") == "sgml"
    if has_ids and files and files.source in (None, "source") and options.keys() <= {"encoding", "format", "root"}:
        files = None  # it is read beside its references, to be joined with them
    if files is not None:
        rows = read_examples(files, sources, targets=targets is True)
        return rows if isinstance(targets, bool) else _with_references(list(rows), targets, encoding)
    if options.keys() - {"encoding", "format", "root"}:
        raise CondgenError(f"{path} is read as lines, since its extension tells no format. For records, pass --format.")
    folder = Path(options["root"]) if "root" in options else path.parent if path else None
    if path is not None and targets is False:
        lines = enumerate(plain_lines(path, encoding, format), 1)
        return (Example(line, place=f"{path}:{number}", folder=folder) for number, line in lines)
    if targets is True and sources:
        raise CondgenError(f"{path} is read as lines, which hold no targets. Name its --format, or give --target.")
    paths = [*filter(None, [path]), *([] if isinstance(targets, bool) else targets)]
    rows = _aligned(paths, path is not None and targets is not True, encoding, format)
    return (replace(row, folder=folder) for row in rows)


def read_files(path: Path, extensions: Sequence[str]) -> list[Example] | None:
    """The examples for an input file, such as a picture, or for a folder of them, sorted. None for any other file."""
    if not path.is_dir():
        return [Example(str(path), place=str(path))] if path.suffix.lower() in extensions else None
    files = sorted(file for file in path.iterdir() if file.name[0] != ".")
    names = [file.name for file in files if file.suffix.lower() in extensions]
    if not names:
        raise CondgenError(f"{path} holds no file that ends in {', '.join(extensions)}. Name the folder that does.")
    if others := [file.name for file in files if file.suffix.lower() not in extensions]:
        logger.warning(f"{path}: {len(others):,} files or folders of other kinds are left out, such as {others[0]}.")
    return [Example(name, place=str(path), folder=path) for name in names]


def describe_inputs(task: TaskConfig, path: Path, options: Mapping[str, Any]) -> SplitFiles | None:
    splits = [files for files in task.data.split_files if not files.line_aligned]
    trained = next((files for files in splits if files.path == path.absolute()), splits[0] if splits else None)
    fields = trained.model_dump(include={"source", "target", "lists"}) if trained else {}
    if guess_format(path) == "sgml" and trained and trained.format != "sgml":  # it has its own fields
        fields = {}
    if len(task.encoders) > 1 and isinstance(options.get("source"), list):
        if len(options["source"]) != len(task.encoders):
            raise CondgenError(f"Name a source field for each of: {', '.join(task.encoders)}.")
        options = {**options, "source": dict(zip(task.encoders, options["source"], strict=True))}
    return describe_file(path, options, fields, trained)


def _aligned(paths: Sequence[Path], has_source: bool, encoding: str, format: str | None = None) -> Iterator[Example]:
    for number, lines in enumerate(aligned_lines(paths, encoding, has_source, format), 1):
        references = tuple(filter(None, map(str.strip, lines[has_source:])))
        yield Example(lines[0] if has_source else None, references, place=f"{paths[0]}:{number}")


def _with_references(rows: list[Example], paths: Sequence[Path], encoding: str) -> list[Example]:
    lines = list(_aligned(paths, False, encoding))
    if len(lines) != len(rows):
        raise CondgenError(
            f"There are {len(rows):,} sources, but {paths[0]} has {len(lines):,} lines. They must match."
        )
    return [replace(row, references=line.references) for row, line in zip(rows, lines, strict=True)]
