"""The conditional language model: the one interface that search knows."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, fields, is_dataclass, replace
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

Tree = TypeVar("Tree")


def map_tensors(function: Callable[[Tensor], Tensor], tree: Tree) -> Tree:
    """Applies `function` to every tensor in nested tuples, lists, mappings and dataclasses."""

    def visit(node: Any) -> Any:
        if isinstance(node, Tensor):
            return function(node)
        if isinstance(node, tuple | list):
            return type(node)(map(visit, node))
        if isinstance(node, Mapping):
            return {key: visit(value) for key, value in node.items()}
        if is_dataclass(node) and not isinstance(node, type):
            return replace(node, **{field.name: visit(getattr(node, field.name)) for field in fields(node)})
        return node

    return visit(tree)


@dataclass(frozen=True)
class Survivors:
    """The hypotheses that a search goes on with."""

    parents: Tensor
    """[B, K]: for each input that stays, the hypothesis that each new one extends."""
    inputs: Tensor | None = None
    """[B]: which inputs stay, or None if all do."""

    def take(self, values: Tensor) -> Tensor:
        """The survivors' rows of `values` [B, K, ...]."""
        rows = torch.arange(len(self.parents), device=self.parents.device) if self.inputs is None else self.inputs
        index = (rows[:, None] * values.size(1) + self.parents).flatten()
        return values.flatten(0, 1).index_select(0, index).unflatten(0, self.parents.shape)


@dataclass(frozen=True)
class State:
    """Where a search stands. Both parts are tensors, nested in tuples, lists, dicts or dataclasses."""

    fixed: Any
    """[B, ...]: what all hypotheses of an input share, such as the memory. Never copied for each."""
    moving: Any
    """[B, K, ...]: what each hypothesis has for itself. K is 1 at the start."""

    def select(self, survivors: Survivors) -> "State":
        inputs = survivors.inputs
        fixed = self.fixed if inputs is None else map_tensors(lambda tensor: tensor.index_select(0, inputs), self.fixed)
        return State(fixed, map_tensors(survivors.take, self.moving))


@dataclass(frozen=True)
class Step:
    """What a decoder says after reading one more token."""

    log_probs: Tensor
    """[B, K, V]: the distribution of each hypothesis's next token."""
    state: State
    _: KW_ONLY
    attention: Tensor | None = None
    """[B, K, S]"""
    copied: Tensor | None = None
    """[B, K, S]: the probability that the next token is copied from each position."""


class ConditionalLM(Protocol):
    """p(next token | input, tokens so far)."""

    def start(self, inputs: Any) -> Step:
        """The distribution of the first token for each of a batch of inputs; K is 1."""

    def step(self, tokens: Tensor, state: State) -> Step:
        """The distribution that follows `tokens` [B, K]."""
