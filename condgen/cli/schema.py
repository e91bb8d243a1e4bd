"""condgen schema"""

import json
from argparse import ArgumentParser, Namespace

import condgen
from condgen.cli import flags


def configure(parser: ArgumentParser) -> None:
    flags.add_plugins(parser)


def run(args: Namespace) -> None:
    print(json.dumps(condgen.config_schema(args.plugin), indent=1, ensure_ascii=False))
