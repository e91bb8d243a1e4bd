"""A task that searches only a vocabulary shortlist."""

from dataclasses import dataclass, replace

from torch import Tensor

from condgen.errors import CondgenError
from condgen.interfaces.language_model import State, Step
from condgen.model.lexicon import token_array
from condgen.model.task import Batch, Task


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
