"""Log-mel features, their augmentation, and the spectrogram that a report shows."""

import io
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

import condgen
from condgen_audio.pauses import Clip, cut_at_pauses, digital_silence
from condgen_audio.sound import MAX_SECONDS, RATE, Samples, library, read_blocks, read_sound

WINDOW, HOP = 400, 160  # samples: 25 ms, every 10 ms
Frames = NDArray[np.float32]  # [frames, bands]
MAX_SPLIT_SECONDS = 6 * 3600
_DECODED = ".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff"
_PICTURE_FRAMES = 30_000  # the most in a spectrogram: five minutes at full detail
_GAPS = "gaps"  # an empty file, for `keeps_gaps`
_USUAL_CLIP, _USUAL_PAUSE = 12 * RATE, RATE // 4  # for a model that does not know its training clips' length


class AudioFeaturizer(condgen.Featurizer):
    """A sound file to `mel` [frames, bands], less each band's mean, which removes the gain and the microphone."""

    class Options(condgen.Options):
        augment: bool = True
        """In training, stretch each clip in time and pitch, and mask parts of it (SpecAugment)."""

    requirements = ("soundfile", "soxr")
    extensions = (*_DECODED, ".m4a", ".aac", ".wma", ".webm", ".amr")  # the others get a message that says to convert
    bands = 40
    stride = 4  # frames for each position of the memory
    max_seconds = MAX_SECONDS
    keeps_gaps = False  # whether digital silence within a clip means something, as in Morse code

    def readable_extensions(self) -> tuple[str, ...]:
        return _DECODED

    def fit(self, values: Iterable[Any]) -> None:
        has_gaps = []
        for value in islice(values, 100):
            with suppress(condgen.CondgenError):  # reported with its place when it is featurized
                has_gaps.append(bool(digital_silence(Clip(read_sound(value)).stripped().samples).any()))
        self.keeps_gaps = sum(has_gaps) > len(has_gaps) / 10

    def save(self) -> Mapping[str, bytes]:
        return {_GAPS: b""} if self.keeps_gaps else {}

    def load(self, files: Mapping[str, bytes]) -> None:
        self.keeps_gaps = _GAPS in files

    def featurize(self, value: Any) -> condgen.Arrays:
        samples = self.read(value)
        mel = log_mel(samples, self.bands, decades=6)
        is_sound = ~digital_silence(samples).take(np.arange(len(mel)) * HOP, mode="clip")
        return {"mel": mel - (mel[is_sound] if is_sound.any() else mel).mean(0)}

    def read(self, value: Any) -> Samples:
        """The samples that the model hears."""
        samples = clip_of(value, self.max_seconds).samples
        return samples[self.heard(samples)]

    def heard(self, samples: Samples) -> NDArray[np.bool_]:
        """False at digital silence, unless it is a gap like those in training."""
        clip, is_heard = Clip(samples).stripped(), np.zeros(len(samples), bool)
        is_silent = digital_silence(clip.samples)
        is_heard[clip.start : clip.start + len(clip)] = self.keeps_gaps or is_silent.all() or ~is_silent
        return is_heard

    def split(self, value: Any, longest: int | None) -> Iterator[Any]:
        """The value itself, if it is about as long as a training clip or shorter; or else clips, cut at pauses.

        Silence, hiss and hum give nothing.
        """
        length, long_pause = self.piece_limits(longest)
        blocks, head, limit = read_blocks(value, MAX_SPLIT_SECONDS), np.zeros(0, np.float32), self.max_seconds * RATE
        for block in blocks:
            if len(head := np.concatenate([head, block])) > limit:
                break
        if len(head) > limit or len(self.read(Clip(head))) > 1.25 * length:
            yield from cut_at_pauses(chain([head], blocks), length, long_pause)
        elif Clip(head).has_sound():
            yield value

    def piece_limits(self, longest: int | None) -> tuple[int, int]:
        """In samples: the length of the longest piece, and of a pause that is too long to stand within one."""
        length = _USUAL_CLIP if longest is None else max(longest * self.stride * HOP, RATE // 4)
        return min(length, self.max_seconds * RATE), _USUAL_PAUSE if longest is None else (RATE + length) // 20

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
        clip, step = clip_of(value, self.max_seconds), self.stride * HOP
        times = (clip.start + np.flatnonzero(self.heard(clip.samples))) / RATE
        firsts = np.arange(0, len(times) + 1, step)
        starts, ends = (times.take(firsts + offset, mode="clip").tolist() for offset in (0, step - 1))
        return [condgen.Label(seconds=seconds) for seconds in zip(starts, ends, strict=True)]

    def duration(self, value: Any) -> float:
        return sum(map(len, read_blocks(value, MAX_SPLIT_SECONDS))) / RATE

    def picture(self, value: Any) -> NDArray[np.uint8]:
        samples = read_sound(value, MAX_SPLIT_SECONDS)
        hop = max(HOP, len(samples) // _PICTURE_FRAMES)
        mel = log_mel(samples, 80, decades=6, hop=hop).T[::-1]  # low pitches at the bottom
        loudness = (mel - mel.min()) / max(np.ptp(mel), 1e-6)  # blue on white, against which attention stands out
        return (255 - loudness[..., None] * [255, 215, 120]).astype(np.uint8)

    def playable_file(self, value: Any) -> tuple[str, bytes]:
        with library("soundfile").SoundFile(file := io.BytesIO(), "w", RATE, 1, format="FLAC") as sound:
            for block in read_blocks(value, MAX_SPLIT_SECONDS):
                sound.write(block.clip(-1, 1))
        return "audio/flac", file.getvalue()


def clip_of(value: Any, max_seconds: float) -> Clip:
    """A whole file, or else a piece that `split` gave."""
    return value if isinstance(value, Clip) else Clip(read_sound(value, max_seconds))


def log_mel(samples: Samples, bands: int, decades: float, hop: int = HOP) -> Frames:
    """log₁₀ of the power in mel bands, floored at `decades` under the loudest."""
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(samples, WINDOW // 2, "reflect"), WINDOW)[::hop]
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
