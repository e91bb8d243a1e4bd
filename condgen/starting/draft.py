"""Drafts a configuration for a user's files. Each guess is written down in it, for the user to check."""

import json
import os
import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from condgen.config.data_section import guess_format
from condgen.config.resolve import load_config
from condgen.config.schema import SPLITS
from condgen.data.examples import Example
from condgen.data.fields import fold
from condgen.data.reading import read_examples, read_records
from condgen.errors import CondgenError
from condgen.registry import registry
from condgen.textfile import read_lines

_SAMPLE = 50
_SPLIT_NAMES = {"train": "train", "dev": "dev|val", "test": "test"}
_TARGET_NAMES = ["target", "tgt", "ref", "reference", "caption", "summary", "headline", "output", "answer"]
_SOURCE_NAMES = ["source", "src", "input"]
_COLUMN_NAME = re.compile(r"\s*[^\W\d][\w/()-]*(?:[ .][\w/()-]+){0,2}\s*|\s*")


def draft_config(
    files: Sequence[str | os.PathLike[str]],
    folder: str | os.PathLike[str] = ".",
    *,
    plugins: Sequence[str] = (),
    **keys: Any,
) -> str:
    """Commented YAML for a file in `folder`. `keys` are those of a split, such as `source`, where a guess is wrong.

    `files` are record files, one for each split; or files of lines, as a source and a target for each.
    """
    paths = list(map(Path, files))
    registry.load_plugins(plugins)
    if not paths:
        raise CondgenError("Name at least one file.")
    format = keys.get("format") or guess_format(paths[0]) or ("tsv" if _has_tabs(paths, keys) else "lines")
    keys.pop("format", None)
    if format == "lines":
        splits: dict[str, Any] = _line_splits(paths)
    else:
        keys = ({} if format == guess_format(paths[0]) else {"format": format}) | _fields(paths[0], format, keys)
        splits = {name: path for name, (path,) in _by_split([[path] for path in paths]).items()}
    is_plain = format == "lines" and len(paths) == 1
    config = load_config({"data": keys | splits, "encoder": "none" if is_plain else "text", "decoder": "lstm"})
    task = config.tasks["main"]
    examples = [
        each for each in islice(read_examples(task.data.train, list(task.encoders)), _SAMPLE) if each.references
    ]
    if not examples:
        raise CondgenError(
            f"{paths[0]} has no example with a target among its first {_SAMPLE}. Check the file and its fields."
        )
    lines = [
        "# The first example, as it is read. If it is wrong, mend 'source' and 'target' below.",
        f"#   source: {_printable(examples[0].source):.200}",
        f"#   target: {_printable(examples[0].references[0]):.200}",
        *(["plugins:"] if plugins else []),
        *(f"  - {_as_yaml(Path(plugin) if plugin.endswith('.py') else plugin, Path(folder))}" for plugin in plugins),
        "data:",
        *(f"  {key}: {_as_yaml(value, Path(folder))}" for key, value in (keys | splits).items()),
        *([] if "test" in splits else ["  split: {test: 0.05}    # held out for 'condgen evaluate'"]),
        f"encoder: {'none' if is_plain else _encoder(examples)}    # 'condgen plugins' lists the choices",
        "decoder:",
        "  type: lstm",
        f"  copy: {json.dumps(_copies(examples))}    # lets names and numbers of the input come out exactly",
        *([] if is_plain else ["metrics: [chrf, bleu]    # the first picks the best model"]),
        "# train: {minutes: 5}    # or epochs, or steps; by default it follows from the data's size",
    ]
    return "\n".join(lines) + "\n"


def _has_tabs(paths: Sequence[Path], keys: dict[str, Any]) -> bool:
    heads = (islice(read_lines(path, keys.get("encoding", "utf-8")), _SAMPLE) for path in paths)
    return all("\t" in line for head in heads for line in head if line.strip())


def _line_splits(paths: list[Path]) -> dict[str, Any]:
    if len(paths) == 1:
        return {"train": {"target": paths[0]}}
    if len(paths) % 2:
        raise CondgenError("Give files of lines in pairs: a source, then its target.")
    pairs = [paths[start : start + 2] for start in range(0, len(paths), 2)]
    return {name: {"source": source, "target": target} for name, (source, target) in _by_split(pairs).items()}


def _by_split(groups: list[list[Path]]) -> dict[str, list[Path]]:
    """By the files' names where those tell, and else in the order train, dev, test."""
    told = [
        {split for path in group for split, name in _SPLIT_NAMES.items() if re.search(name, path.name.lower())}
        for group in groups
    ]
    if len(groups) == 1 or (not any(told) and len(groups) <= len(SPLITS)):
        return dict(zip(SPLITS, groups, strict=False))
    named = {min(names, default="train"): group for names, group in zip(told, groups, strict=True) if len(names) < 2}
    if len(named) < len(groups) or "train" not in named:
        raise CondgenError(
            "These files do not form splits. Give train, and any dev and test; each source before its target."
        )
    return {split: named[split] for split in SPLITS if split in named}


def _fields(path: Path, format: str, keys: dict[str, Any]) -> dict[str, Any]:
    reader = registry.find("reader", format).load()
    if reader.target != "target":  # it knows its own fields
        return keys
    options = {key: value for key, value in keys.items() if key in reader.Options.model_fields}
    names = [str(name) for record in islice(read_records(path, format, **options), 1) for name in record.fields]
    if "header" in reader.Options.model_fields and "header" not in keys and not all(map(_COLUMN_NAME.fullmatch, names)):
        keys = keys | {"header": False}
    if keys.get("header") is False:
        return {"source": 1, "target": 2} | keys
    if len(names) < 2:
        raise CondgenError(f"{path} needs rows with two fields or more, and has {names}.")
    target = keys.get("target") or _named(names, _TARGET_NAMES) or names[-1]
    others = [name for name in names if fold(name) not in (fold(target), "id", "column 1")]
    return {
        "source": _named(others, _SOURCE_NAMES) or (others[0] if len(others) == 1 else others),
        "target": target,
    } | keys


def _named(names: Sequence[str], likely: Sequence[str]) -> str | None:
    return next((name for wanted in likely for name in names if fold(name) == wanted), None)


def _encoder(examples: Sequence[Example]) -> str:
    """The first that recognizes every source."""
    for name in registry.names("encoder"):
        try:
            if all(registry.find("encoder", name).load().featurizer.recognizes(each.source) for each in examples):
                return name
        except CondgenError:
            continue
    return "text"


def _copies(examples: Sequence[Example]) -> bool:
    shared = [
        word in set(re.findall(r"\w+", str(each.source)))
        for each in examples
        for word in re.findall(r"\w+", each.references[0])
    ]
    return sum(shared) > len(shared) / 5


def _as_yaml(value: Any, folder: Path) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_as_yaml(item, folder)}" for key, item in value.items()) + "}"
    if isinstance(value, Path):
        relative = os.path.relpath(value, folder)
        value = (value.absolute() if relative.startswith("..") else Path(relative)).as_posix()
    return _printable(value).replace("${", "$${")


def _printable(value: Any) -> str:
    """JSON, which is also YAML, with whatever could end a line or a comment escaped."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    return "".join(letter if letter.isprintable() else f"\\U{ord(letter):08x}" for letter in text)
