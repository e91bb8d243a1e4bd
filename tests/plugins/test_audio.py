"""Sound files of every kind give the same features, and a model learns from them, shows them and exports."""

import base64
import itertools
import math
import shutil
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import soundfile
import torch
from fastapi.testclient import TestClient
from torch._subclasses import FakeTensorMode

import condgen
import condgen.testing
from condgen.demo import write_job
from condgen.serving.app import make_app
from condgen_audio.encoder import AudioEncoder, CtcLoss
from condgen_audio.features import AudioFeaturizer, spec_augment
from condgen_audio.sound import read_sound
from toy import same_weights, tiny_config, tone, write_lines


@pytest.fixture(scope="module")
def tunes(tmp_path_factory):
    """The folder of the demo's job, with its model."""
    config = write_job("transcribe", tmp_path_factory.mktemp("tunes"))
    condgen.train(config, config.parent / "model", progress=False)
    return config.parent


@pytest.mark.parametrize("rate", [8000, 11025, 16000, 44100])
def test_any_rate_gives_the_same_samples(rate, here):
    found, expected = read_sound(tone(here / "a.wav", rate=rate)), 0.5 * np.sin(2 * np.pi * np.arange(8000) * 0.0275)
    assert abs(len(found) - 8000) <= 1
    assert found[200:7800] == pytest.approx(expected[200:7800], abs=0.01)


@pytest.mark.parametrize(
    ("name", "subtype", "rate", "channels"),
    [
        ("a.WAV", "PCM_U8", 8000, 1),
        ("a.wav", "GSM610", 8000, 1),
        ("a.wav", "FLOAT", 48000, 2),
        ("a.wav", "PCM_24", 22050, 2),
        ("a.flac", "PCM_16", 44100, 2),
        ("a.ogg", "VORBIS", 32000, 1),
        ("a.mp3", "MPEG_LAYER_III", 44100, 2),
    ],
)
def test_any_format_gives_the_same_transcript(name, subtype, rate, channels, tunes, here):
    model = condgen.load(tunes / "model")
    for example in model.examples("test")[:4]:
        samples = read_sound(path := tunes / example.source)
        samples = np.fft.irfft(np.fft.rfft(samples), len(samples) * rate // 16000) * rate / 16000
        soundfile.write(name, np.stack([samples] * channels, 1), rate, subtype)
        assert [output.text for output in model.generate([name, path])] == [example.references[0]] * 2


@pytest.mark.parametrize("blocks", [1, 2, 51])
def test_the_padding_of_a_gsm_file_is_no_sound(blocks, here):
    soundfile.write(path := here / "a.wav", np.zeros(320 * blocks), 8000, "GSM610")
    assert read_sound(path) == pytest.approx(np.zeros(640 * blocks), abs=0.01)


def cut(path):
    path.write_bytes((data := path.read_bytes())[: len(data) * 2 // 3])


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("a.wav", lambda path: path.write_bytes(b""), "a.wav is empty"),
        ("a.wav", lambda path: path.unlink(), "a.wav does not exist"),
        ("a.wav", lambda path: soundfile.write(path, [], 8000), "holds no samples"),
        ("a.wav", lambda path: soundfile.write(path, [0, math.nan], 8000, "FLOAT"), "NaN"),
        ("a.wav", lambda path: path.write_bytes(b"\0\0\0\x20ftypM4A " + bytes(99)), "codec is not supported"),
        ("a.wav", cut, "cut off"),
        ("a.flac", cut, "damaged"),
        ("a.ogg", cut, "cut off|damaged"),
        ("a.mp3", cut, "cut off"),
        ("a.mp3", lambda path: path.write_bytes(path.read_bytes() + b"junk" * 2000), "damaged"),
        ("a.wav", lambda path: soundfile.write(path, np.zeros(100), 30_000_000), "a rate of 30,000,000 Hz"),
        ("a.wav", lambda path: soundfile.write(path, np.zeros(10), 1), "a rate of 1 Hz"),
    ],
)
def test_bad_file_gets_its_cause(name, spoil, message, here):
    spoil(tone(here / name, seconds=8))
    with pytest.raises(condgen.CondgenError, match=message):
        read_sound(here / name)


@pytest.mark.parametrize("gains", [(1, -1), (-0.8, 1), (1, 1, -1), (1, 0)])
def test_an_inverted_channel_does_not_cancel_the_others(gains, here):
    samples = read_sound(tone(here / "a.wav", seconds=2.5))
    soundfile.write("b.wav", samples[:, None] * gains, 16000)
    assert abs(read_sound(here / "b.wav")) == pytest.approx(abs(samples) * np.abs(gains).mean(), abs=1e-3)


@pytest.mark.parametrize(("name", "chunk", "order"), [("a.wav", b"data", "little"), ("a.aiff", b"SSND", "big")])
@pytest.mark.parametrize("size", [0, 1000])
def test_too_small_a_stated_size_loses_no_sound(name, chunk, order, size, here):
    expected, data = read_sound(path := tone(here / name)), bytearray(path.read_bytes())
    start = data.index(chunk) + 4
    data[start : start + 4] = size.to_bytes(4, order)
    path.write_bytes(data)
    assert np.array_equal(read_sound(path), expected)


ID3 = b"ID3\3\0\0\0\x10\0\0" + bytes(2**18)


@pytest.mark.parametrize("name", ["a.wav", "a.mp3"])
@pytest.mark.parametrize("tag", [b"LIST\4\0\0\0INFO", b"TAG" + bytes(125), ID3], ids=["chunk", "ID3v1", "ID3v2"])
def test_tag_after_the_sound_is_no_sound(name, tag, here):
    expected = read_sound(path := tone(here / name))
    path.write_bytes(path.read_bytes() + tag)
    assert np.array_equal(read_sound(path), expected)


@pytest.mark.parametrize("kind", ["ogg", "flac", "wav", "aiff", "mp3"])
def test_chained_and_joined_files_are_read_whole(kind, here):
    parts = [tone(here / f"{rate}.{kind}", seconds=3, rate=rate, hertz=rate // 40) for rate in (16000, 44100, 8000)]
    (path := here / f"all.{kind}").write_bytes(b"".join(part.read_bytes() for part in parts))
    assert np.array_equal(read_sound(path), np.concatenate([read_sound(part) for part in parts]))


@pytest.mark.parametrize("tag", [b"", ID3], ids=["bare", "tagged"])
@pytest.mark.parametrize("order", [1, -1])
def test_mp3_without_a_xing_frame_is_read_whatever_its_first_bit_rate(tag, order, here):
    samples = np.r_[np.random.default_rng(0).normal(0, 0.1, 32000), np.zeros(32000)][::order]
    soundfile.write(path := here / "a.mp3", samples, 16000)
    expected, data = soundfile.read(path)[0], path.read_bytes()
    path.write_bytes(tag + data[data.index(b"\xff\xf3", 200) :])
    delay = 1105  # of the encoder and the decoder, which only the Xing frame states
    assert read_sound(path)[delay : delay + len(expected)] == pytest.approx(expected, abs=1e-4)
    with pytest.raises(condgen.TooLong):
        read_sound(path, max_seconds=3)


def test_long_recording_is_refused_before_it_is_decoded(here, monkeypatch):
    tone(here / "a.flac", seconds=61, rate=8000)
    monkeypatch.delattr(soundfile.SoundFile, "read")
    with pytest.raises(condgen.TooLong, match=r"lasts 61\.00 seconds or more, over the limit of 60"):
        read_sound(here / "a.flac")


@pytest.mark.parametrize("samples", [1, 16000])
def test_silence_gives_no_nan(samples, tunes, here):
    soundfile.write("a.wav", np.zeros(samples), 16000)
    model = condgen.load(tunes / "model")
    assert math.isfinite(model.generate(["a.wav"])[0].log_prob)
    condgen.write_report(model, "report.html", [condgen.Example("a.wav", ("do",))])


def test_digital_silence_changes_no_transcript(tunes, here):
    model, second = condgen.load(tunes / "model"), np.zeros(16000)  # resampling would turn a cut into a click
    for example in model.examples("test")[:10]:
        first, rest = np.split(read_sound(tunes / example.source), [2200])
        soundfile.write("ends.wav", np.r_[second, first, rest, second], 16000, "FLOAT")
        soundfile.write("middle.wav", np.r_[first, second, rest], 16000, "FLOAT")
        plain, *padded = model.generate([tunes / example.source, "ends.wav", "middle.wav"])
        for output in padded:
            assert (output.text, output.log_prob) == (plain.text, pytest.approx(plain.log_prob, abs=1e-3))


def test_digital_silence_at_the_ends_changes_no_transcript_at_another_rate(tunes, here):
    model, second = condgen.load(tunes / "model"), np.zeros(8000)
    for example in model.examples("test")[:10]:
        soundfile.write("ends.wav", np.r_[second, soundfile.read(tunes / example.source)[0], second], 8000)
        plain, padded = model.generate([tunes / example.source, "ends.wav"])
        assert padded.text == plain.text


def test_gaps_are_kept_where_the_training_clips_have_them(here):
    beep = read_sound(tone(here / "beep.wav", seconds=0.1))
    soundfile.write(morse := here / "morse.wav", np.r_[beep, np.zeros(3200), beep, np.zeros(3200)], 16000)
    for clip, frames in [(morse, 40), (here / "beep.wav", 20)]:
        fitted, loaded = (AudioFeaturizer(AudioFeaturizer.Options()) for _ in range(2))
        fitted.fit([clip])
        loaded.load(fitted.save())
        assert len(loaded.featurize(morse)["mel"]) == pytest.approx(frames, abs=1)


def test_joined_clips_are_transcribed_piece_by_piece(tunes, here):
    model = condgen.load(tunes / "model")
    examples = model.examples("test")[:40]
    clips = [np.r_[soundfile.read(tunes / example.source)[0], np.zeros(4000)] for example in examples]
    soundfile.write(path := here / "a.wav", np.concatenate(clips), 8000)
    expected = [output.text for output in model.generate(examples)]
    (output,) = model.generate([path])
    assert condgen.compute_metrics([output], [" ".join(expected)], ["wer"])["wer"] < 3
    assert len(list(AudioFeaturizer(AudioFeaturizer.Options()).split(path, None))) == 40  # as for a stored model
    soundfile.write(path, np.zeros(16000), 8000)
    assert model.generate([path])[0].text == ""


def test_encoder_keeps_the_contract_and_exports(here):
    clips = [tone(here / f"{n}.wav", seconds=seconds) for n, seconds in enumerate([0.21, 0.5, 0.33, 0.4])]
    condgen.testing.check(AudioEncoder, clips, hidden=8)
    condgen.testing.check_export(AudioEncoder, clips, hidden=8)


def test_ctc_loss_is_the_sum_over_all_alignments():
    loss, states = CtcLoss(4, 3), torch.randn(1, 5, 4)
    memory = condgen.Memory(states, torch.tensor([[True] * 4 + [False]]))
    targets = condgen.Targets(torch.zeros(1, 3), torch.tensor([[2, 2, 1]]), torch.ones(1, 3, dtype=torch.bool))
    probs, total = loss.output(states[0]).softmax(-1), 0
    for path in itertools.product(range(4), repeat=4):
        if [id for id, _ in itertools.groupby(path) if id != 3] == [2, 2]:
            total += probs[range(4), path].prod().item()
    assert loss(memory, targets).item() == pytest.approx(-math.log(total), abs=1e-4)


def test_ctc_loss_is_computed_on_the_cpu_for_a_device_that_has_no_kernel():
    with FakeTensorMode():  # it tracks devices that this machine lacks
        states, tokens = torch.empty(1, 5, 4, device="meta"), torch.ones(1, 3, dtype=torch.long, device="meta")
        memory, targets = condgen.Memory(states, states[..., 0] > 0), SimpleNamespace(outputs=tokens, mask=tokens > 0)
        with torch.device("meta"):
            loss = CtcLoss(4, 3)
        with patch("torch.nn.functional.ctc_loss", return_value=torch.zeros(())) as kernel:
            assert loss(memory, targets).device.type == "meta"
    assert {tensor.device.type for tensor in kernel.call_args.args[:4]} == {"cpu"}


def test_augmentation_masks_a_copy_and_follows_its_seed():
    frames = np.ones((500, 40), np.float32)
    first, again, other = (spec_augment(frames, np.random.default_rng(seed)) for seed in (1, 1, 2))
    assert frames.all() and (first == again).all() and (first != other).any()
    assert 0 < (~first.any(0)).sum() <= 16 and 0 < (~first.any(1)).sum() <= 50


def test_ctc_is_logged_and_shared_among_workers(here, caplog):
    clips = [(str(tone(here / f"{n}.wav", seconds=0.3 + n / 10)), " ".join(["do"] * n)) for n in range(1, 6)]
    config = tiny_config(data={"train": clips[1:], "dev": clips[:1]}, steps=3, workers=2)
    config["encoder"] = {"type": "audio", "hidden": 8, "augment": True}

    def train(folder, **overrides):
        return condgen.train(config, folder, overrides=overrides, progress=False)

    assert same_weights(train("a"), train("b"))
    assert not same_weights(condgen.load("a"), train("c", **{"losses.ctc": 0}))
    assert ('"ctc"' in (here / "a/log.jsonl").read_text(), "not shared" in caplog.text) == (True, False)


def test_init_recognizes_sound_files(tunes):
    assert "encoder: audio" in condgen.draft_config([tunes / "train.csv"])


def test_exported_model_transcribes_as_torch_does(tunes, here):
    rows = condgen.export(tunes / "model", "onnx", format="onnx")
    assert (rows[1]["% equal"], rows[1]["wer"] < 10) == (100, True)
    assert "soundfile" in (here / "onnx/requirements.txt").read_text()
    upload = {"base64": base64.b64encode((tunes / "sounds/test-0.wav").read_bytes()).decode()}
    with TestClient(make_app(condgen.load("onnx"))) as client:
        (output,) = client.post("/generate", json={"inputs": [upload]}).json()["outputs"]
    assert output["text"] == condgen.load(tunes / "model").examples("test")[0].references[0]


def test_report_shows_attention_over_the_spectrogram_and_plays_the_clip(tunes, browser, here):
    model = condgen.load(tunes / "model")
    example = next(example for example in model.examples("test") if len(example.references[0].split()) == 4)
    condgen.write_report(model, "report.html", [example])
    (page := browser.new_page()).goto((here / "report.html").as_uri())
    duration = page.eval_on_selector(
        "audio", "async clip => { clip.muted = true; await clip.play(); return clip.duration }"
    )
    assert duration == pytest.approx(soundfile.info(tunes / example.source).duration, abs=0.01)
    page.hover(".token")
    shown = page.eval_on_selector_all(".picture span", "all => all.map(s => +s.style.getPropertyValue('--weight'))")
    attention = model.generate([example], details=True)[0].details[0].attention
    assert shown == pytest.approx([0.8 * weight / max(attention) for weight in attention], abs=0.02)


def test_sphinx_corpus_is_cut_by_speaker(here):
    (here / "etc").mkdir()
    clip, lines = tone(here / "a.flac"), []
    for speaker, number in itertools.product("abcde", range(4)):
        (here / "wav/set" / speaker).mkdir(parents=True, exist_ok=True)
        shutil.copy(clip, here / f"wav/set/{speaker}/{speaker}-{number}.flac")
        lines.append(f"<s> GO {number} </s> ({speaker}-{number})")
    data = {"format": "sphinx", "path": write_lines(here / "etc/a.transcription", lines), "group_by": "speaker"}
    model = condgen.prepare({"data": data | {"split": {"dev": 0.2}}, "encoder": "audio", "decoder": "lstm"}).model
    dev, train = model.examples("dev"), model.examples("train")
    assert [example.references for example in dev] == [(f"GO {number}",) for number in range(4)]
    assert (len({example.group for example in dev}), dev[0].group in {example.group for example in train}) == (1, False)
    with pytest.raises(condgen.CondgenError, match="groups of 'group_by' are too large"):
        condgen.check({"data": data | {"split": {"dev": 3}}, "encoder": "audio", "decoder": "lstm"})
    with pytest.raises(condgen.CondgenError, match=r"transcription:2: expected a text and"):
        list(condgen.read_records(write_lines(data["path"], ["GO (a-0)", "GO"]), "sphinx"))
    shutil.copy(clip, here / "wav/a-0.flac")
    with pytest.raises(condgen.CondgenError, match="transcription:1: several files are called a-0"):
        list(condgen.read_records(data["path"], "sphinx"))
