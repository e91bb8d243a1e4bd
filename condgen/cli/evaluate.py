"""condgen evaluate"""

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import condgen
from condgen.cli import flags
from condgen.cli.printing import as_json, print_scores
from condgen.cli.tables import write_rows
from condgen.data.examples import Example, group_by_source
from condgen.errors import CondgenError


def configure(parser: ArgumentParser) -> None:
    flags.add_model(parser)
    parser.add_argument("data", nargs="?", type=Path, metavar="DATA", help="a record file with sources and targets")
    parser.add_argument("--split", help="train, dev or test (the default) of the model's own data")
    parser.add_argument("--source", type=Path, metavar="FILE", help="the inputs")
    parser.add_argument(
        "--target", type=Path, nargs="+", action="extend", metavar="FILE", help="line-aligned references"
    )
    parser.add_argument(
        "--output",
        type=Path,
        metavar="FILE",
        help="keep source, output and references: .tsv, .csv, .json, else JSON Lines",
    )
    flags.add_metrics(parser, "the task's own")
    parser.add_argument("--json", action="store_true", help="print the scores as JSON")
    parser.add_argument(
        "--search-errors", action="store_true", help="tell search errors from model errors, by exact search"
    )
    flags.add_reading(parser)
    flags.add_search(parser)


def run(args: Namespace) -> None:
    if sum(map(bool, (args.data, args.split, args.target))) > 1 or (args.source and not args.target):
        raise CondgenError("Give one of: a record file, --split, or --source with --target.")
    if args.output and (args.output.is_dir() or not args.output.parent.is_dir()):
        raise CondgenError(f"--output {args.output} must name a file in a folder that exists.")
    from condgen.model.folder import ModelFolder

    model = flags.model(args)
    own = [path for task in model.config.tasks.values() for path in task.data.files()]
    read = filter(None, [args.data, args.source, *(args.target or []), *own, *ModelFolder(args.model).files()])
    if args.output and args.output.resolve() in [path.resolve() for path in read]:
        raise CondgenError(f"--output {args.output} is an input, or part of the model. Choose another file.")
    tasks = [model.task(args.task).name] if args.task or args.data or args.target else list(model.config.tasks)
    results = {
        task: model.evaluate(
            chosen_examples(model, task, args),
            metrics=flags.metrics(args, model.config.tasks[task].metrics),
            task=task,
            search_errors=args.search_errors,
            **flags.search(args),
        )
        for task in tasks
    }
    scores = {task: result.scores for task, result in results.items()}
    if args.json:
        print(as_json(scores))
    print_scores(scores, signatures_only=args.json)
    if args.output:
        write_rows(args.output, _rows(results))


def chosen_examples(model: "condgen.Model", task: str, args: Namespace) -> list[Example]:
    if args.target:
        return list(model.read(args.source, references=args.target, task=task, **flags.reading(args)))
    if args.data:
        rows = model.read(args.data, references=True, task=task, **flags.reading(args))
        return group_by_source(rows) if model.task(task).encoders else list(rows)
    flags.refuse_reading(args)
    return model.examples(args.split or "test", task=task)


def _rows(results: Mapping[str, "condgen.Evaluation"]) -> list[dict[str, Any]]:
    return [
        ({"task": task} if len(results) > 1 else {})
        | {"source": sample.source}
        | ({"output": sample.output} if result.generations else {"log_prob": sample.reference_log_prob})
        | {"references": list(sample.references)}
        for task, result in results.items()
        for sample in result.samples
    ]
