"""An encoder for tables."""

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor, nn

import condgen
from condgen.nn import Dropout, Embedding, Linear
from condgen_table.featurizer import MAGNITUDES, PLACES, TableFeaturizer

_HEADS = 4


class TableEncoder(condgen.Encoder):
    """Embeds each token with its field, its position in its value, its number's features and its entity's mean.

    Self-attention layers then let cells see one another. The result is invariant to the order of the fields.
    """

    class Options(TableFeaturizer.Options):
        hidden: condgen.Width = Field(default=256, multiple_of=_HEADS)
        """The memory's width. Less for a short run."""
        layers: NonNegativeInt = 1
        """Of self-attention."""
        dropout: float | None = Field(default=None, ge=0, lt=1)
        """By default `train.dropout`."""

    featurizer = TableFeaturizer
    thread_safe = True

    def __init__(self, options: Options, inputs: TableFeaturizer) -> None:
        super().__init__(width=options.hidden)
        width = options.hidden
        self.embedding = Embedding(inputs.text.vocabulary_size, width)
        self.field = Embedding(len(inputs.fields) + 1, width)
        self.places = nn.ModuleList(Embedding(PLACES, width) for _ in range(3))
        self.magnitude = Linear(MAGNITUDES, width, bias=False)
        self.mix = nn.Sequential(nn.LayerNorm(width), Linear(width, width), nn.ReLU())
        self.entity = Linear(width, width, bias=False)
        self.layers = nn.ModuleList(_SelfAttention(width, options.dropout) for _ in range(options.layers))
        self.norm = nn.LayerNorm(width)
        self.dropout = Dropout(options.dropout)

    def forward(self, batch: condgen.Features) -> condgen.Memory:
        x = self.embedding(batch["tokens"]) + self.field(batch["fields"])  # [B, S, D]
        x = x + sum(embed(place) for embed, place in zip(self.places, batch["places"].unbind(-1), strict=True))
        x = self.dropout(x + self.magnitude(batch["magnitudes"].to(x.dtype)))
        mixed = self.mix(x)  # binds a value to its field, which a sum alone would not
        x = x + mixed + self._entity_means(mixed, batch["entities"], batch.mask)
        for layer in self.layers:
            x = layer(x, batch.mask)
        return condgen.Memory(self.norm(x), batch.mask)

    def _entity_means(self, x: Tensor, entities: Tensor, mask: Tensor) -> Tensor:
        """The mean of `x` [B, S, D] over each position's entity. Padding shares the empty end's, with weight 0."""
        masked = torch.cat([x, torch.ones_like(x[..., :1])], -1).to(self.norm.weight.dtype) * mask.unsqueeze(-1)
        index = entities.unsqueeze(-1).expand_as(masked)
        sums = torch.zeros_like(masked).scatter_add(1, index, masked).gather(1, index)
        return self.entity(sums[..., :-1] / sums[..., -1:])


class _SelfAttention(nn.Module):
    def __init__(self, width: int, dropout: float | None) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.project = Linear(width, 3 * width, bias=False)
        self.combine = Linear(width, width)
        self.dropout = Dropout(dropout)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        queries, keys, values = self.project(self.norm(x)).unflatten(-1, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        context = nn.functional.scaled_dot_product_attention(queries, keys, values, mask[:, None, None])
        return x + self.dropout(self.combine(context.transpose(1, 2).flatten(2)))
