"""What encoders and decoders have in common: how training initializes and optimizes their weights."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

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
        has_pretrained_weights: Whether `initialize` loads any. If so, `distill` gives the student a smaller encoder,
            and `check` does not advise a pretrained model.
        thread_safe: Whether training and search may run it on several threads at once, each with a part of the
            inputs. That holds if no pass keeps anything on the module or its featurizer, and if its loss is a sum
            over the pairs. It is not inherited: a subclass may add state, so each class declares it for itself.
    """

    max_default_epochs: float | None = None
    has_pretrained_weights: bool = False
    thread_safe: ClassVar[bool] = False

    def initialize(self) -> None:
        """Loads pretrained weights. Called only when training starts afresh, so it may download."""

    def get_input_embeddings(self) -> nn.Embedding | None:
        """The token embeddings that the key `vectors` initializes. By default the attribute `embedding`."""
        embedding = getattr(self, "embedding", None)
        return embedding if isinstance(embedding, nn.Embedding) else None

    def optimizer_groups(self) -> Iterable[ParameterGroup]:
        """Parameters that the default recipe does not suit. A later group overrides an earlier one."""
        return ()


def is_thread_safe(component: object) -> bool:
    """Whether the component's own class, and not only a base class, declares `thread_safe`."""
    return bool(vars(type(component)).get("thread_safe"))


def brings_pretrained_weights(module: object) -> bool:
    return isinstance(module, TrainedModule) and module.has_pretrained_weights
