"""The softmax over the vocabulary, with a loss that never holds all the logits at once."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from condgen.interfaces.decoder import Loss, Targets
from condgen.interfaces.encoder import Memory
from condgen.interfaces.tokens import STOP, Vocabulary
from condgen.nn._cpu.kernels import ROW_STEP
from condgen.nn._cpu.products import linear
from condgen.nn.layers import Embedding
from condgen.nn.pointer import Copies
from condgen.nn.shortlist import Shortlist

_LOGITS_AT_ONCE = {"cpu": 2**22}  # about what a processor's cache holds


class OutputLayer(nn.Module):
    """log softmax(E x + b), with no mass on banned ids. Pass the input `embedding` to tie E to it."""

    allowed: Tensor

    def __init__(self, vocabulary: Vocabulary, width: int, embedding: nn.Embedding | None = None) -> None:
        super().__init__()
        self.embedding = embedding or Embedding(vocabulary.size, width)
        self.bias = nn.Parameter(torch.zeros(vocabulary.size))
        allowed = torch.ones(vocabulary.size, dtype=torch.bool)
        allowed[list(vocabulary.banned)] = False
        self.register_buffer("allowed", allowed, persistent=False)

    def fit(self, targets: Iterable[Targets]) -> None:
        """Starts b at the log-frequencies of a sample of the tokens, which saves the first updates finding them."""
        tokens = torch.cat([batch.outputs[batch.mask] for batch in islice(targets, 100)])
        log_counts = tokens.bincount(minlength=len(self.bias))[: len(self.bias)].log1p()
        with torch.no_grad():
            self.bias.copy_(log_counts - log_counts.mean())

    def forward(self, x: Tensor, copies: Copies | None = None) -> Tensor:
        """[B, Q, width] to log-probabilities [B, Q, V]. With `copies`, V grows to hold the slots' tokens."""
        return self._logits(x).log_softmax(-1) if copies is None else self.with_copies(x, copies)[0]

    def shortlist(self, memory: Memory) -> Shortlist | None:
        """A faster stand-in for this layer, if the search has limited each input's tokens."""
        if memory.shortlist is None:
            return None
        return Shortlist.of(memory.shortlist, self.embedding.weight, self._masked_bias())

    def with_copies(self, x: Tensor, copies: Copies) -> tuple[Tensor, Tensor]:
        """The log-probabilities, and the probability of copying each slot, [B, Q, C]."""
        size, slots = len(self.bias), copies.tokens.unsqueeze(1).expand_as(copies.scores)
        joint = torch.cat([self._logits(x), copies.scores], -1).log_softmax(-1)
        pointed = joint[..., size:].exp()
        generated = nn.functional.pad(joint[..., :size], (0, max(int(slots.max()) + 1 - size, 0)), value=-torch.inf)
        copied = torch.zeros_like(generated).scatter_add_(2, slots, pointed).gather(2, slots)  # by each slot's token
        own = generated.gather(2, slots)
        summed = torch.where(copied > 0, (own.exp() + copied + (copied == 0)).log(), own)
        return generated.scatter_reduce(2, slots, summed, "mean", include_self=False), pointed

    def loss(self, x: Tensor, targets: Targets, smoothing: float, copies: Copies | None = None) -> Loss:
        """What `Decoder.loss` would give for `self(x)`, computed on the real positions of `x` [B, T, width].

        With `copies`, smoothing is spread over generating each token, and never over copying it.
        """
        real = targets.real
        x, gold = x.flatten(0, 1).index_select(0, real), targets.outputs.flatten()[real]
        pointed = self.bias.new_full((len(gold), 2), -torch.inf)
        if copies is not None:
            right = copies.scores.masked_fill(copies.tokens.unsqueeze(1) != targets.outputs.unsqueeze(2), -1e9)
            pointed = torch.stack([copies.scores.logsumexp(-1), right.logsumexp(-1)], -1).flatten(0, 1)[real]
        weight, bias = self.embedding.weight, self._masked_bias()
        total, nll = _SmoothedCrossEntropy.apply(
            x, weight, bias, pointed, gold, self.allowed, smoothing, copies is not None
        )
        return Loss(total, nll, targets.mask.sum())

    def _logits(self, x: Tensor) -> Tensor:
        return linear(x, self.embedding.weight, self._masked_bias()).to(self.bias.dtype)

    def _masked_bias(self) -> Tensor:
        return self.bias.masked_fill(~self.allowed, -torch.inf)


class _SmoothedCrossEntropy(torch.autograd.Function):
    """The gradient at the logits is p − q, for the smoothed target q, so it is taken with the loss.

    `pointed` [N, 2] holds the log of the summed scores of all slots, and of those with the gold token.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        pointed: Tensor,
        gold: Tensor,
        allowed: Tensor,
        smoothing: float,
        copies: bool,
    ) -> tuple[Tensor, Tensor]:
        device, exact = x.device.type, weight.dtype
        fast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else exact
        with torch.autocast(device, enabled=False):
            uniform = allowed.to(exact) / allowed.sum()
            mean_row, count = uniform @ weight, len(x)
            mean_logit = x.to(exact) @ mean_row + uniform @ bias.nan_to_num(neginf=0)
            # The smoothing's part of q is the same in every row, so its share of the gradients needs no table.
            grad_x = (-smoothing * mean_row).repeat(count, 1)
            grad_weight, grad_bias = (
                torch.outer(-smoothing * uniform, x.sum(0, dtype=exact)),
                -smoothing * count * uniform,
            )
            x, fast_weight, fast_bias = (
                nn.functional.pad(x.to(fast), (0, 0, 0, -count % ROW_STEP)),
                weight.to(fast),
                bias.to(fast),
            )
            unseen, gold = (gold >= len(weight))[:, None], gold.masked_fill(gold >= len(weight), STOP)[:, None]
            sums = torch.empty_like(pointed)  # the log of the summed scores of everything, and of the gold token
            size = max(_LOGITS_AT_ONCE.get(device, 2**27) // len(weight) // ROW_STEP, 1) * ROW_STEP
            for start in range(0, count, size):
                block, rows = x[start : start + size], slice(start, min(start + size, count))
                table = torch.addmm(fast_bias, block, fast_weight.T)  # the logits, and then their gradient
                real = table[: rows.stop - start]
                top = real.amax(1, keepdim=True).to(exact)
                right = real.gather(1, gold[rows]).to(exact).masked_fill(unseen[rows], -torch.inf)
                torch.softmax(real, 1, out=real)
                generating = top - real.amax(1, keepdim=True).to(exact).log()
                sums[rows] = torch.cat([generating, right], 1).logaddexp(pointed[rows])
                if copies:
                    real.mul_((generating - sums[rows, :1]).exp().to(fast))
                real.scatter_add_(1, gold[rows], ((smoothing - 1) * (right - sums[rows, 1:]).exp()).to(fast))
                table[len(real) :] = 0
                grad_bias += real.sum(0)
                grad_x[rows] += (table @ fast_weight)[: len(real)]
                grad_weight += table.T @ block
            grad_pointed = (pointed - sums).exp()
            grad_pointed[:, 1] *= smoothing - 1
            nll, spread = (sums[:, 0] - sums[:, 1]).sum(), (sums[:, 0] - mean_logit).sum()
        ctx.save_for_backward(grad_x, grad_weight, grad_bias, grad_pointed)
        ctx.mark_non_differentiable(nll)
        return (1 - smoothing) * nll + smoothing * spread, nll

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return *(gradient * scale for gradient in ctx.saved_tensors), None, None, None, None
