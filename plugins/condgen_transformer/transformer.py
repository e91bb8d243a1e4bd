"""The Transformer (Vaswani et al., 2017), with layer normalization before each sublayer."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn

import condgen
from condgen.nn import Dropout, Embedding, Linear, OutputLayer, Shortlist

_POSITION_SCALE = 0.3  # about the size of a token's embedding


class TransformerOptions(condgen.TextOptions):
    hidden: int = Field(default=256, gt=0, multiple_of=2)
    """The model's width."""
    layers: PositiveInt = 3
    """The number of layers."""
    heads: PositiveInt = 4
    """Attention heads."""
    feedforward: PositiveInt | None = None
    """The inner width of the feedforward sublayers; by default twice `hidden`."""
    dropout: float | None = Field(default=None, ge=0, lt=1)
    """By default `train.dropout`."""

    @model_validator(mode="after")
    def _heads_divide_the_width(self) -> Self:
        if self.hidden % self.heads:
            raise ValueError(f"hidden ({self.hidden}) must be a multiple of heads ({self.heads})")
        return self


class _Source(NamedTuple):
    """What the hypotheses of an input share."""

    key_values: list[Tensor]  # for each layer: [B, 2, heads, S, D / heads]
    mask: Tensor  # [B, 1, 1, S]
    shortlist: Shortlist | None


class TransformerEncoder(condgen.Encoder):
    """Token embeddings with sinusoidal positions, then layers of self-attention."""

    Options = TransformerOptions  # type: ignore[assignment]
    featurizer = condgen.TextFeaturizer
    thread_safe = True

    def __init__(self, options: TransformerOptions, inputs: condgen.TextFeaturizer) -> None:
        super().__init__(width=options.hidden)
        self.embedding, self.dropout = Embedding(inputs.vocabulary_size, options.hidden), Dropout(options.dropout)
        self.layers = nn.ModuleList(_Layer(options, cross_attention=False) for _ in range(options.layers))
        self.norm = nn.LayerNorm(options.hidden)

    def forward(self, batch: condgen.Features) -> condgen.Memory:
        x = self.dropout(_add_positions(self.embedding(batch["tokens"]), 0))  # [B, S, D]
        for layer in self.layers:
            x = layer(x, batch.mask[:, None, None])[0]
        return condgen.Memory(self.norm(x), batch.mask)


class TransformerDecoder(condgen.Decoder):
    """Layers of causal self-attention and cross-attention, with the output layer tied to the embeddings."""

    Options = TransformerOptions  # type: ignore[assignment]
    thread_safe = True

    def __init__(self, options: TransformerOptions, vocabulary: condgen.Vocabulary) -> None:
        super().__init__(memory_width=options.hidden)
        self.heads = options.heads
        self.embedding, self.dropout = Embedding(vocabulary.size, options.hidden), Dropout(options.dropout)
        self.layers = nn.ModuleList(_Layer(options, cross_attention=True) for _ in range(options.layers))
        self.memory_key_values = Linear(options.hidden, options.layers * 2 * options.hidden, bias=False)
        self.norm = nn.LayerNorm(options.hidden)
        self.output = OutputLayer(vocabulary, options.hidden, self.embedding)

    def fit(self, targets: Iterable[condgen.Targets]) -> None:
        self.output.fit(targets)

    def forward(self, memory: condgen.Memory, tokens: Tensor) -> Tensor:
        return self.output(self._decode(memory, tokens))

    def loss(self, memory: condgen.Memory, targets: condgen.Targets, smoothing: float) -> condgen.Loss:
        return self.output.loss(self._decode(memory, targets.inputs), targets, smoothing)

    def start(self, memory: condgen.Memory) -> condgen.State:
        """`moving` is the key-value cache: [B, K, 2, heads, T, D / heads] for each layer."""
        source = self._read(memory)
        return condgen.State(source, [key_values[:, None, :, :, :0] for key_values in source.key_values])

    def step(self, tokens: Tensor, state: condgen.State) -> condgen.Step:
        source, caches = state.fixed, []
        x = _add_positions(self.embedding(tokens.reshape(-1, 1)), state.moving[0].size(4))  # [B · K, 1, D]
        for layer, past, key_values in zip(self.layers, state.moving, source.key_values, strict=True):
            x, cache, attention = layer(x, None, past.flatten(0, 1), key_values, source.mask)
            caches.append(cache.unflatten(0, tokens.shape))
        x = self.norm(x).view(*tokens.shape, -1)
        log_probs = source.shortlist.log_probs(x) if source.shortlist else self.output(x)
        return condgen.Step(log_probs, condgen.State(source, caches), attention=attention.mean(1))

    def _read(self, memory: condgen.Memory) -> _Source:
        projected = self.memory_key_values(memory.states).chunk(len(self.layers), -1)
        key_values = [_split_heads(part, 2, self.heads) for part in projected]
        return _Source(key_values, memory.mask[:, None, None], self.output.shortlist(memory))

    def _decode(self, memory: condgen.Memory, tokens: Tensor) -> Tensor:
        """The last hidden states [B, T, D] for whole targets."""
        source, causal = self._read(memory), memory.mask.new_ones(tokens.size(1), tokens.size(1)).tril()
        x = self.dropout(_add_positions(self.embedding(tokens), 0))
        for layer, key_values in zip(self.layers, source.key_values, strict=True):
            x = layer(x, causal, None, key_values, source.mask)[0]
        return self.norm(x)


class _Layer(nn.Module):
    def __init__(self, options: TransformerOptions, *, cross_attention: bool) -> None:
        super().__init__()
        width, inner = options.hidden, options.feedforward or 2 * options.hidden
        self.heads, self.dropout = options.heads, Dropout(options.dropout)
        self.query_key_value = nn.Sequential(nn.LayerNorm(width), Linear(width, 3 * width, bias=False))
        self.self_output = Linear(width, width, bias=False)
        if cross_attention:
            self.cross_query = nn.Sequential(nn.LayerNorm(width), Linear(width, width, bias=False))
            self.cross_output = Linear(width, width, bias=False)
        self.feedforward = nn.Sequential(nn.LayerNorm(width), Linear(width, inner), nn.ReLU(), Linear(inner, width))

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None,
        past: Tensor | None = None,
        memory: Tensor | None = None,
        memory_mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """From `x` [N, T, D], the output; the keys and values, after those of `past`; and the last attention weights.

        N is B in training. In a search it is B · K, and the K hypotheses query their input's `memory` together.
        """
        heads = _split_heads(self.query_key_value(x), 3, self.heads)
        key_values = heads[:, 1:] if past is None else torch.cat([past, heads[:, 1:]], dim=3)
        context, weights = _attend(heads[:, 0], key_values, mask)
        x = x + self.dropout(self.self_output(context))
        if memory is not None:
            queries = _split_heads(self.cross_query(x).reshape(len(memory), -1, x.size(2)), 1, self.heads)
            context, weights = _attend(queries[:, 0], memory, memory_mask)
            x = x + self.dropout(self.cross_output(context).reshape(x.shape))
        return x + self.dropout(self.feedforward(x)), key_values, weights


def _split_heads(x: Tensor, parts: int, heads: int) -> Tensor:
    """[N, T, parts · D] to [N, parts, heads, T, D / heads], and out of bf16."""
    split = x.unflatten(2, (parts, heads, -1)).permute(0, 2, 3, 1, 4)
    return split.to(torch.promote_types(x.dtype, torch.float32), memory_format=torch.contiguous_format, copy=True)


def _attend(queries: Tensor, key_values: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """Scaled dot-product attention: the contexts [N, Q, D] and the weights [N, heads, Q, S].

    Never in bf16: these products are tiny, and a CPU compiles a bf16 kernel for each shape.
    """
    keys, values = key_values.unbind(1)
    with torch.autocast(queries.device.type, enabled=False):
        scores = queries @ keys.transpose(2, 3) * queries.size(3) ** -0.5
        weights = (scores if mask is None else scores.masked_fill(~mask, -torch.inf)).softmax(-1)
        return (weights @ values).transpose(1, 2).flatten(2), weights


def _add_positions(x: Tensor, first: int) -> Tensor:
    """Adds to `x` [N, T, D] the sinusoidal encodings of the positions from `first` on."""
    frequencies = 10 ** torch.linspace(0, -4, int(x.size(2)) // 2, device=x.device, dtype=x.dtype)
    angles = torch.arange(first, first + x.size(1), device=x.device)[:, None] * frequencies
    return x + _POSITION_SCALE * torch.cat([angles.sin(), angles.cos()], -1)
