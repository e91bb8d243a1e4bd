"""The attention that pretrained models run here, in which a beam's hypotheses share the source's keys and values.

Shape letters: B inputs, N = B · K hypotheses, H heads, Q queries, S keys, d the width of a head.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from condgen.nn import Dropout
from condgen_pretrained.hub import require

KeyValues = Sequence[tuple[Tensor, Tensor]]  # for each layer, both [rows, H, S, d]
_MASKED = -1e30  # finite, so that a row with no key at all gives no NaN


@dataclass
class Source:
    """The source's side of a search step: passed through the model to `attend`, which adds its attention weights."""

    prompt: KeyValues = ()  # of a causal model: [B, H, S, d], to be attended to before the model's own keys
    prompt_mask: Tensor | None = None  # [N, 1, 1, S]
    weights: list[Tensor] = field(default_factory=list)  # for each layer: the last query's over the source, [N, S]


def implementation() -> str:
    """Registers `attend` with transformers, and returns the name that chooses it."""
    require().AttentionInterface.register("condgen", attend)
    return "condgen"


def additive(allowed: Tensor) -> Tensor:
    """A mask of booleans as one that is added to the scores. transformers hands on any with four dimensions."""
    return torch.where(allowed, 0.0, _MASKED)


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    *,
    dropout: float = 0.0,
    scaling: float | None = None,
    position_bias: Tensor | None = None,
    memory_mask: Tensor | None = None,
    source: Source | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """From `query` [N, H, Q, d], the contexts [N, Q, H, d]. Keys may have fewer rows and fewer heads than that.

    Never in bf16: these products are small, and a CPU compiles a bf16 kernel for each shape.
    """
    dtype = torch.promote_types(query.dtype, torch.float32)
    with torch.autocast(query.device.type, enabled=False):
        query = query.to(dtype) * (query.size(3) ** -0.5 if scaling is None else scaling)
        scores = _shared_product(query, key.to(dtype).transpose(2, 3), value.size(0))  # [N, H, Q, S]
        for bias in (position_bias, mask if memory_mask is None or module.is_causal else memory_mask):
            scores = scores if bias is None else scores + bias
        if source and source.prompt_mask is not None:
            prompt_key, prompt_value = (part.to(dtype) for part in source.prompt[module.layer_idx])
            inputs = prompt_value.size(0)
            prompt_scores = _shared_product(query, prompt_key.transpose(2, 3), inputs) + source.prompt_mask
            joint = torch.cat([prompt_scores, scores], -1).softmax(-1)
            on_prompt, weights = joint.split([prompt_key.size(2), key.size(2)], -1)
            source.weights.append(joint[:, :, -1, : prompt_key.size(2) + 1].mean(1))  # with the prompt's last position
            context = _shared_product(on_prompt, prompt_value, inputs)
            context = context + _shared_product(weights, value.to(dtype), value.size(0))
        else:
            weights = scores.softmax(-1)
            if source and not module.is_causal:
                source.weights.append(weights[:, :, -1].mean(1))
            weights = Dropout(dropout)(weights) if dropout else weights
            context = _shared_product(weights, value.to(dtype), value.size(0))
    return context.transpose(1, 2), None


def _shared_product(left: Tensor, right: Tensor, inputs: int) -> Tensor:
    """left [N, H, Q, x] @ right [B, G, x, y], where N / B rows share a row of `right`, and H / G heads a head.

    B is given as `inputs`: if a trace read it from the keys, an export would transpose those at every step.
    """
    rows, heads, groups = left.size(0), int(left.size(1)), int(right.size(1))
    if rows == inputs and heads == groups:
        return left @ right
    stacked = left.reshape(inputs, width := rows // inputs, groups, -1, left.size(3)).transpose(1, 2).flatten(2, 3)
    product = (stacked @ right).unflatten(2, (width, -1))
    return product.transpose(1, 2).reshape(*left.shape[:3], -1)


def as_cache(key_values: KeyValues) -> Any:
    """A transformers cache that holds these tensors, without copying them."""
    cache = require().DynamicCache()
    for index, (keys, values) in enumerate(key_values):
        cache.update(keys[:, :, :0], values[:, :, :0], index)
        cache.layers[index].keys, cache.layers[index].values = keys, values
    return cache


def from_cache(cache: Any) -> list[tuple[Tensor, Tensor]]:
    return [(layer.keys, layer.values) for layer in cache.layers]
