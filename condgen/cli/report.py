"""condgen report"""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

import condgen
from condgen.cli import flags


def configure(parser: ArgumentParser) -> None:
    flags.add_model(parser)
    flags.add_data(parser)
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="by default MODEL/report.html, or MODEL.html beside an export"
    )
    parser.add_argument("--shown", type=int, default=5, metavar="N", help="worst and best outputs; by default 5")
    flags.add_reading(parser)
    flags.add_search(parser, best_only=True)


def run(args: Namespace) -> None:
    flags.check_data(args)
    from condgen.folder import ModelFolder

    model, folder = flags.model(args), ModelFolder(args.model)
    # An export is made to be passed on, and a report holds data.
    out = args.out or (Path(f"{folder.path.resolve()}.html") if folder.is_exported else folder.report_path)
    examples = flags.examples(model, model.task_name(args.task), args) if args.data or args.target else None
    if examples is None:
        flags.refuse_reading(args)
    condgen.write_report(model, out, examples, split=args.split, task=args.task, shown=args.shown, **flags.search(args))
    print(f"The report is in {out}.", file=sys.stderr)
