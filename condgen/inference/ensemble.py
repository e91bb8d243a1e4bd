"""What a search decodes in place of a plain task: an ensemble, shallow fusion, or a vocabulary shortlist."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from condgen.data.codec import Item
from condgen.data.examples import Example
from condgen.errors import CondgenError
from condgen.interfaces.language_model import ConditionalLM, State, Step, Survivors
from condgen.interfaces.tokens import UNKNOWN
from condgen.model.lexicon import token_array
from condgen.model.task import Batch, Task


@dataclass(frozen=True)
class _MemberStates(State):
    """`moving` lists the members' states. Each reorders itself, since it may be of any subclass."""

    def select(self, survivors: Survivors) -> State:
        return _MemberStates((), [state.select(survivors) for state in self.moving])


class Ensemble:
    """A ConditionalLM: the mean of the members' probabilities, times those of `fused` to the power `weight`.

    Each task takes its own batch of the same inputs. The first member, which `first` may stand in for, gives
    the attention and the copy weights.
    """

    def __init__(self, first: ConditionalLM, members: Sequence[Task], fused: Task | None, weight: float) -> None:
        self.tasks = [*members, *([fused] if fused else [])]
        self._lms = [first, *self.tasks[1:]]
        self._members, self._weight, self._size = len(members), weight, len(members[0].codec.tokenizer)
        _check_compatible(members, fused)

    def encode(self, examples: Sequence[Example]) -> list[tuple[Item, ...]]:
        """Each example as every task reads it."""
        items = list(zip(*(task.codec.encode(examples) for task in self.tasks), strict=True))
        for example, (first, *others) in zip(examples, items, strict=True):
            if any(other.unseen and other.unseen != first.unseen for other in others):
                raise CondgenError(f"{example.place}: the models copy different words, so they cannot be ensembled.")
        return items

    def collate(self, items: Sequence[tuple[Item, ...]]) -> list[Batch]:
        return [task.collate(column) for task, column in zip(self.tasks, zip(*items, strict=True), strict=True)]

    def start(self, inputs: Sequence[Any]) -> Step:
        return self._mix([lm.start(batch) for lm, batch in zip(self._lms, inputs, strict=True)])

    def step(self, tokens: Tensor, state: State) -> Step:
        if len(self._lms) == 1:
            return self._lms[0].step(tokens, state)
        parts = zip(self._lms, self.tasks, state.moving, strict=True)
        return self._mix([lm.step(_as_read_by(task, tokens), moving) for lm, task, moving in parts])

    def _mix(self, steps: list[Step]) -> Step:
        if len(steps) == 1:
            return steps[0]
        # Words that a fine-tuned member has gained are ones that the first cannot write.
        clipped = [
            s.log_probs if len(t.codec.tokenizer) <= self._size else s.log_probs[..., : self._size]
            for s, t in zip(steps, self.tasks, strict=True)
        ]
        members = clipped[: self._members]
        size = max(part.size(2) for part in members)
        padded = [nn.functional.pad(part, (0, size - part.size(2)), value=-torch.inf) for part in members]
        log_probs = torch.stack(padded).logsumexp(0) - math.log(len(padded))
        for fused in clipped[self._members :]:
            known = min(self._size, len(self.tasks[-1].codec.tokenizer))
            copied = fused[..., UNKNOWN, None].expand(-1, -1, size - known)
            prior = torch.cat([fused[..., :known], copied], dim=-1).nan_to_num(neginf=-1e30)
            log_probs = (log_probs + self._weight * prior).log_softmax(-1)
        return replace(steps[0], log_probs=log_probs, state=_MemberStates((), [step.state for step in steps]))


@dataclass(frozen=True)
class Shortlisted:
    """A task as a ConditionalLM that considers only the frequent tokens and each source token's `translations`."""

    task: Task
    translations: int

    def __post_init__(self) -> None:
        if self.task.lexicon is None or self.task.codec.copies:
            raise CondgenError("shortlist needs a task that was trained with 'lexicon: true', and that does not copy.")

    def start(self, inputs: Batch) -> Step:
        task, source, name = self.task, inputs.sources[0], token_array(self.task.codec)
        assert task.lexicon is not None
        shortlist = task.lexicon(source[name], source.masks[name], self.translations)
        memory = replace(task.memory(inputs), shortlist=shortlist)
        return task.step(inputs.targets.inputs[:, :1], task.decoder.start(memory))

    def step(self, tokens: Tensor, state: State) -> Step:
        return self.task.step(tokens, state)


def _as_read_by(task: Task, tokens: Tensor) -> Tensor:
    """A member that does not copy reads each id past its vocabulary as UNKNOWN."""
    return tokens if task.codec.copies else tokens.masked_fill(tokens >= len(task.codec.tokenizer), UNKNOWN)


def _check_compatible(members: Sequence[Task], fused: Task | None) -> None:
    first, *others = (task.codec for task in members)
    rest = [codec.tokenizer.tokens for codec in (*others, *([fused.codec] if fused else []))]
    if any(tokens[: len(first.tokenizer)] != first.tokenizer.tokens[: len(tokens)] for tokens in rest):
        raise CondgenError(
            "These models have different target vocabularies, so their probabilities cannot be combined. "
            "Train them on the same targets, or start one decoder 'from' the other."
        )
    if fused and fused.encoders:
        raise CondgenError("fusion takes a model with 'encoder: none'. For one that reads the input, use ensemble.")
    copies_words = [codec.copies and not codec.tokenizer.lossless for codec in (first, *others)]
    if any(copies_words) and not (copies_words[0] and all(other.size == first.size for other in others)):
        raise CondgenError("To ensemble a model that copies whole words, put it first. All need as many tasks.")
