"""Guesses how a user's files are meant: their format, splits and fields, and the model that suits them."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from condgen.config.data_section import guess_format
from condgen.config.schema import SPLITS
from condgen.data.examples import Example
from condgen.data.readers.fields import fold, has
from condgen.data.readers.reading import read_records
from condgen.errors import CondgenError
from condgen.hookspecs import Kind
from condgen.registry import registry
from condgen.textfile import read_lines

logger = logging.getLogger("condgen")
SAMPLE = 50
_SPLIT_WORDS = {"train": "train(ing)?", "dev": "dev(elopment)?|val(id(ation)?)?", "test": "test(ing)?"}
_TARGET_NAMES = [
    "target",
    "tgt",
    "ref",
    "reference",
    "caption",
    "summary",
    "highlights",
    "headline",
    "output",
    "answer",
]
_SOURCE_NAMES = ["source", "src", "input"]
_PROSE_NAMES = ["article", "document", "text", "question"]  # the source, if nothing else is called one
_LABEL = re.compile(r"(.* )?id|index|url|column 1|unnamed: 0")  # names a row, and says nothing
_COLUMN_NAME = re.compile(r"(\S+( \S+){0,4}(?<![.!?。]))?")


def format_of(paths: Sequence[Path], encoding: str) -> str:
    """A reader that finds its own fields in the file; or else by the extension, or by tabs."""
    for name, reader in _components("reader"):
        own = [*([reader.source] if isinstance(reader.source, str) else reader.source), reader.target]
        with suppress(CondgenError):
            records = read_records(paths[0], name, own, encoding=encoding) if reader.target != "target" else iter(())
            if any(all(has(record.fields, field) for field in own) for record in islice(records, 1)):
                return name
    heads = (islice(read_lines(path, encoding), SAMPLE) for path in paths)
    tabbed = ("\t" in line for head in heads for line in head if line.strip())
    return guess_format(paths[0]) or ("tsv" if all(tabbed) else "lines")


def line_splits(paths: list[Path]) -> dict[str, Any]:
    """Sources with their targets; or targets alone, if each file is a split of its own."""
    if len(paths) == 1 or len({split for path in paths for split in _splits_named([path])}) == len(paths):
        return {name: {"target": path} for name, (path,) in by_split([[path] for path in paths]).items()}
    if len(paths) % 2:
        raise CondgenError("Give files of lines in pairs: a source, then its target.")
    pairs = [paths[start : start + 2] for start in range(0, len(paths), 2)]
    return {name: {"source": source, "target": target} for name, (source, target) in by_split(pairs).items()}


def by_split(groups: list[list[Path]]) -> dict[str, list[Path]]:
    """By the names of the files or their folders where those tell, and else in the order train, dev, test."""
    told = list(map(_splits_named, groups))
    if len(groups) == 1 or (not any(told) and len(groups) <= len(SPLITS)):
        return dict(zip(SPLITS, groups, strict=False))
    named = {min(names, default="train"): group for names, group in zip(told, groups, strict=True) if len(names) < 2}
    if len(named) < len(groups) or "train" not in named:
        raise CondgenError(
            "These files do not form splits. Give train, and any dev and test; each source before its target."
        )
    return {split: named[split] for split in SPLITS if split in named}


def fields(path: Path, format: str, keys: dict[str, Any]) -> dict[str, Any]:
    """`keys`, with `source`, `target` and `header` added where they are needed."""
    reader = registry.find("reader", format).load()
    if reader.target != "target" or {"source", "target"} <= keys.keys():
        return keys
    options = {key: value for key, value in keys.items() if key in reader.Options.model_fields}
    row = next((record.fields for record in read_records(path, format, **options)), {})
    if "header" in reader.Options.model_fields and "header" not in keys and not _is_header(path, row):
        keys = keys | {"header": False}
    if keys.get("header") is False:
        return {"source": 1, "target": 2} | keys
    names = [name for name in row if not _LABEL.fullmatch(fold(name))]
    if len(names) < 2:
        raise CondgenError(f"{path} has the fields {list(row)}. Name a --source-field and a --target-field.")
    numbered = [name for name in names if re.fullmatch(r"(ref|reference|caption|target) ?\d+", fold(name))]
    target = keys.get("target") or numbered or _named(names, _TARGET_NAMES) or names[-1]
    targets = [fold(name) for name in (target if isinstance(target, list) else [target])]
    others = [name for name in names if fold(name) not in targets]
    files = [name for name in others if _names_file(row[name])]
    source = _named(others, _SOURCE_NAMES) or files or _named(others, _PROSE_NAMES) or others
    return {"source": source[0] if isinstance(source, list) and len(source) == 1 else source, "target": target} | keys


def encoder(examples: Sequence[Example]) -> str:
    """The first that recognizes every source."""
    for name, component in _components("encoder"):
        if all(component.featurizer.recognizes(each.source) for each in examples):
            return name
    return "text"


def copies(examples: Sequence[Example]) -> bool:
    """For tables, and wherever a fifth of the targets' words stand in their sources."""
    shared = [
        word in set(re.findall(r"\w+", str(each.source)))
        for each in examples
        for word in re.findall(r"\w+", each.references[0])
    ]
    return isinstance(examples[0].source, Mapping) or sum(shared) > len(shared) / 5


def _splits_named(group: list[Path]) -> set[str]:
    for names in ([path.name for path in group], [path.parent.name for path in group]):
        text = " ".join(names).lower()
        found = {
            split for split, word in _SPLIT_WORDS.items() if re.search(rf"(?<![a-z])({word})(set)?(?![a-z])", text)
        }
        if found:
            return found
    return set()


def _is_header(path: Path, row: Mapping[str, Any]) -> bool:
    """Whether the names of `row` are names. Where none is a familiar one, the guess is announced."""
    names = list(map(fold, row))
    if any(name in (*_TARGET_NAMES, *_SOURCE_NAMES, *_PROSE_NAMES, "id") for name in names):
        return True
    guess = all(map(_COLUMN_NAME.fullmatch, names)) and not any(map(str.isdecimal, names))
    logger.warning(
        f"{path}: the first row, {list(row)!s:.100}, is taken as {'the header' if guess else 'data'}. "
        f"If it is not, pass --read header={str(not guess).lower()}."
    )
    return guess


def _named(names: Sequence[str], likely: Sequence[str]) -> str | None:
    return next((name for wanted in likely for name in names if fold(name) == wanted), None)


def _names_file(value: Any) -> bool:
    return any(each.featurizer.extensions and each.featurizer.recognizes(value) for _, each in _components("encoder"))


def _components(kind: Kind) -> Iterator[tuple[str, Any]]:
    for name in registry.names(kind):
        with suppress(CondgenError):  # a plugin that cannot be loaded
            yield name, registry.find(kind, name).load()
