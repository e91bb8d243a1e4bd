"""condgen export"""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

import condgen


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a folder that 'condgen train' wrote")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder")


def run(args: Namespace) -> None:
    condgen.export(args.model, args.out)
    print(f"The copy is in {args.out}.", file=sys.stderr)
