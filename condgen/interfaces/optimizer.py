"""An optimizer plugin builds torch optimizers for a model's parameters. The trainer schedules and saves them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from condgen import options


class Optimizer(ABC):
    """The base class of optimizers. One is built as `cls(options)`.

    Attributes:
        learning_rate: The peak learning rate, where neither the configuration nor a module gives one.
    """

    kind: ClassVar = "optimizer"

    class Options(options.Options):
        pass

    learning_rate: ClassVar[float] = 1e-3

    def __init__(self, options: Any) -> None:
        self.options = options

    @abstractmethod
    def build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer | Sequence[torch.optim.Optimizer]:
        """A torch optimizer for `groups`, or several that share them out. Its state must be tensors and numbers.

        Each group has torch's `params`, `lr` (the peak) and `weight_decay`; and a `role`, which is "matrix",
        "pretrained" or "other". A group that is split or copied must keep its further keys.
        """
