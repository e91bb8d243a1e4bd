"""condgen attention"""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

import condgen
from condgen.cli import flags
from condgen.cli.output import one_line
from condgen.errors import CondgenError


def configure(parser: ArgumentParser) -> None:
    flags.add_model(parser)
    parser.add_argument("input", metavar="INPUT", help="one input, as it would be typed to 'generate'")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="a .png or .svg file")
    flags.add_encoding(parser)
    flags.add_search(parser, best_only=True)


def run(args: Namespace) -> None:
    model = flags.model(args)
    if not model.codec(args.task).reads_files and os.path.isfile(args.input):  # noqa: PTH113
        raise CondgenError(f"'{args.input}' is a file, and this takes one input as it is typed. Give a line of it.")
    output = condgen.plot_attention(model, args.input, args.out, task=args.task, **flags.search(args))
    print(one_line(output.text))
