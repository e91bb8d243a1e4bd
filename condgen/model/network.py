"""Builds the modules that a configuration names, once each, and the tasks that share them."""

from collections.abc import Mapping
from typing import cast

import torch
from torch import Tensor, nn

from condgen.config.schema import BACK_TRANSLATED, Config
from condgen.data.codec import Codec, Source
from condgen.data.featurizers import make_featurizer
from condgen.errors import CondgenError
from condgen.interfaces.decoder import Decoder
from condgen.interfaces.featurizer import Featurizer
from condgen.interfaces.module import TrainedModule
from condgen.interfaces.tokens import Tokenizer, Vocabulary
from condgen.model.frozen import FrozenStage
from condgen.model.lexicon import Lexicon
from condgen.model.task import Bridge, Task


def make_featurizers(config: Config) -> dict[str, Featurizer]:
    """A featurizer for each module, as in "encoder.german"."""
    return {f"{kind}.{name}": make_featurizer(kind, choice) for kind, name, choice in config.modules()}


def make_vocabulary(tokenizer: Tokenizer, tasks: int) -> Vocabulary:
    unwritten = [id for id in (tokenizer.pad, *[tokenizer.unknown] * tokenizer.lossless) if id is not None]
    size = len(tokenizer) + tasks
    return Vocabulary(size, (*unwritten, *range(len(tokenizer), size)), tokenizer=tokenizer)


class Network(nn.Module):
    """All tasks of a model. `components` holds each module under the name that its weights are stored by."""

    def __init__(self, config: Config, featurizers: Mapping[str, Featurizer]) -> None:
        super().__init__()
        self.config, self.featurizers = config, featurizers
        self.components: dict[str, nn.Module] = {}
        self._sources: dict[str, Source] = {}
        for name, choice in config.encoders.items():
            component, options = choice.load("encoder")
            featurizer = featurizers[f"encoder.{name}"]
            encoder = self.components[f"encoder.{name}"] = component(options, featurizer)
            stage = None if encoder.frozen is None else FrozenStage(encoder, featurizer)
            self._sources[name] = Source(featurizer, stage)
        for name, choice in config.decoders.items():
            component, options = choice.load("decoder")
            self.components[f"decoder.{name}"] = component(options, self._vocabulary(name))
        self.tasks = {name: self._task(name) for name in config.tasks}
        for kind, name, module in config.modules():
            if module.freeze:
                self.components[f"{kind}.{name}"].requires_grad_(False)
        self._registered = nn.ModuleList(self.tasks.values())  # a ModuleDict refuses names such as "train"

    @property
    def trained_modules(self) -> list[TrainedModule]:
        """The encoders and the decoders."""
        return [part for part in self.components.values() if isinstance(part, TrainedModule)]

    def weights(self) -> dict[str, Tensor]:
        """Every tensor by name, as in "decoder.english/embedding.weight". A tied one stands once."""
        tied = self.tied_weights()
        return {name: tensor for name, tensor in self._all_weights().items() if name not in tied}

    def tied_weights(self) -> dict[str, str]:
        """Each further name of a tied tensor, with the name that it is stored by."""
        first: dict[int, str] = {}
        names = {name: first.setdefault(id(tensor), name) for name, tensor in self._all_weights().items()}
        return {name: stored for name, stored in names.items() if name != stored}

    def frozen_weights(self) -> dict[str, Tensor]:
        """The parameters that are not trained."""
        return {name: w for name, w in self.weights().items() if isinstance(w, nn.Parameter) and not w.requires_grad}

    def _all_weights(self) -> dict[str, Tensor]:
        states = {name: part.state_dict(keep_vars=True) for name, part in self.components.items()}
        return {f"{name}/{key}": tensor for name, state in states.items() for key, tensor in state.items()}

    @torch.no_grad()
    def load_weights(self, saved: Mapping[str, Tensor]) -> None:
        weights = self.weights()
        for name in sorted(weights.keys() | saved.keys()):
            if name in weights and name in saved and not weights[name].numel():  # sized by `Decoder.fit`
                weights[name].data = weights[name].new_empty(saved[name].shape)
            shapes = [tuple(side[name].shape) if name in side else "absent" for side in (saved, weights)]
            if shapes[0] != shapes[1]:
                raise CondgenError(
                    f"the weight {name} is {shapes[0]} in the file but {shapes[1]} in the model. "
                    "Use the options, and the version of the plugin, that it was trained with."
                )
        for name, tensor in weights.items():
            tensor.copy_(saved[name])

    def _tokenizer(self, decoder: str) -> Tokenizer:
        return self.featurizers[f"decoder.{decoder}"].tokenizer

    def starts(self, decoder: str) -> dict[str, int]:
        """The id of each of a decoder's STARTs."""
        return {name: id for id, name in enumerate(self.config.start_names(decoder), len(self._tokenizer(decoder)))}

    def _vocabulary(self, decoder: str) -> Vocabulary:
        return make_vocabulary(self._tokenizer(decoder), len(self.starts(decoder)))

    def _task(self, name: str) -> Task:
        task = self.config.tasks[name]
        decoder = cast(Decoder, self.components[f"decoder.{task.decoder}"])
        encoders, bridges, vocabulary = [], [], self._vocabulary(task.decoder)
        for encoder in task.encoders.values():
            encoders.append(self.components[f"encoder.{encoder}"])
            bridge = f"bridge.{encoder}.{task.decoder}"
            if bridge not in self.components:
                self.components[bridge] = Bridge(encoders[-1], decoder, vocabulary)  # type: ignore[arg-type]
            bridges.append(self.components[bridge])
        sources = {source: self._sources[encoder] for source, encoder in task.encoders.items()}
        starts, size = self.starts(task.decoder), vocabulary.size
        task_starts = starts[name], starts.get(name + BACK_TRANSLATED, starts[name])
        tokenizer = self._tokenizer(task.decoder)
        codec = Codec(sources, tokenizer, *task_starts, size, decoder.copies, decoder.max_target_length)
        lexicon = self.components.setdefault(f"lexicon.{name}", Lexicon(size)) if task.lexicon else None
        return Task(name, codec, encoders, bridges, decoder, lexicon)  # type: ignore[arg-type]
