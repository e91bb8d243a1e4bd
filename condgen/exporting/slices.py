"""Runs a large encoder on a few inputs at a time, so that its activations stay in the processor's cache.

The decoder still gets the whole batch, which it needs to make up for reading all its weights at each step.
"""

from collections.abc import Sequence

from condgen.exporting.graph import Graph, Value
from condgen.exporting.tracing import Traced

_MIN_WEIGHTS = 10_000_000  # a smaller encoder gains nothing
_POSITIONS = 256  # in a slice


def encode_in_slices(g: Graph, encoder: Traced, inputs: Sequence[Value], weights: int) -> list[Value]:
    """The encoder's outputs [B, ...] for `inputs` [B, S, ...]. It has so many `weights`."""
    if weights < _MIN_WEIGHTS:
        return encoder(g, inputs)
    rows = g.Max(g.Div([_POSITIONS], g.Shape(inputs[0], start=1, end=2)), 1)

    def body(index: Value, *earlier: Value) -> list[Value]:
        start = rows * index
        outputs = encoder(g, [g.Slice(tensor, start, start + rows, [0]) for tensor in inputs])
        return [g.value(True), *map(g.SequenceInsert, earlier, outputs)]

    slices = g.Squeeze((g.Shape(inputs[0], end=1) + rows - 1) / rows)
    empty = [g.SequenceEmpty(dtype=output.type.tensor_type.elem_type) for output in encoder.nodes.output]
    return [g.ConcatFromSequence(parts, axis=0) for parts in g.loop(body, slices, g.value(True), empty)]
