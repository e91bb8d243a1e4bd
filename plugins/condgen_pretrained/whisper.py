"""What is particular to Whisper: its features, its encoder on clips of any length, and its decoder's first tokens."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

import condgen
from condgen_audio.features import HOP, AudioFeaturizer, log_mel, spec_augment
from condgen_audio.sound import RATE, read_sound
from condgen_pretrained import attention
from condgen_pretrained.hub import Architecture
from condgen_pretrained.tokenizer import ModelTokenizer

_MULTILINGUAL = 51_865  # the least vocabulary of a model that takes a language and a task
_PAUSE = RATE // 4  # of silence after a trimmed clip, by which the model knows that it has ended


class SoundInputs(AudioFeaturizer):
    """A sound file to Whisper's `mel` [frames, bands]."""

    stride = 2

    def __init__(self, options: Any, architecture: Architecture) -> None:
        options.refuse("prompt", "size", "grid", meant_for="text or pictures, and this model reads sound")
        super().__init__(options)
        self.bands = architecture.facts["num_mel_bins"]
        self.window = architecture.facts["max_source_positions"] * self.stride * HOP  # samples

    def featurize(self, value: Any) -> condgen.Arrays:
        samples = self.read(value)
        length = self.window if self.options.trim is False else min(len(samples) + _PAUSE, self.window)
        return {"mel": (log_mel(np.pad(samples, (0, length - len(samples))), self.bands, decades=8)[:-1] + 4) / 4}

    def read(self, value: Any) -> NDArray[np.float32]:
        return read_sound(value, self.window // RATE)

    def perturb(self, arrays: condgen.Arrays, rng: np.random.Generator) -> condgen.Arrays:
        mean = arrays["mel"].mean()
        return {"mel": spec_augment(arrays["mel"] - mean, rng) + mean}

    def limited_length(self, arrays: condgen.Arrays) -> int:
        """In the 40 ms positions of the `audio` encoder, so that a whole window fits the default limit."""
        return len(arrays["mel"]) // AudioFeaturizer.stride

    def labels(self, value: Any) -> list[condgen.Label]:
        """The silence after the clip has blank ones."""
        count = self.size(self.featurize(value))
        return (super().labels(value) + [condgen.Label()] * count)[:count]


def encode(model: Any, mel: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """The states [B, S, D] and their mask, for `mel` [B, frames, bands]. transformers' own pass takes only 30 s."""
    x = nn.functional.gelu(model.conv1(mel.to(model.conv1.weight.dtype).transpose(1, 2))) * mask[:, None]
    x, mask = nn.functional.gelu(model.conv2(x)).transpose(1, 2), mask[:, ::2]
    x = x + model.embed_positions.weight[: x.size(1)]
    for layer in model.layers:
        x = layer(x, attention.additive(mask[:, None, None]))
    return model.layer_norm(x), mask


def start_ids(tokenizer: ModelTokenizer, language: str | None) -> list[int]:
    """The tokens that ask for a transcript in `language`, without timestamps."""
    name = tokenizer.architecture.name
    if len(tokenizer) < _MULTILINGUAL and language not in (None, "en"):
        raise condgen.CondgenError(f"{name} knows only English. Leave 'language' out, or choose another model.")
    task = [language or "en", "transcribe"] if len(tokenizer) >= _MULTILINGUAL else []
    tokens = [f"<|{token}|>" for token in ("startoftranscript", *task, "notimestamps")]
    if len(language or "") > 3 or not set(tokens) <= set(tokenizer.tokens):
        raise condgen.CondgenError(f"{name} has no language '{language}'. Give a code such as en or de.")
    return list(map(tokenizer.tokens.index, tokens))
