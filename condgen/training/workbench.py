"""The level below the trainer, for a loop of one's own."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from condgen.config.resolve import ConfigSource, load_config
from condgen.data.codec import Batch
from condgen.data.corpus import Corpus
from condgen.inference.model import Model
from condgen.nn.layers import set_dropout
from condgen.training.preparation import own_random_state, prepare_run
from condgen.training.stream import BatchStream, Position


class Workbench:
    """An untrained `model` with its training data. Each of the model's tasks is an nn.Module from batch to `Loss`."""

    model: Model

    def __init__(self, model: Model, corpora: Mapping[str, Corpus]) -> None:
        self.model, self._corpora = model, corpora

    def batches(self, epoch: int = 0, *, task: str | None = None, tokens: int = 1000) -> Iterator[Batch]:
        """One shuffled pass over a task's training pairs, on the model's device. Each `epoch` has its own order."""
        chosen = self.model.task(task)
        stream = BatchStream(chosen.name, chosen.codec, self._corpora[chosen.name], tokens, self.model.config.seed)
        stream.seek(Position(epoch))
        return (stream.batch(stream.draw()).to(chosen.device) for _ in range(len(stream)))


def prepare(
    config: ConfigSource,
    *,
    overrides: Mapping[str, Any] | None = None,
    plugins: Iterable[str | os.PathLike[str]] = (),
) -> Workbench:
    """Builds the model and featurizes the data, as `train` would. Dropout is `train.dropout`, or else none."""
    resolved = load_config(config, overrides=overrides, plugins=plugins)
    with own_random_state():
        model, corpora = prepare_run(resolved, None)
    set_dropout(model.network.train(), resolved.train.dropout or 0.0)
    return Workbench(model, corpora)
