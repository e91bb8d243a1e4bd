"""The conditional language model: the one interface that search knows."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, fields, is_dataclass, replace
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

Tree = TypeVar("Tree")


def map_tensors(function: Callable[[Tensor], Tensor], tree: Tree) -> Tree:
    """Applies `function` to every tensor in nested tuples, named tuples, lists, mappings and dataclasses."""

    def visit(node: Any) -> Any:
        if isinstance(node, Tensor):
            return function(node)
        if isinstance(node, tuple | list):
            return getattr(node, "_make", type(node))(map(visit, node))
        if isinstance(node, Mapping):
            return {key: visit(value) for key, value in node.items()}
        if is_dataclass(node) and not isinstance(node, type):
            return replace(node, **{f.name: visit(getattr(node, f.name)) for f in fields(node) if f.init})
        return node

    return visit(tree)


@dataclass(frozen=True)
class Survivors:
    """Back-pointers of one beam step, used to reorder the decoder's state.

    Attributes:
        parents: [B, K]. For each remaining input, the old hypothesis that each new one extends.
        inputs: [B]. The indices of the inputs that remain, or None if all do. Under a `margin`, one may repeat.
    """

    parents: Tensor
    inputs: Tensor | None = None

    def take(self, values: Tensor) -> Tensor:
        """The survivors' rows of `values` [B, K, ...]."""
        rows = torch.arange(len(self.parents), device=self.parents.device) if self.inputs is None else self.inputs
        index = (rows[:, None] * values.size(1) + self.parents).flatten()
        return values.flatten(0, 1).index_select(0, index).unflatten(0, self.parents.shape)


@dataclass(frozen=True)
class State:
    """A decoder's state in a search of B inputs with K hypotheses each.

    Both parts are tensors, which may be nested in tuples, named tuples, lists, dicts and dataclasses.

    Attributes:
        fixed: [B, ...]. What the hypotheses of an input share, such as attention keys. Never copied for each.
        moving: [B, K, ...]. What each hypothesis has for itself, such as hidden states. K is 1 at the start.
    """

    fixed: Any
    moving: Any

    def select(self, survivors: Survivors) -> "State":
        """The state of the hypotheses that survive a step. Override this for a state with another layout."""
        selected, inputs = copy.copy(self), survivors.inputs  # a copy keeps the subclass and its other attributes
        if inputs is not None:
            object.__setattr__(selected, "fixed", map_tensors(lambda rows: rows.index_select(0, inputs), self.fixed))
        object.__setattr__(selected, "moving", map_tensors(survivors.take, self.moving))
        return selected


@dataclass(frozen=True)
class Step:
    """The result of one decoding step.

    Attributes:
        log_probs: [B, K, V]. The distribution of each hypothesis's next token.
        state: The state to take the next step from.
        attention: [B, K, S]. Attention weights over the memory, for reports and the coverage penalty.
        copied: [B, K, S]. The probability that the next token is copied from each position.
    """

    log_probs: Tensor
    state: State
    _: KW_ONLY
    attention: Tensor | None = None
    copied: Tensor | None = None


class ConditionalLM(Protocol):
    """A conditional language model, p(next token | input, tokens so far), as search sees it."""

    def start(self, inputs: Any) -> Step:
        """The distribution of the first token for each of a batch of inputs; K is 1."""

    def step(self, tokens: Tensor, state: State) -> Step:
        """The distribution that follows `tokens` [B, K]."""
