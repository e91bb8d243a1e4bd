"""The softmax over the vocabulary, with a loss that never holds all the logits at once."""

from typing import Any

import torch
from torch import Tensor, nn

from condgen.interfaces.decoder import Loss, Targets
from condgen.interfaces.tokens import Vocabulary
from condgen.nn.layers import Embedding

_LOGITS_AT_ONCE = {"cpu": 2**21}  # about what a processor's cache holds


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

    def logits(self, x: Tensor) -> Tensor:
        logits = nn.functional.linear(x, self.embedding.weight, self._masked_bias())
        return logits.to(self.bias.dtype)

    def forward(self, x: Tensor) -> Tensor:
        """[..., width] to log-probabilities [..., V]."""
        return self.logits(x).log_softmax(-1)

    def loss(self, x: Tensor, targets: Targets, smoothing: float) -> Loss:
        """What `Decoder.loss` would give for `self(x)`, computed on the real positions of `x` [B, T, width]."""
        real = targets.mask.flatten().nonzero().squeeze(1)
        x, gold = x.flatten(0, 1).index_select(0, real), targets.outputs.flatten()[real]
        weight, bias = self.embedding.weight, self._masked_bias()
        total, nll = _SmoothedCrossEntropy.apply(x, weight, bias, gold, self.allowed, smoothing)
        return Loss(total, nll, targets.mask.sum())

    def _masked_bias(self) -> Tensor:
        return self.bias.masked_fill(~self.allowed, -torch.inf)


class _SmoothedCrossEntropy(torch.autograd.Function):
    """The gradient at the logits is p − q, for the smoothed target q, so it is taken with the loss."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, gold: Tensor, allowed: Tensor, smoothing: float
    ) -> tuple[Tensor, Tensor]:
        device, exact = x.device.type, weight.dtype
        fast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else exact
        with torch.autocast(device, enabled=False):
            uniform = allowed.to(exact) / allowed.sum()
            mean_logit = x.to(exact) @ (uniform @ weight) + uniform @ bias.nan_to_num(neginf=0)
            x, fast_weight, fast_bias = x.to(fast), weight.to(fast), bias.to(fast)
            grad_x, grad_weight, grad_bias = (
                torch.empty_like(x),
                torch.zeros_like(weight),
                torch.zeros_like(bias),
            )
            nll, spread = weight.new_zeros(()), -mean_logit.sum()
            size = max(_LOGITS_AT_ONCE.get(device, 2**27) // len(weight), 64)
            for start in range(0, len(x), size):
                rows, wanted = x[start : start + size], gold[start : start + size, None]
                logits = torch.addmm(fast_bias, rows, fast_weight.T)
                log_probs = logits.log_softmax(1, dtype=exact)
                gold_log_probs = log_probs.gather(1, wanted)
                nll -= gold_log_probs.sum()
                spread += (logits.gather(1, wanted) - gold_log_probs).sum()  # each row's log Z
                error = log_probs.exp_().sub_(smoothing * uniform)
                error.scatter_add_(1, wanted, torch.full_like(gold_log_probs, smoothing - 1))
                grad_bias += error.sum(0)
                error = error.to(fast)
                torch.mm(error, fast_weight, out=grad_x[start : start + size])
                grad_weight += error.T @ rows
        ctx.save_for_backward(grad_x, grad_weight, grad_bias)
        ctx.mark_non_differentiable(nll)
        return (1 - smoothing) * nll + smoothing * spread, nll

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return *(gradient * scale for gradient in ctx.saved_tensors), None, None, None
