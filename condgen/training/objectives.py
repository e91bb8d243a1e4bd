"""What training minimizes: the base class of objectives, cross entropy, and the risk under a metric."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from pydantic import Field, NonNegativeFloat

from condgen import options
from condgen.config.choice import Choice
from condgen.config.search import only_these
from condgen.data.examples import Example
from condgen.errors import CondgenError
from condgen.evaluation.scores import make_metrics, sentence_scores
from condgen.inference.model import Model
from condgen.inference.results import Generation
from condgen.interfaces.decoder import Loss
from condgen.interfaces.metric import Metric, Sample
from condgen.model.task import Batch, Task


class Objective(ABC):
    """The base class of training objectives. One is built for each task, as `cls(options, model, task)`.

    Attributes:
        needs_examples: Whether `loss` gets the raw examples. They are then kept in memory.
        lr_scale: Scales the learning rates that the configuration does not give.
    """

    kind: ClassVar = "objective"

    class Options(options.Options):
        pass

    needs_examples: ClassVar[bool] = True
    lr_scale: ClassVar[float] = 1.0

    def __init__(self, options: Any, model: Model, task: Task) -> None:
        self.options, self.model, self.task = options, model, task

    @abstractmethod
    def loss(self, batch: Batch, examples: Sequence[Example]) -> Loss:
        """The summed loss of a batch. The trainer minimizes `total` / `tokens`, and reports `nll` / `tokens`.

        `examples` has each pair's source, with all the references that the training data has for that.
        """

    def sample(self, examples: Sequence[Example], count: int, temperature: float = 1) -> list[tuple[Generation, ...]]:
        """`count` Generations for each example, drawn from the model as it is. A resumed run draws the same."""
        config, seed = self.model.config, int(torch.randint(2**62, ()))
        limits = config.search.model_dump(include={"max_length", "max_length_ratio"})
        speed = {"precision": config.train.precision, "batch_size": max(len(examples), 1)}
        draws = {"method": "sample", "seed": seed, "n_best": count, "temperature": temperature}
        search = only_these(limits | speed | draws)
        outputs = self.model.generate(examples, task=self.task.name, sentences=False, **search)
        return [output.n_best or (output,) for output in outputs]


class CrossEntropy(Objective):
    needs_examples = False
    thread_safe = True

    def loss(self, batch: Batch, examples: Sequence[Example]) -> Loss:
        return self.task(batch, self.model.config.train.label_smoothing)


class Risk(CrossEntropy):
    """REINFORCE on a metric's score of each sample, with the mean of an input's samples as the baseline."""

    class Options(options.Options):
        metric: Choice | None = None
        """The metric to optimize. By default the task's first."""
        samples: int = Field(default=5, ge=2, le=100)
        """Outputs drawn for each input."""
        temperature: float = Field(default=0.5, ge=0.01)
        """The sampling temperature. At 1, a model trained with label smoothing often draws a stray word."""
        cross_entropy: NonNegativeFloat = 0.1
        """The weight of cross entropy on the references, which keeps the outputs fluent."""

    needs_examples = True
    lr_scale = 0.2  # it adjusts a trained model, by a noisy gradient

    def __init__(self, options: Options, model: Model, task: Task) -> None:
        super().__init__(options, model, task)
        choice = options.metric or model.config.tasks[task.name].metrics[0]
        self.metric: Metric = next(iter(make_metrics([choice]).values()))
        if self.metric.needs_model:
            raise CondgenError("The objective 'risk' needs a metric that scores outputs. Give it one, as its 'metric'.")

    def loss(self, batch: Batch, examples: Sequence[Example]) -> Loss:
        drawn = self.sample(examples, self.options.samples, self.options.temperature)
        sources = [example for example, draws in zip(examples, drawn, strict=True) for _ in draws]
        outputs = [output for draws in drawn for output in draws]
        samples = [
            Sample(output.text, example.references, source=example.source)
            for example, output in zip(sources, outputs, strict=True)
        ]
        scores = sentence_scores(self.metric, samples)
        rewards = torch.tensor(scores, device=self.task.device).view(len(examples), -1)  # [B, samples]
        advantages = (rewards - rewards.mean(1, keepdim=True)) * (1 if self.metric.higher_is_better else -1)
        advantages = advantages / advantages.std().clamp(min=1e-6)  # so that no metric's scale matters
        log_probs = self.model.log_probs(sources, outputs, task=self.task.name).view_as(advantages)
        likelihood = super().loss(batch, examples)
        risk = -(advantages * log_probs).mean(1).sum()
        return replace(likelihood, total=risk + self.options.cross_entropy * likelihood.total)
