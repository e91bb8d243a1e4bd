"""condgen compare"""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import condgen
from condgen.cli import flags
from condgen.cli.output import as_json, format_table
from condgen.errors import CondgenError
from condgen.registry import registry


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "systems", type=Path, nargs="+", metavar="SYSTEM", help="models or output files, baseline first"
    )
    parser.add_argument("--split", help="train, dev or test (the default) of the first model's data")
    parser.add_argument("--data", type=Path, metavar="FILE", help="a record file with sources and targets")
    parser.add_argument("--source", type=Path, metavar="FILE", help="the inputs")
    parser.add_argument("--target", "--ref", type=Path, nargs="+", action="extend", metavar="FILE", help="references")
    parser.add_argument("--trials", type=int, default=1000, metavar="N", help="resamplings; by default 1,000")
    flags.add_metrics(parser, "the first model's, or as for 'metrics'")
    flags.add_table(parser)
    flags.add_loading(parser)
    flags.add_output_fields(parser)
    flags.add_reading(parser)
    flags.add_search(parser, best_only=True)


def run(args: Namespace) -> None:
    flags.check_data(args)
    registry.load_plugins(args.plugin)
    folders = [path for path in args.systems if path.is_dir()]
    models = {path: condgen.load(path, device=args.device, **flags.overrides(args)) for path in folders}
    outputs, references, sources, metrics = _from_models(models, args) if models else _from_files(args)
    systems = {}
    for number, path in enumerate(args.systems, 1):
        systems[f"{path} ({number})" if str(path) in systems else str(path)] = outputs[path]
    results = condgen.compare(systems, references, metrics, sources=sources, trials=args.trials)
    if args.json:
        print(as_json(list(map(vars, results))))
    else:
        print(
            format_table([vars(row) if args.table == "csv" else _formatted(row) for row in results], args.table), end=""
        )


def _from_models(models: dict[Path, "condgen.Model"], args: Namespace) -> tuple[dict[Path, Any], Any, Any, Any]:
    from condgen.evaluation.files import read_outputs_for

    first = next(iter(models.values()))
    task = first.task_name(args.task if len(first.config.tasks) > 1 else None)
    examples, metrics = flags.examples(first, task, args), flags.metrics(args, first.config.tasks[task].metrics)
    sources = [example.source for example in examples]
    outputs: dict[Path, Any] = {
        path: read_outputs_for(path, sources, args.hyp_field, args.key, args.encoding or "utf-8")
        for path in args.systems
        if path not in models
    }
    for path, model in models.items():
        model_task = args.task if len(model.config.tasks) > 1 else None
        outputs[path] = model.evaluate(examples, metrics=metrics, task=model_task, **flags.search(args))
    return outputs, [example.references for example in examples], sources, metrics


def _from_files(args: Namespace) -> tuple[dict[Path, Any], Any, Any, Any]:
    from condgen.evaluation.files import read_outputs

    if not (args.target or args.data):
        raise CondgenError("No system is a model's folder, so the references must be named. Pass --target.")
    outputs = {}
    for path in args.systems:
        outputs[path], references, sources = read_outputs(
            path,
            args.target or [args.data],
            sources=args.source,
            output_field=args.hyp_field,
            reference_field=args.ref_field,
            key=args.key,
            options=flags.reading(args),
            in_order_of_references=True,  # which all systems share
        )
    return outputs, references, sources, flags.metrics(args, flags.usual_metrics(references))


def _formatted(row: "condgen.Comparison") -> dict[str, str]:
    interval, p = f"{row.low:.2f}–{row.high:.2f}", "" if row.p is None else f"{row.p:.3f}"
    return {"system": row.system, "metric": row.metric, "score": f"{row.score:.2f}", "95% interval": interval, "p": p}
