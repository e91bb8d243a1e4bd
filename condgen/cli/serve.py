"""condgen serve"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import condgen
from condgen.cli import flags


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a folder that 'condgen train' or 'export' wrote")
    parser.add_argument("--host", default="127.0.0.1", help="by default only this machine can connect")
    parser.add_argument("--port", type=int, default=8000, help="by default 8000; 0 takes a free one")
    flags.add_device(parser)
    flags.add_overrides(parser)


def run(args: Namespace) -> None:
    condgen.serve(flags.model(args), host=args.host, port=args.port)
