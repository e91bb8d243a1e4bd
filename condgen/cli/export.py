"""condgen export"""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

import condgen
from condgen.cli import flags
from condgen.cli.output import format_table


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a folder that 'condgen train' wrote")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--format",
        choices=["condgen", "onnx"],
        default="condgen",
        help="a copy (the default), or a graph without torch",
    )
    parser.add_argument("--precision", choices=["fp32", "int8"], default="fp32", help="of the graph; by default fp32")
    parser.add_argument("--task", help="which task the graph does, if the model has several")
    parser.add_argument("--inputs", type=Path, metavar="FILE", help="to check the graph on; by default the dev split's")
    flags.add_overrides(parser)


def run(args: Namespace) -> None:
    options = {name: getattr(args, name) for name in ("format", "precision", "task", "inputs")}
    if rows := condgen.export(args.model, args.out, **options, **flags.overrides(args)):
        print(format_table(rows, "markdown"), end="")
    print(f"The {'graph' if args.format == 'onnx' else 'copy'} is in {args.out}.", file=sys.stderr)
