"""What encoders and decoders have in common: how training initializes and optimizes their weights."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import cast

from torch import nn


@dataclass(frozen=True)
class ParameterGroup:
    """Pretrained parameters, which AdamW updates in place of Muon, and more gently than new ones.

    Attributes:
        parameters: The members of the group.
        lr_scale: Their learning rate, as a fraction of the module's.
        learning_rate: The module's learning rate for them, unless the configuration gives one. It is lowered
            in proportion where an update has under 400 target tokens.
        weight_decay: Their weight decay, in place of `train.weight_decay`.
    """

    parameters: Iterable[nn.Parameter]
    _: KW_ONLY
    lr_scale: float = 1.0
    learning_rate: float | None = None
    weight_decay: float | None = None


class TrainedModule(nn.Module):
    """The base of `Encoder` and `Decoder`.

    Attributes:
        max_default_epochs: The most epochs that a run with no budget should train it for, if it learns in few.
    """

    max_default_epochs: float | None = None

    def initialize(self) -> None:
        """Loads pretrained weights. Called only when training starts afresh, so it may download."""

    def get_input_embeddings(self) -> nn.Embedding | None:
        """The token embeddings that the key `vectors` initializes. By default the attribute `embedding`."""
        embedding = getattr(self, "embedding", None)
        return embedding if isinstance(embedding, nn.Embedding) else None

    def optimizer_groups(self) -> Iterable[ParameterGroup]:
        """Parameters that the default recipe does not suit. A later group overrides an earlier one.

        By default, a group for each submodule with the attribute `pretrained_rate`, which is its `lr_scale`.
        """
        marked = (part for part in self.modules() if hasattr(part, "pretrained_rate"))
        return [ParameterGroup(part.parameters(), lr_scale=cast(float, part.pretrained_rate)) for part in marked]


def brings_pretrained_weights(module: object) -> bool:
    return getattr(type(module), "initialize", None) is not TrainedModule.initialize
