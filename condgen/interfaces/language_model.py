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


@dataclass(frozen=True)
class State:
    """Where a search stands. Both parts are tensors, nested in tuples, lists, dicts or dataclasses."""

    fixed: Any
    """[B, ...]: what all hypotheses of an input share, such as the memory. Never copied for each."""
    moving: Any
    """[B, K, ...]: what each hypothesis has for itself. K is 1 at the start."""

    def select(self, survivors: Survivors) -> "State":
        parents, inputs, fixed = survivors.parents, survivors.inputs, self.fixed
        if inputs is not None:
            fixed = map_tensors(lambda tensor: tensor[inputs], fixed)
        rows = (torch.arange(len(parents), device=parents.device) if inputs is None else inputs)[:, None]
        return State(fixed, map_tensors(lambda tensor: tensor[rows, parents], self.moving))


@dataclass(frozen=True)
class Step:
    """What a decoder says after reading one more token."""

    log_probs: Tensor
    """[B, K, V]: the distribution of each hypothesis's next token."""
    state: State
    _: KW_ONLY
    attention: Tensor | None = None
    """[B, K, S]"""


class ConditionalLM(Protocol):
    """p(next token | input, tokens so far)."""

    def start(self, inputs: Any) -> Step:
        """The distribution of the first token for each of a batch of inputs; K is 1."""

    def step(self, tokens: Tensor, state: State) -> Step:
        """The distribution that follows `tokens` [B, K]."""
