"""The softmax over the vocabulary or a shortlist of it, and a fused cross-entropy that never holds all logits."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from condgen.interfaces.decoder import Loss, Targets
from condgen.interfaces.encoder import Memory
from condgen.interfaces.tokens import STOP, Vocabulary
from condgen.nn._cpu.products import ROW_STEP, WeightCache, linear
from condgen.nn.layers import Embedding
from condgen.nn.pointer import Copies

_LOGITS_AT_ONCE = {"cpu": 2**22}  # about what a processor's cache holds
_MIN_CHUNK = 512  # rows; each chunk costs a pass over the weight's gradient


class _Rows:
    """The output layer's rows for the token `ids` of a batch. No dataclass, so that a search does not index into it."""

    def __init__(self, ids: Tensor, weight: Tensor, bias: Tensor) -> None:
        self.ids, self.weight, self.bias, self.vocabulary_size = ids, weight[ids], bias[ids], len(bias)
        self.cache = WeightCache.like_active()


@dataclass(frozen=True)
class Shortlist:
    """An output layer restricted to a vocabulary shortlist, from `OutputLayer.shortlist`. Keep it in `State.fixed`."""

    _rows: _Rows
    _mask: Tensor  # [B, 1, rows]: −∞ at tokens that are only on other inputs' shortlists, else 0

    def log_probs(self, x: Tensor) -> Tensor:
        """Maps `x` [B, Q, width] to log-probabilities [B, Q, V], which are −∞ outside each input's shortlist."""
        rows = self._rows
        with rows.cache.active():
            listed = (linear(x, rows.weight, rows.bias) + self._mask).log_softmax(-1)
        log_probs = listed.new_full((*x.shape[:2], rows.vocabulary_size), -torch.inf)
        return log_probs.scatter_(2, rows.ids.expand_as(listed), listed)


class OutputLayer(nn.Module):
    """The output softmax, log softmax(E x + b), for x of `width`. Pass the input `embedding` to tie E to it.

    Attributes:
        allowed: False at the vocabulary's banned ids, which get no probability, [V].
    """

    allowed: Tensor

    def __init__(self, vocabulary: Vocabulary, width: int, embedding: nn.Embedding | None = None) -> None:
        super().__init__()
        self.embedding = embedding or Embedding(vocabulary.size, width)
        self.bias = nn.Parameter(torch.zeros(vocabulary.size))
        allowed = torch.ones(vocabulary.size, dtype=torch.bool)
        allowed[list(vocabulary.banned)] = False
        self.register_buffer("allowed", allowed, persistent=False)

    def fit(self, targets: Iterable[Targets]) -> None:
        """Initializes b to the log unigram frequencies of the first 100 batches, which speeds up early training."""
        tokens = torch.cat([batch.outputs[batch.mask] for batch in islice(targets, 100)])
        log_counts = tokens.bincount(minlength=len(self.bias))[: len(self.bias)].log1p()
        with torch.no_grad():
            self.bias.copy_(log_counts - log_counts.mean())

    def forward(self, x: Tensor, copies: Copies | None = None) -> Tensor:
        """Maps `x` [B, Q, width] to log-probabilities [B, Q, V]. With `copies`, V grows to hold the slots' tokens."""
        return self._logits(x).log_softmax(-1) if copies is None else self.with_copies(x, copies)[0]

    def shortlist(self, memory: Memory) -> Shortlist | None:
        """This layer restricted to the vocabulary shortlist `memory.shortlist` [B, V], or None without one."""
        if memory.shortlist is None:
            return None
        needed, bias = memory.shortlist.any(0), self._masked_bias()
        count = min(-(-int(needed.sum()) // 512) * 512, len(bias))  # few shapes, so few kernels
        ids = needed.sort(descending=True, stable=True).indices[:count]
        mask = torch.where(memory.shortlist[:, None, ids], 0, -torch.inf).to(bias.dtype)
        return Shortlist(_Rows(ids, self.embedding.weight, bias), mask)

    def with_copies(self, x: Tensor, copies: Copies) -> tuple[Tensor, Tensor]:
        """Maps `x` [B, Q, width] to the log-probabilities of `forward`, and each slot's copy probability [B, Q, C]."""
        size, slots = len(self.bias), copies.tokens.unsqueeze(1).expand_as(copies.scores)
        joint = torch.cat([self._logits(x), copies.scores], -1).log_softmax(-1)
        copy_probs = joint[..., size:].exp()
        if torch.jit.is_tracing():  # it must hold for any slots, each of which may be an unseen word
            generated = torch.cat([joint[..., :size], copy_probs - torch.inf], -1)
        else:
            generated = nn.functional.pad(joint[..., :size], (0, max(int(slots.max()) + 1 - size, 0)), value=-torch.inf)
        # For each slot's token: the probability of copying it from any slot, and the log of that of generating it.
        copied = torch.zeros_like(generated).scatter_add_(2, slots, copy_probs).gather(2, slots)
        uncopied = generated.gather(2, slots)
        if not joint.requires_grad:  # only gradients need care for log 0, and a mean over the slots of one token
            return generated.scatter(2, slots, (uncopied.exp() + copied).log().maximum(uncopied)), copy_probs
        summed = torch.where(copied > 0, (uncopied.exp() + copied + (copied == 0)).log(), uncopied)
        return generated.scatter_reduce(2, slots, summed, "mean", include_self=False), copy_probs

    def loss(self, x: Tensor, targets: Targets, smoothing: float, copies: Copies | None = None) -> Loss:
        """The label-smoothed cross-entropy of `x` [B, T, width], as `Decoder.loss` gives it, but faster.

        With `copies`, label smoothing is spread over generating each token, and never over copying it.
        """
        real = targets.real
        x, gold = x.flatten(0, 1).index_select(0, real), targets.outputs.flatten()[real]
        copy_sums = None
        if copies is not None:
            correct = copies.scores.masked_fill(copies.tokens.unsqueeze(1) != targets.outputs.unsqueeze(2), -1e9)
            copy_sums = torch.stack([copies.scores.logsumexp(-1), correct.logsumexp(-1)], -1).flatten(0, 1)[real]
        weight, bias = self.embedding.weight, self._masked_bias()
        total, nll = _SmoothedCrossEntropy.apply(x, weight, bias, copy_sums, gold, self.allowed, smoothing)
        return Loss(total, nll, targets.mask.sum())

    def _logits(self, x: Tensor) -> Tensor:
        return linear(x, self.embedding.weight, self._masked_bias()).to(self.bias.dtype)

    def _masked_bias(self) -> Tensor:
        return self.bias.masked_fill(~self.allowed, -torch.inf)


class _SmoothedCrossEntropy(torch.autograd.Function):
    """Computes the loss a chunk of rows at a time, with its gradient, which at the logits is p − q for the target q.

    `epsilon` is the label smoothing. `copy_sums` [N, 2] is None, or the logsumexp of all slots and of the gold ones.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, copy_sums: Any, gold: Tensor, allowed: Tensor, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        device, exact, count = x.device.type, weight.dtype, len(x)
        fast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else exact
        with torch.autocast(device, enabled=False):
            uniform = allowed.to(exact) / allowed.sum()
            mean_row = uniform @ weight
            mean_logit = x.to(exact) @ mean_row + uniform @ bias.nan_to_num(neginf=0)
            # The uniform part of q is the same in every row, so its share of the gradients needs no logits.
            grad_x, grad_bias = (-epsilon * mean_row).repeat(count, 1), -epsilon * count * uniform
            grad_weight = torch.outer(-epsilon * uniform, x.sum(0, dtype=exact)) if ctx.needs_input_grad[1] else None
            x = nn.functional.pad(x.to(fast), (0, 0, 0, -count % ROW_STEP))
            weight, bias = weight.to(fast), bias.to(fast)
            copy_only, gold = (gold >= len(weight))[:, None], gold.masked_fill(gold >= len(weight), STOP)[:, None]
            sums = uniform.new_empty(count, 2)  # the logsumexp of all scores, and of the gold token's
            size = max(_LOGITS_AT_ONCE.get(device, 2**27) // len(weight) // ROW_STEP, _MIN_CHUNK // ROW_STEP) * ROW_STEP
            for start in range(0, count, size):
                chunk, rows = x[start : start + size], slice(start, min(start + size, count))
                table = torch.addmm(bias, chunk, weight.T)  # the logits, and then their gradient
                real = table[: rows.stop - start]
                max_logit = real.amax(1, keepdim=True).to(exact)
                gold_logit = real.gather(1, gold[rows]).to(exact).masked_fill(copy_only[rows], -torch.inf)
                torch.softmax(real, 1, out=real)
                log_z = max_logit - real.amax(1, keepdim=True).to(exact).log()
                sums[rows] = torch.cat([log_z, gold_logit], 1)
                if copy_sums is not None:
                    sums[rows] = sums[rows].logaddexp(copy_sums[rows])
                    real.mul_((log_z - sums[rows, :1]).exp().to(fast))
                # Not scatter_add_, which in bf16 copies the whole table.
                at_gold = real.gather(1, gold[rows]) + (epsilon - 1) * (gold_logit - sums[rows, 1:]).exp()
                real[torch.arange(len(real), device=x.device)[:, None], gold[rows]] = at_gold.to(fast)
                table[len(real) :] = 0
                grad_bias += real.sum(0)
                grad_x[rows] += (table @ weight)[: len(real)]
                if grad_weight is not None:
                    grad_weight += table.T @ chunk
            nll, uniform_nll = (sums[:, 0] - sums[:, 1]).sum(), (sums[:, 0] - mean_logit).sum()
            grad_copy_sums = None if copy_sums is None else (copy_sums - sums).exp()
            if grad_copy_sums is not None:
                grad_copy_sums[:, 1] *= epsilon - 1
        ctx.save_for_backward(grad_x, grad_weight, grad_bias, grad_copy_sums)
        ctx.mark_non_differentiable(nll)
        return (1 - epsilon) * nll + epsilon * uniform_nll, nll

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if gradient is None else gradient * scale for gradient in ctx.saved_tensors), None, None, None
