"""condgen evaluate"""

import re
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import condgen
from condgen.cli import flags
from condgen.cli.output import TABLES, CutOff, as_json, print_parts, print_scores, print_usage, with_fields, write_rows
from condgen.errors import CondgenError
from condgen.folder import ModelFolder

_JUDGEMENT = "confidence", "accepted", "answered_by"
# The columns whose names a field cannot take.
_COLUMN = re.compile(r"task|source|output(\..*)?|references|reference \d+|wrong_fields|" + "|".join(_JUDGEMENT))


def configure(parser: ArgumentParser) -> None:
    flags.add_model(parser)
    flags.add_data(parser)
    parser.add_argument("--output", type=Path, metavar="FILE", help="save each example: .tsv, .csv, .json or .jsonl")
    flags.add_metrics(parser, "the task's own")
    parser.add_argument("--json", action="store_true", help="print the scores as JSON")
    parser.add_argument("--search-errors", action="store_true", help="count search errors, by exact search")
    flags.add_fallback(parser)
    flags.add_reading(parser)
    flags.add_search(parser, best_only=True)


def run(args: Namespace) -> None:
    flags.check_data(args)
    if args.output and (args.output.is_dir() or not args.output.parent.is_dir()):
        raise CondgenError(f"--output {args.output} must name a file in a folder that exists.")
    if args.output and args.output.exists() and args.output.suffix.lower() not in (*TABLES, ".json", ".jsonl"):
        raise CondgenError(f"--output {args.output} exists, and may be an input of another kind. Choose another file.")
    model, fallback = flags.model(args), flags.fallback(args)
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
            fallback=fallback,
            **flags.search(args),
        )
        for task in tasks
    }
    if args.output:  # first, since a reader of the scores, such as head, may end the command
        rows = [
            ({"task": task} if len(results) > 1 else {}) | row
            for task, result in results.items()
            for row in _rows(result, model.codec(task).tokenizer, is_table=args.output.suffix.lower() in TABLES)
        ]
        write_rows(args.output, rows)
    scores = {task: result.scores for task, result in results.items()}
    if args.json:
        print(as_json({task: with_fields(result.scores) | _parts(result) for task, result in results.items()}))
    print_scores(scores, signatures_only=args.json)
    cut_off = CutOff()
    for task, result in results.items():
        if not args.json:
            print_parts(result.parts, f"{task}  " * (len(results) > 1))
        for example, output in zip(examples[task], result.generations, strict=False):
            cut_off.add(example.place, output)
    cut_off.warn()
    print_usage(fallback)


def _parts(result: "condgen.Evaluation") -> dict[str, Any]:
    parts = {name: {"share": part.share, **part.scores} for name, part in result.parts.items()}
    return {"parts": parts} if parts else {}


def _rows(result: "condgen.Evaluation", tokenizer: "condgen.Tokenizer", *, is_table: bool) -> list[dict[str, Any]]:
    """A row for each example. Records are objects, and in a table each of their fields has a column too."""
    from condgen.evaluation.fields import as_record, values_by_path, wrong_fields
    from condgen.evaluation.scores import make_metrics

    rows: list[dict[str, Any]] = [
        {"source": sample.source}
        | ({"output": sample.output} if result.generations else {"log_prob": sample.reference_log_prob})
        | {"references": list(sample.references)}
        for sample in result.samples
    ]
    for row, output in zip(rows, result.generations, strict=False):
        row |= {name: value for name in _JUDGEMENT if (value := getattr(output, name)) is not None}
    if not (tokenizer.writes_records and result.generations):
        return rows
    metrics = make_metrics(tokenizer.default_metrics).values()
    for row, sample, output in zip(rows, result.samples, result.generations, strict=True):
        references = [as_record(reference) for reference in sample.references]
        row |= {"output": output.record, "references": references, "wrong_fields": wrong_fields(metrics, sample)}
    if is_table:
        records = (record for row in rows for record in (row["output"], *row["references"]))
        paths = sorted({path for record in records for path in values_by_path(record)})
        for row in rows:
            row |= {"wrong_fields": ", ".join(row["wrong_fields"])} | _cells(values_by_path(row["output"]), paths)
    return rows


def _cells(values: dict[str, Any], paths: list[str]) -> dict[str, Any]:
    """A cell for each path. It is empty where the record lacks the field; null and booleans are spelt as in JSON."""
    cells = {f"output.{path}" if _COLUMN.fullmatch(path) else path: values.get(path, "") for path in paths}
    return {name: as_json(value) if isinstance(value, bool | None) else value for name, value in cells.items()}
