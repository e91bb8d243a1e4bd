"""The softmax over the vocabulary, with a loss that never holds all the logits at once."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from condgen.interfaces.decoder import Loss, Targets
from condgen.interfaces.tokens import STOP, Vocabulary
from condgen.nn.layers import Embedding
from condgen.nn.pointer import Copies

_LOGITS_AT_ONCE = {"cpu": 2**21}  # about what a processor's cache holds
_ROW_STEP = 32  # a CPU compiles and keeps a bf16 kernel for each shape, so blocks come in few sizes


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
        total, nll = _SmoothedCrossEntropy.apply(x, weight, bias, pointed, gold, self.allowed, smoothing)
        return Loss(total, nll, targets.mask.sum())

    def _logits(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.embedding.weight, self._masked_bias()).to(self.bias.dtype)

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
    ) -> tuple[Tensor, Tensor]:
        device, exact = x.device.type, weight.dtype
        fast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else exact
        with torch.autocast(device, enabled=False):
            uniform = allowed.to(exact) / allowed.sum()
            mean_logit = x.to(exact) @ (uniform @ weight) + uniform @ bias.nan_to_num(neginf=0)
            count, spare = len(x), -len(x) % _ROW_STEP
            x, fast_weight, fast_bias = nn.functional.pad(x.to(fast), (0, 0, 0, spare)), weight.to(fast), bias.to(fast)
            grad_x, grad_weight, grad_bias = torch.empty_like(x), torch.zeros_like(weight), torch.zeros_like(bias)
            unseen, gold = (gold >= len(weight))[:, None], gold.masked_fill(gold >= len(weight), STOP)[:, None]
            sums = torch.empty_like(pointed)  # the log of the summed scores of everything, and of the gold token
            size = max(_LOGITS_AT_ONCE.get(device, 2**27) // len(weight) // _ROW_STEP, 2) * _ROW_STEP
            for start in range(0, count, size):
                block, rows = x[start : start + size], slice(start, min(start + size, count))
                table = torch.addmm(fast_bias, block, fast_weight.T)  # the logits, and then their gradient
                logits = table[: rows.stop - start].to(exact)
                top = logits.amax(1, keepdim=True)
                right = logits.gather(1, gold[rows]).masked_fill(unseen[rows], -torch.inf)
                error = logits.sub_(top).exp_()
                sums[rows] = torch.cat([error.sum(1, keepdim=True).log() + top, right], 1).logaddexp(pointed[rows])
                torch.addcmul(-smoothing * uniform, error, (top - sums[rows, :1]).exp(), out=error)
                error.scatter_add_(1, gold[rows], (smoothing - 1) * (right - sums[rows, 1:]).exp())
                grad_bias += error.sum(0)
                table[: len(error)], table[len(error) :] = error, 0
                torch.mm(table, fast_weight, out=grad_x[start : start + size])
                grad_weight += table.T @ block
            grad_pointed = (pointed - sums).exp()
            grad_pointed[:, 1] *= smoothing - 1
            nll, spread = (sums[:, 0] - sums[:, 1]).sum(), (sums[:, 0] - mean_logit).sum()
        ctx.save_for_backward(grad_x[:count], grad_weight, grad_bias, grad_pointed)
        ctx.mark_non_differentiable(nll)
        return (1 - smoothing) * nll + smoothing * spread, nll

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return *(gradient * scale for gradient in ctx.saved_tensors), None, None, None
