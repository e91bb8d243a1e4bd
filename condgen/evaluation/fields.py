"""Records field by field, as tables and reports show them."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from condgen.interfaces.metric import Metric, Sample


def as_record(text: str) -> dict[str, Any] | None:
    """The object that a text is the JSON of, if it is one."""
    try:
        return json.loads(text) if text.lstrip().startswith("{") else None
    except (ValueError, RecursionError):
        return None


def are_records(texts: Sequence[str]) -> bool:
    """Whether most of the texts are JSON objects. The others are then mistakes."""
    return sum(as_record(text) is not None for text in texts) > len(texts) / 2


def wrong_fields(metrics: Iterable[Metric], sample: Sample) -> list[str]:
    """The paths at which any of the metrics finds the output wrong; none if the sample has no reference."""
    return sorted({path for metric in metrics if any(sample.references) for path in metric.wrong_fields(sample)})


def values_by_path(record: Mapping[str, Any] | None) -> dict[str, Any]:
    """The record's values by paths such as "price.amount". A path through an array, "stops[].city", has a list."""
    values: dict[str, Any] = {}
    for name, member in (record or {}).items():
        for path, value, is_in_array in _leaves(member, name, is_in_array=False):
            earlier = values.get(path)
            values[path] = [*(earlier if isinstance(earlier, list) else []), value] if is_in_array else value
    return values


def _leaves(value: Any, path: str, *, is_in_array: bool) -> Iterator[tuple[str, Any, bool]]:
    if isinstance(value, dict) and value:
        for name, member in value.items():
            yield from _leaves(member, f"{path}.{name}", is_in_array=is_in_array)
    elif isinstance(value, list) and value:
        for item in value:
            yield from _leaves(item, f"{path}[]", is_in_array=True)
    else:
        yield path, value, is_in_array
