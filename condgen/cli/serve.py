"""condgen serve"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import condgen
from condgen.cli import flags
from condgen.config.address import read_prompt_file
from condgen.errors import CondgenError


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a folder that 'condgen train' or 'export' wrote")
    parser.add_argument("--host", default="127.0.0.1", help="by default only this machine can connect")
    parser.add_argument("--port", type=int, default=8000, help="by default 8000; 0 takes a free one")
    parser.add_argument(
        "--example",
        action="append",
        default=[],
        metavar="[TASK=]FILE",
        help="the page offers this file's first input, and every client can read it; one for each task",
    )
    flags.add_fallback(parser)
    parser.add_argument("--log", type=Path, metavar="FILE", help="append what the fallback answers, in format: chat")
    flags.add_device(parser)
    flags.add_overrides(parser)


def run(args: Namespace) -> None:
    prompt, args.prompt = args.prompt and read_prompt_file(args.prompt), None  # it is the job's, also with no LLM
    fallback, model = flags.fallback(args), flags.model(args)
    examples = dict(_read_example(model, argument) for argument in args.example)
    example = examples if len(model.config.tasks) > 1 else examples.get(model.task_name())
    condgen.serve(
        model, host=args.host, port=args.port, example=example, fallback=fallback, log=args.log, prompt=prompt
    )


def _read_example(model: "condgen.Model", argument: str) -> tuple[str, "condgen.Example"]:
    """The task that [TASK=]FILE is for, and the file's first input."""
    task, equals, file = argument.partition("=")
    if not equals or task not in model.config.tasks:
        if len(model.config.tasks) > 1:
            raise CondgenError(f"--example {argument}: write TASK=FILE, with one of: {', '.join(model.config.tasks)}.")
        task, file = model.task_name(), argument
    example = next(iter(model.read(file, task=task)), None)
    if example is None:
        raise CondgenError(f"--example {argument}: the file holds no input. Name another.")
    return task, example
