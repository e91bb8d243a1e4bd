"""The Transformer (Vaswani et al., 2017), with normalization before each block."""

from collections.abc import Iterable
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn

import condgen
from condgen.nn import Dropout, Embedding, OutputLayer


class TransformerOptions(condgen.TextOptions):
    hidden: int = Field(default=256, gt=0, multiple_of=4)
    """The width, which four heads share."""
    layers: int = 2
    """Blocks, one above another."""


class Stack(nn.Module):
    """Embeddings with sinusoidal positions, then blocks of one kind."""

    def __init__(self, block: type[nn.Module], options: TransformerOptions, tokens: int) -> None:
        super().__init__()
        width = options.hidden
        self.embedding, self.dropout, self.norm = Embedding(tokens, width), Dropout(), nn.LayerNorm(width)
        self.blocks = nn.ModuleList(
            block(width, 4, 2 * width, dropout=0.0, batch_first=True, norm_first=True) for _ in range(options.layers)
        )

    def forward(self, tokens: Tensor, **arguments: Any) -> Tensor:
        x = self.embedding(tokens)  # [B, T, D]
        frequencies = torch.logspace(0, -4, x.size(2) // 2, device=x.device)
        angles = torch.arange(x.size(1), device=x.device)[:, None] * frequencies
        x = self.dropout(x + 0.3 * torch.cat([angles.sin(), angles.cos()], -1))
        for block in self.blocks:
            x = block(x, **arguments)
        return self.dropout(self.norm(x))


class TransformerEncoder(condgen.Encoder):
    Options = TransformerOptions
    featurizer = condgen.TextFeaturizer

    def __init__(self, options: TransformerOptions, inputs: condgen.TextFeaturizer) -> None:
        super().__init__(width=options.hidden)
        self.stack = Stack(nn.TransformerEncoderLayer, options, inputs.vocabulary_size)

    def forward(self, batch: condgen.Features) -> condgen.Memory:
        return condgen.Memory(self.stack(batch["tokens"], src_key_padding_mask=~batch.mask), batch.mask)


class TransformerDecoder(condgen.Decoder):
    """`forward` is all that search needs. `fit` and `loss` only make training faster."""

    Options = TransformerOptions

    def __init__(self, options: TransformerOptions, vocabulary: condgen.Vocabulary) -> None:
        super().__init__(memory_width=options.hidden)
        self.stack = Stack(nn.TransformerDecoderLayer, options, vocabulary.size)
        self.output = OutputLayer(vocabulary, options.hidden, self.stack.embedding)

    def forward(self, memory: condgen.Memory, tokens: Tensor) -> Tensor:
        return self.output(self._decode(memory, tokens))

    def fit(self, targets: Iterable[condgen.Targets]) -> None:
        self.output.fit(targets)

    def loss(self, memory: condgen.Memory, targets: condgen.Targets, smoothing: float) -> condgen.Loss:
        return self.output.loss(self._decode(memory, targets.inputs), targets, smoothing)

    def _decode(self, memory: condgen.Memory, tokens: Tensor) -> Tensor:
        causal_mask = tokens.new_ones(tokens.size(1), tokens.size(1), dtype=torch.bool).triu(1)
        return self.stack(tokens, memory=memory.states, tgt_mask=causal_mask, memory_key_padding_mask=~memory.mask)
