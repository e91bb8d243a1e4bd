"""Resolves a task's `data` section: shared keys are handed to each split, and paths made absolute."""

import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from condgen.config.address import Address, is_address, read_prompt_file, server_digest
from condgen.config.document import Document
from condgen.config.schema import (
    IN_MEMORY,
    SPLITS,
    DataConfig,
    LlmTeacher,
    Rows,
    SplitFiles,
    Teacher,
    TrainingPart,
    TrainingParts,
)
from condgen.config.search import SearchOptions
from condgen.errors import CondgenError, at
from condgen.interfaces.reader import Reader, normalize_name
from condgen.options import KeyPath, OptionsT, validate
from condgen.registry import registry
from condgen.textfile import extension, read_lines, read_text

CHAT = "chat"
_SAMPLE = 50  # lines that a guess looks at
_MAX_SCHEMA = 1_000_000  # bytes
_DATA_KEYS = [key for key in DataConfig.model_fields if key not in SPLITS]


def resolve_data(document: Document, raw: object, path: KeyPath) -> DataConfig:
    if not isinstance(raw, Mapping):
        raise CondgenError(
            f"{document.describe(path)} must name the training data, as in "
            "{train: {source: train.de, target: train.en}}."
        )
    raw = _with_own_splits(document, raw, path)
    shared = {key: value for key, value in raw.items() if key not in DataConfig.model_fields}
    values = {key: raw[key] for key in _DATA_KEYS if key in raw}
    for name in SPLITS:
        section = _long_form(raw.get(name))
        if name == "train" and section.keys() & {"targets_from", "sources_from"} and "parts" not in section:
            values[name] = TrainingParts(parts=[_resolve_split(document, shared, section, path, (name,), TrainingPart)])
        elif name == "train" and "parts" in section:
            values[name] = _resolve_parts(document, shared, section, path)
        elif raw.get(name) is not None or name == "train":
            values[name] = _resolve_split(document, shared, section, path, (name,))
    data = validate(DataConfig, values, describe=lambda inner: document.describe(path + inner))
    if data.dev is None and all(part.teacher for part in data.parts):
        raise CondgenError(f"{document.describe(path)} has only pairs that a model writes. Give real ones as 'dev'.")
    for name in ("dev", "test"):
        if data.split and getattr(data.split, name) and getattr(data, name):
            raise CondgenError(f"{document.describe((*path, 'split', name))}: {name} is also given. Keep one.")
    return data


def describe_file(
    path: Path, options: Mapping[str, Any], defaults: Mapping[str, Any], trained: SplitFiles | None = None
) -> SplitFiles | None:
    """How to read a record file that no configuration names, or None if it is a file of lines.

    It inherits the reader and its options from the `trained` split if the format is the same, and the root if the
    folder is the same. `options` override both.
    """
    format = options.get("format") or guess_format(path)
    if "format" not in options and _is_chat_log(path, {**defaults, **options}):
        format = CHAT
    if format == CHAT and trained is not None and trained.format != CHAT:
        defaults = {}
    inherited: dict[str, Any] = {}
    if trained is not None and trained.path is not None:
        same_file = trained.path.resolve() == path.resolve()
        is_alike = format and format == guess_format(trained.path) and trained.format != CHAT
        if "format" not in options and (same_file or is_alike):
            format = trained.format
        if format == trained.format:
            split_keys = registry.find("reader", str(format)).load().split_options.get("train", {})
            not_inherited = {*split_keys, *([] if same_file else ["encoding", "sheet", "responses"])}
            inherited = {key: value for key, value in (trained.model_extra or {}).items() if key not in not_inherited}
        if same_file:
            inherited["group_by"] = trained.group_by
        if trained.path.resolve().parent == path.resolve().parent:
            inherited["root"] = trained.root
    if format is None or (format == "lines" and not registry.replacement("reader", format)):
        return None
    values = {**inherited, **defaults, **options, "path": path, "format": format}
    return _resolve_split(Document({}), values, {}, (), ())


def guess_format(path: str | os.PathLike[str], *, by_content: bool = False, encoding: str = "utf-8") -> str | None:
    """The reader that a file's extension names, or else one that recognizes the file. None for plain lines.

    `by_content` is for a draft that the user will see. A reader whose own default fields the file has then comes
    first, and tsv last, if every line has a tab.
    """
    path = Path(path)
    for name, reader in registry.loadable("reader") if by_content else ():
        with suppress(CondgenError):
            if reader.target != Reader.target and _has_default_fields(path, reader, encoding):
                return name
    if by_content and _is_chat_log(path, {}):
        return CHAT
    if (name := extension(path)) in registry.names("reader"):
        return name
    for name, reader in registry.loadable("reader"):
        with suppress(CondgenError):  # the file's own fault is reported once it is read
            if reader.recognizes(path):
                return name
    lines = islice(read_lines(path, encoding), _SAMPLE) if by_content else ()
    return "tsv" if {"\t" in line for line in lines if line.strip()} == {True} else None


def _is_chat_log(path: Path, keys: Mapping[str, Any]) -> bool:
    """Whether a JSON file is one, and does not have the `source` or the `target` that `keys` name."""
    format, named = guess_format(path), keys.get("source") or keys.get("target")
    with suppress(CondgenError):  # the file's own fault is reported once it is read
        if format in ("json", "jsonl") and registry.find("reader", CHAT).load().recognizes(path):
            if not isinstance(named, str):
                return named is None
            reader = registry.find("reader", format).load()
            fields = next(reader(reader.Options()).read(path, [])).fields
            return named != "*" and normalize_name(named.partition(".")[0]) not in map(normalize_name, fields)
    return False


def _has_default_fields(path: Path, reader: type[Reader], encoding: str) -> bool:
    wanted = [*([reader.source] if isinstance(reader.source, str) else reader.source), reader.target]
    first = next(iter(reader(validate(reader.Options, {"encoding": encoding})).read(path, wanted)), None)
    found = set(map(normalize_name, first.fields if first else ()))
    return all({normalize_name(name), normalize_name(name.partition(".")[0])} & found for name in wanted)


def _with_own_splits(document: Document, raw: Mapping[str, Any], path: KeyPath) -> Mapping[str, Any]:
    """If the training file holds its own splits, the section with each of them selected."""
    train = _long_form(raw.get("train"))
    file, format = (train.get(key, raw.get(key)) for key in ("path", "format"))
    if not isinstance(file, str | os.PathLike) or "parts" in train:
        return raw
    format = format or guess_format(document.locate(path, file))
    if format not in registry.names("reader"):
        return raw
    splits, cut = dict(raw), raw["split"] if isinstance(raw.get("split"), Mapping) else {}
    for name, options in registry.find("reader", format).load().split_options.items():
        if name not in raw and not cut.get(name):
            same_file = {key: train[key] for key in ("path", "format", "root", "encoding") if key in train}
            splits[name] = same_file
        is_from_it = splits.get(name) is not None and _long_form(splits[name]).get("path", file) == file
        if is_from_it and not options.keys() & raw.keys():
            splits[name] = {**options, **_long_form(splits[name])}
    return splits


def _long_form(split: Any) -> Mapping[str, Any]:
    if split is None or isinstance(split, Mapping):
        return split or {}
    return {"path": split} if isinstance(split, str | os.PathLike) else {"records": split}


def _resolve_parts(
    document: Document, shared: Mapping[str, Any], section: Mapping[str, Any], data_path: KeyPath
) -> TrainingParts:
    if len(section) > 1 or not isinstance(section["parts"], list | tuple) or not section["parts"]:
        raise CondgenError(
            f"{document.describe((*data_path, 'train'))} must hold only 'parts', a list of splits. "
            "Keys that they share go under 'data'."
        )
    parts = [
        _resolve_split(document, shared, _long_form(part), data_path, ("train", "parts", index), TrainingPart)
        for index, part in enumerate(section["parts"])
    ]
    return TrainingParts(parts=parts)


def _resolve_llm(document: Document, raw: Any, path: KeyPath) -> Any:
    """The teacher that `raw` names by an address, with its files read. Anything else is returned as it is."""
    keys = dict(raw) if isinstance(raw, Mapping) else {"address": raw} if is_address(raw) else {}
    if not isinstance(keys.get("address"), str):
        return raw
    with at(document.describe(path)):
        keys["address"] = address = Address(keys["address"])
        if keys.get("prompt") is not None:
            keys["prompt"] = read_prompt_file(document.locate((*path, "prompt"), str(keys["prompt"])))
        if isinstance(keys.get("schema"), str | os.PathLike):
            keys["schema"] = _read_schema(document.locate((*path, "schema"), keys["schema"]))
    keys["server"] = server_digest(address.url)
    return validate(LlmTeacher, keys, describe=lambda inner: document.describe(path + inner))


def _read_schema(path: Path) -> Any:
    try:
        return json.loads(read_text(path, "utf-8", limit=_MAX_SCHEMA, advice="Simplify the schema."))
    except (ValueError, RecursionError) as error:
        raise CondgenError(f"{path} is not valid JSON: {error}. Mend it.") from None


def _resolve_teacher(document: Document, teacher: Teacher | LlmTeacher, path: KeyPath) -> Teacher | LlmTeacher:
    if isinstance(teacher, LlmTeacher):
        return teacher
    with at(document.describe(path)):
        SearchOptions().changed(teacher.model_extra or {})
    return teacher.model_copy(update={"model": [str(document.locate(path, model)) for model in teacher.model]})


def _resolve_split(
    document: Document,
    shared: Mapping[str, Any],
    section: Mapping[str, Any],
    data_path: KeyPath,
    name: KeyPath,
    kind: type[OptionsT] = SplitFiles,  # type: ignore[assignment]
) -> OptionsT:
    def written_at(inner: KeyPath) -> KeyPath:
        inherited = not section if not inner else inner[0] in shared and inner[0] not in section
        return (*data_path, *inner) if inherited else (*data_path, *name, *inner)

    def describe(inner: KeyPath) -> str:
        return document.describe(written_at(inner)) or "the file"

    values = {key: _paths_as_text(key, value) for key, value in {**shared, **section}.items() if value is not None}
    if "records" in values:
        rows = values["records"]
        if isinstance(rows, str) or not (isinstance(rows, Rows) or hasattr(rows, "__iter__")):
            raise CondgenError(f"{describe(())} must be a file or a list of rows. To cut a split, use 'split'.")
        if not isinstance(rows, Rows):
            rows = Rows(rows if hasattr(rows, "__len__") else list(rows))
        values |= {"records": rows, "format": IN_MEMORY}
    if "targets_from" in values:
        values["targets_from"] = _resolve_llm(document, values["targets_from"], written_at(("targets_from",)))
    files: Any = validate(kind, values, describe=describe)
    teacher_keys = {"source": "sources_from", "target": "targets_from"} if isinstance(files, TrainingPart) else {}
    written = {side: key for side, key in teacher_keys.items() if getattr(files, key)}
    if len(written) > 1:
        raise CondgenError(f"{describe(())} has both targets_from and sources_from. Keep one.")
    for side, key in written.items():
        values[key] = _resolve_teacher(document, getattr(files, key), written_at((key,)))
        if files.line_aligned and section.get(side) is not None:
            raise CondgenError(f"{describe((side,))} is given, and also written by {key}. Keep one.")
        if files.line_aligned:
            values.pop(side, None)
            files = files.model_copy(update={side: None})

    for key in ("root", "only"):
        if getattr(files, key) is not None:
            values[key] = document.locate(written_at((key,)), getattr(files, key))
    reader: Any = Reader
    if files.path is not None:
        values["path"] = document.locate(written_at(("path",)), files.path)
        is_log = not (files.format or files.source or files.target) and _is_chat_log(values["path"], {})
        values["format"] = CHAT if is_log else files.format or guess_format(values["path"])
        if values["format"] is None:
            raise CondgenError(
                f"{describe(('path',))}: the name {files.path.name} does not tell its format. Add 'format', "
                f"one of: {', '.join(registry.names('reader'))}. For files of lines, give 'source' and 'target'."
            )
        with at(describe(("format",))):
            reader = registry.find("reader", values["format"]).load()
        for side in ("source", "target"):
            if getattr(reader, side) != getattr(Reader, side):
                values.setdefault(side, getattr(reader, side))
    siblings = [*kind.model_fields, *DataConfig.model_fields]
    validate(reader.Options, files.model_extra, describe=describe, siblings=siblings)

    if files.line_aligned:
        if (
            (files.target is None and "target" not in written)
            or files.format not in (None, "lines")
            or isinstance(files.source, list)
        ):
            raise CondgenError(
                f"{describe(())} needs either 'path', for a record file, or one 'source' file and a "
                "'target' file with one example on each line."
            )
        if files.group_by and "group_by" in section:
            raise CondgenError(f"{describe(('group_by',))} names a field, and files of lines have none. Leave it out.")
        for side in ("source", "target"):
            values[side] = _map_names(getattr(files, side), lambda f, s=side: document.locate(written_at((s,)), f))
    return kind.model_validate(values)


def _paths_as_text(key: str, value: Any) -> Any:
    return _map_names(value, lambda name: name) if key in ("source", "target") else value


def _map_names(value: Any, function: Callable[..., Any]) -> Any:
    if isinstance(value, Mapping):
        return {key: _map_names(item, function) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_names(item, function) for item in value]
    return os.fspath(function(value)) if isinstance(value, str | os.PathLike) else value
