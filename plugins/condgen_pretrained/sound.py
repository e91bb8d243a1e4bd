"""Prepares a recording for Whisper."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import condgen
from condgen_audio.features import HOP, AudioFeaturizer, log_mel, spec_augment
from condgen_audio.sound import RATE, Samples
from condgen_pretrained.hub import Architecture

_PAUSE = RATE // 4  # of silence after a trimmed clip, by which the model knows that it has ended


class SoundInputs(AudioFeaturizer):
    """A sound file to Whisper's `mel` [frames, bands]."""

    stride = 2

    def __init__(self, options: Any, architecture: Architecture) -> None:
        options.refuse("prompt", "size", "grid", meant_for="text or pictures, and this model reads sound")
        super().__init__(options)
        self.bands = architecture.facts["num_mel_bins"]
        self.window = architecture.facts["max_source_positions"] * self.stride * HOP  # samples
        self.max_seconds = self.window // RATE

    def featurize(self, value: Any) -> condgen.Arrays:
        samples = self.read(value)
        length = self.window if self.options.trim is False else min(len(samples) + _PAUSE, self.window)
        return {"mel": (log_mel(np.pad(samples, (0, length - len(samples))), self.bands, decades=8)[:-1] + 4) / 4}

    def heard(self, samples: Samples) -> NDArray[np.bool_]:
        return np.ones(len(samples), bool)

    def piece_limits(self, longest: int | None) -> tuple[int, int]:
        """Untrimmed pieces fill the window, as those did that Whisper was trained on."""
        return (self.window, self.window) if self.options.trim is False else super().piece_limits(longest)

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
