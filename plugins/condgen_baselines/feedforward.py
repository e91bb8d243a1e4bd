"""The feedforward neural language model (Bengio et al., 2003), conditioned on the input."""

from collections.abc import Iterable
from typing import Any, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

import condgen
from condgen.nn import AttentionName, Dropout, Embedding, Linear, OutputLayer, make_attention
from condgen_baselines.window import WindowDecoder, windows


class Feedforward(WindowDecoder):
    """h = tanh(W [E y₋ₙ; …; E y₋₁]); p = softmax(E LayerNorm(W′ [c; h]) + b).

    c is the attention context for the query h, or else the memory's summary.
    """

    class Options(condgen.Decoder.Options):
        window: PositiveInt = 2
        """How many tokens it sees."""
        hidden: int = Field(default=256, gt=0, multiple_of=4)
        """The width of the embeddings, of h, and of the memory that it reads."""
        attention: AttentionName | Literal["none"] = "none"
        """With none, it sees only the memory's summary."""
        dropout: float | None = Field(default=None, ge=0, lt=1)
        """By default `train.dropout`."""

    def __init__(self, options: Options, vocabulary: condgen.Vocabulary) -> None:
        width = options.hidden
        super().__init__(options.window, memory_width=width)
        self.embedding = Embedding(vocabulary.size, width)
        self.hidden = Linear(options.window * width, width)
        self.attention = None if options.attention == "none" else make_attention(options.attention, width)
        self.readout = nn.Sequential(Linear(2 * width, width), nn.LayerNorm(width))
        self.dropout = Dropout(options.dropout)
        self.output = OutputLayer(vocabulary, width, self.embedding)

    def fit(self, targets: Iterable[condgen.Targets]) -> None:
        self.output.fit(targets)

    def prepare(self, memory: condgen.Memory) -> Any:
        return self.attention.prepare(memory) if self.attention else memory.summary

    def predict(self, prepared: Any, contexts: Tensor) -> Tensor:
        return self.output(self._readout(prepared, contexts))

    def loss(self, memory: condgen.Memory, targets: condgen.Targets, smoothing: float) -> condgen.Loss:
        contexts = windows(targets.inputs, self.window)
        return self.output.loss(self._readout(self.prepare(memory), contexts), targets, smoothing)

    def _readout(self, prepared: Any, contexts: Tensor) -> Tensor:
        h = self.hidden(self.dropout(self.embedding(contexts)).flatten(2)).tanh()  # [B, Q, H]
        context = self.attention(h, prepared)[0] if self.attention else prepared.unsqueeze(1).expand_as(h)
        return self.dropout(self.readout(torch.cat([context, h], dim=-1)))
