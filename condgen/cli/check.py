"""condgen check"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import yaml

import condgen
from condgen.cli import flags
from condgen.cli.output import as_json


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("config", type=Path, metavar="CONFIG", help="a YAML file")
    parser.add_argument("--json", action="store_true", help="print JSON, not YAML")
    flags.add_overrides(parser)


def run(args: Namespace) -> None:
    report = condgen.check(args.config, **flags.overrides(args))
    if args.json:
        print(as_json(report))
    else:
        print(yaml.safe_dump(report, sort_keys=False, allow_unicode=True, default_flow_style=None), end="")
