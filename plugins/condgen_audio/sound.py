"""Reads a sound file of any rate and channels as mono samples at 16 kHz, whole or a second at a time."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO, Literal

import numpy as np
from numpy.typing import NDArray

import condgen

Samples = NDArray[np.float32]

RATE = 16_000
MAX_SECONDS = 60
_RATES = range(100, 768_001)
_MAX_SAMPLES_A_SECOND = 64 * 48_000  # over all channels
_MAX_STREAMS = 10_000
_MAX_JUNK = 4096  # bytes after the sound of an MP3
_GSM_BLOCK = 320  # frames, in a WAV
_CONVERT = "Convert it to WAV, FLAC, OGG or MP3, as with: ffmpeg -i FILE out.flac"
# libsndfile reads what there is of a cut file, and says so only in its log. A streamed WAV claims 2 or 4 GB.
_CUT_OFF = re.compile(r"^ *(?:data|SSND) : \d{1,9} \(should be|lacks an end-of-stream", re.MULTILINE)
_MP3_FRAME = re.compile(rb"\xff[\xe0-\xff]")
_XING_FRAME = re.compile(rb"\xff[\xe0-\xff].{11,36}(?:Xing|Info)...[\x01\x03\x05\x07\x09\x0b\x0d\x0f]", re.DOTALL)
_STREAM_STARTS = {  # by a file's first bytes
    b"OggS": re.compile(rb"OggS\x00\x02.{20}\x01.(?:\x01vorbis|OpusHead)", re.DOTALL),
    b"fLaC": re.compile(rb"fLaC[\x00\x80]\x00\x00\x22"),
    b"RIFF": re.compile(rb"RIFF.{4}WAVE", re.DOTALL),
    b"FORM": re.compile(rb"FORM.{4}AIF[FC]", re.DOTALL),
}
_SOUND_CHUNKS: dict[bytes, tuple[bytes, Literal["little", "big"]]] = {
    b"RIFF": (b"data", "little"),
    b"FORM": (b"SSND", "big"),
}


def read_sound(path: Any, max_seconds: float = MAX_SECONDS) -> Samples:
    return np.concatenate(list(read_blocks(path, max_seconds)))


def read_blocks(path: Any, max_seconds: float) -> Iterator[Samples]:
    """The samples, about a second at a time."""
    if not isinstance(path, Path):
        raise condgen.CondgenError(f"expected the name of a sound file, not {path!r:.60}.")
    if not path.is_file():
        raise condgen.CondgenError(f"{path} does not exist. Check the name, and the data's 'root'.")
    if not path.stat().st_size:
        raise condgen.CondgenError(f"{path} is empty. Replace it.")
    soundfile, soxr = library("soundfile"), library("soxr")

    class SequentialFile(soundfile.SoundFile):  # type: ignore[name-defined, misc]
        def seekable(self) -> bool:
            """False, or soundfile seeks after each read, which garbles an MP3."""
            return False

    seconds = 0.0
    try:
        with path.open("rb") as file:
            for count, stream in enumerate(_streams(file, path.stat().st_size)):
                if count == _MAX_STREAMS:
                    raise condgen.CondgenError(f"{path} joins over {_MAX_STREAMS:,} files. {_CONVERT}")
                with SequentialFile(stream) as sound:
                    rate, stated = sound.samplerate, _frames(sound) if stream.states_length else 0
                    _check_header(path, rate, sound.channels, stated)
                    _check_length(path, seconds + stated / rate, max_seconds)
                    resampler, frames = soxr.ResampleStream(rate, RATE, 1), 0
                    for block in _mono_blocks(path, sound):
                        frames += len(block)
                        _check_length(path, seconds + frames / rate, max_seconds)
                        yield block if rate == RATE else resampler.resample_chunk(block)
                    yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)
                    if frames < 0.9 * stated or _CUT_OFF.search(sound.extra_info):
                        raise condgen.CondgenError(f"{path} is damaged: it is cut off. Replace it.")
                    seconds += frames / rate
    except soundfile.SoundFileError:
        raise condgen.CondgenError(f"{path} is damaged, or its codec is not supported. {_CONVERT}") from None
    if seconds * RATE < 1:
        raise condgen.CondgenError(f"{path} holds no samples. Replace it.")


def library(name: str) -> Any:
    """A module of the `audio` extra."""
    try:
        return import_module(name)
    except (ImportError, OSError) as error:
        message = f"This needs the 'audio' extra ({error}). In a clone of condgen, run: pip install \".[audio]\""
        raise condgen.CondgenError(message) from None


def _check_header(path: Path, rate: int, channels: int, frames: int) -> None:
    if rate not in _RATES or rate * channels > _MAX_SAMPLES_A_SECOND:
        raise condgen.CondgenError(
            f"{path} states a rate of {rate:,} Hz in {channels} channel(s). The limits are {_RATES[0]} to "
            f"{_RATES[-1]:,} Hz, and {_MAX_SAMPLES_A_SECOND:,} samples a second in all. Resample or replace it."
        )
    if frames >= 2**62:
        raise condgen.CondgenError(f"{path} does not state its length, so it may be cut off. {_CONVERT}")


def _check_length(path: Path, seconds: float, max_seconds: float) -> None:
    if seconds > max_seconds:
        limit = f"over the limit of {max_seconds:,} seconds"
        raise condgen.TooLong(f"{path} lasts {seconds:,.2f} seconds or more, {limit}. Split it.")


def _frames(sound: Any) -> int:
    """The length. libsndfile takes the byte that pads a GSM WAV for one more block, and decodes it as loud noise."""
    has_partial_block = (sound.format, sound.subtype) == ("WAV", "GSM610") and "to be truncated" in sound.extra_info
    return int(sound.frames) - _GSM_BLOCK * has_partial_block


def _mono_blocks(path: Path, sound: Any) -> Iterator[Samples]:
    """The mean of the channels. One that is the inverse of the loudest is turned back, or they would cancel."""
    products, left = np.zeros((sound.channels, sound.channels)), _frames(sound)
    while len(block := sound.read(min(sound.samplerate, left), dtype="float32", always_2d=True)):
        left -= len(block)
        if not np.isfinite(block).all():
            raise condgen.CondgenError(f"{path} holds samples that are NaN or infinite. Replace it.")
        if sound.channels > 1:
            centred = block - block.mean(0, dtype=np.float64)
            products += centred.T @ centred
            energies, loudest = products.diagonal(), products.diagonal().argmax()
            is_inverted = products[loudest] < -0.5 * np.sqrt(energies * energies[loudest])
            block[:, is_inverted != is_inverted[0]] *= -1
        yield block.mean(1)


@dataclass
class _Stream:
    """The bytes `start` to `end` of a file, as a file for libsndfile. Its `patch` replaces those at `patch_at`."""

    file: BinaryIO
    start: int
    end: int
    states_length: bool = True
    patch_at: int = 0
    patch: bytes = b""
    position: int = 0

    @property
    def size(self) -> int:
        """Overstated for an MP3 with no Xing frame: libsndfile stops at a length that it estimates from the size."""
        return (self.end - self.start) * (1 if self.states_length else 64)

    def tell(self) -> int:
        return self.position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = max(offset + (0, self.position, self.size)[whence], 0)
        return self.position

    def read(self, count: int) -> bytes:
        data = self.peek(self.position, count)
        if not data and self.position + count == self.size:  # the decoder looks for a tag at the very end
            data = bytes(count)
        self.position += len(data)
        return data

    def peek(self, position: int, count: int) -> bytes:
        self.file.seek(min(self.start + position, self.end))
        data = bytearray(self.file.read(min(count, self.end - self.file.tell())))
        for index, byte in enumerate(self.patch, self.patch_at - position):
            if 0 <= index < len(data):
                data[index] = byte
        return bytes(data)


def _streams(file: BinaryIO, size: int) -> Iterator[_Stream]:
    """The links of a chained Ogg, or the files that were joined into this one. libsndfile would read only the first."""
    start = _after_tags(file, 0)
    while True:
        stream = _Stream(file, start, size)
        head = stream.peek(0, 64)
        if _MP3_FRAME.match(head):
            stream.states_length = bool(_XING_FRAME.match(head))
        elif pattern := _STREAM_STARTS.get(head[:4]):
            stream.end = start + _search(stream, pattern)
        if head[:4] in _SOUND_CHUNKS:
            _mend_chunk_size(stream, *_SOUND_CHUNKS[head[:4]])
        yield stream
        if _XING_FRAME.match(head):  # it ends where the decoder stopped
            start = _after_tags(file, start + stream.position)
            if size - start <= _MAX_JUNK:
                return
        elif (start := stream.end) == size:
            return


def _search(stream: _Stream, pattern: re.Pattern[bytes], step: int = 2**20) -> int:
    """The position of the next match, or of the end. It skips the first 64 bytes, with the stream's own."""
    for position in range(64, stream.end - stream.start, step):
        if match := pattern.search(stream.peek(position, step + 64)):
            return position + match.start()
    return stream.end - stream.start


def _after_tags(file: BinaryIO, position: int) -> int:
    """The position after any ID3 and APE tags that begin at `position`."""
    while True:
        file.seek(position)
        head = file.read(16).ljust(16, b"\0")
        if head.startswith(b"ID3"):  # its size has 7 bits in each byte, and a flag tells of a footer
            position += sum(byte << 7 * (3 - i) for i, byte in enumerate(head[6:10])) + (20 if head[5] & 16 else 10)
        elif head.startswith(b"APETAGEX"):
            position += 32 + int.from_bytes(head[12:], "little")
        elif head.startswith(b"TAG"):
            position += 128
        else:
            return position


def _mend_chunk_size(stream: _Stream, name: bytes, order: Literal["little", "big"]) -> None:
    """Extends the sound chunk of a WAV or AIFF to the end, if what follows it is no chunk.

    A recorder that is interrupted leaves too small a size in the header.
    """
    position, end = 12, stream.end - stream.start
    while (head := stream.peek(position, 8))[:4] != name:
        if not _is_chunk(head, order, end - position):
            return
        position += 8 + (size := int.from_bytes(head[4:], order)) + size % 2
    after = position + 8 + (size := int.from_bytes(head[4:], order))
    is_followed = any(_is_chunk(stream.peek(after + pad, 8), order, end - after) for pad in {0, size % 2})
    if end - after > 8 and not is_followed and _after_tags(stream.file, stream.start + after + size % 2) < stream.end:
        stream.patch_at, stream.patch = position + 4, min(end - position - 8, 2**32 - 1).to_bytes(4, order)


def _is_chunk(head: bytes, order: Literal["little", "big"], room: int) -> bool:
    """Whether the 8 bytes are a chunk's name, and a size that fits."""
    return bool(re.match(rb"[\w ]{4}", head)) and int.from_bytes(head[4:], order) <= room
