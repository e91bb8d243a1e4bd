"""condgen export"""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

import condgen
from condgen.cli import flags
from condgen.cli.output import format_table

_DONE = {
    "condgen": "The copy is in {}.",
    "onnx": "The graph is in {}.",
    "web": "The package is in {}. There, run 'npm install'; then import index.js, or serve the folder for its page.",
}


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a folder that 'condgen train' wrote")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--format",
        choices=["condgen", "onnx", "web"],
        default="condgen",
        help="a copy (the default), a graph without torch, or that graph with a JavaScript package",
    )
    parser.add_argument("--precision", choices=["fp32", "int8"], help="of the graph; by default fp32, or int8 for web")
    parser.add_argument("--task", help="which task the graph does, if the model has several")
    parser.add_argument("--inputs", type=Path, metavar="FILE", help="to check the graph on; by default the dev split's")
    parser.add_argument(
        "--calibrate-on", type=Path, metavar="DATA", help="to calibrate the graph on; by default the model's own rows"
    )
    flags.add_overrides(parser)


def run(args: Namespace) -> None:
    from condgen.folder import ModelFolder

    options = {name: getattr(args, name) for name in ("format", "precision", "task", "inputs", "calibrate_on")}
    if rows := condgen.export(args.model, args.out, **options, **flags.overrides(args)):
        print(format_table(rows, "markdown"), end="")
        for calibration in ModelFolder(args.out).read_calibrations().values():
            print(calibration, file=sys.stderr)
    print(_DONE[args.format].format(args.out), file=sys.stderr)
