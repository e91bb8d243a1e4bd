"""condgen update"""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

import condgen
from condgen.cli import flags
from condgen.cli.output import as_json, format_table


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a folder that 'condgen train' or 'update' wrote")
    about = "a server's log, or a file like the model's data; line files as SOURCE TARGET"
    parser.add_argument("new", type=Path, nargs="+", metavar="NEW", help=about)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the updated model's folder")
    parser.add_argument("--task", help="which task the rows are for, if the model has several")
    parser.add_argument("--schema", type=Path, metavar="FILE", help="a JSON Schema that adds to the model's")
    parser.add_argument("--prompt", type=Path, metavar="FILE", help="the job's system prompt, if it is not the model's")
    about = "rows like the whole traffic, to take the place of dev"
    parser.add_argument("--calibrate-on", type=Path, metavar="DATA", help=about)
    parser.add_argument("--overwrite", action="store_true", help="start afresh; else a run in DIR goes on")
    parser.add_argument("--quiet", action="store_true", help="show no progress")
    parser.add_argument("--json", action="store_true", help="print JSON, not a table")
    flags.add_overrides(parser)
    flags.add_reading(parser)


def run(args: Namespace) -> None:
    options = {name: getattr(args, name) for name in ("out", "task", "schema", "prompt", "calibrate_on", "overwrite")}
    options |= {"progress": not args.quiet, **flags.overrides(args)}
    rows = condgen.update(args.model, args.new, **flags.reading(args) | options).comparison
    print(as_json(rows) if args.json else format_table(rows, "markdown").rstrip())
    if not args.quiet:
        print(f"The updated model is in {args.out}.", file=sys.stderr)
