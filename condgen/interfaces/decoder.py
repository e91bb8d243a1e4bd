"""A decoder is a language model conditioned on a memory. It keeps no state on itself."""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from condgen.interfaces.encoder import Encoder, Memory
from condgen.interfaces.language_model import State, Step, map_tensors
from condgen.interfaces.module import TrainedModule
from condgen.interfaces.tokens import TextOptions, Tokenizer


@dataclass(frozen=True)
class Targets:
    """A padded batch of B target texts of up to T tokens, for teacher forcing.

    Attributes:
        inputs: [B, T]. START, y1 .. yn.
        outputs: [B, T]. y1 .. yn, STOP.
        mask: [B, T], true at real positions.
        real: [N]. Their indices among all B · T. Indexing by this, and not by `mask`, never waits for a GPU.
    """

    inputs: Tensor
    outputs: Tensor
    mask: Tensor
    _: KW_ONLY
    real: Tensor = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        if self.real is None:
            object.__setattr__(self, "real", self.mask.flatten().nonzero().squeeze(1))


@dataclass(frozen=True)
class Loss:
    """A batch's losses, as scalar sums. The trainer divides by the tokens of a whole update.

    Attributes:
        total: Cross entropy, with label smoothing.
        nll: Negative log-likelihood.
        tokens: The number of target tokens.
        auxiliary: Further named losses, which the trainer weights and adds.
    """

    total: Tensor
    nll: Tensor
    tokens: Tensor
    _: KW_ONLY
    auxiliary: Mapping[str, Tensor] = field(default_factory=dict)


class Decoder(TrainedModule):
    """The base class of decoders. A subclass is built as `cls(options, vocabulary)`.

    Only `forward` is required. Override `start` and `step` to search faster, and `loss` to train faster.

    Attributes:
        reads_memory: False for a decoder that ignores its input. Pairing it with an encoder gives a warning.
        default_label_smoothing: What suits it, if not the usual default of `train.label_smoothing`.
        untrained_options: Other defaults for its options under `train.steps: 0`, which saves a model as it came.
        changeable_options: The options that no weight depends on, so that a saved model may be opened with others.
        memory_width: D, the width of the memory that it reads. The core projects any other to this.
        copies: Whether it gets `memory.slots`, and may read and write ids past the vocabulary.
    """

    kind: ClassVar = "decoder"
    reads_memory: ClassVar[bool] = True
    default_label_smoothing: ClassVar[float | None] = None
    untrained_options: ClassVar[Mapping[str, object]] = {}
    changeable_options: ClassVar[tuple[str, ...]] = ()

    class Options(TextOptions):
        pass

    def __init__(self, memory_width: int, *, copies: bool = False) -> None:
        super().__init__()
        self.memory_width, self.copies = memory_width, copies

    @classmethod
    def make_tokenizer(cls, options: Any) -> Tokenizer | None:
        """A tokenizer of its own, yet to be fitted or loaded; or None to take the one that `options.tokenizer` names.

        It is saved with the model and comes back as `vocabulary.tokenizer`, so it may carry the architecture too.
        """
        return None

    @classmethod
    def copies_under(cls, options: Any) -> bool:
        """Whether it will copy, so that a vocabulary of words may leave out rare ones that stand in their input."""
        return False

    def connect_encoder(self, encoder: Encoder) -> bool:
        """Called with each encoder that feeds it, to share weights. Returns whether to project that one's memory."""
        return encoder.width != self.memory_width

    def max_target_length(self, source_length: int) -> int | None:
        """The most target tokens, STOP included, that it has positions for beside a source; or None for any."""
        return None

    def fit(self, targets: Iterable[Targets]) -> None:
        """Sees the training targets, in shuffled batches, before the first update. It need not read them all.

        A decoder without parameters is complete after this, and is only validated and saved. A tensor whose
        size depends on the data must be empty until then, so that loading knows to resize it.
        """

    def forward(self, memory: Memory, tokens: Tensor) -> Tensor:
        """The log-probabilities [B, T, V] of what follows each prefix of `tokens` [B, T].

        V may end before the STARTs, which no output holds.
        """
        raise NotImplementedError

    def start(self, memory: Memory) -> State:
        """The state before any token, START included, has been read."""
        return State(memory, memory.mask.new_zeros((len(memory.mask), 1, 0), dtype=torch.long))

    def step(self, tokens: Tensor, state: State) -> Step:
        """Reads one more token [B, K] for each hypothesis. This default rereads the whole prefix."""
        prefixes = torch.cat([state.moving, tokens.unsqueeze(-1)], dim=-1)  # [B, K, T]
        memory = map_tensors(lambda tensor: tensor.repeat_interleave(tokens.size(1), dim=0), state.fixed)
        log_probs = self(memory, prefixes.flatten(0, 1))[:, -1]
        return Step(log_probs.unflatten(0, tokens.shape), State(state.fixed, prefixes))

    def loss(self, memory: Memory, targets: Targets, smoothing: float) -> Loss:
        """(1 − smoothing) · NLL + smoothing · the mean of −log p over the tokens that can occur."""
        log_probs = self(memory, targets.inputs).flatten(0, 1)[targets.real]  # [N, V]
        nll = -log_probs.gather(1, targets.outputs.flatten()[targets.real].unsqueeze(1)).sum()
        possible = ~log_probs.isneginf()
        uniform = -(log_probs.masked_fill(~possible, 0).sum(1) / possible.sum(1)).sum()
        return Loss((1 - smoothing) * nll + smoothing * uniform, nll.detach(), targets.mask.sum())
