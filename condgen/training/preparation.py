"""From a configuration to an untrained model and its featurized data."""

from collections.abc import Mapping
from pathlib import Path

import torch

from condgen.config.schema import Config
from condgen.data.corpus import Corpus, Values, prepare_corpus
from condgen.data.splits import Splits
from condgen.errors import at
from condgen.interfaces.featurizer import Featurizer
from condgen.model.folder import ModelFolder
from condgen.model.hardware import choose_device
from condgen.model.model import Model
from condgen.model.network import Network, make_featurizers


def prepare(config: Config, scratch: Path | None, saved: ModelFolder | None = None) -> tuple[Model, dict[str, Corpus]]:
    """The featurizers are fitted on the training data, or else come from the `saved` model."""
    device = choose_device(config.train.device)
    splits = {name: Splits(task) for name, task in config.tasks.items()}
    featurizers = make_featurizers(config)
    if saved is None:
        _fit(featurizers, config, splits)
    else:
        manifest = saved.read_manifest()
        for part, featurizer in featurizers.items():
            saved.load_featurizer(manifest, part, featurizer)
    torch.manual_seed(config.seed)
    network = Network(config, featurizers).to(device)
    corpora = {}
    for name, task in network.tasks.items():
        with at(f"Task {name}" if len(splits) > 1 else ""):
            corpora[name] = prepare_corpus(splits[name], task.codec, scratch)
    return Model(network, {name: int(corpus.lengths[:, 1].max()) for name, corpus in corpora.items()}), corpora


def _fit(featurizers: Mapping[str, Featurizer], config: Config, splits: Mapping[str, Splits]) -> None:
    values = {part: Values() for part in featurizers}
    for name, task in config.tasks.items():
        values[f"decoder.{task.decoder}"].uses.append((splits[name], None))
        for source, encoder in task.encoders.items():
            values[f"encoder.{encoder}"].uses.append((splits[name], source))
    for part, featurizer in featurizers.items():
        values[part].fit(featurizer)
