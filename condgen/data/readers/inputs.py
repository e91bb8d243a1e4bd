"""Reads files that are given to a trained model, in the way that its training data was read."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from condgen.config.data_section import describe_file, guess_format
from condgen.config.schema import SplitFiles, TaskConfig
from condgen.data.examples import Example
from condgen.data.readers.lines import open_side, side_reader
from condgen.data.readers.reading import read_examples
from condgen.data.readers.snapshot import first_record_file
from condgen.errors import CondgenError

logger = logging.getLogger("condgen")
_LINE_OPTIONS = {"encoding", "format", "root"}


def read_inputs(
    task: TaskConfig, path: Path | None, targets: bool | Sequence[Path], options: Mapping[str, Any]
) -> Iterable[Example]:
    """The rows of `path`. Their references come from the line files `targets`; or, if it is True, from `path`."""
    sources = list(task.encoders)
    if path is None and sources:
        raise CondgenError("This model has an encoder, so it needs sources (--source).")
    files = describe_inputs(task, path, options) if path else None
    if files and isinstance(targets, bool):
        return read_examples(files, sources, targets=targets)
    target_files = [] if isinstance(targets, bool) else targets
    if files and not _can_be_line_aligned(files, options):
        rows = list(read_examples(files, sources, targets=False))
        return _with_references(rows, target_files, options.get("encoding", "utf-8"))

    if options.keys() - _LINE_OPTIONS:
        raise CondgenError(f"{path} is read as lines, since its extension tells no format. For records, pass --format.")
    if path and targets is False:  # even a blank line at the end gets an output
        records = open_side(path, options.get("encoding", "utf-8"), options.get("format")).read(path, ["source"])
        folder = Path(options.get("root", path.parent))
        return (Example(record.fields["source"], place=f"{path}:{record.line}", folder=folder) for record in records)
    if targets is True and sources:
        raise CondgenError(f"{path} is read as lines, which hold no targets. Name its --format, or give --target.")
    return (
        _read_aligned(None, [path], options) if path and targets is True else _read_aligned(path, target_files, options)
    )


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
    same_file = next((files for files in task.data.split_files if files.path == path.absolute()), None)
    trained = same_file or first_record_file(task.data)
    fields = trained.model_dump(include={"source", "target", "lists"}) if trained else {}
    if trained and side_reader(format := guess_format(path)) and format != trained.format:  # it has its own fields
        fields = {}
    if len(task.encoders) > 1 and isinstance(options.get("source"), list):
        if len(options["source"]) != len(task.encoders):
            raise CondgenError(f"Name a source field for each of: {', '.join(task.encoders)}.")
        options = {**options, "source": dict(zip(task.encoders, options["source"], strict=True))}
    return describe_file(path, options, fields, trained)


def _can_be_line_aligned(files: SplitFiles, options: Mapping[str, Any]) -> bool:
    """Whether a record file can be read beside its references as a line-aligned one, and so be joined on its ids."""
    is_as_named = files.path and files.format == guess_format(files.path) and options.keys() <= _LINE_OPTIONS
    return bool(is_as_named and files.source in (None, "source") and side_reader(files.format))


def _read_aligned(source: Path | None, targets: Sequence[Path], options: Mapping[str, Any]) -> Iterable[Example]:
    values = {**options, "root": Path(options["root"])} if "root" in options else options
    files = SplitFiles.model_construct(source=source and str(source), target=list(map(str, targets)), **values)
    return read_examples(files, [""] if source else []) if source or targets else []


def _with_references(rows: list[Example], paths: Sequence[Path], encoding: str) -> list[Example]:
    lines = list(_read_aligned(None, paths, {"encoding": encoding}))
    if len(lines) != len(rows):
        raise CondgenError(
            f"There are {len(rows):,} sources, but {paths[0]} has {len(lines):,} lines. They must match."
        )
    return [replace(row, references=line.references) for row, line in zip(rows, lines, strict=True)]
