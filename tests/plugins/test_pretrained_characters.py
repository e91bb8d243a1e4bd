"""A pretrained model gains the characters that its training data needs, and never loses another silently."""

import json
from functools import cache

import pytest
import torch
import transformers

import condgen
from condgen.data.examples import Example
from tiny_models import SOURCES, config, half, prepared, tiny, untuned
from toy import STORED

PAIRS = [("eins Ł", "Ł\n}"), ("zwei ř", "ř  two")]
FAST = {"steps": 150, "learning_rate": 0.01, "validate_every": 999}


@cache
def grown(name):
    return prepared(name, pairs=[*PAIRS, ("drei\n  2½", "{2½\u00a0…\t，")])


def source_ids(model, text):
    return model.task().codec.encode([Example(text)])[0].sources[0]["tokens"].tolist()


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    greedy = {"search": {"beam": 1}}  # with tiny frozen embeddings no token gets probable, so a beam would ramble
    condgen.train(config(half("t5", dropout=0, lora=8), pairs=PAIRS, **FAST) | greedy, folder, progress=False)
    return folder


@pytest.mark.parametrize("name", ["t5", "marian"])
def test_targets_come_back_exactly(name):
    tokenizer = grown(name).task().codec.tokenizer
    for text in ["{Ł}\none", "one\n\n  two Łř three\n", " one {two}", "2½\u00a0…\t，", "one Łukasz"]:
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_word_after_a_line_break_has_the_tokens_that_the_model_knows_it_by():
    first, _, second = grown("t5").token_ids("one\ntwo")
    assert [first, second] == untuned("t5").token_ids("one two")


@pytest.mark.parametrize("name", ["t5", "flan-t5", "marian"])
def test_added_characters_count_in_scores_and_leave_other_texts_nearly_alone(name):
    model, texts = grown(name), ["Ł one", "ř one", "L one", "one"]
    assert len(set(model.score(texts, ["one"] * 4))) == len(set(model.score(["eins"] * 4, texts))) == 4
    tokens = torch.tensor([source_ids(model, SOURCES[0])])
    batch = condgen.Features({"tokens": tokens}, {"tokens": torch.ones_like(tokens, dtype=torch.bool)})
    torch.testing.assert_close(*(m.task().encoders[0](batch).states for m in (model, untuned(name))))
    assert model.score(SOURCES, SOURCES[1:2] * 3) == pytest.approx(
        untuned(name).score(SOURCES, SOURCES[1:2] * 3), abs=0.3
    )


def test_they_are_learnt_even_beside_frozen_embeddings_and_exported(tuned, tmp_path):
    sources, targets = map(list, zip(*PAIRS, strict=True))
    condgen.export(tuned, tmp_path / "onnx", format="onnx", inputs=sources)
    for folder in (tuned, tmp_path / "onnx"):
        assert [output.text for output in condgen.load(folder).generate(sources)] == targets


def test_model_that_starts_from_it_keeps_them_and_gains_more(tuned):
    pairs = [("drei ę", "ę three")]
    model = condgen.prepare({"from": str(tuned), "data": {"train": pairs, "dev": [("eins", "one")]}}).model
    assert [output.text for output in model.generate([source for source, _ in PAIRS])] == [text for _, text in PAIRS]
    tokenizer = model.task().codec.tokenizer
    assert tokenizer.decode(tokenizer.encode("Łę")) == "Łę"
    assert source_ids(model, "ę") != source_ids(model, "e")


def test_model_that_is_saved_as_it_came_gains_none(tmp_path):
    model = condgen.train(config("t5", pairs=PAIRS, steps=0), tmp_path, progress=False)
    assert model.score(["eins Ł"], ["one"]) == untuned("t5").score(["eins L"], ["one"])


@pytest.mark.parametrize(
    ("text", "reading"),
    [("Dvořák", "Dvorak"), ("m²", "m superscript two"), ("eins ~", "eins tilde"), ("eins α", "eins a")],
)
def test_source_character_that_training_never_saw_is_paraphrased(text, reading):
    assert source_ids(untuned("t5"), text) == transformers.AutoTokenizer.from_pretrained(tiny("t5"))(reading).input_ids
    assert "".join(untuned("t5").network.featurizers["encoder.main"].texts(text)) == f"{text} "


@pytest.mark.parametrize(
    ("text", "message"), [("日本語 ja", "cannot read the script of '日本語'"), ("\ue123", "cannot spell")]
)
def test_source_that_cannot_be_read_is_refused(text, message):
    with pytest.raises(condgen.CondgenError, match=message):
        untuned("t5").generate([text])


def test_text_that_the_model_cannot_write_is_not_scored_and_unknown_is_shown():
    model = untuned("t5")
    with pytest.raises(condgen.CondgenError, match="cannot write 'Ł'"):
        model.score(["eins"], ["Łukasz"])
    with pytest.raises(condgen.CondgenError, match="cannot write '}'"):
        model.generate(["drei"], require=["}"])
    assert model.task().codec.tokenizer.decode(model.token_ids("one Łukasz")) == "one <unk>ukasz"


def test_model_that_was_stored_without_them_keeps_its_tokens_and_says_what_it_cannot_read(caplog):
    folder = STORED.with_name("format-2") / "lora"
    assert "added" not in json.loads((folder / "encoder.main.template.json").read_bytes())
    assert 2 in source_ids(condgen.load(folder), "eins ~")
    assert "cannot spell '~'" in caplog.text
