"""How results are written to standard output."""

import json
import math
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import condgen

_BREAKS = re.compile("[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")  # all that some reader takes for a line's end


def as_json(value: Any) -> str:
    """Strict JSON on one line: a number that is not finite becomes null."""
    text = json.dumps(_finite(value), ensure_ascii=False, default=_plain)
    return _BREAKS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def one_line(value: Any) -> str:
    return _BREAKS.sub(" ", str(value)) if isinstance(value, str | Path) else "" if value is None else as_json(value)


def generation_fields(output: "condgen.Generation") -> dict[str, Any]:
    """Without those that were not asked for."""
    fields = vars(output) | {
        "details": list(map(vars, output.details)),
        "n_best": list(map(generation_fields, output.n_best)),
    }
    return {name: value for name, value in fields.items() if value is not None and value != []}


def print_scores(scores: Mapping[str, "condgen.Scores"], *, signatures_only: bool = False) -> None:
    """A line for each metric. Beside JSON, the signatures go to standard error."""
    for task, values in scores.items():
        prefix = f"{task}  " if len(scores) > 1 else ""
        width = max(map(len, values))
        for name, value in values.items():
            signature = values.signatures.get(name, "")
            if not signatures_only:
                print(f"{prefix}{name:{width}}  {value:6.2f}  {signature}".rstrip())
            elif signature:
                print(f"{prefix}{name}: {signature}", file=sys.stderr)


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
