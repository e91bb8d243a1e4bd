"""The attentional RNN decoder, with a subclass for each cell."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn

import condgen
from condgen.nn import (
    AttentionName,
    CellName,
    CellState,
    Copies,
    Dropout,
    Embedding,
    Keys,
    Linear,
    OutputLayer,
    Pointer,
    RecurrentLayers,
    Shortlist,
    SlotKeys,
    cached_in_search,
    make_attention,
    steady_weights,
)


@dataclass(frozen=True)
class _Fixed:
    """The part of the search's state that depends only on the input."""

    keys: Keys | None
    slots: SlotKeys | None
    shortlist: Shortlist | None


@dataclass(frozen=True)
class _Moving:
    """The part that changes at each step, for each of K hypotheses."""

    layers: tuple[CellState, ...]  # each [B, K, H]
    readout: Tensor | None = None  # [B, K, E]: the last step's, for input feeding
    coverage: Tensor | None = None  # [B, K, S]: the coverage vector, the sum of the attention so far
    recent: Tensor | None = None  # [B, K, R]: the last tokens, for the pointer


class RecurrentDecoder(condgen.Decoder):
    """h = cells(E y₋); r = LayerNorm(W [attention(h); h]), or tanh of it; p = softmax(E r + b)."""

    class Options(condgen.Decoder.Options):
        hidden: condgen.Width = 256
        """The cells' width, and that of the memory that they read. Less for a short run."""
        embedding: PositiveInt | None = None
        """The embeddings' width; by default `hidden`."""
        readout: PositiveInt | None = None
        """The width that the output layer reads; by default the embeddings'."""
        layers: PositiveInt = 1
        """Cells, one above another."""
        attention: AttentionName | Literal["none"] = "multihead"
        """With none, the decoder sees the input only in its first state."""
        heads: PositiveInt = 4
        """For multihead attention."""
        input_feeding: bool = False
        """Feed each step's readout to the next. Slower: training must then go a step at a time."""
        copies: bool = Field(default=False, alias="copy")
        """Let the decoder copy from the input's text, so that unseen names and numbers come out exactly."""
        coverage: bool = False
        """Tell attention where it has been, and add the loss `coverage` for going there again."""
        tie_embeddings: bool = True
        """Use the input embeddings as the output layer."""
        bias: bool = True
        """Biases in the cells."""
        layer_norm: bool = True
        """Normalize the readout; else it passes through tanh."""
        dropout: float | None = Field(default=None, ge=0, lt=1)
        """By default `train.dropout`."""

        @model_validator(mode="after")
        def _attention_fits(self) -> Self:
            if self.readout not in (None, self.embedding or self.hidden) and (self.tie_embeddings or self.copies):
                raise ValueError("with tied embeddings or copying, the readout has the embeddings' width")
            if self.coverage and self.attention == "none":
                raise ValueError("coverage needs attention")
            if self.attention == "multihead" and self.hidden % self.heads:
                raise ValueError(f"hidden ({self.hidden}) must be a multiple of heads ({self.heads})")
            return self

    cell: ClassVar[CellName]

    def __init__(self, options: Options, vocabulary: condgen.Vocabulary) -> None:
        super().__init__(memory_width=options.hidden, copies=options.copies)
        hidden, width = options.hidden, options.embedding or options.hidden
        self.input_feeding, readout = options.input_feeding, options.readout or width
        self.embedding = Embedding(vocabulary.size, width)
        self.dropout = Dropout(options.dropout)
        inputs = width + readout if options.input_feeding else width
        self.layers = RecurrentLayers(
            self.cell, inputs, hidden, layers=options.layers, bias=options.bias, dropout=options.dropout
        )
        name = options.attention
        self.attention = None if name == "none" else make_attention(name, hidden, heads=options.heads)
        self.combine = Linear(2 * hidden if self.attention else hidden, readout)
        self.squash = nn.LayerNorm(readout) if options.layer_norm else nn.Tanh()
        self.output = OutputLayer(vocabulary, readout, self.embedding if options.tie_embeddings else None)
        self.pointer = Pointer(width, hidden) if options.copies else None
        heads = self.attention.heads if self.attention else 0
        self.coverage = nn.Parameter(torch.full((heads, 1, 1), -1.0)) if options.coverage else None

    @classmethod
    def copies_under(cls, options: Options) -> bool:
        return options.copies

    def fit(self, targets: Iterable[condgen.Targets]) -> None:
        self.output.fit(targets)

    def forward(self, memory: condgen.Memory, tokens: Tensor) -> Tensor:
        readouts, _, copies = self._decode_all(memory, tokens)
        return self.output(readouts, copies)

    def loss(self, memory: condgen.Memory, targets: condgen.Targets, smoothing: float) -> condgen.Loss:
        readouts, attention, copies = self._decode_all(memory, targets.inputs)
        loss = self.output.loss(readouts, targets, smoothing, copies)
        if self.coverage is None or attention is None:
            return loss
        repeated = torch.minimum(attention, attention.cumsum(1) - attention)  # See et al., 2017
        return replace(loss, auxiliary={"coverage": (repeated.sum(-1) * targets.mask).sum()})

    def start(self, memory: condgen.Memory) -> condgen.State:
        fixed = _Fixed(
            self.attention.prepare(memory) if self.attention else None,
            self.pointer.prepare(memory, self.embedding) if self.pointer else None,
            self.output.shortlist(memory),
        )
        rows, positions = memory.mask.shape
        moving = _Moving(
            tuple(tuple(part[:, None] for part in state) for state in self._initial_states(memory)),
            memory.states.new_zeros(rows, 1, self.combine.out_features) if self.input_feeding else None,
            memory.states.new_zeros(rows, 1, positions) if self.coverage is not None else None,
            Pointer.recent(torch.zeros_like(fixed.slots.tokens[:, :1])) if fixed.slots else None,
        )
        return condgen.State(fixed, moving)

    def step(self, tokens: Tensor, state: condgen.State) -> condgen.Step:
        fixed = state.fixed
        readout, attention, moving = self._decode_one(self._project(tokens, state.moving), fixed.keys, state.moving)
        if self.pointer is None or moving.recent is None:
            log_probs = fixed.shortlist.log_probs(readout) if fixed.shortlist else self.output(readout)
            return condgen.Step(log_probs, condgen.State(fixed, moving), attention=attention)
        recent = torch.cat([tokens.unsqueeze(-1), moving.recent[..., :-1]], dim=-1)
        log_probs, copy_probs = self.output.with_copies(readout, self.pointer(readout, recent, fixed.slots))
        state = condgen.State(fixed, replace(moving, recent=recent))
        return condgen.Step(log_probs, state, attention=attention, copied=fixed.slots.by_position(copy_probs))

    def _decode_all(self, memory: condgen.Memory, tokens: Tensor) -> tuple[Tensor, Tensor | None, Copies | None]:
        """Teacher forcing on `tokens` [B, T]: the readouts [B, T, E], the attention [B, T, S] and the copy scores."""
        state, embedded = self.start(memory), self._embed(tokens)
        keys, slots, moving = state.fixed.keys, state.fixed.slots, state.moving
        if self.input_feeding:
            steps = []
            with steady_weights():
                for position in embedded.split(1, dim=1):
                    projected = self.layers.project(torch.cat([position, moving.readout], dim=-1))
                    *step, moving = self._decode_one(projected, keys, moving)
                    steps.append(step)
            readouts, attention = _concatenate_steps(steps)
        else:
            hidden, _ = self.layers(embedded, self._initial_states(memory))
            context, attention = self._attend_all(hidden, keys, moving.coverage)
            readouts = self._readout(hidden, context)
        copies = self.pointer(readouts, Pointer.recent(tokens), slots) if self.pointer and slots else None
        return readouts, attention, copies

    def _project(self, tokens: Tensor, moving: _Moving) -> Tensor:
        """The first layer's projected input. Without input feeding, a search looks it up by token."""
        if moving.readout is not None:
            return self.layers.project(torch.cat([self._embed(tokens), moving.readout], dim=-1))
        table = cached_in_search(self, lambda: self.layers.project(self.embedding.scale * self.embedding.weight))
        if table is None:
            return self.layers.project(self._embed(tokens))
        return nn.functional.embedding(self.embedding.known(tokens), table)

    def _decode_one(self, inputs: Tensor, keys: Keys | None, moving: _Moving) -> tuple[Tensor, Tensor | None, _Moving]:
        hidden, layers = self.layers.step(inputs, moving.layers)
        context, attention = self._attend(hidden, keys, moving.coverage)
        readout = self._readout(hidden, context)
        coverage = None if moving.coverage is None else moving.coverage + attention
        return readout, attention, _Moving(layers, readout if self.input_feeding else None, coverage, moving.recent)

    def _attend(self, hidden: Tensor, keys: Keys | None, coverage: Tensor | None) -> tuple[Any, Any]:
        """The contexts, and the weights averaged over the heads; or None for both."""
        if self.attention is None:
            return None, None
        bias = None if coverage is None or self.coverage is None else self.coverage * coverage.unsqueeze(1)
        context, weights = self.attention(hidden, keys, bias)
        return context, weights.mean(1)

    def _attend_all(self, hidden: Tensor, keys: Keys | None, coverage: Tensor | None) -> tuple[Any, Any]:
        if coverage is None:
            return self._attend(hidden, keys, None)
        steps = []
        with steady_weights():
            for position in hidden.split(1, dim=1):
                steps.append(self._attend(position, keys, coverage))
                coverage = coverage + steps[-1][1]
        return _concatenate_steps(steps)

    def _readout(self, hidden: Tensor, context: Tensor | None) -> Tensor:
        joined = hidden if context is None else torch.cat([context, hidden], dim=-1)
        return self.dropout(self.squash(self.combine(joined)))

    def _embed(self, tokens: Tensor) -> Tensor:
        return self.dropout(self.embedding(tokens))

    def _initial_states(self, memory: condgen.Memory) -> list[CellState]:
        """Layer l starts from the final state of the encoder's layer l, or of its top layer, or from the summary."""
        final = memory.final or ((memory.summary.tanh(), memory.summary),)
        states = [final[min(layer, len(final) - 1)] for layer in range(len(self.layers.rightward))]
        return [(state[0], state[-1])[: self.layers.rightward[0].parts] for state in states]


def _concatenate_steps(steps: Sequence[Sequence[Any]]) -> tuple[Any, Any]:
    """Joins each step's pair of tensors [B, 1, ...], or Nones, into one pair [B, T, ...]."""
    first, second = (None if parts[0] is None else torch.cat(parts, dim=1) for parts in zip(*steps, strict=True))
    return first, second


class SimpleDecoder(RecurrentDecoder):
    cell = "simple"
    thread_safe = True


class StackedDecoder(RecurrentDecoder):
    cell = "stacked"
    thread_safe = True

    class Options(RecurrentDecoder.Options):
        layers: int = Field(default=2, ge=2)
        """Cells, one above another."""


class LstmDecoder(RecurrentDecoder):
    cell = "lstm"
    thread_safe = True


class PeepholeDecoder(RecurrentDecoder):
    cell = "peephole_lstm"
    thread_safe = True


class GruDecoder(RecurrentDecoder):
    cell = "gru"
    thread_safe = True
