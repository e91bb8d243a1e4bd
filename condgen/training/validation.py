"""Scores the tasks on their dev splits, and ranks the result against earlier ones."""

import math
from collections.abc import Mapping
from typing import Any

from condgen.config.search import only_these
from condgen.data.corpus import Corpus
from condgen.errors import Unwritable
from condgen.evaluation.scores import Scores, make_metrics
from condgen.inference.model import Model
from condgen.interfaces.tokens import Tokenizer

_KEPT_SETTINGS = {"min_length", "max_length", "max_length_ratio", "no_repeat_ngram", "precision"}


class Validator:
    def __init__(self, model: Model, corpora: Mapping[str, Corpus]) -> None:
        self.model, self.corpora = model, corpora
        self.specs: dict[str, list[Any]] = {
            name: [*task.metrics, *["perplexity"] * all(metric.type != "perplexity" for metric in task.metrics)]
            for name, task in model.config.tasks.items()
        }
        self.metrics = {name: make_metrics(specs) for name, specs in self.specs.items()}
        self.tokens = sum(
            _length(task.codec.tokenizer, reference)
            for name, task in model.network.tasks.items()
            for example in corpora[name].held_out["dev"]
            for reference in example.references
        )

    def scores(self) -> dict[str, Scores]:
        """Each task's dev scores under greedy search, which keeps only the settings on length and repeats."""
        kept = self.model.config.search.model_dump(include=_KEPT_SETTINGS)
        greedy = only_these(kept | {"beam": 1, "batch_size": 256})
        return {
            name: self.model.evaluate(self.corpora[name].held_out["dev"], metrics=specs, task=name, **greedy).scores
            for name, specs in self.specs.items()
        }

    def rank(self, scores: Mapping[str, Scores]) -> tuple[float, float]:
        """Higher is better: the mean of the selecting tasks' first metrics, with ties settled by their perplexities.

        A metric for which lower is better counts negatively.
        """
        firsts = []
        scores = {task: values for task, values in scores.items() if self.model.config.tasks[task].selects}
        for task in scores:
            name, metric = next(iter(self.metrics[task].items()))
            firsts.append(scores[task][name] if metric.higher_is_better else -scores[task][name])
        return sum(firsts) / len(firsts), -sum(math.log(task["perplexity"]) for task in scores.values())


def _length(tokenizer: Tokenizer, reference: str) -> int:
    """In tokens, with STOP; 0 for a record that the model cannot write."""
    try:
        return len(tokenizer.encode(reference)) + 1
    except Unwritable:
        return 0
