"""condgen train"""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

import condgen
from condgen.cli import flags


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("config", type=Path, metavar="CONFIG", help="a YAML file")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the model's folder")
    parser.add_argument("--resume", action="store_true", help="go on from the checkpoint in DIR, if there is one")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier run in DIR")
    parser.add_argument("--quiet", action="store_true", help="show no progress")
    flags.add_setup(parser)


def run(args: Namespace) -> None:
    config = condgen.load_config(args.config, **flags.setup(args))
    condgen.train(config, args.out, resume=args.resume, overwrite=args.overwrite, progress=not args.quiet)
    if not args.quiet:
        print(f"The model is in {args.out}.", file=sys.stderr)
