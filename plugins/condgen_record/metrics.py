"""Compares records field by field."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import condgen
from condgen_record.schema import canonical, parse_record

Fields = Counter[tuple[str, str]]  # each value, as JSON, with its path


class FieldF1(condgen.Metric):
    """The F1 of the records' values, each with its path, over all examples (micro-averaged).

    The items of an array count in any order. An output is compared with the reference that it agrees with best.
    """

    def statistics(self, samples: Sequence[condgen.Sample]) -> list[tuple[int, int]]:
        pairs = map(_fields, samples)
        return [(2 * (written & wanted).total(), written.total() + wanted.total()) for written, wanted in pairs]

    def score(self, totals: Sequence[float]) -> float:
        return 100 * totals[0] / totals[1] if totals[1] else 100.0

    def by_field(self, samples: Sequence[condgen.Sample]) -> dict[str, condgen.FieldScore]:
        right, written, wanted = Counter[str](), Counter[str](), Counter[str]()
        for output, reference in map(_fields, samples):
            for counts, fields in ((right, output & reference), (written, output), (wanted, reference)):
                counts.update(path for path, _ in fields.elements())
        return {
            path: condgen.FieldScore(
                precision=100 * right[path] / written[path] if written[path] else None,
                recall=100 * right[path] / wanted[path] if wanted[path] else None,
                support=wanted[path],
            )
            for path in sorted(written | wanted)
        }

    def wrong_fields(self, sample: condgen.Sample) -> list[str]:
        written, wanted = _fields(sample)
        if paths := sorted({path for path, _ in (written - wanted) + (wanted - written)}):
            return paths
        # With all values right, only the order or the pairing within arrays can be wrong.
        is_right = not written or canonical(parse_record(sample.output)) in map(
            canonical, map(parse_record, sample.references)
        )
        return [] if is_right else sorted({path for path, _ in written if "[]" in path})


def _fields(sample: condgen.Sample) -> tuple[Fields, Fields]:
    """Those of the output, which has none if it is no record; and those of the nearest reference."""
    try:
        written = Counter(_values(parse_record(sample.output), ""))
    except condgen.CondgenError:
        written = Counter()
    references = (Counter(_values(parse_record(reference), "")) for reference in sample.references)
    return written, min(references, key=lambda wanted: ((written - wanted) + (wanted - written)).total())


def _values(value: Any, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict) and (value or not path):
        for name, inner in value.items():
            yield from _values(inner, f"{path}.{name}" if path else name)
    elif isinstance(value, list):
        for item in value:
            yield from _values(item, f"{path}[]")
    else:
        yield path, canonical(value)
