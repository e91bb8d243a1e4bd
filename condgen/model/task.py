"""A task: encoders joined to a decoder. It is what the trainer trains and what search decodes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import Self

import torch
from torch import Tensor, nn

from condgen.data.codec import Batch, Codec, Item
from condgen.data.examples import Example, is_blank
from condgen.errors import CondgenError
from condgen.interfaces.decoder import Decoder, Loss
from condgen.interfaces.encoder import Encoder, Memory, Slots
from condgen.interfaces.language_model import State, Step, map_tensors
from condgen.model.shortlist import Lexicon
from condgen.nn._cpu.products import Linear
from condgen.search.spelling import Spellings


class Bridge(nn.Module):
    """Brings an encoder's memory to the width that a decoder reads."""

    def __init__(self, encoder: Encoder, decoder: Decoder) -> None:
        super().__init__()
        fits = encoder.width == decoder.memory_width
        self.width, self.name = encoder.width, type(encoder).__name__
        self.project = None if fits else Linear(encoder.width, decoder.memory_width)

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
    """A ConditionalLM over batches. Calling it gives a batch's loss."""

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
        self.name, self.codec, self.lexicon = name, codec, lexicon
        self.encoders, self.bridges, self.decoder = nn.ModuleList(encoders), nn.ModuleList(bridges), decoder
        self.register_buffer("anchor", torch.zeros(()), persistent=False)  # follows the device and the dtype

    @property
    def device(self) -> torch.device:
        return self.anchor.device

    @property
    def is_trainable(self) -> bool:
        """False under a closed-form decoder, and when every module is frozen."""
        return bool(list(self.decoder.parameters())) and any(weight.requires_grad for weight in self.parameters())

    def train(self, mode: bool = True) -> Self:
        """A frozen module keeps its running statistics, too."""
        super().train(mode)
        for part in (*self.encoders, self.decoder):
            if not any(weight.requires_grad for weight in part.parameters()):
                for module in part.modules():
                    if getattr(module, "track_running_stats", False):
                        module.eval()
        return self

    @cached_property
    def spellings(self) -> Spellings:
        return Spellings(self.codec.target.tokenizer)

    def is_blank(self, example: Example) -> bool:
        return bool(self.encoders) and is_blank(example.source)

    def collate(self, items: Sequence[Item]) -> Batch:
        return self.codec.collate(items).to(self.device)

    def memory(self, batch: Batch) -> Memory:
        if not self.encoders:  # a plain language model: one position that says nothing
            states = self.anchor.new_zeros(len(batch), 1, self.decoder.memory_width)
            return Memory(states, batch.targets.mask[:, :1])
        parts = zip(self.encoders, self.bridges, batch.sources, strict=True)
        memories = [bridge(encoder(features)) for encoder, bridge, features in parts]
        return replace(_join(memories), slots=_join_slots(memories, batch.slots) if batch.slots else None)

    def forward(self, batch: Batch, smoothing: float = 0.0) -> Loss:
        memory = self.memory(batch)
        loss = self.decoder.loss(memory, batch.targets, smoothing)
        return replace(loss, auxiliary={**memory.losses, **loss.auxiliary})

    def score(self, batch: Batch) -> Tensor:
        """The log-probability of each target token, STOP included: [B, T], and 0 at padding."""
        targets = batch.targets
        log_probs = self.decoder(self.memory(batch), targets.inputs)
        return log_probs.gather(2, targets.outputs.unsqueeze(2)).squeeze(2).masked_fill(~targets.mask, 0)

    def start(self, inputs: Batch) -> Step:
        memory = self.memory(inputs)
        if inputs.shortlist and self.lexicon:
            source = inputs.sources[0]
            memory = replace(memory, shortlist=self.lexicon(source["tokens"], source.masks["tokens"], inputs.shortlist))
        return self.step(inputs.targets.inputs[:, :1], self.decoder.start(memory))

    def step(self, tokens: Tensor, state: State) -> Step:
        return self.decoder.step(tokens, state)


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
