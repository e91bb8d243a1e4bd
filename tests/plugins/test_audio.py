"""Sound files of every kind give the same features, and a model learns from them, shows them and exports."""

import base64
import itertools
import math
import shutil

import numpy as np
import pytest
import soundfile
import torch
from fastapi.testclient import TestClient

import condgen
import condgen.testing
from condgen.demo import write_job
from condgen.serving.app import make_app
from condgen_audio.encoder import AudioEncoder, CtcLoss
from condgen_audio.features import spec_augment
from condgen_audio.sound import read_sound
from toy import same_weights, tone, write_lines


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
        assert [each.text for each in model.generate([name, path])] == [example.references[0]] * 2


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
        ("a.mp3", lambda path: path.write_bytes(path.read_bytes() * 2), "goes on past the length"),
    ],
)
def test_bad_file_gets_its_cause(name, spoil, message, here):
    spoil(tone(here / name, seconds=8))
    with pytest.raises(condgen.CondgenError, match=message):
        read_sound(here / name)


def test_long_recording_is_refused_before_it_is_decoded(here, monkeypatch):
    tone(here / "a.flac", seconds=61, rate=8000)
    monkeypatch.delattr(soundfile.SoundFile, "read")
    with pytest.raises(condgen.TooLong, match=r"lasts 61\.00 seconds, over the limit of 60"):
        read_sound(here / "a.flac")


@pytest.mark.parametrize("samples", [1, 16000])
def test_silence_gives_no_nan(samples, tunes, here):
    soundfile.write("a.wav", np.zeros(samples), 16000)
    model = condgen.load(tunes / "model")
    assert math.isfinite(model.generate(["a.wav"])[0].log_prob)
    condgen.write_report(model, "report.html", [condgen.Example("a.wav", ("do",))])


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


def test_augmentation_masks_a_copy_and_follows_its_seed():
    frames = np.ones((500, 40), np.float32)
    first, again, other = (spec_augment(frames, np.random.default_rng(seed)) for seed in (1, 1, 2))
    assert frames.all() and (first == again).all() and (first != other).any()
    assert 0 < (~first.any(0)).sum() <= 16 and 0 < (~first.any(1)).sum() <= 50


def test_ctc_is_logged_and_shared_among_workers(tunes, here, caplog):
    def train(folder, **overrides):
        settings = {"train.steps": 3, "train.workers": 2, "encoder.augment": True} | overrides
        return condgen.train(tunes / "task.yaml", folder, overrides=settings, progress=False)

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
    example = next(each for each in model.examples("test") if len(each.references[0].split()) == 4)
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
    assert [each.references for each in dev] == [(f"GO {number}",) for number in range(4)]
    assert (len({each.group for each in dev}), dev[0].group in {each.group for each in train}) == (1, False)
    with pytest.raises(condgen.CondgenError, match="groups of 'group_by' are too large"):
        condgen.check({"data": data | {"split": {"dev": 3}}, "encoder": "audio", "decoder": "lstm"})
    with pytest.raises(condgen.CondgenError, match=r"transcription:2: expected a text and"):
        list(condgen.read_records(write_lines(data["path"], ["GO (a-0)", "GO"]), "sphinx"))
    shutil.copy(clip, here / "wav/a-0.flac")
    with pytest.raises(condgen.CondgenError, match="transcription:1: several files are called a-0"):
        list(condgen.read_records(data["path"], "sphinx"))
