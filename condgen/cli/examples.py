"""The flags that name examples with references."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import condgen
from condgen.cli import flags
from condgen.data.examples import Example, group_by_source
from condgen.errors import CondgenError


def add_data(parser: ArgumentParser) -> None:
    parser.add_argument("data", nargs="?", type=Path, metavar="DATA", help="a record file with sources and targets")
    parser.add_argument("--split", help="train, dev or test (the default) of the model's own data")
    parser.add_argument("--source", type=Path, metavar="FILE", help="the inputs")
    parser.add_argument(
        "--target", type=Path, nargs="+", action="extend", metavar="FILE", help="line-aligned references"
    )


def check_data(args: Namespace) -> None:
    if sum(map(bool, (args.data, args.split, args.target))) > 1 or (args.source and not args.target):
        raise CondgenError("Give one of: a record file, --split, or --source with --target.")


def chosen_examples(model: "condgen.Model", task: str, args: Namespace) -> list[Example]:
    if args.target:
        return list(model.read(args.source, references=args.target, task=task, **flags.reading(args)))
    if args.data:
        rows = model.read(args.data, references=True, task=task, **flags.reading(args))
        return group_by_source(rows) if model.task(task).encoders else list(rows)
    flags.refuse_reading(args)
    return model.examples(args.split or "test", task=task)
