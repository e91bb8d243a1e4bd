"""Builds a task's whole graph: its traced encoders, its decoder's traced first and later steps, and the search."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import onnx
import torch
from torch import Tensor, nn

from condgen.config.search import SearchOptions
from condgen.data.codec import Item
from condgen.errors import Unexportable
from condgen.exporting.contract import checked_settings
from condgen.exporting.graph import FLOAT, INT, Graph, Value
from condgen.exporting.search import BeamSearch, StepFunction
from condgen.exporting.slices import encode_in_slices
from condgen.exporting.tracing import Traced, tensors_in, trace
from condgen.inference.onnx_backend import graph_inputs
from condgen.interfaces.decoder import Decoder
from condgen.interfaces.encoder import Encoder, Memory, Slots
from condgen.interfaces.featurizer import Arrays, Features, pad_arrays
from condgen.interfaces.language_model import State, Survivors, map_tensors
from condgen.model.task import Task
from condgen.search.grammar import Progress, Spans

# Inputs in the batch that is traced, and in the one that checks the trace. They fall where all other sizes rise, so
# that tracing can tell them apart.
_ROWS = 5, 2


@dataclass(frozen=True)
class TracedDecoder:
    start: Traced  # (STARTs, memories, slots) → (log-probabilities, fixed, moving)
    step: Traced  # (tokens, fixed, moving) → (log-probabilities, moving)
    orders: list[list[int] | None]  # for each fixed tensor, any other order of its axes that `step` takes it in


@torch.no_grad()
def build_graph(graph: Graph, task: Task, items: Sequence[Item], options: SearchOptions, limit: int) -> onnx.ModelProto:
    """Traces `task` on a few `items`, whose frozen stages have not run. `options` and `limit` become the defaults."""
    memories, slots = [], []  # for each source, those of two batches
    inputs: list[Value] = []  # in the graph, the tensors of all memories, and then of all slots
    slot_inputs: list[Value] = []
    items = sorted(items, key=task.codec.lengths)
    arrays = graph_inputs(task.codec, items)
    named: dict[str, Value] = {}  # the graph's inputs

    def add_input(name: str, first: Tensor, second: Tensor) -> Value:
        length = first.size(1) if first.size(1) == second.size(1) else f"{name.removesuffix('.mask')}.length"
        named[name] = graph.input(name, arrays[name], ["inputs", length, *first.shape[2:]])
        return named[name]

    for index, (source, encoder) in enumerate(zip(task.codec.sources, task.encoders, strict=True)):
        assert isinstance(encoder, Encoder)
        traced, batches = trace_encoder(encoder, [item.sources[index] for item in items])
        names = [f"{source or 'source'}.{name}{suffix}" for suffix in ("", ".mask") for name in batches[0].tensors]
        given = list(map(add_input, names, *map(tensors_in, batches)))
        inputs += encode_in_slices(graph, traced, given, sum(weight.numel() for weight in encoder.parameters()))
        memories.append([encode(encoder, batch) for batch in batches])
        if task.codec.copies:
            slots.append([Slots(**batch.tensors) for batch in _two_batches([item.slots[index] for item in items])])
            names = [f"{source or 'source'}.copy.{name}" for name in ("tokens", "positions")]
            slot_inputs += map(add_input, names, *map(tensors_in, slots[-1]))
    decoder = trace_decoder(task, memories, slots)
    if task.automaton is not None:
        spans = [Spans(**batch.tensors) for batch in _two_batches(list(map(task.codec.spans, items)))]
        span_inputs = list(map(add_input, [f"spans.{name}" for name in Spans._fields], *spans))

    settings = checked_settings(graph, task.codec, options, limit, named)
    rows = graph.Shape([*inputs, settings["max_length"]][0], end=1)
    starts = graph.Expand(task.codec.start, graph.Concat(rows, [1], axis=0))
    log_probs, *state = decoder.start(graph, [starts, *inputs, *slot_inputs])
    fixed = [
        graph.Transpose(value, perm=order) if order else value
        for value, order in zip(state, decoder.orders, strict=False)
    ]
    moving = state[len(fixed) :]

    def step(tokens: Value, fixed: list[Value], moving: list[Value]) -> list[Value]:
        return decoder.step(graph, [tokens, *fixed, *moving])

    search: tuple[StepFunction, list[Value], list[Value]] = step, fixed, moving
    if task.automaton is not None:
        log_probs, search = _within_grammar(graph, task, spans, span_inputs, log_probs, *search)
    tokens, scores, totals = BeamSearch(graph, settings, task.codec.tokenizer.stop, log_probs).run(*search)
    shape = ["inputs", "n_best"]
    outputs = {"tokens": (tokens, INT, [*shape, "length"]), "scores": (scores, FLOAT, shape)}
    return graph.build(outputs | {"log_probs": (totals, FLOAT, shape)})


def _within_grammar(
    graph: Graph,
    task: Task,
    batches: Sequence[Spans],
    inputs: list[Value],
    first: Value,
    step: StepFunction,
    fixed: list[Value],
    moving: list[Value],
) -> tuple[Value, tuple[StepFunction, list[Value], list[Value]]]:
    """The `first` log-probabilities, the step and its state, all with the task's grammar added."""
    automaton = task.automaton
    assert automaton is not None

    def start(scores: Tensor, spans: Spans) -> tuple[Tensor, Progress]:
        return automaton.restrict(scores, spans, progress := automaton.start(spans)), progress

    def advance(tokens: Tensor, scores: Tensor, spans: Spans, progress: Progress) -> tuple[Tensor, Progress]:
        return automaton.restrict(scores, spans, progress := automaton.advance(tokens, spans, progress)), progress

    starting, later = [], []
    for width, spans in enumerate(batches, 2):  # the two differ in every size that may vary
        scores = torch.zeros(len(spans.tokens), 1, task.codec.size + width)
        allowed, progress = start(scores, spans)
        tokens = allowed.argmax(2).repeat(1, width)
        progress = Progress(*map(Survivors(torch.zeros_like(tokens)).take, progress))
        starting.append((scores, spans))
        later.append((tokens, scores.repeat(1, width, 1), spans, progress))
    traced_start, traced_advance = (
        trace(automaton, automaton, start, *starting),
        trace(automaton, automaton, advance, *later),
    )
    first, *progress_values = traced_start(graph, [first, *inputs])

    def restricted_step(tokens: Value, all_fixed: list[Value], all_moving: list[Value]) -> list[Value]:
        scores, *moved = step(tokens, all_fixed[: len(fixed)], all_moving[: len(moving)])
        scores, *advanced = traced_advance(
            graph, [tokens, scores, *all_fixed[len(fixed) :], *all_moving[len(moving) :]]
        )
        return [scores, *moved, *advanced]

    return first, (restricted_step, [*fixed, *inputs], [*moving, *progress_values])


def encode(encoder: Encoder, batch: Features) -> Memory:
    return replace(encoder(batch if encoder.frozen is None else encoder.frozen(batch)), losses={})


def trace_encoder(encoder: Encoder, values: Sequence[Arrays]) -> tuple[Traced, list[Features]]:
    """The encoder's trace, and the two batches that it was traced and checked on."""
    batches = _two_batches(values)
    plain = _two_batches(values, extra=0)
    # A picture's height is fixed, and a text's length is not, even if these values are all of one length.
    with suppress(Exception):
        if torch.allclose(encode(encoder, batches[1]).summary, encode(encoder, plain[1]).summary, 1e-3, 1e-3):
            plain = batches
    return trace(encoder, encoder, partial(encode, encoder), plain[:1], plain[1:]), plain


def trace_decoder(task: Task, memories: Sequence[Sequence[Memory]], slots: Sequence[Sequence[Slots]]) -> TracedDecoder:
    """Traces the first step and a later one. For each source, `memories` and `slots` hold those of two batches."""
    decoder, weights = task.decoder, nn.ModuleList([task.bridges, task.decoder])
    if not list(decoder.parameters()):
        raise Unexportable(decoder, "it is no neural network.")

    def start(starts: Tensor, memories: list[Memory], slots: list[Slots]) -> tuple[Tensor, State]:
        step = decoder.step(starts, decoder.start(task.join(memories, slots, starts.size(0))))
        return step.log_probs, step.state

    def step(tokens: Tensor, state: State) -> tuple[Tensor, object]:
        step = decoder.step(tokens, state)
        return step.log_probs, step.state.moving

    batches = [
        (torch.full((rows, 1), task.codec.start), [both[index] for both in memories], [both[index] for both in slots])
        for index, rows in enumerate(_ROWS)
    ]
    later = [_search_briefly(decoder, *start(*batch), steps) for steps, batch in enumerate(batches)]
    first, traced = trace(decoder, weights, start, *batches), trace(decoder, weights, step, *later)
    orders = [traced.take_transposed(index) for index, _ in enumerate(tensors_in(later[0][1].fixed), 1)]
    return TracedDecoder(first, traced, orders)


def _search_briefly(decoder: Decoder, log_probs: Tensor, state: State, steps: int) -> tuple[Tensor, State]:
    """The tokens and the state that follow so many more `steps`, in a beam that is wider the more they are."""
    if type(state).select is not State.select:
        raise Unexportable(decoder, "its State has a 'select' of its own. Keep to State's 'fixed' and 'moving'.")
    tokens, fixed = log_probs[:, 0].topk(2 + 2 * steps).indices, tensors_in(state.fixed)
    state = state.select(Survivors(torch.zeros_like(tokens)))
    for _ in range(2 * steps):
        step = decoder.step(tokens, state)
        tokens, state = step.log_probs.argmax(2), step.state
    if not all(map(torch.equal, fixed, tensors_in(state.fixed))):
        raise Unexportable(decoder, "'step' changes state.fixed. Keep what changes in state.moving.")
    return tokens, state


def _two_batches(values: Sequence[Arrays], extra: int = 1) -> list[Features]:
    """Batches of the shorter values and of the longest. The second is padded by `extra` more than any value needs."""
    first, longest = (
        pad_arrays([values[row * len(values) // (2 * _ROWS[0])] for row in range(_ROWS[0])]),
        pad_arrays([*values, *values]),
    )
    second = map_tensors(lambda tensor: tensor[-_ROWS[1] :], longest)
    return [first, map_tensors(lambda x: torch.cat([x, x.new_zeros(len(x), extra, *x.shape[2:])], 1), second)]
