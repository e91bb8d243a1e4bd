"""condgen score"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from condgen.cli import flags
from condgen.data.batching import in_chunks
from condgen.errors import CondgenError


def configure(parser: ArgumentParser) -> None:
    flags.add_model(parser)
    parser.add_argument("data", nargs="?", type=Path, metavar="DATA", help="a record file with sources and targets")
    parser.add_argument("--source", type=Path, metavar="FILE", help="lines or records; not for 'encoder: none'")
    parser.add_argument("--target", type=Path, metavar="FILE", help="a target on each line")
    flags.add_reading(parser)


def run(args: Namespace) -> None:
    if bool(args.data) == bool(args.target) or (args.data and args.source):
        raise CondgenError("Give --source FILE and --target FILE, or else one record file.")
    model = flags.model(args)
    targets = [args.target] if args.target else True
    examples = model.read(args.data or args.source, references=targets, task=args.task, **flags.reading(args))
    pairs = ((example, target) for example in examples for target in example.references or [""])
    for chunk in in_chunks(pairs):
        sources, texts = zip(*chunk, strict=True)
        for log_prob in model.score(sources, texts, task=args.task):
            print(f"{log_prob:.6f}")
