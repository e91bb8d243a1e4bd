"""Drafts a configuration for a user's files, by guessing their format, splits and fields and a model to suit them."""

import json
import logging
import os
import re
import shlex
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import Any

import regex

from condgen.config.data_section import CHAT, guess_format
from condgen.config.resolve import load_config
from condgen.config.schema import SMALL_DATA, SMALL_DATA_ADVICE, SPLITS
from condgen.data.examples import Example, as_text, is_blank
from condgen.data.featurizers import make_tokenizer
from condgen.data.readers.fields import find_key
from condgen.data.readers.lines import side_reader
from condgen.data.readers.logs import holds_batch_outputs, job_of
from condgen.data.readers.reading import read_examples, read_records
from condgen.data.schemas import record_tokenizer, schema_of
from condgen.data.splits import NO_EXAMPLES, Rereadable, why_no_pairs
from condgen.errors import CondgenError, at
from condgen.evaluation.fields import are_records, as_record
from condgen.interfaces.reader import Record, normalize_name
from condgen.interfaces.tokens import UNSPACED, TokenizerOptions
from condgen.registry import registry
from condgen.training.defaults import record_metrics

logger = logging.getLogger("condgen")
SAMPLE = 50  # rows that the guesses look at
_SPLIT_WORDS = {"train": "train(ing)?", "dev": "dev(elopment)?|val(id(ation)?)?", "test": "test(ing)?"}
_TARGET_NAMES = [
    "target", "tgt", "ref", "reference", "caption", "summary", "highlights", "headline", "output", "answer",
]  # fmt: skip
_SOURCE_NAMES = ["source", "src", "input"]
_PROSE_NAMES = ["article", "document", "text", "question"]  # the source, if nothing else is called one
_TABLE_NAMES = ["table", "mr", "facts", "triples", "meta", "metadata"]  # objects that are no target
_OWN_FIELDS = {"tmx", "xliff", "po", "sgml"}  # these readers know which is the source and which the target
_INFERRED = "Inferred. Training from the model adds what new rows need; remove this line to have them refused."
_WORD = regex.compile(rf"{UNSPACED}{{1,2}}|(?:(?!{UNSPACED})\w)+")
_ID_COLUMN = re.compile(r"(.* )?id|index|url|column 1|unnamed: 0")  # identifiers, which are neither source nor target
_COLUMN_NAME = re.compile(r"(\S+( \S+){0,4}(?<![.!?。]))?")


@dataclass(frozen=True)
class Draft:
    """The text of a configuration, and the files that it names and that are yet to be written."""

    config: str
    files: Mapping[Path, bytes]


def draft_config(
    files: Sequence[str | os.PathLike[str]],
    folder: str | os.PathLike[str] = ".",
    *,
    plugins: Sequence[str] = (),
    **keys: Any,
) -> str:
    """Drafts a commented YAML configuration for `files`, with paths relative to `folder`, and returns its text.

    `files` are record files, one for each split; or line-aligned files, each source before its target.
    `keys` are options of a split, such as `source` or `encoding`, and take the place of a guess.
    It writes no file, so for records it names no schema, and training infers one.
    """
    return draft(list(map(Path, files)), Path(folder), plugins, keys, with_schema=False).config


def draft(paths: list[Path], folder: Path, plugins: Sequence[str], keys: dict[str, Any], *, with_schema: bool) -> Draft:
    """As `draft_config`. `with_schema` infers the schema of records now, for a file in `folder`."""
    registry.load_plugins(plugins)
    if not paths:
        raise CondgenError("Name at least one file.")
    format = keys.get("format") or _record_format(paths, keys.get("encoding", "utf-8")) or "lines"
    if format == CHAT and "format" not in keys and keys.keys() & {"source", "target"}:
        format = guess_format(paths[0]) or format  # the user means other fields of its rows
    unused: list[str] = []
    if format == "lines":
        splits: dict[str, Any] = _line_splits(paths)
    elif format == CHAT:
        keys, splits = {"format": CHAT} | keys, _log_splits(paths, keys.get("encoding", "utf-8"))
    else:
        keys.pop("format", None)
        keys = ({} if format == guess_format(paths[0]) else {"format": format}) | _guess_fields(paths[0], format, keys)
        unused = _unused_fields(paths[0], format, keys)
        splits = {name: path for name, (path,) in _assign_splits([[path] for path in paths]).items()}
    is_plain = format == "lines" and "source" not in splits["train"]
    config = load_config({"data": keys | splits, "encoder": "none" if is_plain else "text", "decoder": "lstm"})
    task = config.tasks["main"]
    training = read_examples(task.data.parts[0], list(task.encoders))
    rows = list(islice(training, SMALL_DATA))
    examples = [row for row in rows[:SAMPLE] if row.references]
    if not examples:
        raise CondgenError(why_no_pairs(task.data.parts[0], rows[:SAMPLE], "training"))
    encoder = "none" if is_plain else guess_encoder([example.source for example in examples])
    has_records, files = not is_plain and are_records([example.references[0] for example in examples]), {}
    if has_records and with_schema:
        job = job_of(task.data.parts[0])
        schema = _draft_schema(training, job.schema if job else None, has_text=_has_text(encoder))
        files[_schema_path(folder, keys.get("target"), schema)] = schema
    cut = "{test: 0.05, share_targets: true}" if has_records else "{test: 0.05}"  # many inputs may have one record
    target = as_record(examples[0].references[0]) if has_records else None
    lines = [
        "# The first example, as it is read. If it is wrong, mend 'source' and 'target' below.",
        f"#   source: {_printable(examples[0].source):.200}",
        f"#   target: {_printable(target or examples[0].references[0]):.200}",
        *(["plugins:"] if plugins else []),
        *(f"  - {_as_yaml(Path(plugin) if plugin.endswith('.py') else plugin, folder)}" for plugin in plugins),
        "data:",
        *(f"  {key}: {_as_yaml(value, folder)}" for key, value in (keys | splits).items()),
        *([f"  # Not used: the fields {_printable(unused):.200}. Add any to 'source'."] if unused else []),
        *([] if task.data.test else [f"  split: {cut}    # held out for 'condgen evaluate'"]),
        *(f"# {line}" for line in textwrap.wrap(SMALL_DATA_ADVICE, 110) if len(rows) < SMALL_DATA and not is_plain),
        *(_record_model(encoder, next(iter(files), None)) if has_records else _text_model(encoder, examples)),
        "# train: {minutes: 5}    # or epochs, or steps; by default it follows from the data's size",
    ]
    return Draft("\n".join(lines) + "\n", files)


def _text_model(encoder: str, examples: Sequence[Example]) -> list[str]:
    return [
        f"encoder: {encoder}    # 'condgen plugins' lists the choices",
        "decoder:",
        "  type: lstm",
        f"  copy: {json.dumps(should_copy(examples))}    # lets names and numbers of the input come out exactly",
        *([] if encoder == "none" else ["metrics: [chrf, bleu]    # the first picks the best model"]),
    ]


def _record_model(encoder: str, schema: Path | None) -> list[str]:
    """The lines of a model that writes records."""
    return [
        f"encoder: {encoder}    # 'condgen plugins' lists the choices",
        "decoder:",
        "  type: lstm",
        f"  copy: {json.dumps(_has_text(encoder))}    # lets names and numbers of the input come out exactly",
        f"  tokenizer: {{type: {record_tokenizer()}, schema: {_printable(schema.name)}}}    # every output fits it"
        if schema
        else f"  tokenizer: {record_tokenizer()}    # every output fits a schema, which is inferred",
        f"metrics: [{', '.join(record_metrics())}]    # the first picks the best model",
    ]


def _has_text(encoder: str) -> bool:
    return not registry.find("encoder", encoder).load().featurizer.extensions


def _draft_schema(training: Iterable[Example], logged: Mapping[str, Any] | None, *, has_text: bool) -> bytes:
    """The file of the schema that the requests gave, if it holds; or of one that is inferred from all the rows."""
    place = ""

    def pairs() -> Iterator[tuple[str, str]]:
        nonlocal place
        for example in (example for example in training if not is_blank(example.source)):
            place, source = example.place, example.source if has_text else ""
            text = as_text(source) if isinstance(source, str) else _printable(source)
            yield from ((text, reference) for reference in example.references)
        place = ""

    try:
        tokenizer = make_tokenizer(TokenizerOptions.model_validate({"type": record_tokenizer(), "schema": logged}))
        with at(lambda: place):
            tokenizer.fit_pairs(Rereadable(pairs))
    except CondgenError as error:
        if not logged:
            raise
        logger.warning(f"A schema is inferred from the answers, since that of the requests cannot serve: {error}")
        return _draft_schema(training, None, has_text=has_text)
    schema = logged or {"$comment": _INFERRED} | schema_of(tokenizer)
    return json.dumps(schema, ensure_ascii=False, indent=2).encode() + b"\n"


def _schema_path(folder: Path, field: Any, schema: bytes) -> Path:
    """Named for the targets' field; and numbered, if a file of that name holds anything else."""
    stem = re.sub(r"\W+", "_", field)[:40] if isinstance(field, str) else "target"
    paths = (folder / f"{stem}{f'-{number}' * (number > 1)}.schema.json" for number in count(1))
    path = next(path for path in paths if not path.exists() or (path.is_file() and path.read_bytes() == schema))
    if path != (first := folder / f"{stem}.schema.json"):
        logger.warning(f"{first} is not the schema that these files give, so it is left, and the draft names {path}.")
    return path


def _record_format(paths: Sequence[Path], encoding: str) -> str | None:
    """The format of the first file, or None if the files are line-aligned."""
    guesses = (guess_format(path, by_content=True, encoding=encoding) for path in paths)
    format = next(guesses)
    if not guess_format(paths[0]) and None in guesses:  # only one side has tabs
        return None
    reader = side_reader(format)
    return None if reader and reader.holds_one_side(paths[0]) else format


def _line_splits(paths: list[Path]) -> dict[str, Any]:
    """Pairs line files as source and target. If each file names a different split, they are targets alone."""
    if len(paths) == 1 or len({split for path in paths for split in _splits_in_names([path])}) == len(paths):
        return {name: {"target": path} for name, (path,) in _assign_splits([[path] for path in paths]).items()}
    if len(paths) % 2:
        raise CondgenError("Give files of lines in pairs: a source, then its target.")
    pairs = [paths[start : start + 2] for start in range(0, len(paths), 2)]
    return {name: {"source": source, "target": target} for name, (source, target) in _assign_splits(pairs).items()}


def _log_splits(paths: list[Path], encoding: str) -> dict[str, Any]:
    """The output of a batch goes with the file of its requests."""
    outputs = [path for path in paths if holds_batch_outputs(path, encoding)]
    requests = [path for path in paths if path not in outputs] or paths
    if len(outputs) != len(requests) or requests is paths:
        return {name: path for name, (path,) in _assign_splits([[path] for path in paths]).items()}
    return {
        name: {"path": path, "responses": Path(os.path.relpath(output, path.parent)).as_posix()}
        for name, (path, output) in _assign_splits(list(map(list, zip(requests, outputs, strict=True)))).items()
    }


def _assign_splits(groups: list[list[Path]]) -> dict[str, list[Path]]:
    """Assigns each group of files a split: by file or folder name, or else in the order train, dev, test."""
    hints = list(map(_splits_in_names, groups))
    if len(groups) == 1 or (not any(hints) and len(groups) <= len(SPLITS)):
        return dict(zip(SPLITS, groups, strict=False))
    named = {min(names, default="train"): group for names, group in zip(hints, groups, strict=True) if len(names) < 2}
    if len(named) < len(groups) or "train" not in named:
        raise CondgenError(
            "These files do not form splits. Give train, and any dev and test; each source before its target."
        )
    return {split: named[split] for split in SPLITS if split in named}


def _guess_fields(path: Path, format: str, keys: dict[str, Any]) -> dict[str, Any]:
    """`keys`, with `source`, `target` and `header` added where they are needed."""
    reader = registry.find("reader", format).load()
    if reader.target != "target" or format in _OWN_FIELDS:
        return keys
    wanted = _given_fields(keys)
    if "header" in reader.Options.model_fields and "header" not in keys and all(map(str.isdecimal, wanted)):
        top = (list(record.fields.values()) for record in _read(path, format, keys | {"header": False}))
        cells = next((cells for cells in islice(top, SAMPLE) if sum(map(bool, map(str.strip, cells))) > 1), None)
        is_header = cells is None or _is_header(path, cells)
        keys = keys if is_header and not wanted else keys | {"header": is_header}  # numbers alone imply no header
    if keys.get("header") is False:
        return {"source": 1, "target": 2} | keys
    if {"source", "target"} <= keys.keys():
        return keys
    rows = [record.fields for record in islice(_read(path, format, keys), SAMPLE)]
    if not rows:
        raise CondgenError(f"{path} {NO_EXAMPLES}")
    row = rows[0]
    names = [name for name in row if not _ID_COLUMN.fullmatch(normalize_name(name))]
    if len(names) < 2:
        raise CondgenError(f"{path} has the fields {list(row)}. Name a --source-field and a --target-field.")
    numbered = [name for name in names if re.fullmatch(r"(ref|reference|caption|target) ?\d+", normalize_name(name))]
    sources = list(map(normalize_name, wanted))
    free = [name for name in names if normalize_name(name) not in sources] or names
    target = keys.get("target") or numbered or _named(free, _TARGET_NAMES) or _record_field(free, rows) or free[-1]
    targets = [normalize_name(name) for name in _listed(target)]
    others = [name for name in names if normalize_name(name) not in targets]
    files = [name for name in others if _names_file(row[name])]
    source = _named(others, _SOURCE_NAMES) or files or _named(others, _PROSE_NAMES) or others
    return {"source": source[0] if isinstance(source, list) and len(source) == 1 else source, "target": target} | keys


def _record_field(names: Sequence[str], rows: Sequence[Mapping[str, Any]]) -> str | None:
    """The last field whose values are objects or their JSON, unless its name says that it is no target."""
    for name in reversed(names):
        values = [row[name] for row in rows if not is_blank(row.get(name))]
        texts = ["{}" if isinstance(value, Mapping) else str(value) for value in values]
        if are_records(texts) and not _named([name], [*_SOURCE_NAMES, *_TABLE_NAMES]) and not _names_file(values[0]):
            return name
    return None


def _unused_fields(path: Path, format: str, keys: Mapping[str, Any]) -> list[str]:
    """The first row's fields that are neither source, target nor id. A warning names them."""
    used = _given_fields(keys)
    if "source" not in keys or "*" in used or format in _OWN_FIELDS:
        return []
    row = next((record.fields for record in _read(path, format, keys, used)), {})
    taken = {find_key(row, name) or find_key(row, name.partition(".")[0]) for name in used}
    unused = [key for key in row if key not in taken and not _ID_COLUMN.fullmatch(normalize_name(key))]
    if unused:
        flags = " ".join(f"--source-field {shlex.quote(str(name))}" for name in [*_listed(keys["source"]), unused[0]])
        logger.warning(f"{path}: the fields {unused!s:.200} are not used. To add one to the source, pass {flags}.")
    return unused


def _read(path: Path, format: str, keys: Mapping[str, Any], wanted: Sequence[str] = ()) -> Iterator[Record]:
    known = registry.find("reader", format).load().Options.model_fields
    return read_records(path, format, wanted, **{key: value for key, value in keys.items() if key in known})


def _given_fields(keys: Mapping[str, Any]) -> list[str]:
    return [str(name) for side in ("source", "target") for name in _listed(keys.get(side))]


def _listed(fields: Any) -> list[Any]:
    return fields if isinstance(fields, list) else [] if fields is None else [fields]


def guess_encoder(sources: Sequence[Any]) -> str:
    """The first encoder whose featurizer recognizes every source."""
    for name, component in registry.loadable("encoder"):
        if all(component.featurizer.recognizes(source) for source in sources):
            return name
    return "text"


def should_copy(examples: Sequence[Example]) -> bool:
    """Whether to turn on the copy mechanism: for tables, or if a fifth of the target words occur in the source."""
    shared: list[bool] = []
    for example in examples:
        in_source = set(_WORD.findall(str(example.source)))
        shared += [word in in_source for word in _WORD.findall(example.references[0])]
    return isinstance(examples[0].source, Mapping) or sum(shared) > len(shared) / 5


def _splits_in_names(group: list[Path]) -> set[str]:
    for names in ([path.name for path in group], [path.parent.name for path in group]):
        text = " ".join(names).lower()
        found = {
            split for split, word in _SPLIT_WORDS.items() if re.search(rf"(?<![a-z])({word})(set)?(?![a-z])", text)
        }
        if found:
            return found
    return set()


def _is_header(path: Path, row: Sequence[str]) -> bool:
    """Whether the first row is a header. Warns of the guess if no cell is a familiar column name."""
    names = list(map(normalize_name, row))
    if any(name in (*_TARGET_NAMES, *_SOURCE_NAMES, *_PROSE_NAMES, "id") for name in names):
        return True
    guess = all(map(_COLUMN_NAME.fullmatch, names)) and not any(map(str.isdecimal, names))
    guess = guess and len(set(names)) == len(names) and not any(re.search(r"\w[;|]\w", name) for name in names)
    logger.warning(
        f"{path}: the first row, {list(row)!s:.100}, is taken as {'the header' if guess else 'data'}. "
        f"If it is not, pass --read header={str(not guess).lower()}."
    )
    return guess


def _named(names: Sequence[str], likely: Sequence[str]) -> str | None:
    return next((name for wanted in likely for name in names if normalize_name(name) == wanted), None)


def _names_file(value: Any) -> bool:
    featurizers = (encoder.featurizer for _, encoder in registry.loadable("encoder"))
    return any(featurizer.extensions and featurizer.recognizes(value) for featurizer in featurizers)


def _as_yaml(value: Any, folder: Path) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_as_yaml(item, folder)}" for key, item in value.items()) + "}"
    if isinstance(value, Path):
        relative = os.pardir
        with suppress(ValueError):  # on Windows, no relative path leads to another drive
            relative = os.path.relpath(value, folder)
        value = (value.absolute() if relative.startswith(os.pardir) else Path(relative)).as_posix()
    return _printable(value).replace("${", "$${")


def _printable(value: Any) -> str:
    """JSON, which is also YAML, with whatever could end a line or a comment escaped."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    return "".join(letter if letter.isprintable() else f"\\U{ord(letter):08x}" for letter in text)
