"""Finds the silence and the pauses in a recording, and cuts a long one there.

A pause is a stretch in which no band of frequencies rises above its own background. No absolute loudness is involved,
so that quiet speech is kept, while hiss and hum are pauses however loud they are.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from condgen_audio.sound import RATE, Samples

_WINDOW, _HOP = 512, 160  # samples
_HERTZ = RATE / _WINDOW  # between two bins of the spectrum
# Wide bands hear speech in noise, and narrow ones a change of pitch. Each is given by its first bin.
_WIDE = (np.array([150, 450, 750, 1100, 1500, 2000, 2600, 3400, 4500, 6000]) / _HERTZ).astype(int)
_NARROW = np.arange(4, 128, 4)
_RISES = np.repeat([5.5, 12], [len(_WIDE), len(_NARROW)])  # decibels over the background; steady noise stays below
_SMOOTHING = 9  # frames; a click is shorter
_MIN_PAUSE = RATE // 10  # a shorter gap may be the closure of a p or a t
_MIN_SILENCE = RATE // 40
_DITHER = 2.5 / 2**15  # the greatest step between two samples of silence
_MAX_MARGIN = RATE * 3 // 10
_MAX_NOTE = 2 * RATE
_BUFFER = 30 * RATE


@dataclass(frozen=True)
class Clip:
    """A stretch of a recording, from its sample `start` on."""

    samples: Samples
    start: int = 0

    def __repr__(self) -> str:
        return f"<{len(self.samples) / RATE:.2f} seconds of sound>"

    def __len__(self) -> int:
        return len(self.samples)

    def part(self, start: int, end: int) -> "Clip":
        return Clip(self.samples[start:end], self.start + start)

    def stripped(self) -> "Clip":
        """Without the digital silence at each end, unless that is all there is."""
        is_silent = digital_silence(self.samples)
        return self.part(int(is_silent.argmin()), len(self) - int(is_silent[::-1].argmin()))

    def has_sound(self) -> bool:
        """Whether there is more than silence, steady hiss or hum."""
        if not len(self) or self._is_silent.all():
            return False
        levels = self._levels[~self._is_silent]
        return bool((levels > np.median(levels, 0) + _RISES).any()) or self._is_notes()

    def trimmed(self, margin: int) -> "Clip":
        """With at most `margin` samples of background, and no digital silence, at each end."""
        loud = np.flatnonzero(self._is_loud) * _HOP
        start, end = max(int(loud[0]) - margin, 0), int(loud[-1]) + _HOP + margin
        # A quiet voice is background beside a loud one that never pauses, so each end is also judged alone.
        start = 0 if Clip(self.samples[:start]).has_sound() else start
        end = len(self) if Clip(self.samples[end:]).has_sound() else end
        return self.part(start, end).stripped()

    def pauses(self, at_ends: bool = False) -> list[tuple[int, int]]:
        """The length and the middle of each pause between two sounds, and with `at_ends` of the first and last too."""
        return [
            ((end - start) * _HOP, (start + end) * _HOP // 2)
            for start, end in _runs(~self._is_loud).tolist()
            if (end - start) * _HOP >= _MIN_PAUSE and (at_ends or (start > 0 and end < len(self._is_loud)))
        ]

    def best_cut(self, at_ends: bool = False) -> int:
        """The longest pause; or else the place in the middle half that is quietest, and that least sound spans."""
        if pauses := self.pauses(at_ends):
            return max(pauses)[1]
        places = np.arange(len(self._power) // 4, len(self._power) * 3 // 4)
        before, after = (
            self._power.take(places[:, None] + side * np.arange(2, 8), 0, mode="clip").sum(1) for side in (-1, 1)
        )
        costs = np.minimum(before, after).sum(1) * self._power[places].sum(1)
        return int(places[costs.argmin()]) * _HOP

    @cached_property
    def _power(self) -> NDArray[np.float32]:
        """The spectrogram [frames, bins]. The squared Hann window leaks little from a loud hum into other bands."""
        samples = self.samples / max(np.abs(self.samples).max(), 1e-30)
        windows = sliding_window_view(np.pad(samples, (0, max(_WINDOW - len(samples), 0))), _WINDOW)[::_HOP]
        power = np.abs(np.fft.rfft(windows * np.hanning(_WINDOW).astype(np.float32) ** 2)) ** 2
        return np.pad(power, ((2, 1), (0, 0)), "edge")  # so that frame n is centred near sample n · _HOP

    @cached_property
    def _levels(self) -> NDArray[np.float32]:
        """Decibels [frames, bands]: a running median, floored at 70 under the loudest bin."""
        bands = np.hstack([np.add.reduceat(self._power, starts, axis=1) for starts in (_WIDE, _NARROW)])
        half = _SMOOTHING // 2
        windows = sliding_window_view(np.pad(bands, ((half, half), (0, 0)), "minimum"), _SMOOTHING, axis=0)
        return 10 * np.log10(np.sort(windows)[..., half] + self._power.max() * 1e-7 + 1e-30)

    @cached_property
    def _is_silent(self) -> NDArray[np.bool_]:
        """For each frame, whether it lies in digital silence."""
        return digital_silence(self.samples).take(np.arange(len(self._power)) * _HOP, mode="clip")

    @cached_property
    def _is_loud(self) -> NDArray[np.bool_]:
        """For each frame, whether it is no pause. Of steady beeps, only the silence between them is one."""
        rises = (self._levels > np.percentile(self._levels, 20, axis=0) + _RISES).any(1) & ~self._is_silent
        return rises if rises.any() else ~self._is_silent

    def _is_notes(self) -> bool:
        """Whether it is short steady tones, pitched above the hum of the mains."""
        spectrum = self._power[~self._is_silent].sum(0)
        peak = int(spectrum.argmax())
        is_tone = peak * _HERTZ > 200 and spectrum[peak] > 300 * np.median(spectrum[_NARROW])
        return bool(is_tone and np.diff(_runs(~self._is_silent)).max() * _HOP <= _MAX_NOTE)


def cut_at_pauses(blocks: Iterable[Samples], longest: int, long_pause: int) -> Iterator[Clip]:
    """Clips of at most `longest` samples, which hold all the sound of `blocks` and no pause of `long_pause` samples."""
    buffer, size = Clip(np.zeros(0, np.float32)), max(longest, _BUFFER)
    for block in blocks:
        buffer = Clip(np.concatenate([buffer.samples, block]), buffer.start)
        while len(buffer) > size:
            cut = size * 2 // 3 + buffer.part(size * 2 // 3, size).best_cut(at_ends=True)
            yield from _cut(buffer.part(0, cut), longest, long_pause)
            buffer = buffer.part(cut, len(buffer))
    yield from _cut(buffer, longest, long_pause)


def _cut(clip: Clip, longest: int, long_pause: int) -> Iterator[Clip]:
    """Cuts at the long pauses, and then in two until the parts fit. Each part is judged against its own background."""
    if not (clip := clip.stripped()).has_sound():
        return
    clip = clip.trimmed(min(longest // 20, long_pause // 2, _MAX_MARGIN))
    cuts = [middle for length, middle in clip.pauses() if length >= long_pause]
    if not cuts and len(clip) <= longest:
        yield Clip(clip.samples.copy(), clip.start)  # a view would keep the whole buffer alive
        return
    for start, end in pairwise([0, *(cuts or [clip.best_cut()]), len(clip)]):
        yield from _cut(clip.part(start, end), longest, long_pause)


def digital_silence(samples: Samples) -> NDArray[np.bool_]:
    """For each sample, whether it lies in a stretch that is constant, but for the dither of 16-bit sound."""
    steps = np.abs(np.diff(samples, prepend=samples[:1]))
    runs = _runs(steps <= min(_DITHER, steps.max() / 1000))
    is_silent = np.full(len(samples), steps.max() <= _DITHER and len(np.unique(steps)) <= 3)
    for start, end in runs[runs[:, 1] - runs[:, 0] >= _MIN_SILENCE]:
        is_silent[max(start - 1, 0) : end] = True
    return is_silent


def _runs(flags: NDArray[np.bool_]) -> NDArray[np.intp]:
    """The start and the end of each run of true values: [runs, 2]."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
