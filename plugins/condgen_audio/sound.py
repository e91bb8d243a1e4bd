"""Reads a sound file of any rate and channels as mono samples at 16 kHz."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import condgen

RATE = 16_000
MAX_SECONDS = 60
_MAX_SAMPLES = 50_000_000  # over all channels: a minute of stereo at 384 kHz
_MAX_TAGS = 4096  # bytes after the sound of an MP3
_CONVERT = "Convert it to WAV, FLAC, OGG or MP3, as with: ffmpeg -i FILE out.flac"
# libsndfile reads what there is of a cut file, and says so only in its log. A streamed WAV claims 2 or 4 GB.
_CUT_OFF = re.compile(r"^ *(?:data|SSND) : \d{1,9} \(should be|lacks an end-of-stream", re.MULTILINE)


def read_sound(path: Any, max_seconds: float = MAX_SECONDS) -> NDArray[np.float32]:
    if not isinstance(path, Path):
        raise condgen.CondgenError(f"expected the name of a sound file, not {path!r:.60}.")
    if not path.is_file():
        raise condgen.CondgenError(f"{path} does not exist. Check the name, and the data's 'root'.")
    if not (size := path.stat().st_size):
        raise condgen.CondgenError(f"{path} is empty. Replace it.")
    library = soundfile()
    try:
        with path.open("rb") as stream, library.SoundFile(stream) as file:
            rate, frames = file.samplerate, file.frames
            _check_length(path, frames, rate, file.channels, max_seconds)
            samples = file.read(frames, dtype="float32", always_2d=True).mean(1)
            is_cut_off = len(samples) < 0.9 * frames or _CUT_OFF.search(file.extra_info)  # an MP3 may only estimate
            has_more = file.format == "MP3" and size - stream.tell() > _MAX_TAGS
    except (library.SoundFileError, TypeError):  # the second for a .raw file, which states no rate
        raise condgen.CondgenError(f"{path} is damaged, or its codec is not supported. {_CONVERT}") from None
    if is_cut_off:
        raise condgen.CondgenError(f"{path} is damaged: it is cut off. Replace it.")
    if has_more:
        raise condgen.CondgenError(f"{path} goes on past the length that it states, as joined files do. {_CONVERT}")
    if not len(samples) or not np.isfinite(samples).all():
        raise condgen.CondgenError(f"{path} holds no samples, or some that are NaN or infinite. Replace it.")
    return resample(samples, rate)


def _check_length(path: Path, frames: int, rate: int, channels: int, max_seconds: float) -> None:
    if frames >= 2**62:
        raise condgen.CondgenError(f"{path} does not state its length, so it may be cut off. {_CONVERT}")
    if frames > max_seconds * rate or frames * channels > _MAX_SAMPLES:
        limit = f"{max_seconds} seconds" if frames > max_seconds * rate else f"{_MAX_SAMPLES:,} samples"
        raise condgen.TooLong(f"{path} lasts {frames / rate:,.2f} seconds, over the limit of {limit}. Split it.")


def resample(samples: NDArray[np.float32], rate: int) -> NDArray[np.float32]:
    """To `RATE`, by cutting or padding the spectrum. Silence up to a whole second keeps the end from wrapping round."""
    if rate == RATE:
        return samples
    seconds = len(samples) // rate + 1
    resampled = np.fft.irfft(np.fft.rfft(samples, seconds * rate), seconds * RATE) * (RATE / rate)
    return resampled[: -(-len(samples) * RATE // rate)].astype(np.float32)


def soundfile() -> Any:
    try:
        import soundfile
    except (ImportError, OSError) as error:
        message = f"This needs the 'audio' extra ({error}). In a clone of condgen, run: pip install \".[audio]\""
        raise condgen.CondgenError(message) from None
    return soundfile
