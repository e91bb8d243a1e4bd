"""condgen evaluate"""

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import condgen
from condgen.cli import flags
from condgen.cli.output import CutOff, as_json, print_scores, with_groups, write_rows
from condgen.errors import CondgenError
from condgen.folder import ModelFolder


def configure(parser: ArgumentParser) -> None:
    flags.add_model(parser)
    flags.add_data(parser)
    parser.add_argument("--output", type=Path, metavar="FILE", help="save each example: .tsv, .csv, .json or .jsonl")
    flags.add_metrics(parser, "the task's own")
    parser.add_argument("--json", action="store_true", help="print the scores as JSON")
    parser.add_argument("--search-errors", action="store_true", help="count search errors, by exact search")
    flags.add_reading(parser)
    flags.add_search(parser, best_only=True)


def run(args: Namespace) -> None:
    flags.check_data(args)
    if args.output and (args.output.is_dir() or not args.output.parent.is_dir()):
        raise CondgenError(f"--output {args.output} must name a file in a folder that exists.")
    if args.output and args.output.exists() and args.output.suffix.lower() not in (".csv", ".tsv", ".json", ".jsonl"):
        raise CondgenError(f"--output {args.output} exists, and may be an input of another kind. Choose another file.")
    model = flags.model(args)
    data_files = [path for task in model.config.tasks.values() for path in task.data.files()]
    inputs = filter(None, [args.data, args.source, *(args.target or []), *data_files, *ModelFolder(args.model).files()])
    if args.output and args.output.resolve() in [path.resolve() for path in inputs]:
        raise CondgenError(f"--output {args.output} is an input, or part of the model. Choose another file.")
    tasks = [model.task_name(args.task)] if args.task or args.data or args.target else list(model.config.tasks)
    examples = {task: flags.examples(model, task, args) for task in tasks}
    results = {
        task: model.evaluate(
            examples[task],
            metrics=flags.metrics(args, model.config.tasks[task].metrics),
            task=task,
            search_errors=args.search_errors,
            **flags.search(args),
        )
        for task in tasks
    }
    scores = {task: result.scores for task, result in results.items()}
    if args.json:
        print(as_json({task: with_groups(values) for task, values in scores.items()}))
    print_scores(scores, signatures_only=args.json)
    cut_off = CutOff()
    for task, result in results.items():
        for example, output in zip(examples[task], result.generations, strict=False):
            cut_off.add(example.place, output)
    cut_off.warn()
    if args.output:
        write_rows(args.output, _rows(results))


def _rows(results: Mapping[str, "condgen.Evaluation"]) -> list[dict[str, Any]]:
    return [
        ({"task": task} if len(results) > 1 else {})
        | {"source": sample.source}
        | ({"output": sample.output} if result.generations else {"log_prob": sample.reference_log_prob})
        | {"references": list(sample.references)}
        for task, result in results.items()
        for sample in result.samples
    ]
