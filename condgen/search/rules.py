"""Rules that forbid next tokens."""

import torch
from torch import Tensor


def block_repeats(log_probs: Tensor, tokens: Tensor, size: int) -> Tensor:
    """Forbids each token that would complete an n-gram of `size` which `tokens` [B, K, T] already holds."""
    length = tokens.size(2)
    if not size or length < size:
        return log_probs
    ngrams = tokens.unfold(2, size, 1)  # [B, K, N, size]
    repeats = (ngrams[..., :-1] == tokens[:, :, None, length - size + 1 :]).all(-1)
    last = ngrams[..., -1].clamp(max=log_probs.size(2) - 1)
    return log_probs.scatter_add(2, last, torch.where(repeats, -torch.inf, 0).to(log_probs.dtype))
