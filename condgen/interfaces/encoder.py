"""An encoder turns a batch of one modality into a memory, which is all that a decoder sees of it."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import ClassVar

from torch import Tensor, nn

from condgen import options
from condgen.interfaces.featurizer import Features, Featurizer


@dataclass(frozen=True)
class Slots:
    """What a decoder can copy: the input's text, in the decoder's own tokens."""

    tokens: Tensor
    """[B, C], and 0 at padding. An id past the vocabulary is a word of this input alone."""
    positions: Tensor
    """[B, C]: where in the memory each stands."""


@dataclass(frozen=True)
class Memory:
    """All that a decoder sees of a batch of inputs."""

    states: Tensor
    """[B, S, D]"""
    mask: Tensor
    """[B, S], true at real positions. Every input has at least one."""
    _: KW_ONLY
    summary: Tensor = None  # type: ignore[assignment]
    """[B, D]. By default the mean of the real positions."""
    final: tuple[tuple[Tensor, ...], ...] = ()
    """Each layer's last (h,) or (h, c), all [B, D], for a recurrent decoder to start from."""
    losses: Mapping[str, Tensor] = field(default_factory=dict)
    """Named auxiliary losses, each summed over the batch."""
    slots: Slots | None = None
    """Added by the core, for a decoder that copies."""
    shortlist: Tensor | None = None
    """[B, V], added by the core in a search that asks for it: the only tokens that `step` need consider."""

    def __post_init__(self) -> None:
        if self.summary is None and self.states.shape[:-1] == self.mask.shape:  # other shapes are refused later
            real = self.mask.bool().unsqueeze(-1)
            object.__setattr__(self, "summary", self.states.masked_fill(~real, 0).sum(1) / real.sum(1))


class Encoder(nn.Module):
    """A subclass is built as `cls(options, inputs)`, where `inputs` is its fitted featurizer."""

    kind: ClassVar = "encoder"

    class Options(options.Options):
        pass

    featurizer: ClassVar[type[Featurizer]]

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.frozen: nn.Module | None = None
        """An optional first stage, from Features to Features, that is never trained. It runs once for each
        distinct source, its results are cached on disk, and `forward` receives them."""

    def initialize(self) -> None:
        """Loads pretrained weights. Called only when training starts afresh, so it alone may download."""

    def forward(self, batch: Features) -> Memory:
        raise NotImplementedError
