"""Log-mel features, their augmentation, and the spectrogram that a report shows."""

import io
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

import condgen
from condgen_audio.sound import RATE, read_sound, soundfile

WINDOW, HOP = 400, 160  # samples: 25 ms, every 10 ms
Frames = NDArray[np.float32]  # [frames, bands]


class AudioFeaturizer(condgen.Featurizer):
    """A sound file to `mel` [frames, bands], less each band's mean, which removes the gain and the microphone."""

    class Options(condgen.Options):
        augment: bool = True
        """In training, stretch each clip in time and pitch, and mask parts of it (SpecAugment)."""

    requirements = ("soundfile",)
    # The last five cannot be decoded. They are listed so that they get a message that says so.
    extensions = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff", ".m4a", ".aac", ".wma", ".webm", ".amr")
    bands = 40
    stride = 4  # frames for each position of the memory

    def featurize(self, value: Any) -> condgen.Arrays:
        mel = log_mel(self.read(value), self.bands, decades=6)
        return {"mel": mel - mel.mean(0)}

    def read(self, value: Any) -> NDArray[np.float32]:
        return read_sound(value)

    def perturb(self, arrays: condgen.Arrays, rng: np.random.Generator) -> condgen.Arrays:
        if not self.options.augment:
            return arrays
        mel, (tempo, pitch) = arrays["mel"], rng.uniform([0.85, 0.92], [1.15, 1.08])
        mel = _interpolate(mel, np.arange(0, len(mel), tempo))
        mel = _interpolate(mel.T, np.arange(self.bands) * pitch).T
        if rng.random() < 0.1:
            mel[:, self.bands * 3 // 4 :] = 0  # what a recording at 8 kHz lacks
        return {"mel": spec_augment(mel, rng)}

    def size(self, arrays: condgen.Arrays) -> int:
        return -(-len(arrays["mel"]) // self.stride)

    def labels(self, value: Any) -> list[condgen.Label]:
        count = -(-(len(self.read(value)) // HOP + 1) // self.stride)
        return [condgen.Label(box=(index / count, 0, (index + 1) / count, 1)) for index in range(count)]

    def picture(self, value: Any) -> NDArray[np.uint8]:
        mel = log_mel(self.read(value), 80, decades=6).T[::-1]  # low pitches at the bottom
        loudness = (mel - mel.min()) / max(np.ptp(mel), 1e-6)  # blue on white, which shows where it is dimmed
        return (255 - loudness[..., None] * [255, 215, 120]).astype(np.uint8).repeat(2, 0).repeat(2, 1)

    def playable_file(self, value: Any) -> tuple[str, bytes]:
        soundfile().write(file := io.BytesIO(), self.read(value).clip(-1, 1), RATE, format="FLAC")
        return "audio/flac", file.getvalue()


def log_mel(samples: NDArray[np.float32], bands: int, decades: float) -> Frames:
    """log₁₀ of the power in mel bands, floored at `decades` under the loudest."""
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(samples, WINDOW // 2, "reflect"), WINDOW)[::HOP]
    power = np.abs(np.fft.rfft(windows * np.hanning(WINDOW + 1)[:-1])) ** 2
    mel = np.log10(np.maximum(power @ _mel_filters(bands), 1e-10))
    return np.maximum(mel, mel.max() - decades).astype(np.float32)


def spec_augment(frames: Frames, rng: np.random.Generator, stride: int = 1) -> Frames:
    """A copy with two ranges of bands set to zero, and up to 100 ms in each second (Park et al., 2019)."""
    masked, (length, bands) = frames.copy(), frames.shape
    for width in rng.integers(bands // 5 + 1, size=2):
        start = rng.integers(bands - width + 1)
        masked[:, start : start + width] = 0
    for width in rng.integers(10 // stride + 1, size=length * stride // 100):
        start = rng.integers(length)
        masked[start : start + width] = 0
    return masked


def _interpolate(rows: Frames, places: NDArray[Any]) -> Frames:
    """The rows at fractional `places`."""
    below, share = places.astype(int), (places % 1).astype(np.float32)[:, None]
    return (1 - share) * rows.take(below, 0, mode="clip") + share * rows.take(below + 1, 0, mode="clip")


@cache
def _mel_filters(bands: int) -> NDArray[np.float64]:
    """Triangles of equal area on Slaney's scale, which is linear up to 1 kHz: [frequencies, bands]."""
    mels = np.linspace(0, 15 + 27 * np.log(RATE / 2000) / np.log(6.4), bands + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * 6.4 ** ((mels - 15) / 27))
    low, peak, high, hertz = edges[:-2], edges[1:-1], edges[2:], np.fft.rfftfreq(WINDOW, 1 / RATE)[:, None]
    return np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)).clip(0) * 2 / (high - low)
