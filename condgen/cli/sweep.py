"""condgen sweep"""

import math
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import condgen
from condgen.cli import flags
from condgen.cli.output import as_json, format_table, one_line
from condgen.config.document import parse_value
from condgen.errors import CondgenError


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("config", type=Path, metavar="CONFIG", help="a YAML file")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="gets a model folder for each run")
    parser.add_argument(
        "--vary", action="append", default=[], metavar="KEY=A,B", help="as in decoder.hidden=128,256; repeatable"
    )
    parser.add_argument("--seeds", type=int, nargs="+", metavar="N", help="as in 1 2 3; by default the file's own")
    parser.add_argument("--split", default="dev", help="what to score on; by default dev")
    parser.add_argument("--quiet", action="store_true", help="show no progress")
    flags.add_table(parser)
    flags.add_overrides(parser)


def run(args: Namespace) -> None:
    grid = dict(map(_parse_vary, args.vary))
    if len(grid) < len(args.vary):
        raise CondgenError("A key appears in two --vary flags. Give all its values in one.")
    results = condgen.sweep(
        args.config,
        args.out,
        grid,
        seeds=args.seeds,
        split=args.split,
        progress=not args.quiet,
        **flags.overrides(args),
    )
    if args.json:
        print(as_json([vars(result) | {"mean": result.mean, "spread": _spread(result)} for result in results]))
    else:
        print(format_table(_rows(results, numeric=args.table == "csv"), args.table), end="")


def _parse_vary(setting: str) -> tuple[str, Any]:
    key, equals, text = setting.partition("=")
    if not equals:
        raise CondgenError(f"--vary {setting}: write KEY=A,B, as in decoder.hidden=128,256.")
    values = parse_value(f"[{text}]", f"--vary {key}")
    return key.strip(), values[0] if len(values) == 1 and isinstance(values[0], list) else values


def _spread(result: "condgen.SweepResult") -> float | None:
    """The sample standard deviation over the seeds, or None for one seed."""
    import numpy as np

    return float(np.std(result.values, ddof=1)) if len(result.values) > 1 else None


def _rows(results: list["condgen.SweepResult"], numeric: bool) -> list[dict[str, Any]]:
    """A row for each point of the grid. If `numeric`, the mean and the standard deviation get a column each."""
    rows: dict[str, dict[str, Any]] = {}
    several = len({result.task for result in results}) > 1
    for result in results:
        shown = {key: value if numeric else one_line(value) for key, value in result.settings.items()}
        row = rows.setdefault(as_json(result.settings), shown)
        name, spread = f"{result.task} " * several + result.metric, _spread(result)
        if numeric:
            row |= {name: result.mean, f"{name} spread": spread}
        elif math.isnan(result.mean):
            row[name] = "failed"
        else:
            row[name] = f"{result.mean:.2f}" + ("" if spread is None else f" ± {spread:.2f}")
    return list(rows.values())
