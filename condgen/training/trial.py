"""Finds, before a run replaces anything, the mistakes that would otherwise show only while it trains, or after."""

import logging
from collections.abc import Mapping

import torch

from condgen.data.corpus import Corpus
from condgen.errors import CondgenError, suggest
from condgen.evaluation.scores import make_metrics, statistics
from condgen.inference.model import Model
from condgen.interfaces.featurizer import Featurizer
from condgen.interfaces.metric import Sample
from condgen.model.task import Task

logger = logging.getLogger("condgen")


def try_out(model: Model, corpora: Mapping[str, Corpus]) -> None:
    for name, task in model.network.tasks.items():
        config, corpus = model.config.tasks[name], corpora[name]
        samples = [Sample("", each.references or ("",), source=each.source) for each in corpus.held_out["dev"]]
        for metric in make_metrics(config.metrics).values():
            if not metric.needs_model:
                statistics(metric, samples)
        if config.losses and task.is_trainable and _can_run(task):
            with torch.no_grad():
                offered = task(task.collate([corpus.items[0]])).auxiliary
            for unknown in config.losses.keys() - offered.keys():
                raise CondgenError(f"losses.{unknown}: the task has no such loss. {suggest(unknown, offered)}")
        textless = all(type(source.featurizer).texts is Featurizer.texts for source in task.codec.sources.values())
        if task.codec.copies and textless and len(corpora) == 1:  # a shared decoder may copy for another task
            logger.warning("The decoder has 'copy: true', but its input has no text to copy.")
        try:
            model.generate([], task=name)
        except CondgenError as error:
            logger.warning(f"As things stand, the task '{name}' cannot use the settings under 'search': {error}")


def _can_run(task: Task) -> bool:
    """Not where a frozen stage has been left out, as it is in a mere check."""
    pairs = zip(task.encoders, task.codec.sources.values(), strict=True)
    return all((encoder.frozen is None) == (source.frozen is None) for encoder, source in pairs)
