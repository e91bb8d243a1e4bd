"""condgen train"""

import os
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
    parser.add_argument("--tensorboard", action="store_true", help="also log to DIR/tensorboard")
    parser.add_argument("--no-calibrate", action="store_true", help="do not end by calibrating an exact_match task")
    flags.add_overrides(parser)


def run(args: Namespace) -> None:
    config = condgen.load_config(args.config, **flags.overrides(args))
    callbacks = [condgen.TensorBoard(args.out / "tensorboard")] if args.tensorboard else []
    condgen.train(
        config,
        args.out,
        resume=args.resume,
        overwrite=args.overwrite,
        callbacks=callbacks,
        progress=not args.quiet,
        calibrate=not args.no_calibrate,
    )
    if not args.quiet and os.environ.get("RANK", "0") == "0":
        print(f"The model is in {args.out}.", file=sys.stderr)
