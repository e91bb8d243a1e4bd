"""The one hook through which an installed package offers its components."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import pluggy

hookspec = pluggy.HookspecMarker("condgen")
hookimpl = pluggy.HookimplMarker("condgen")

Kind = Literal["encoder", "decoder", "featurizer", "tokenizer", "optimizer", "objective", "metric", "reader", "preset"]


@dataclass(frozen=True)
class Offer:
    """A named component.

    Attributes:
        component: The class; or "module:Class", which is imported only when someone uses it.
        summary: One line, for `condgen plugins`.
    """

    kind: Kind
    name: str
    component: str | type
    summary: str


@hookspec
def condgen_components() -> Iterable[Offer]:
    """Returns the components that this plugin offers."""
    raise NotImplementedError
