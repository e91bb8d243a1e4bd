"""The graph's contract: its settings, and the checks that make a wrong input an error in every runtime.

ONNX has no assertion. A check is a Gather that is out of bounds if the rule is broken, and runtimes report its name.
"""

from collections.abc import Iterator, Mapping
from functools import reduce

import numpy as np

from condgen.config.search import SearchOptions
from condgen.data.codec import Codec
from condgen.data.featurizers import TextFeaturizer
from condgen.exporting.graph import INT, Graph, Value
from condgen.inference.onnx_backend import graph_settings
from condgen.interfaces.featurizer import Featurizer
from condgen.interfaces.tokens import PAD

Rule = tuple[str, Value]  # what it demands, and truth values of any shape, which must all be true
_FOR_TEXT = "min_length", "no_repeat_ngram"


def checked_settings(
    graph: Graph, codec: Codec, options: SearchOptions, limit: int, inputs: Mapping[str, Value]
) -> dict[str, Value]:
    """Adds the settings as optional inputs. Their values come only once they and the other `inputs` are checked."""
    if codec.tokenizer.grammar is not None:
        options = options.changed(dict.fromkeys(_FOR_TEXT))
    settings = {
        name: graph.optional_input(name, default, ["inputs or 1"] * default.ndim)
        for name, default in graph_settings(options, [limit]).items()
    }
    rules = [*_setting_rules(graph, codec, settings), *_input_rules(graph, codec, inputs)]
    zero = reduce(Value.__add__, (_zero_if_kept(graph, *rule) for rule in rules))
    return {name: value if name in ("margin", "length_penalty") else value + zero for name, value in settings.items()}


def _zero_if_kept(g: Graph, demand: str, holds: Value) -> Value:
    return g.Gather([0], g.ReduceMax(g.Cast(g.Not(holds), to=INT), keepdims=0), name=demand)


def _setting_rules(g: Graph, codec: Codec, settings: Mapping[str, Value]) -> Iterator[Rule]:
    ranges = {
        "beam": (1, 10_000),
        "n_best": (1, "beam"),
        "runners_up": (0, 10_000),
        "max_length": (1, 100_000),
        "min_length": (0, "max_length"),
        "no_repeat_ngram": (0, 100_000),
        "margin": (0.0, np.inf),
        "length_penalty": (0.0, 10.0),
    }
    for name, (least, most) in ranges.items():
        value = settings[name]
        if name in _FOR_TEXT and codec.tokenizer.grammar is not None:
            yield f"{name} must be 0 for a model that writes records", g.Equal(value, 0)
        else:
            bound = settings[most] if isinstance(most, str) else most
            yield f"{name} must be from {least} to {most}", (value >= least) & g.LessOrEqual(value, bound)


def _input_rules(g: Graph, codec: Codec, inputs: Mapping[str, Value]) -> Iterator[Rule]:
    for name, source in codec.sources.items():
        name = name or "source"
        masks = {key: value for key, value in inputs.items() if key.startswith(f"{name}.") and key.endswith(".mask")}
        key, mask = next(iter(masks.items()))  # that of the first array, which has a row for each position
        yield from _source_rules(g, source.featurizer, key.removesuffix(".mask"), inputs)
        if codec.copies:
            yield from _slot_rules(g, codec, source.featurizer, name, inputs, _count(g, mask))
    if codec.tokenizer.grammar is not None:
        tokens, boundaries = inputs["spans.tokens"], inputs["spans.boundaries"]
        yield "spans.boundaries must have the shape of spans.tokens", g.Equal(g.Shape(tokens), g.Shape(boundaries))
        yield "spans.tokens must not be negative", tokens >= 0
        ends = g.Equal(g.ReduceMax(boundaries, [1]), 2) & (g.ReduceMin(boundaries, [1]) >= 0)
        yield "spans.boundaries must hold 0, 1 or 2, begin with 1 and end with 2", ends & (_first(g, boundaries) > 0)


def _source_rules(g: Graph, featurizer: Featurizer, name: str, inputs: Mapping[str, Value]) -> Iterator[Rule]:
    array, mask = inputs[name], inputs[f"{name}.mask"]
    if featurizer.tokenizer is None:  # a picture has no padding, so its graph may need no mask
        return
    yield f"{name}.mask must have the shape of {name}", g.Equal(g.Shape(array, end=2), g.Shape(mask))
    count = _count(g, mask)
    yield f"{name}.mask must be true from each row's start", g.Equal(mask, count > _columns(g, mask)) & (count > 0)
    if name.endswith(f".{featurizer.token_array}"):
        yield f"{name} must not be negative", array >= 0
        if type(featurizer) is TextFeaturizer and featurizer.tokenizer.pad == PAD:
            yield f"{name}.mask must be true where {name} is not 0", g.Equal(mask, array > PAD)
            last = g.GatherElements(array, count - 1, axis=1)
            yield f"{name} must end in STOP", g.Equal(last, featurizer.tokenizer.stop)


def _slot_rules(
    g: Graph, codec: Codec, featurizer: Featurizer, source: str, inputs: Mapping[str, Value], length: Value
) -> Iterator[Rule]:
    """`length` [B, 1] is the number of each input's positions."""
    name = f"{source}.copy.positions"
    tokens, positions = inputs[f"{source}.copy.tokens"], inputs[name]
    yield f"{name} must have the shape of {source}.copy.tokens", g.Equal(g.Shape(tokens), g.Shape(positions))
    yield f"{source}.copy.tokens must not be negative", tokens >= 0
    yield f"{source}.copy.tokens must end in 0", g.Equal(g.Gather(tokens, -1, axis=1), PAD)
    earlier = g.Pad(g.Slice(positions, [0], [-1], [1]), [1, 0], 0, [1])
    yield f"{name} must never fall", (positions >= earlier) | g.Equal(tokens, PAD)
    yield f"{name} must not be negative", positions >= 0
    if featurizer.tokenizer is not None:  # whose positions are tokens
        yield f"{name} must lie within the input", length > positions
        tokenizer = codec.tokenizer
        opens_word = [tokenizer.written(token, id).startswith(" ") for id, token in enumerate(tokenizer.tokens)]
        opens = g.Gather([*opens_word, False], g.Min(tokens, len(opens_word))) & (_columns(g, tokens) > 0)
        is_stuck = g.Equal(g.ReduceMax(positions, [1]), 0) & (length > 3)
        yield f"{name} must follow the input, and not be all 0", g.Not(opens & is_stuck)


def _count(g: Graph, mask: Value) -> Value:
    return g.ReduceSum(g.Cast(mask, to=INT), [1])


def _columns(g: Graph, array: Value) -> Value:
    return g.Range(0, g.Gather(g.Shape(array), 1), 1)


def _first(g: Graph, array: Value) -> Value:
    return g.Gather(array, [0], axis=1)
