"""Several language models as one. Each takes its own batch of the same inputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from condgen.interfaces.language_model import ConditionalLM, State, Step
from condgen.interfaces.tokens import UNKNOWN


class _Mixture:
    """Attention and copy weights are those of the first member."""

    def __init__(self, members: Sequence[ConditionalLM]) -> None:
        self.members = members

    def mix(self, log_probs: list[Tensor]) -> Tensor:
        raise NotImplementedError

    def start(self, inputs: Sequence[Any]) -> Step:
        return self._join([member.start(batch) for member, batch in zip(self.members, inputs, strict=True)])

    def step(self, tokens: Tensor, state: State) -> Step:
        parts = zip(self.members, state.fixed, state.moving, strict=True)
        return self._join([member.step(tokens, State(fixed, moving)) for member, fixed, moving in parts])

    def _join(self, steps: list[Step]) -> Step:
        state = State([step.state.fixed for step in steps], [step.state.moving for step in steps])
        return replace(steps[0], log_probs=self.mix([step.log_probs for step in steps]), state=state)


class Ensemble(_Mixture):
    """The mean of the members' probabilities."""

    def mix(self, log_probs: list[Tensor]) -> Tensor:
        size = max(part.size(2) for part in log_probs)
        padded = [nn.functional.pad(part, (0, size - part.size(2)), value=-torch.inf) for part in log_probs]
        return torch.stack(padded).logsumexp(0) - math.log(len(padded))


class Fusion(_Mixture):
    """p ∝ p(first) · p(second) ** weight. To the second, a copied word that its `size` ids lack is UNKNOWN."""

    def __init__(self, first: ConditionalLM, second: ConditionalLM, weight: float, size: int) -> None:
        super().__init__([first, second])
        self.weight, self.size = weight, size

    def mix(self, log_probs: list[Tensor]) -> Tensor:
        first, second = log_probs
        others = second[..., UNKNOWN, None].expand(-1, -1, first.size(2) - self.size)
        second = torch.cat([second[..., : self.size], others], dim=-1).nan_to_num(neginf=-1e30)
        return (first + self.weight * second).log_softmax(-1)


@dataclass(frozen=True)
class WithinVocabulary:
    """A member that does not copy, and so reads each id from `size` on as UNKNOWN."""

    member: ConditionalLM
    size: int

    def start(self, inputs: Any) -> Step:
        return self.member.start(inputs)

    def step(self, tokens: Tensor, state: State) -> Step:
        return self.member.step(tokens.masked_fill(tokens >= self.size, UNKNOWN), state)
