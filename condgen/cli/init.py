"""condgen init"""

import shlex
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from condgen.atomic import write_atomically
from condgen.cli import flags
from condgen.errors import CondgenError


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("files", type=Path, nargs="+", metavar="FILE", help="records, or line files as SOURCE TARGET")
    parser.add_argument("--out", type=Path, default=Path("task.yaml"), metavar="FILE", help="by default task.yaml")
    flags.add_plugins(parser)
    flags.add_reading(parser, "By default, guessed from the first file.")


def run(args: Namespace) -> None:
    from condgen.datasets.draft import draft

    if args.out.exists():
        raise CondgenError(f"{args.out} exists. Move it, or choose another --out.")
    keys = flags.reading(args)
    if taken := keys.keys() & {"files", "folder", "plugins"}:
        raise CondgenError(
            f"--read {min(taken)}: no reader has that option. 'condgen plugins csv' lists one's options."
        )
    drafted = draft(args.files, args.out.parent, args.plugin, keys, with_schema=True)
    for path, content in {**drafted.files, args.out: drafted.config.encode()}.items():
        write_atomically(path, content)
    schemas = "".join(f" The records' schema is in {path}, for you to check and edit." for path in drafted.files)
    command = f"condgen train {shlex.quote(str(args.out))} --out model"
    print(f"{drafted.config}\nThis is in {args.out}.{schemas} Next: {command}", file=sys.stderr)
