"""A configuration as the user wrote it: plain values, and the file and line of each key."""

import os
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from condgen.errors import CondgenError, at
from condgen.options import KeyPath, dotted
from condgen.textfile import read_text

MAX_SIZE = 100_000
MAX_VALUES = 100_000
MAX_DEPTH = 32
_SIZE_ADVICE = "Keep data in files of its own."
_OVERRIDE = "override"
_SPACES = "\u00a0\u2000-\u200b\u202f\u3000"  # as come from a web page, or from a keyboard for Chinese
# One of those in the indentation of a key, an item or a comment; or after a key.
_ODD_SPACE = re.compile(rf"^ *([{_SPACES}])[ {_SPACES}]*(?:[\w.-]+:|-|#|$)|^[ -]*[\w.-]+:([{_SPACES}])", re.MULTILINE)
_BLOCK_TEXT = re.compile(r" [|>][-+\d]* *\n")  # which may hold any spaces
_VARIABLE = re.compile(r"\$\$\{|\$\{(\w+)(?::-([^}]*))?\}")


@dataclass
class Document:
    values: dict[str, Any]
    folder: Path = field(default_factory=Path.cwd)
    places: dict[KeyPath, str] = field(default_factory=dict)

    @classmethod
    def from_file(cls, path: Path) -> "Document":
        builder = _Builder(str(path))
        text = read_text(path, "utf-8", limit=MAX_SIZE, advice=_SIZE_ADVICE, remedy="Save it as UTF-8.")
        if odd := _ODD_SPACE.search(_BLOCK_TEXT.split(text)[0]):
            line, name = text.count("\n", 0, odd.start()) + 1, unicodedata.name(odd[1] or odd[2], "space").lower()
            raise CondgenError(
                f"{path}:{line}: YAML needs a plain space in place of this {name}. Type the spaces anew."
            )
        values = builder.parse(text)
        if not isinstance(values, dict):
            raise CondgenError(f"{path}: expected keys such as 'data', 'encoder' and 'decoder'.")
        return cls(values, path.absolute().parent, {**builder.places, (): str(path)})

    def describe(self, path: KeyPath) -> str:
        """The key and its place, as in "task.yaml:7: decoder.hidden"."""
        return ": ".join(part for part in (self._place(path), dotted(path)) if part)

    def locate(self, path: KeyPath, file: str | os.PathLike[str]) -> Path:
        """Resolves a file name against the YAML file's folder; if an override gave it, against the current one."""
        folder = Path.cwd() if self._place(path) == _OVERRIDE else self.folder
        return folder / Path(file).expanduser()

    def override(self, settings: Mapping[str, Any]) -> None:
        """Sets dotted keys, such as {"train.epochs": 3}, without touching the caller's own dicts."""
        for key, value in settings.items():
            *parents, last = path = tuple(key.split("."))
            self.values = section = dict(self.values)
            for depth, parent in enumerate(parents, 1):
                child = section.get(parent) or {}
                if isinstance(child, str | os.PathLike):  # the short form of a split, or of a component
                    child = {"path" if "data" in path[: depth - 1][-1:] else "type": child}
                if not isinstance(child, Mapping):
                    raise CondgenError(f"{_OVERRIDE} {key}: {dotted(path[:depth])} has no keys to set.")
                section[parent] = section = dict(child)
            section[last] = value
            self.places = {p: place for p, place in self.places.items() if p[: len(path)] != path}
            self.places[path] = _OVERRIDE

    def _place(self, path: KeyPath) -> str:
        prefixes = (path[:end] for end in range(len(path), -1, -1))
        return next((self.places[prefix] for prefix in prefixes if prefix in self.places), "")


def parse_override(setting: str) -> tuple[str, Any]:
    """Reads KEY=VALUE, with the value in YAML."""
    key, equals, text = setting.partition("=")
    if not equals or not key.strip():
        raise CondgenError(f"{_OVERRIDE} {setting}: write KEY=VALUE, as in train.epochs=3.")
    return key.strip(), parse_value(text, f"{_OVERRIDE} {key}") if text.isalnum() or len(text) != 1 else text


def parse_value(text: str, name: str) -> Any:
    """Reads one value of the command line as YAML. `name` is for messages."""
    return _Builder(name).parse(text)


class _Loader(yaml.BaseLoader):
    """Refuses deep brackets while scanning, since PyYAML's time per token grows with the number of open ones."""

    def fetch_flow_collection_start(self, TokenClass: type[yaml.Token]) -> None:
        if self.flow_level > MAX_DEPTH:
            raise RecursionError
        super().fetch_flow_collection_start(TokenClass)


class _Builder:
    """Builds values from YAML's syntax tree. It notes the line of each, and expands variables.

    PyYAML's own constructor would read `no` as false and `1e-3` as text, and let a repeated key win silently.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.places: dict[KeyPath, str] = {}
        self.count = 0

    def parse(self, text: str) -> Any:
        try:
            node = yaml.compose(text, Loader=_Loader)
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise CondgenError(
                f"{self.name}:{line}: not valid YAML: {error.problem}. Indent with spaces, and quote a value "
                'that begins with * or holds ": ", or ${...} inside braces.'
            ) from None
        except (yaml.YAMLError, ValueError, OverflowError) as error:  # the last two for an escape past Unicode's end
            raise CondgenError(f"{self.name}: not valid YAML: {error}") from None
        except RecursionError:
            raise CondgenError(f"{self.name}: nested more than {MAX_DEPTH} deep.") from None
        return None if node is None else self._build(node, ())

    def _place(self, node: yaml.Node) -> str:
        return f"{self.name}:{node.start_mark.line + 1}"

    def _build(self, node: yaml.Node, path: KeyPath) -> Any:
        self.count += 1
        if self.count > MAX_VALUES or len(path) > MAX_DEPTH:
            raise CondgenError(
                f"{self._place(node)}: with its aliases written out, this holds more than {MAX_VALUES:,} "
                f"values or is nested more than {MAX_DEPTH} deep. {_SIZE_ADVICE}"
            )
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path)
        if isinstance(node, yaml.SequenceNode):
            self.places.update({(*path, i): self._place(item) for i, item in enumerate(node.value)})
            return [self._build(item, (*path, i)) for i, item in enumerate(node.value)]
        self.count += len(node.value) // 100  # an alias of a long text costs more
        with at(self._place(node)):
            text = _VARIABLE.sub(_expand, node.value)
        return text if getattr(node, "style", None) else _plain_scalar(text)

    def _mapping(self, node: yaml.MappingNode, path: KeyPath) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        values: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key = key_node.value
            if not isinstance(key, str):
                raise CondgenError(f"{self._place(key_node)}: a key must be a name.")
            if key in values:
                raise CondgenError(
                    f"{self._place(key_node)}: {dotted((*path, key))} is set twice, first at "
                    f"{self.places[(*path, key)]}. Keep one."
                )
            self.places[(*path, key)] = self._place(key_node)
            value = self._build(value_node, (*path, key))
            bases = value if isinstance(value, list) else [value]
            if key == "<<" and all(isinstance(base, dict) for base in bases):
                merged = {name: item for base in reversed(bases) for name, item in base.items()}
            else:
                values[key] = value
        return merged | values


def _expand(match: re.Match[str]) -> str:
    name, default = match.groups()
    if name is None:
        return "${"
    value = os.environ.get(name) or default
    if value is None:
        raise CondgenError(f"the environment variable {name} is not set. Set it, or write ${{{name}:-default}}.")
    return value


def _plain_scalar(text: str) -> Any:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if text in ("", "~", "null"):
        return None
    if re.fullmatch(r"-?(0|[1-9][0-9]{0,30})", text):
        return int(text)
    if re.fullmatch(r"-?([0-9]*\.[0-9]+([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)", text):
        return float(text)
    return text
