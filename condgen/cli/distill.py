"""condgen distill"""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

import condgen
from condgen.cli import flags
from condgen.cli.output import as_json, format_table


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("teacher", metavar="TEACHER", help="a folder that 'condgen train' wrote, or an LLM's address")
    parser.add_argument("unlabelled", type=Path, nargs="*", metavar="UNLABELLED", help="inputs, as for 'generate'")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the student's folder")
    parser.add_argument("--task", help="which task, if the teacher has several")
    parser.add_argument("--overwrite", action="store_true", help="start the student afresh; else a run in DIR goes on")
    parser.add_argument("--quiet", action="store_true", help="show no progress")
    parser.add_argument("--json", action="store_true", help="print JSON, not a table")
    flags.add_overrides(parser)
    group = flags.add_endpoint(parser, "--teacher-model", "the student remembers it")
    group.add_argument("--schema", type=Path, metavar="FILE", help="a JSON Schema for its answers and the student's")
    group.add_argument("--dev", type=Path, metavar="FILE", help="records with true targets, to score both on")
    flags.add_reading(parser, "For the files of an LLM: the inputs, and --dev.")


def run(args: Namespace) -> None:
    options = {"task": args.task, "overwrite": args.overwrite, "progress": not args.quiet, **flags.overrides(args)}
    teacher = flags.endpoint(args.teacher, args, schema=args.schema and condgen.read_json(args.schema)) or args.teacher
    files = {"dev": args.dev, "reading": flags.reading(args)}
    rows = condgen.distill(teacher, args.unlabelled, out=args.out, **files, **options).comparison
    print(as_json(rows) if args.json else format_table(rows, "markdown").rstrip())
    if not args.quiet:
        print(f"The student is in {args.out}.", file=sys.stderr)
