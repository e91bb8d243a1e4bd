"""Starts modules from those of saved models."""

from collections.abc import Mapping

from torch import Tensor

from condgen.config.schema import Module
from condgen.errors import CondgenError, at
from condgen.interfaces.featurizer import Featurizer
from condgen.model.folder import ModelFolder
from condgen.model.network import Network


def take_featurizer(kind: str, module: Module, featurizer: Featurizer) -> None:
    assert module.origin is not None
    folder = ModelFolder(module.origin)
    folder.load_featurizer(folder.read_manifest(), f"{kind}.{module.from_module}", featurizer)


def take_weights(network: Network) -> None:
    """For every module that has `from`; and for the bridge between two that come from one model."""
    config = network.config
    for origin in dict.fromkeys(module.origin for _, _, module in config.modules() if module.origin):
        folder, weights = ModelFolder(origin), network.weights()
        saved = folder.read_weights()
        encoders, decoders = (
            {name: module.from_module for name, module in modules.items() if module.origin == origin}
            for modules in (config.encoders, config.decoders)
        )
        for encoder, old_encoder in encoders.items():
            weights |= _renamed(saved, f"encoder.{old_encoder}", f"encoder.{encoder}")
            for decoder, old_decoder in decoders.items():
                bridge = _renamed(saved, f"bridge.{old_encoder}.{old_decoder}", f"bridge.{encoder}.{decoder}")
                weights |= {name: tensor for name, tensor in bridge.items() if name in weights}
        for decoder, old_decoder in decoders.items():
            old_tasks = [
                name for name, task in folder.read_manifest().config.tasks.items() if task.decoder == old_decoder
            ]
            for name, tensor in _renamed(saved, f"decoder.{old_decoder}", f"decoder.{decoder}").items():
                weights[name] = _with_starts(tensor, weights.get(name, tensor), network, decoder, old_tasks)
        with at(origin):
            network.load_weights(weights)


def _renamed(saved: Mapping[str, Tensor], old: str, new: str) -> dict[str, Tensor]:
    return {new + name.removeprefix(old): tensor for name, tensor in saved.items() if name.startswith(f"{old}/")}


def _with_starts(saved: Tensor, own: Tensor, network: Network, decoder: str, old_tasks: list[str]) -> Tensor:
    """A tensor with a row for each id gets a START for each present task: its namesake's, or else the first."""
    starts = network.starts(decoder)
    tokens = min(starts.values())
    if not own.numel() and len(starts) != len(old_tasks):
        raise CondgenError(f"The decoder '{decoder}' is fitted to its ids, so it must serve as many tasks as before.")
    if (saved.shape[:1], own.shape[:1]) != ((tokens + len(old_tasks),), (tokens + len(starts),)):
        return saved
    return saved[[*range(tokens), *(tokens + (old_tasks.index(task) if task in old_tasks else 0) for task in starts)]]
