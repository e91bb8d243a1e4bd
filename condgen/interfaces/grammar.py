"""A grammar over a tokenizer's ids, as tables that the search follows in torch and in an exported graph."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, kw_only=True)
class Grammar:
    """A finite automaton with counters, over V tokens in C classes, with S states and N counters. It starts in state 0.

    A token may follow if its class has a transition from the state, and no counter that it raises is at its `most`.
    A class that `closes` also needs each counter of the state's scope at its `least`, and sets those back to 0.
    In a state that `spans`, the text tokens must be a run of the input's, from one word boundary to another.

    Attributes:
        classes: Each token's class, [V].
        transitions: The state that follows each state and class, or −1, [S, C].
        raises: The counters that each class raises by 1, [C, 2]. Counter 0 has no limit, and fills the table.
        closes: Whether a class ends a scope, such as an object or an array, [C].
        is_text: Whether a class is of text tokens, [C].
        scopes: Whether a counter belongs to a state's scope, [S, N].
        spans: Whether a state is inside a span of the input, [S].
        least: For each counter, [N].
        most: For each counter, [N].
    """

    classes: NDArray[np.int64]
    transitions: NDArray[np.int64]
    raises: NDArray[np.int64]
    closes: NDArray[np.bool_]
    is_text: NDArray[np.bool_]
    scopes: NDArray[np.bool_]
    spans: NDArray[np.bool_]
    least: NDArray[np.int64]
    most: NDArray[np.int64]
