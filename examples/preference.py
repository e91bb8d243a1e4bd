"""A preference loss, after SimPO (Meng et al., 2024): a reference should be likelier than the model's own sample."""

from collections.abc import Sequence

import torch

import condgen


@condgen.register("preference")
class Preference(condgen.Objective):
    """Ranks each reference above a sample, by their log-probabilities per token."""

    class Options(condgen.Options):
        beta: float = 2.0
        """Scales the log-probabilities."""
        margin: float = 0.5
        """How far above the sample the reference should be."""

    lr_scale = 0.1

    def loss(self, batch: condgen.Batch, examples: Sequence[condgen.Example]) -> condgen.Loss:
        rejected = [samples[0] for samples in self.sample(examples, 1)]
        chosen, lengths = self.task.score(batch).sum(1), batch.targets.mask.sum(1)
        sampled = self.model.log_probs(examples, rejected, task=self.task.name)
        sampled = sampled / sampled.new_tensor([len(output.tokens) + 1 for output in rejected])
        losses = -torch.nn.functional.logsigmoid(self.options.beta * (chosen / lengths - sampled) - self.options.margin)
        is_wrong = [output.text not in example.references for output, example in zip(rejected, examples, strict=True)]
        total = (losses * lengths * losses.new_tensor(is_wrong)).sum()
        return condgen.Loss(total, -chosen.sum().detach(), lengths.sum())
