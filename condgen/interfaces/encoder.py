"""An encoder turns a batch of one modality into a memory, which is all that a decoder sees of it."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import ClassVar

import numpy as np
from torch import Tensor, nn

from condgen import options
from condgen.interfaces.featurizer import Arrays, Features, Featurizer
from condgen.interfaces.module import TrainedModule
from condgen.interfaces.tokens import Vocabulary


@dataclass(frozen=True)
class Slots:
    """The C tokens that a decoder can copy from: the input's text, in the decoder's own vocabulary.

    Attributes:
        tokens: [B, C], and 0 at padding. An id past the vocabulary is an out-of-vocabulary word of this input.
        positions: [B, C]. The position in the memory that each belongs to.
    """

    tokens: Tensor
    positions: Tensor


@dataclass(frozen=True)
class Memory:
    """An encoder's output for B inputs of up to S positions: all that a decoder sees of them.

    Attributes:
        states: [B, S, D]. A vector for each position.
        mask: [B, S], true at real positions. Every input has at least one.
        summary: [B, D]. By default the mean of the real positions.
        final: Each layer's last (h,) or (h, c), all [B, D], for a recurrent decoder to start from.
        losses: Named auxiliary losses, each summed over the batch.
        slots: Added by the core, for a decoder that copies.
        shortlist: [B, V]. Added by the core in a search with a shortlist: true for the tokens to consider.
    """

    states: Tensor
    mask: Tensor
    _: KW_ONLY
    summary: Tensor = None  # type: ignore[assignment]
    final: tuple[tuple[Tensor, ...], ...] = ()
    losses: Mapping[str, Tensor] = field(default_factory=dict)
    slots: Slots | None = None
    shortlist: Tensor | None = None

    def __post_init__(self) -> None:
        if self.summary is None and self.states.shape[:-1] == self.mask.shape:  # other shapes are refused later
            real = self.mask.bool().unsqueeze(-1)
            object.__setattr__(self, "summary", self.states.masked_fill(~real, 0).sum(1) / real.sum(1))


class Encoder(TrainedModule):
    """The base class of encoders. A subclass is built as `cls(options, inputs)`, with its fitted featurizer.

    Attributes:
        featurizer: The class that turns raw values into this encoder's batches. Every subclass sets it.
        untrained_options: Other defaults for its options under `train.steps: 0`, which saves a model as it came.
        width: D, the width of the memory.
        frozen: An optional first stage, from Features to Features, that is never trained. It runs once for
            each distinct source, its results are cached on disk, and `forward` receives them.
    """

    kind: ClassVar = "encoder"

    class Options(options.Options):
        pass

    featurizer: ClassVar[type[Featurizer]]
    untrained_options: ClassVar[Mapping[str, object]] = {}

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.frozen: nn.Module | None = None

    def forward(self, batch: Features) -> Memory:
        """Encodes a batch. Neither padding nor batch mates may change an input's memory."""
        raise NotImplementedError

    def perturb_frozen(self, arrays: Arrays, rng: np.random.Generator) -> Arrays:
        """Data augmentation of what `frozen` gave for one input. It stands in for the featurizer's `perturb`."""
        return arrays

    def make_target_losses(self, vocabulary: Vocabulary) -> Mapping[str, nn.Module]:
        """Auxiliary losses that read the targets too, such as CTC, by name. Called once for each decoder that it feeds.

        Each is called as `loss(memory, targets)`, and returns a sum of terms that depend on one pair each.
        """
        return {}
