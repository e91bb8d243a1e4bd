"""Pretrained models go through the same trainer as any other."""

import json

import pytest
import torch
import transformers

import condgen
from condgen.training.checkpoint import read_checkpoint
from tiny_models import POSITIONS, SOURCES, config, half, pictures, prepared, tiny, untuned
from toy import PAIRS, WORDS, same_weights, write_lines

LSTM = {"type": "lstm", "hidden": 16, "tokenizer": "words"}
TEXT = {"type": "text", "hidden": 8, "tokenizer": "words"}
SINGLE_WORDS = list(WORDS.items())[:3]
TABLES = [({"name": source, "kind": "number"}, target) for source, target in SINGLE_WORDS]
FAST = {"steps": 20, "learning_rate": 0.03, "label_smoothing": 0, "decay": 0.3, "validate_every": 99}
GENTLE = FAST | {"steps": 30, "learning_rate": 0.01}


def train(settings, folder, **options):
    return condgen.train(settings, folder, progress=False, **options)


def expect_learnt(model, pairs, **task):
    """Each source makes its own target the most probable of them all, which needs the encoder."""
    targets = [target for _, target in pairs]
    scores = model.score([source for source, _ in pairs for _ in targets], targets * len(pairs), **task)
    assert torch.tensor(scores).view(len(pairs), -1).argmax(1).tolist() == list(range(len(pairs)))


def changed(before, after):
    weights = after.network.weights()
    return {name for name, weight in before.network.weights().items() if not weight.equal(weights[name])}


@pytest.mark.parametrize("name", ["t5", "gpt2"])
def test_zero_steps_save_the_model_as_it_came(name, tmp_path):
    train(config(name, steps=0), tmp_path)
    assert same_weights(condgen.load(tmp_path), untuned(name))


@pytest.mark.parametrize(("name", "precision"), [("flan-t5", "fp32"), ("marian", "fp32"), ("llama", "bf16")])
def test_full_tuning_learns_and_moves_every_matrix(name, precision, tmp_path):
    halves = half(name, dropout=0), half(name, dropout=0, tune_embeddings=True)
    train(config(*halves, pairs=SINGLE_WORDS, precision=precision, **FAST), tmp_path)
    expect_learnt(model := condgen.load(tmp_path), SINGLE_WORDS)
    matrices = {key for key, weight in model.network.weights().items() if weight.ndim == 2}
    assert all("task_embedding" in key or "positions" in key for key in matrices - changed(untuned(name), model))


@pytest.mark.parametrize(("name", "are_kept"), [("flan-t5", True), ("marian", True), ("llama", False)])
def test_by_default_only_an_encoder_decoder_keeps_its_token_embeddings(name, are_kept, tmp_path):
    model, size = train(config(name, steps=1), tmp_path), transformers.AutoConfig.from_pretrained(tiny(name)).vocab_size
    tables = {key for key, weight in model.network.weights().items() if weight.ndim == 2 and len(weight) == size}
    moved = changed(untuned(name), model)
    assert tables and moved - tables
    assert moved & tables == (set() if are_kept else tables)


@pytest.mark.parametrize(("name", "given_for"), [("flan-t5", 0), ("bart", 1), ("gpt2", 0), ("llama", 1)])
def test_lora_on_one_half_trains_and_checkpoints_only_the_adapters_of_both(name, given_for, tmp_path):
    halves = [half(name, dropout=0, lora=4 if index == given_for else None) for index in range(2)]
    train(config(*halves, pairs=SINGLE_WORDS, **FAST | {"steps": 5}), tmp_path)
    model, before = condgen.load(tmp_path), prepared(*halves)
    assert before.score(SOURCES, SOURCES) == pytest.approx(untuned(name).score(SOURCES, SOURCES), abs=1e-3)
    assert all(map(float.__gt__, *(m.score(*zip(*SINGLE_WORDS, strict=True)) for m in (model, before))))
    adapters = {key for key in model.network.weights() if "lora_" in key}
    assert {key[:7] for key in adapters} == {"decoder", "decoder" if name in ("gpt2", "llama") else "encoder"}
    assert changed(before, model) == adapters
    stored = read_checkpoint(tmp_path / "checkpoint.safetensors")[1]["weights"]
    assert {key for key in stored if key.endswith((".weight", ".bias"))} == adapters


@pytest.mark.parametrize("name", ["t5", "gpt2"])
def test_encoder_that_is_not_tuned_stays_as_it_came_beside_its_own_decoder(name, tmp_path):
    halves = half(name, finetune=False), name
    moved = changed(prepared(*halves), train(config(*halves, steps=1), tmp_path))
    assert {key.partition(".")[0] for key in moved} == {"decoder"}


@pytest.mark.parametrize(
    ("name", "options"),
    [("bert", {}), ("bert", {"finetune": True}), ("vit", {"lora": 2}), ("dinov2", {}), ("dinov2", {"finetune": True})],
)
def test_encoder_feeds_an_lstm(name, options, tmp_path):
    pairs = SINGLE_WORDS if name == "bert" else pictures(tmp_path)
    settings = config(half(name, **options), LSTM, pairs=pairs, steps=2, validate_every=99)
    before, model = condgen.prepare(settings).model, train(settings, tmp_path / "run")
    moved = {key for key in changed(before, model) if key.startswith("encoder")}
    assert {"lora_" in key for key in moved} == ({"lora" in options} if options else set())
    assert len(list(tmp_path.glob("cache/features/*/*"))) == (0 if options else len(pairs))
    sources, search = [source for source, _ in pairs], {"max_length": 2, "details": True}
    outputs = condgen.load(tmp_path / "run").generate(sources, **search)
    assert outputs == model.generate(sources, **search)
    assert len({output.log_prob for output in outputs}) == len(pairs)
    assert len(outputs[0].details[0].attention) == len(model.network.featurizers["encoder.main"].labels(sources[0]))


@pytest.mark.parametrize(
    ("encoder", "decoder", "pairs"),
    [
        ({"type": "table", "hidden": 8}, "gpt2", TABLES),
        ({"type": "table", "hidden": 16}, "t5", TABLES[:2]),
        (TEXT, "gpt2", SINGLE_WORDS),
        (TEXT, "t5", SINGLE_WORDS),
        ("bert", "gpt2", TABLES),
    ],
)
def test_decoder_learns_from_another_encoder(encoder, decoder, pairs, tmp_path):
    train(config(encoder, half(decoder, dropout=0, tune_embeddings=True), pairs=pairs, dropout=0, **GENTLE), tmp_path)
    expect_learnt(condgen.load(tmp_path), pairs)


def test_causal_model_without_an_encoder_is_the_language_model_of_transformers(tmp_path):
    settings = config("none", "gpt2", steps=0) | {"data": {"train": ["one two", "three"], "dev": ["six"]}}
    model = train(settings, tmp_path)
    ids = torch.tensor([[0, *model.token_ids("one two"), 0]])
    mean = transformers.AutoModelForCausalLM.from_pretrained(tiny("gpt2"))(ids, labels=ids).loss.item()
    assert model.score(None, ["one two"]) == pytest.approx([-3 * mean], abs=1e-3)
    tuned = train(settings, tmp_path, overwrite=True, overrides={"train.steps": 2})
    assert tuned.score(None, ["one two"]) > model.score(None, ["one two"])


@pytest.mark.parametrize("name", ["t5", "gpt2"])
def test_tokenizer_file_serves_a_new_model_that_copies(name, tmp_path):
    shared = {"hidden": 16, "tokenizer": {"type": "huggingface", "path": str(tiny(name) / "tokenizer.json")}}
    words = [*WORDS, *WORDS.values()]
    pairs = [(text, text) for index, first in enumerate(words) for text in [f"{first} {words[index * 5 % 11]}"]]
    train(
        config(TEXT | shared, LSTM | shared | {"copy": True}, pairs=pairs, dropout=0, **FAST | {"steps": 30}), tmp_path
    )
    (output,) = condgen.load(tmp_path).generate([pairs[3][0]], details=True)
    assert (output.text, len(output.details[0].copied)) == (pairs[3][0], len(output.tokens) + 1)


def test_pairs_beyond_the_positions_are_skipped_and_counted(caplog):
    pairs = [*PAIRS[:3], ("eins " * POSITIONS, "one"), ("eins", "one " * POSITIONS), ("eins " * 40, "one " * 40)]
    for name, skipped in [("bart", 2), ("gpt2", 3)]:
        assert condgen.check(config(name, pairs=pairs))["sizes"]["tasks"]["main"]["examples"]["train"] == 6 - skipped
        assert f"Skipped {skipped} training pairs longer than the model can read" in caplog.text


class Crash(condgen.Callback):
    def on_update(self, update):
        if update.step == 3:
            raise ZeroDivisionError


@pytest.mark.parametrize(("name", "lora"), [("t5", None), ("gpt2", 2)])
def test_resumed_run_has_the_weights_of_an_unbroken_one(name, lora, tmp_path):
    settings = config(half(name, lora=lora), steps=5, batch_tokens=30, save_every=2, validate_every=99)
    with pytest.raises(ZeroDivisionError):
        train(settings, tmp_path / "cut", callbacks=[Crash()])
    assert same_weights(train(settings, tmp_path / "cut", resume=True), train(settings, tmp_path / "whole"))


@pytest.mark.parametrize(("name", "lora"), [("t5", None), ("gpt2", None), ("bart", 2)])
def test_model_or_its_decoder_alone_starts_from_a_saved_one(name, lora, tmp_path):
    saved, origin = train(config(name, half(name, lora=lora), steps=2), tmp_path), {"from": str(tmp_path)}
    data = {"data": {"train": PAIRS[:4], "dev": PAIRS[:1]}}
    assert same_weights(condgen.prepare(origin | data).model, saved)
    ours, theirs = (model.task().decoder.state_dict() for model in (prepared(TEXT, origin), saved))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def two_tasks(name, **train):
    single = config(half(name, dropout=0), **train)
    tasks = {"english": [("eins", "one")], "german": [("eins", "zwei")]}
    shared = {"encoder": "reader", "decoder": "writer", "metrics": ["perplexity"]}
    return {
        "encoders": {"reader": single["encoder"]},
        "decoders": {"writer": single["decoder"]},
        "tasks": {
            task: shared | {"data": {"train": pairs, "dev": pairs, "drop_overlap": False}}
            for task, pairs in tasks.items()
        },
        "train": single["train"],
    }


@pytest.mark.parametrize(("name", "learning_rate"), [("t5", 0.01), ("gpt2", 0.003)])
def test_tasks_that_share_both_halves_are_told_apart(name, learning_rate, tmp_path):
    train(two_tasks(name, steps=150, validate_every=999, learning_rate=learning_rate), tmp_path)
    model = condgen.load(tmp_path)
    english, german = (model.score(["eins"] * 2, ["one", "zwei"], task=task) for task in ("english", "german"))
    assert english[0] - english[1] > german[0] - german[1] + 0.5
    (output,) = model.generate(["eins"], task="german")
    assert model.score(["eins"], [output], task="german") == pytest.approx([output.log_prob], abs=1e-3)


def test_the_student_of_a_pretrained_teacher_has_no_pretrained_half(tmp_path):
    pairs = write_lines(tmp_path / "pairs.jsonl", [json.dumps({"de": de, "en": en}) for de, en in PAIRS[:16]])
    data = {"source": "de", "target": "en", "train": pairs}
    train(config("t5", **FAST) | {"data": data}, tmp_path / "teacher")
    taught = condgen.distill(
        tmp_path / "teacher", out=tmp_path / "student", overrides={"train.steps": 1}, progress=False
    )
    (encoder,), (decoder,) = taught.student.config.encoders.values(), taught.student.config.decoders.values()
    assert (encoder.type, encoder.tokenizer["dropout"], decoder.type) == ("text", 0.1, "lstm")
