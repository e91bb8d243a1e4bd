"""A recurrent encoder for text."""

from typing import Self

from pydantic import Field, PositiveInt, model_validator
from torch import nn

import condgen
from condgen.nn import CellName, Dropout, Embedding, Linear, RecurrentLayers


class TextEncoder(condgen.Encoder):
    """The memory is LayerNorm(states + embeddings), or the bare states without `layer_norm`."""

    class Options(condgen.TextOptions):
        cell: CellName = "lstm"
        """The recurrent cell."""
        hidden: condgen.Width = Field(default=256, ge=2)
        """The memory's width, of which two directions have half each. Less for a short run."""
        embedding: PositiveInt | None = None
        """The embeddings' width; by default `hidden`."""
        layers: PositiveInt | None = None
        """By default 1, or 2 for stacked."""
        bidirectional: bool = True
        """Read right to left as well."""
        bias: bool = True
        """Biases in the cells."""
        layer_norm: bool = True
        """Add the embeddings to the states, and normalize."""
        dropout: float | None = Field(default=None, ge=0, lt=1)
        """By default `train.dropout`."""

        @model_validator(mode="after")
        def _stacked_is_deep(self) -> Self:
            if self.cell == "stacked" and self.layers == 1:
                raise ValueError("stacked has two layers or more. For one, use simple")
            return self

    featurizer = condgen.TextFeaturizer
    thread_safe = True

    def __init__(self, options: Options, inputs: condgen.TextFeaturizer) -> None:
        super().__init__(width=options.hidden)
        embedding = options.embedding or options.hidden
        self.embedding = Embedding(inputs.vocabulary_size, embedding)
        self.dropout = Dropout(options.dropout)
        self.layers = RecurrentLayers(
            options.cell,
            embedding,
            options.hidden,
            layers=options.layers,
            bidirectional=options.bidirectional,
            bias=options.bias,
            dropout=options.dropout,
        )
        self.norm = nn.LayerNorm(options.hidden) if options.layer_norm else None
        resize = options.layer_norm and embedding != options.hidden
        self.shortcut = Linear(embedding, options.hidden, bias=False) if resize else nn.Identity()

    def forward(self, batch: condgen.Features) -> condgen.Memory:
        embedded = self.dropout(self.embedding(batch["tokens"]))  # [B, S, E]
        states, final = self.layers(embedded, mask=batch.mask)  # [B, S, D]
        if self.norm is not None:
            states = self.norm(states + self.shortcut(embedded))
        return condgen.Memory(states, batch.mask, final=final)
