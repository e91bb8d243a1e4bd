"""Sets of (subject, predicate, object) triples, in an order that does not depend on the one that they came in."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

Triple = tuple[str, str, str]
FIELDS = "subject", "predicate", "object"


def as_triples(value: Any) -> list[Triple] | None:
    """The triples of a list of records that have just the three `FIELDS`; or None for any other value.

    They follow the graph depth first from its roots, which is about the order in which a text states them.
    """
    if not (isinstance(value, list | tuple) and value and all(isinstance(row, Mapping) for row in value)):
        return None
    rows = [{str(key).strip().casefold(): cell for key, cell in row.items()} for row in value]
    if not all(row.keys() == {*FIELDS} and all(isinstance(c, str | int | float) for c in row.values()) for row in rows):
        return None
    edges: dict[str, list[Triple]] = defaultdict(list)
    for subject, predicate, object in sorted([str(row[field]).strip() for field in FIELDS] for row in rows):
        edges[subject].append((subject, predicate, object))
    objects = {triple[2] for outgoing in edges.values() for triple in outgoing}
    ordered: list[Triple] = []
    for root in sorted(edges, key=objects.__contains__):  # a cycle has no root, so its subjects come last
        stack = edges.pop(root, [])[::-1]
        while stack:
            ordered.append(stack.pop())
            stack += edges.pop(ordered[-1][2], [])[::-1]
    return ordered
