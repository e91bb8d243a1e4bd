"""A task: encoders joined to a decoder. It is what the trainer trains and what search decodes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from condgen.data.batching import plan_batches
from condgen.data.codec import Codec, Item
from condgen.errors import CondgenError
from condgen.interfaces.decoder import Decoder, Loss, Targets
from condgen.interfaces.encoder import Encoder, Memory, Slots
from condgen.interfaces.featurizer import Features, pad_arrays
from condgen.interfaces.language_model import State, Step, map_tensors
from condgen.interfaces.module import is_thread_safe
from condgen.interfaces.tokens import Vocabulary
from condgen.model.lexicon import Lexicon
from condgen.nn import Linear
from condgen.search.grammar import Automaton
from condgen.search.spelling import Spellings

_SCORED_TOKENS = 1000  # in a batch of targets of like length


@dataclass(frozen=True)
class Batch:
    """Padded tensors for B examples of one task.

    Attributes:
        sources: The features of each of the task's sources.
        slots: For each source, the tokens to copy from, if the decoder copies.
        targets: The target tokens.
    """

    sources: tuple[Features, ...]
    slots: tuple[Slots, ...]
    targets: Targets

    def __len__(self) -> int:
        return len(self.targets.mask)

    def to(self, device: torch.device) -> "Batch":
        """The batch on `device`."""
        if device.type == "cuda":  # from pinned memory, the copy does not wait for the work before it
            return map_tensors(lambda tensor: tensor.pin_memory().to(device, non_blocking=True), self)
        return self if device.type == "cpu" else map_tensors(lambda tensor: tensor.to(device), self)


class Bridge(nn.Module):
    """What belongs to an encoder and a decoder together: the projection between them, and losses on the targets."""

    def __init__(self, encoder: Encoder, decoder: Decoder, vocabulary: Vocabulary) -> None:
        super().__init__()
        projects = decoder.connect_encoder(encoder)
        self.width, self.name = encoder.width, type(encoder).__name__
        self.project = Linear(encoder.width, decoder.memory_width) if projects else None
        self.losses = nn.ModuleDict(encoder.make_target_losses(vocabulary))

    def forward(self, memory: Memory) -> Memory:
        if memory.states.shape != (*memory.mask.shape, self.width):
            raise CondgenError(
                f"{self.name} gave states of shape {tuple(memory.states.shape)} with a mask of shape "
                f"{tuple(memory.mask.shape)}. They must be [B, S, {self.width}], its declared width, and [B, S]."
            )
        if self.project is None:
            return memory
        states, summary, final = map_tensors(self.project, (memory.states, memory.summary, memory.final))
        return replace(memory, states=states, summary=summary, final=final)


class Task(nn.Module):
    """Encoders joined to a decoder. It is a `ConditionalLM` over batches, and calling it gives a batch's `Loss`."""

    anchor: Tensor

    def __init__(
        self,
        name: str,
        codec: Codec,
        encoders: Sequence[Encoder],
        bridges: Sequence[Bridge],
        decoder: Decoder,
        lexicon: Lexicon | None,
    ) -> None:
        super().__init__()
        self.name, self.codec, self.lexicon, self._bridges = name, codec, lexicon, tuple(bridges)
        self.encoders, self.bridges, self.decoder = nn.ModuleList(encoders), nn.ModuleList(bridges), decoder
        self.automaton = None if (grammar := codec.tokenizer.grammar) is None else Automaton(grammar)
        self.register_buffer("anchor", torch.zeros(()), persistent=False)  # follows the device and the dtype

    @property
    def device(self) -> torch.device:
        """Where the weights are."""
        return self.anchor.device

    @property
    def is_trainable(self) -> bool:
        """False under a closed-form decoder, and when every module is frozen."""
        return bool(list(self.decoder.parameters())) and any(weight.requires_grad for weight in self.parameters())

    @property
    def unsafe_modules(self) -> list[str]:
        """The class names of the encoders and the decoder that do not declare `thread_safe`."""
        return [type(module).__name__ for module in (*self.encoders, self.decoder) if not is_thread_safe(module)]

    @property
    def per_pair_losses(self) -> list[str]:
        """The auxiliary losses that are known not to compare a batch's pairs."""
        return list({name: None for bridge in self._bridges for name in bridge.losses})

    def train(self, mode: bool = True) -> Self:
        """Sets training mode. A frozen module's running statistics stay frozen, too."""
        super().train(mode)
        for part in (*self.encoders, self.decoder):
            if not any(weight.requires_grad for weight in part.parameters()):
                for module in part.modules():
                    if getattr(module, "track_running_stats", False):
                        module.eval()
        return self

    @cached_property
    def spellings(self) -> Spellings:
        return Spellings(self.codec.tokenizer)

    def collate(self, items: Sequence[Item], starts: Sequence[int] = ()) -> Batch:
        """The items as a batch on the task's device. `starts` has a START for each, if not the task's own."""
        sources = zip(self.codec.sources.values(), zip(*(item.sources for item in items), strict=True), strict=True)
        slots = map(pad_arrays, zip(*(item.slots for item in items), strict=True))
        return Batch(
            tuple(source.collate(arrays) for source, arrays in sources),
            tuple(Slots(part["tokens"], part["positions"]) for part in slots),
            collate_targets([item.target for item in items], starts or [self.codec.start]),
        ).to(self.device)

    def memory(self, batch: Batch) -> Memory:
        """The sources' memories, projected to the decoder's width and joined end to end."""
        return self.join(self._encode(batch), batch.slots, len(batch))

    def _encode(self, batch: Batch) -> list[Memory]:
        return [encoder(features) for encoder, features in zip(self.encoders, batch.sources, strict=True)]

    def join(self, memories: Sequence[Memory], slots: Sequence[Slots], rows: int) -> Memory:
        """The decoder's memory for `rows` inputs, from what each encoder gave."""
        if not memories:  # a plain language model: one position that says nothing
            states = self.anchor.new_zeros(rows, 1, self.decoder.memory_width)
            return Memory(states, states.new_ones(rows, 1, dtype=torch.bool))
        projected = [bridge(memory) for bridge, memory in zip(self.bridges, memories, strict=True)]
        return replace(_join(projected), slots=_join_slots(projected, slots) if slots else None)

    def forward(self, batch: Batch, smoothing: float = 0.0) -> Loss:
        """The summed loss of the batch, with label `smoothing`."""
        memory = self.join(memories := self._encode(batch), batch.slots, len(batch))
        loss, auxiliary = self.decoder.loss(memory, batch.targets, smoothing), dict(memory.losses)
        for bridge, encoded in zip(self._bridges, memories, strict=True):
            for name, target_loss in bridge.losses.items():
                auxiliary[name] = auxiliary.get(name, 0) + target_loss(encoded, batch.targets)
        return replace(loss, auxiliary={**auxiliary, **loss.auxiliary})

    def score(self, batch: Batch) -> Tensor:
        """The log-probability of each target token, STOP included: [B, T], and 0 at padding."""
        return _target_log_probs(self.decoder, self.memory(batch), batch.targets)

    def score_targets(self, inputs: Batch, rows: Sequence[int], targets: Sequence[Sequence[int]]) -> Tensor:
        """log p(targets[n] | the input in rows[n]), [N]. Each input is encoded once, however many targets it has."""
        memory = replace(self.memory(inputs), losses={})
        lengths = np.array([(0, len(target)) for target in targets])
        batches, sums = plan_batches(lengths, _SCORED_TOKENS), []
        for indices in batches:
            batch_rows = torch.tensor([rows[index] for index in indices], device=self.device)
            batch_memory = map_tensors(partial(torch.index_select, dim=0, index=batch_rows), memory)
            padded = collate_targets([targets[index] for index in indices], [self.codec.start])
            padded = map_tensors(lambda tensor: tensor.to(self.device), padded)
            sums.append(_target_log_probs(self.decoder, batch_memory, padded).sum(1))
        return torch.cat(sums)[np.concatenate(batches).argsort()]

    def start(self, inputs: Batch) -> Step:
        """The distribution of the first token of each input's output."""
        return self.step(inputs.targets.inputs[:, :1], self.decoder.start(self.memory(inputs)))

    def step(self, tokens: Tensor, state: State) -> Step:
        """The distribution that follows `tokens` [B, K]."""
        return self.decoder.step(tokens, state)


def collate_targets(targets: Sequence[Sequence[int]], starts: Sequence[int]) -> Targets:
    """`starts` has one START for all, or one for each."""
    padded = pad_arrays([{"tokens": np.array(target, np.int64)} for target in targets])
    outputs = padded["tokens"]
    inputs = torch.cat([torch.tensor(starts).expand(len(outputs))[:, None], outputs[:, :-1]], dim=1)
    return Targets(inputs * padded.mask, outputs, padded.mask)


def _target_log_probs(decoder: Decoder, memory: Memory, targets: Targets) -> Tensor:
    log_probs = decoder(memory, targets.inputs)
    return log_probs.gather(2, targets.outputs.unsqueeze(2)).squeeze(2).masked_fill(~targets.mask, 0)


def _join(memories: Sequence[Memory]) -> Memory:
    """Several sources' memories end to end, summed up by the mean of their summaries."""
    if len(memories) == 1:
        return memories[0]
    losses: Counter[str] = Counter()
    for memory in memories:
        losses.update(memory.losses)
    return Memory(
        torch.cat([memory.states for memory in memories], dim=1),
        torch.cat([memory.mask for memory in memories], dim=1),
        summary=torch.stack([memory.summary for memory in memories]).mean(0),
        losses=dict(losses),  # type: ignore[arg-type]
    )


def _join_slots(memories: Sequence[Memory], slots: Sequence[Slots]) -> Slots:
    offsets = accumulate((memory.mask.size(1) for memory in memories), initial=0)
    positions = [part.positions + offset for part, offset in zip(slots, offsets, strict=False)]
    return Slots(torch.cat([part.tokens for part in slots], dim=1), torch.cat(positions, dim=1))
