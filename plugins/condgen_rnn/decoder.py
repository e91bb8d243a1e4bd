"""The recurrent decoder, under the name of each cell."""

from dataclasses import dataclass
from typing import ClassVar, Literal, Self

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn

import condgen
from condgen.nn import (
    AttentionName,
    CellName,
    CellState,
    Dropout,
    Embedding,
    Keys,
    OutputLayer,
    RecurrentLayers,
    make_attention,
)


@dataclass(frozen=True)
class _Moving:
    layers: tuple[CellState, ...]  # each [B, K, H]
    readout: Tensor | None  # [B, K, E]: the last step's, for input feeding


class RecurrentDecoder(condgen.Decoder):
    """h = cells(E y₋); r = LayerNorm(W [attention(h); h]), or tanh of it; p = softmax(E r + b)."""

    class Options(condgen.Decoder.Options):
        hidden: PositiveInt = 256
        """The cells' width, and that of the memory that they read."""
        embedding: PositiveInt | None = None
        """The embeddings' width; by default `hidden`."""
        layers: PositiveInt = 1
        """Cells, one above another."""
        attention: AttentionName | Literal["none"] = "multihead"
        """With none, the decoder sees the input only in its first state."""
        heads: PositiveInt = 4
        """For multihead attention."""
        input_feeding: bool = False
        """Feed each step's readout to the next. Slower: training must then go a step at a time."""
        tie_embeddings: bool = True
        """Use the input embeddings as the output layer."""
        bias: bool = True
        """Biases in the cells."""
        layer_norm: bool = True
        """Normalize the readout; else it passes through tanh."""
        dropout: float | None = Field(default=None, ge=0, lt=1)
        """By default `train.dropout`."""

        @model_validator(mode="after")
        def _heads_divide_the_width(self) -> Self:
            if self.attention == "multihead" and self.hidden % self.heads:
                raise ValueError(f"hidden ({self.hidden}) must be a multiple of heads ({self.heads})")
            return self

    cell: ClassVar[CellName]

    def __init__(self, options: Options, vocabulary: condgen.Vocabulary) -> None:
        super().__init__(memory_width=options.hidden)
        hidden, width = options.hidden, options.embedding or options.hidden
        self.input_feeding = options.input_feeding
        self.embedding = Embedding(vocabulary.size, width)
        self.dropout = Dropout(options.dropout)
        self.layers = RecurrentLayers(
            self.cell,
            2 * width if options.input_feeding else width,
            hidden,
            layers=options.layers,
            bias=options.bias,
            dropout=options.dropout,
        )
        self.attention = (
            None if options.attention == "none" else make_attention(options.attention, hidden, heads=options.heads)
        )
        self.combine = nn.Linear(2 * hidden if self.attention else hidden, width)
        self.squash = nn.LayerNorm(width) if options.layer_norm else nn.Tanh()
        self.output = OutputLayer(vocabulary, width, self.embedding if options.tie_embeddings else None)

    def forward(self, memory: condgen.Memory, tokens: Tensor) -> Tensor:
        return self.output(self._read_all(memory, tokens))

    def loss(self, memory: condgen.Memory, targets: condgen.Targets, smoothing: float) -> condgen.Loss:
        return self.output.loss(self._read_all(memory, targets.inputs), targets, smoothing)

    def start(self, memory: condgen.Memory) -> condgen.State:
        layers = tuple(tuple(part[:, None] for part in state) for state in self._first_states(memory))
        readout = memory.states.new_zeros(len(memory.mask), 1, self.embedding.embedding_dim)
        return condgen.State(self._keys(memory), _Moving(layers, readout if self.input_feeding else None))

    def step(self, tokens: Tensor, state: condgen.State) -> condgen.Step:
        readout, weights, moving = self._read_one(self._embed(tokens), state.fixed, state.moving)
        attention = None if weights is None else weights.mean(1)
        return condgen.Step(self.output(readout), condgen.State(state.fixed, moving), attention=attention)

    def _read_all(self, memory: condgen.Memory, tokens: Tensor) -> Tensor:
        """The readouts [B, T, E] for whole targets."""
        embedded = self._embed(tokens)
        if not self.input_feeding:
            hidden, _ = self.layers(embedded, self._first_states(memory))
            return self._read_out(hidden, self._keys(memory))[0]
        state, readouts = self.start(memory), []
        moving = state.moving
        for position in embedded.split(1, dim=1):
            readout, _, moving = self._read_one(position, state.fixed, moving)
            readouts.append(readout)
        return torch.cat(readouts, dim=1)

    def _read_one(self, embedded: Tensor, keys: Keys | None, moving: _Moving) -> tuple[Tensor, Tensor | None, _Moving]:
        if moving.readout is not None:
            embedded = torch.cat([embedded, moving.readout], dim=-1)
        hidden, layers = self.layers.step(embedded, moving.layers)
        readout, weights = self._read_out(hidden, keys)
        return readout, weights, _Moving(layers, readout if self.input_feeding else None)

    def _read_out(self, hidden: Tensor, keys: Keys | None) -> tuple[Tensor, Tensor | None]:
        weights = None
        if self.attention is not None:
            context, weights = self.attention(hidden, keys)
            hidden = torch.cat([context, hidden], dim=-1)
        return self.dropout(self.squash(self.combine(hidden))), weights

    def _embed(self, tokens: Tensor) -> Tensor:
        return self.dropout(self.embedding(tokens))

    def _keys(self, memory: condgen.Memory) -> Keys | None:
        return None if self.attention is None else self.attention.prepare(memory)

    def _first_states(self, memory: condgen.Memory) -> list[CellState]:
        """Layer l starts where the encoder's layer l, or else its top one, ended; or from the summary."""
        final = memory.final or ((memory.summary.tanh(), memory.summary),)
        states = []
        for layer, cell in enumerate(self.layers.rightward):
            handed = final[min(layer, len(final) - 1)]
            states.append((handed[0], handed[-1])[: cell.parts])
        return states


class SimpleDecoder(RecurrentDecoder):
    cell = "simple"


class StackedDecoder(RecurrentDecoder):
    cell = "stacked"

    class Options(RecurrentDecoder.Options):
        layers: int = Field(default=2, ge=2)
        """Cells, one above another."""


class LstmDecoder(RecurrentDecoder):
    cell = "lstm"


class PeepholeDecoder(RecurrentDecoder):
    cell = "peephole_lstm"


class GruDecoder(RecurrentDecoder):
    cell = "gru"
