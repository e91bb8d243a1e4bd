"""Drafts a configuration for a user's files. Each guess is written down in it, for the user to check."""

import json
import os
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from condgen.config.data_section import guess_format
from condgen.config.resolve import load_config
from condgen.data.readers.reading import read_examples
from condgen.datasets import guesses
from condgen.datasets.guesses import SAMPLE
from condgen.errors import CondgenError
from condgen.registry import registry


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
    format = keys.pop("format", None) or guesses.format_of(paths, keys.get("encoding", "utf-8"))
    if format == "lines":
        splits: dict[str, Any] = guesses.line_splits(paths)
    else:
        keys = ({} if format == guess_format(paths[0]) else {"format": format}) | guesses.fields(paths[0], format, keys)
        splits = {name: path for name, (path,) in guesses.by_split([[path] for path in paths]).items()}
    is_plain = format == "lines" and "source" not in splits["train"]
    config = load_config({"data": keys | splits, "encoder": "none" if is_plain else "text", "decoder": "lstm"})
    task = config.tasks["main"]
    examples = [each for each in islice(read_examples(task.data.train, list(task.encoders)), SAMPLE) if each.references]
    if not examples:
        raise CondgenError(
            f"{paths[0]} has no example with a target among its first {SAMPLE}. Check the file and its fields."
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
        f"encoder: {'none' if is_plain else guesses.encoder(examples)}    # 'condgen plugins' lists the choices",
        "decoder:",
        "  type: lstm",
        f"  copy: {json.dumps(guesses.copies(examples))}    # lets names and numbers of the input come out exactly",
        *([] if is_plain else ["metrics: [chrf, bleu]    # the first picks the best model"]),
        "# train: {minutes: 5}    # or epochs, or steps; by default it follows from the data's size",
    ]
    return "\n".join(lines) + "\n"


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
