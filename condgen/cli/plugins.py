"""condgen plugins"""

import inspect
import sys
import textwrap
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

from condgen.cli import flags
from condgen.cli.output import as_json
from condgen.errors import CondgenError, suggest
from condgen.options import Options
from condgen.registry import Entry, registry


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="show this component's options")
    parser.add_argument("--json", action="store_true", help="print JSON")
    flags.add_plugins(parser)


def run(args: Namespace) -> None:
    registry.load_plugins(args.plugin)
    entries = registry.entries()
    named = [entry for entry in entries if args.name in (None, entry.offer.name)]
    if not named:
        choices = {entry.offer.name for entry in entries}
        raise CondgenError(f"There is no component '{args.name}'. {suggest(args.name, choices)}")
    rows = [_describe(entry, with_options=args.name is not None) for entry in named]
    if args.json:
        print(as_json({"components": rows, "failures": registry.failures()}))
    else:
        _print(rows)
        for plugin, cause in registry.failures().items():
            print(f"The plugin {plugin} failed to load: {cause}")
    for (kind, name), count in Counter((row["kind"], row["name"]) for row in rows).items():
        if count > 1:
            print(f"warning: {count} plugins offer the {kind} '{name}'. Remove all but one.", file=sys.stderr)


def _describe(entry: Entry, with_options: bool) -> dict[str, Any]:
    offer = entry.offer
    row: dict[str, Any] = {"kind": offer.kind, "name": offer.name, "origin": entry.origin, "summary": offer.summary}
    if with_options:
        row["options"] = list(describe_options(entry.load().Options))
    return row


def describe_options(options: type[Options], prefix: str = "") -> Iterator[dict[str, Any]]:
    """The name, default, choices and help text of each option, nested ones included."""
    options.model_rebuild()
    for name, field in options.model_fields.items():
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        if isinstance(default, Options):
            yield from describe_options(type(default), f"{prefix}{name}.")
        else:
            yield {
                "name": prefix + (field.alias or name),
                "required": field.is_required(),
                "default": default,
                "choices": _choices(field.annotation),
                "help": " ".join(inspect.cleandoc(field.description or "").split()),
            }


def _choices(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    named = [choice for inner in get_args(annotation) for choice in _choices(inner)]
    return [*named, "true", "false"] if named and bool in get_args(annotation) else named


def _print(rows: list[dict[str, Any]]) -> None:
    widths = {column: max(len(row[column]) for row in rows) for column in ("kind", "name", "origin")}
    for row in rows:
        print(*(row[column].ljust(width) for column, width in widths.items()), row["summary"], sep="  ")
        for option in row.get("options", []):
            default = "(required)" if option["required"] else as_json(option["default"]).strip('"') or '""'
            choices = f"  [{', '.join(map(str, option['choices']))}]" if option["choices"] else ""
            print(f"  {option['name']}: {default}{choices}")
            for line in textwrap.wrap(option["help"], 90):
                print(f"      {line}")
