"""The classical language models, which condition on a fixed window of the last tokens."""

from collections.abc import Iterable
from typing import Any, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

import condgen
from condgen.nn import AttentionName, Dropout, Embedding, Linear, OutputLayer, make_attention

_SCALE = 8  # on the log-linear weights: a rare feature gets few updates, so each must count for more


def windows(tokens: Tensor, size: int) -> Tensor:
    """For each position of `tokens` [B, T], the `size` tokens that end there. Padding stands before START."""
    return nn.functional.pad(tokens, (size - 1, 0)).unfold(1, size, 1)


class WindowDecoder(condgen.Decoder):
    """A decoder whose state is its last `window` tokens."""

    def __init__(self, window: int, memory_width: int = 1) -> None:
        super().__init__(memory_width)
        self.window = window

    def prepare(self, memory: condgen.Memory) -> Any:
        """What `predict` needs of the memory."""
        return ()

    def predict(self, prepared: Any, contexts: Tensor) -> Tensor:
        """The log-probabilities [B, Q, V] after each window of `contexts` [B, Q, window]."""
        raise NotImplementedError

    def forward(self, memory: condgen.Memory, tokens: Tensor) -> Tensor:
        return self.predict(self.prepare(memory), windows(tokens, self.window))

    def start(self, memory: condgen.Memory) -> condgen.State:
        contexts = memory.mask.new_zeros(len(memory.mask), 1, self.window, dtype=torch.long)
        return condgen.State(self.prepare(memory), contexts)

    def step(self, tokens: Tensor, state: condgen.State) -> condgen.Step:
        contexts = torch.cat([state.moving[..., 1:], tokens.unsqueeze(-1)], dim=-1)
        return condgen.Step(self.predict(state.fixed, contexts), condgen.State(state.fixed, contexts))


def count_trigrams(targets: Iterable[condgen.Targets], size: int) -> tuple[Tensor, Tensor]:
    """The distinct (y₋₂, y₋₁, y) as [N, 3], and their counts. `size` is the vocabulary's."""
    keys = []
    for batch in targets:
        context = windows(batch.inputs, 2)[batch.mask]
        keys.append((context[:, 0] * size + context[:, 1]) * size + batch.outputs[batch.mask])
    distinct, counts = torch.cat(keys).unique(return_counts=True)
    return torch.stack([distinct // size**2, distinct // size % size, distinct % size], dim=1), counts


class Ngrams(nn.Module):
    """A sorted set of n-grams over a vocabulary of `size`, each stored as the integer context · size + token."""

    keys: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.register_buffer("keys", torch.empty(0, dtype=torch.long))

    def fill(self, contexts: Tensor, tokens: Tensor, counts: Tensor, min_count: int = 1) -> Tensor:
        """Keeps the n-grams whose counts add up to at least `min_count`, and returns those sums."""
        keys, index = (contexts * self.size + tokens).unique(return_inverse=True)
        sums = counts.new_zeros(len(keys)).index_add_(0, index, counts)
        self.keys = keys[sums >= min_count]
        return sums[sums >= min_count]

    def continuations(self, contexts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For every n-gram that extends one of `contexts` [N]: that context's row, its token, and its index."""
        starts, ends = (torch.searchsorted(self.keys, (contexts + end) * self.size) for end in (0, 1))
        rows = torch.repeat_interleave(ends - starts)
        index = torch.arange(len(rows), device=rows.device) + (ends - (ends - starts).cumsum(0))[rows]
        return rows, self.keys[index] % self.size, index


class _Counts(Ngrams):
    """N-grams with their counts."""

    counts: Tensor

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.register_buffer("counts", torch.empty(0, dtype=torch.long))


class Trigram(WindowDecoder):
    """Interpolated Kneser-Ney: q(y | u) = (max(c(u, y) − d, 0) + d · N(u) · q(y | u′)) / c(u).

    u′ is u without its oldest token, and N(u) counts the distinct tokens after u. Below the top order, c counts
    the distinct tokens that precede an n-gram. The lowest order falls back on the uniform distribution.
    """

    reads_memory = False
    thread_safe = True

    class Options(condgen.Decoder.Options):
        discount: float = Field(default=0.75, gt=0, le=1)
        """What is taken off each count."""

    uniform: Tensor

    def __init__(self, options: Options, vocabulary: condgen.Vocabulary) -> None:
        super().__init__(window=2)
        self.size, self.discount = vocabulary.size, options.discount
        self.unigrams, self.bigrams, self.trigrams = (_Counts(vocabulary.size) for _ in range(3))
        allowed = torch.ones(vocabulary.size).index_fill(0, torch.tensor(vocabulary.banned), 0)
        self.register_buffer("uniform", allowed / allowed.sum(), persistent=False)

    def fit(self, targets: Iterable[condgen.Targets]) -> None:
        unigrams, bigrams, trigrams = self.unigrams, self.bigrams, self.trigrams
        ngrams, counts = count_trigrams(targets, self.size)
        before, last, token = ngrams.T
        trigrams.counts = trigrams.fill(before * self.size + last, token, counts)
        bigrams.counts = bigrams.fill(last, token, torch.ones_like(counts))
        token = bigrams.keys % self.size
        unigrams.counts = unigrams.fill(torch.zeros_like(token), token, torch.ones_like(token))

    def predict(self, prepared: Any, contexts: Tensor) -> Tensor:
        before, last = contexts.flatten(0, 1).T
        q = self._interpolate(self.unigrams, last.new_zeros(1), self.uniform)
        q = self._interpolate(self.bigrams, last, q)
        return self._interpolate(self.trigrams, before * self.size + last, q).log().unflatten(0, contexts.shape[:2])

    def _interpolate(self, order: _Counts, contexts: Tensor, lower: Tensor) -> Tensor:
        rows, tokens, index = order.continuations(contexts)
        counts = order.counts[index].to(lower.dtype)
        totals = lower.new_zeros(len(contexts)).index_add_(0, rows, counts)
        backoff = torch.where(totals > 0, self.discount * rows.bincount(minlength=len(contexts)) / totals, 1)
        discounted = (counts - self.discount) / totals[rows]
        return (backoff[:, None] * lower).index_put_((rows, tokens), discounted, accumulate=True)


class _Template(Ngrams):
    """A feature template, with a weight for each of its n-grams in the training data."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.weight = nn.Parameter(torch.empty(0))


class LogLinear(WindowDecoder):
    """p(y) ∝ exp(w · φ(y₋₂, y₋₁, y)), with indicators for y, (y₋₁, y), (y₋₂, y) and (y₋₂, y₋₁, y)."""

    reads_memory = False
    thread_safe = True

    class Options(condgen.Decoder.Options):
        min_count: PositiveInt = 2
        """How often a pair or a triple must occur in training to have a feature."""

    banned: Tensor

    def __init__(self, options: Options, vocabulary: condgen.Vocabulary) -> None:
        super().__init__(window=2)
        self.size, self.min_count = vocabulary.size, options.min_count
        self.bias = nn.Parameter(torch.zeros(vocabulary.size))
        self.bigrams, self.skips, self.trigrams = (_Template(vocabulary.size) for _ in range(3))
        self.register_buffer("banned", torch.tensor(vocabulary.banned), persistent=False)

    def fit(self, targets: Iterable[condgen.Targets]) -> None:
        ngrams, counts = count_trigrams(targets, self.size)
        for template, contexts in self._templates(ngrams[:, :2]):
            kept = template.fill(contexts, ngrams[:, 2], counts, self.min_count)
            template.weight.data = self.bias.new_zeros(len(kept))
        self.bias.data = ngrams[:, 2].bincount(minlength=self.size).log1p().to(self.bias.dtype)

    def predict(self, prepared: Any, contexts: Tensor) -> Tensor:
        flat = contexts.flatten(0, 1)
        scores = self.bias.index_fill(0, self.banned, -torch.inf).repeat(len(flat))
        for template, context in self._templates(flat):
            rows, tokens, index = template.continuations(context)
            scores.index_add_(0, rows * self.size + tokens, template.weight.index_select(0, index), alpha=_SCALE)
        return scores.view(*contexts.shape[:2], self.size).log_softmax(-1)

    def _templates(self, contexts: Tensor) -> list[tuple[_Template, Tensor]]:
        before, last = contexts.T
        return [(self.bigrams, last), (self.skips, before), (self.trigrams, before * self.size + last)]


class Feedforward(WindowDecoder):
    """The feedforward neural language model (Bengio et al., 2003), conditioned on the input.

    h = tanh(W [E y₋ₙ; …; E y₋₁]); p = softmax(E LayerNorm(W′ [c; h]) + b).
    c is the attention context for the query h, or else the memory's summary.
    """

    thread_safe = True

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
