"""Whisper computes what transformers does as it comes, and is tuned on clips that are cut to their length."""

import numpy as np
import pytest
import torch
import transformers

import condgen
from condgen_audio.sound import read_sound
from tiny_models import config, copy_of, half, tiny
from toy import batch_of, tone


@pytest.fixture
def pairs(here):
    clips = {"one": (0.3, 300), "two three": (0.72, 900), "four": (0.5, 2000)}
    return [(tone(here / f"{hertz}.wav", seconds=s, hertz=hertz), text) for text, (s, hertz) in clips.items()]


def test_as_it_comes_it_equals_transformers(pairs):
    model = condgen.train(config("whisper", pairs=pairs, steps=0), "model", progress=False)
    theirs = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(tiny("whisper"))
    extractor = transformers.WhisperFeatureExtractor(chunk_length=2)
    start = transformers.AutoTokenizer.from_pretrained(tiny("whisper")).convert_tokens_to_ids(
        ["<|startoftranscript|>", "<|notimestamps|>"]
    )
    for (path, _), output in zip(pairs, model.generate([p for p, _ in pairs], max_length=4, details=True), strict=True):
        features = extractor(read_sound(path), sampling_rate=16000, return_tensors="pt").input_features
        log_probs = theirs(features, decoder_input_ids=torch.tensor([[*start, *output.tokens]])).logits.log_softmax(-1)
        expected = [log_probs[0, place, id].item() for place, id in enumerate(output.tokens, 1)]
        assert [token.log_prob for token in output.details[:-1]] == pytest.approx(expected, abs=1e-3)


def test_trimmed_clips_do_not_depend_on_their_batch_mates(pairs):
    model = condgen.prepare(config("whisper", pairs=pairs)).model
    assert batch_of(model.task(), pairs).sources[0].mask.sum(1).tolist() == [55, 97, 75]
    together = model.score(*zip(*pairs, strict=True))
    assert together == pytest.approx([model.score([path], [text])[0] for path, text in pairs], abs=1e-3)
    outputs = model.generate([path for path, _ in pairs], max_length=3, details=True)
    assert [len(output.details[0].attention) for output in outputs] == [28, 49, 38]
    assert [output.tokens for output in outputs] == [model.generate([p], max_length=3)[0].tokens for p, _ in pairs]


def test_it_learns_and_exports(pairs):
    settings = config("whisper", pairs=pairs, steps=80, learning_rate=0.02, batch_tokens=50) | {"metrics": ["wer"]}
    model = condgen.train(settings, "model", progress=False)
    assert model.evaluate(*zip(*pairs, strict=True)).scores["wer"] == 0
    assert condgen.export("model", "onnx", format="onnx", inputs=[path for path, _ in pairs])[1]["% equal"] == 100


def test_cached_states_of_a_frozen_encoder_are_augmented_anew_in_each_epoch(pairs):
    bench = condgen.prepare(config(half("whisper", finetune=False), {"type": "lstm", "hidden": 16}, pairs=pairs[:1]))
    first, again, *later = (next(bench.batches(epoch)).sources[0]["states"] for epoch in (0, 0, 1, 2, 3))
    clean = batch_of(bench.model.task(), pairs[:1]).sources[0]["states"]
    assert first.equal(again) and not all(map(first.equal, later))
    assert np.all((first == clean).numpy() | (first == 0).numpy())


def test_language_is_detected_for_each_clip_unless_the_saved_model_is_told_one(here):
    paths = [tone(here / f"{hertz}.wav", seconds=s, hertz=hertz) for s, hertz in [(0.1, 300), (1.9, 3000)]]
    theirs = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(folder := copy_of("polyglot-whisper", here))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = {code: tokenizer.convert_tokens_to_ids(f"<|{code}|>") for code in ("en", "de", "es")}
    extractor = transformers.WhisperFeatureExtractor(chunk_length=2)
    features = extractor(list(map(read_sound, paths)), sampling_rate=16000, return_tensors="pt").input_features
    with torch.no_grad():  # so that the first clip sounds German, and the second Spanish
        first, second = theirs.model(features, decoder_input_ids=torch.ones(2, 1).long()).last_hidden_state[:, 0]
        rows = torch.linalg.pinv(torch.stack([first, second])).T
        theirs.proj_out.weight[list(ids.values())] = torch.cat([0 * rows[:1], rows / rows.norm(dim=1, keepdim=True)])
    theirs.save_pretrained(folder)
    theirs.generation_config.lang_to_id = ids
    assert theirs.detect_language(features).tolist() == [ids["de"], ids["es"]]

    model = condgen.train(config(folder, pairs=[(path, "one") for path in paths], steps=0), "model", progress=False)
    german, spanish = (
        condgen.load("model", overrides={"decoder.language": code}).score(paths, ["one"] * 2) for code in ("de", "es")
    )
    assert german != pytest.approx(spanish, abs=1e-2)
    assert model.score(paths, ["one"] * 2) == pytest.approx([german[0], spanish[1]], abs=1e-3)
    outputs = model.generate(paths, beam=2, max_length=2)
    assert [output.log_prob for output in outputs] == pytest.approx(model.score(paths, outputs), abs=1e-3)


def test_suppressed_tokens_are_not_written_unless_the_targets_hold_them(pairs, here):
    path, free = pairs[0][0], condgen.prepare(config("whisper", pairs=pairs)).model
    favourite, (needed,) = free.generate([path], beam=1, max_length=1)[0].tokens[0], free.token_ids("one")
    folder = copy_of("whisper", here, "generation_config.json", suppress_tokens=[favourite, needed])
    model = condgen.prepare(config(folder, pairs=pairs)).model
    assert favourite not in model.generate([path], beam=1, max_length=4)[0].tokens
    assert model.score([path], ["one"]) >= free.score([path], ["one"])


def test_refusals(pairs, here):
    with pytest.raises(condgen.CondgenError, match="knows only English"):
        condgen.check(config("whisper", half("whisper", language="de"), pairs=pairs))
    with pytest.raises(condgen.CondgenError, match="'language' is for Whisper"):
        condgen.check(config("t5", half("t5", language="de")))
    with pytest.raises(condgen.TooLong, match="over the limit of 2 seconds"):
        condgen.prepare(config("whisper", pairs=pairs)).model.generate(
            [tone(here / "long.wav", seconds=3)], sentences=False
        )
