"""A long recording is cut at its pauses, and one without speech gives no piece. The speech here is synthetic."""

import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile

import condgen
from condgen_audio.features import AudioFeaturizer
from condgen_pretrained.featurizer import PretrainedFeaturizer
from condgen_pretrained.sound import SoundInputs
from toy import tone

RATE, SECOND = 16000, 25  # samples, and positions of the `audio` encoder
AUDIO = AudioFeaturizer(AudioFeaturizer.Options())


def whisper(trim):
    facts = {"num_mel_bins": 80, "max_source_positions": 1500}
    return SoundInputs(PretrainedFeaturizer.Options(model="whisper", trim=trim), SimpleNamespace(facts=facts))


def times(seconds):
    return np.arange(round(seconds * RATE)) / RATE


def word(pause):
    """A vowel of 0.4 seconds whose pitch glides, and then a pause."""
    t = times(0.4)
    vowel = sum(np.sin(2 * np.pi * harmonic * (120 * t + 60 * t**2)) for harmonic in range(1, 12))
    return np.r_[0.03 * vowel * np.sin(np.pi * t / 0.4) ** 0.5, 0 * times(pause)]


def sentence(words, pause):
    return np.concatenate([*[word(0.15)] * (words - 1), word(pause)])


def hiss(length, slope=0):
    spectrum = np.fft.rfft(np.random.default_rng(0).normal(size=length))
    noise = np.fft.irfft(spectrum / np.fft.rfftfreq(length, 1 / RATE).clip(20) ** slope, length)
    return noise / noise.std()


def hum(length, hertz=50):
    return sum(np.sin(2 * np.pi * hertz * harmonic * times(length / RATE)) / harmonic for harmonic in range(1, 6))


@pytest.fixture
def record(here):
    def write(samples, subtype="FLOAT"):
        soundfile.write(here / "a.wav", samples, RATE, subtype)
        return here / "a.wav"

    return write


def count_words(pieces):
    """By their energy, so that a part of one shows as a fraction."""
    return [(piece.samples**2).sum() / (word(0) ** 2).sum() for piece in pieces]


@pytest.mark.parametrize("featurizer", [AUDIO, whisper(None), whisper(False)])
@pytest.mark.parametrize("longest", [200, None])
def test_short_recording_comes_back_as_it_is(featurizer, longest, record):
    path = record(np.r_[sentence(2, 2), sentence(2, 0)])
    (piece,) = featurizer.split(path, longest)
    assert piece is path


@pytest.mark.parametrize("noise", [0, 1e-3])
def test_long_recording_is_cut_at_its_longest_pauses(noise, record):
    counts = [3, 5, 4, 5, 3] * 3
    samples = np.concatenate([sentence(count, 0.35) for count in counts])
    pieces = list(AUDIO.split(record(samples + noise * hiss(len(samples))), 3 * SECOND))
    assert count_words(pieces) == pytest.approx(counts, abs=0.02)
    assert max(AUDIO.size(AUDIO.featurize(piece)) for piece in pieces) <= 3 * SECOND


def test_speech_without_a_pause_is_cut_between_its_words(record):
    pieces = list(AUDIO.split(record(np.tile(word(0), 25)), 2 * SECOND))
    counts = count_words(pieces)
    assert counts == pytest.approx(np.round(counts), abs=0.02) and sum(counts) == pytest.approx(25, abs=0.02)
    assert max(map(len, pieces)) <= 2 * RATE


def test_pieces_fill_whispers_window_unless_it_is_trimmed(record):
    path = record(np.tile(sentence(4, 0.95), 16))
    whole, trimmed = (list(whisper(trim).split(path, 150)) for trim in (False, None))
    assert all(20 * RATE < len(piece) <= 30 * RATE for piece in whole[:-1])
    assert sum(count_words(whole)) == pytest.approx(64) and count_words(trimmed) == pytest.approx([4] * 16)
    assert whisper(False).featurize(whole[0])["mel"].shape == (3000, 80)


NOISES = {
    "white": hiss,
    "brown": lambda length: hiss(length, slope=1),
    "hum": hum,
    "hum and hiss": lambda length: hum(length, 60) + 0.05 * hiss(length),
    "hiss amid silence": lambda length: np.pad(hiss(length // 2), length // 4),
}


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize(("seconds", "gain"), [(0.5, 0.2), (3, 0), (3, 1e-5), (3, 1e-3), (9, 0.1)])
def test_silence_hiss_and_hum_give_no_piece(noise, seconds, gain, record):
    path = record(np.round(gain * NOISES[noise](int(seconds * RATE)) * 2**15).astype(np.int16), "PCM_16")
    assert [*AUDIO.split(path, 4 * SECOND), *whisper(False).split(path, None)] == []


def test_notes_and_beeps_are_no_hum(here, record):
    path = tone(here / "a.wav")
    assert list(AUDIO.split(path, SECOND)) == [path]
    beeps = record(np.tile(np.pad(soundfile.read(path)[0], 4000), 6))
    assert [len(piece) / RATE for piece in AUDIO.split(beeps, SECOND)] == pytest.approx([0.5] * 6, abs=0.03)


@pytest.mark.parametrize("background", [0.05 * hiss(8 * RATE), 0.5 * hum(8 * RATE)], ids=["hiss", "hum"])
@pytest.mark.parametrize("gain", [1, 1e-4])
def test_one_word_in_a_long_noise_is_kept(background, gain, record):
    samples = np.r_[0 * times(5), word(2.6)] + background  # the hiss is as loud as the word
    (piece,) = AUDIO.split(record(gain * samples), 4 * SECOND)
    assert 0.4 * RATE < len(piece) < RATE


def test_quiet_speaker_beside_a_loud_one_is_kept(record):
    samples = np.tile(np.r_[sentence(3, 0.6), sentence(3, 0.6) / 100], 3)
    pieces = AUDIO.split(record(samples + 1e-5 * hiss(len(samples))), 3 * SECOND)
    assert count_words(pieces) == pytest.approx([3, 3e-4] * 3, rel=0.02)


def test_quiet_word_after_loud_speech_without_a_pause_is_kept(record):
    pieces = AUDIO.split(record(np.r_[np.tile(word(0), 12), np.tile(word(0), 2) / 100]), 3 * SECOND)
    assert sum(map(len, pieces)) / RATE == pytest.approx(14 * 0.4, abs=0.05)


def test_memory_does_not_grow_with_the_recording(record):
    def peak(seconds):
        path = record(np.resize(sentence(4, 8), seconds * RATE))
        tracemalloc.start()
        count = sum(1 for _ in AUDIO.split(path, 3 * SECOND))
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert count == seconds // 10
        return size

    assert peak(120) < 1.1 * peak(70)


def test_recording_of_over_six_hours_is_refused(here):
    soundfile.write(path := here / "a.wav", np.zeros(21601 * 100, np.int16), 100)
    with pytest.raises(condgen.TooLong, match="over the limit of 21,600 seconds"):
        next(AUDIO.split(path, None))
