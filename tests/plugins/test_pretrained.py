"""Pretrained models compute what transformers does, and every kind of search works on them."""

import json
import pickle
import re
from functools import cache
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers
from fastapi.testclient import TestClient
from PIL import Image

import condgen
import condgen.testing
from condgen.data.examples import Example
from condgen.nn._cpu.products import has_int8
from condgen.serving.app import make_app
from condgen_pretrained.decoder import PretrainedDecoder
from condgen_pretrained.encoder import PretrainedEncoder
from condgen_pretrained.tokenizer import JsonTokenizer
from tiny_models import POSITIONS, SOURCES, WRITERS, copy_of, half, pictures, prepared, tiny, untuned

LSTM = {"type": "lstm", "hidden": 16, "tokenizer": "words"}
BOTH_KINDS = pytest.mark.parametrize("name", ["t5", "llama"])


@cache
def their_tokenizer(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


def their_ids(folder, text):
    tokenizer = their_tokenizer(folder)
    if tokenizer.chat_template:
        return tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True).input_ids
    return tokenizer(text).input_ids


def our_ids(model, value):
    return model.task().codec.encode([Example(value)])[0].sources[0]["tokens"].tolist()


@cache
def reader(name, **options):
    """A model whose items are the featurizer's arrays, and not the cached states."""
    return prepared(half(name, finetune=True, **options), LSTM)


def memory_of(model, values):
    task = model.task()
    with torch.no_grad():
        memory = task.encoders[0](task.collate(task.codec.encode(list(map(Example, values)))).sources[0])
    return [states[mask] for states, mask in zip(memory.states, memory.mask, strict=True)]


def expect_greedy_search_of_transformers(model, folder, sources):
    tokenizer = their_tokenizer(folder)
    is_causal = not (settings := transformers.AutoConfig.from_pretrained(folder)).is_encoder_decoder
    theirs = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForSeq2SeqLM
    theirs = theirs.from_pretrained(folder)
    start = {"decoder_input_ids": torch.tensor([[2, 0]])} if settings.model_type == "bart" else {}
    for source, output in zip(sources, model.generate(sources, beam=1, max_length=6, details=True), strict=True):
        found = theirs.generate(
            torch.tensor([their_ids(folder, source)]), **start, max_new_tokens=6, forced_eos_token_id=None,
            output_logits=True, return_dict_in_generate=True,
        )  # fmt: skip
        ids = found.sequences[0, -len(found.logits) :].tolist()
        log_probs = torch.cat(found.logits).log_softmax(-1)[range(len(ids)), ids].tolist()
        assert [*output.tokens, tokenizer.eos_token_id][:6] == ids
        assert [token.log_prob for token in output.details][:6] == pytest.approx(log_probs, abs=1e-3)
        assert output.text.strip() == tokenizer.decode(ids, skip_special_tokens=True).strip()


@pytest.mark.parametrize("name", [*WRITERS, "bert", "roberta"])
def test_inputs_get_the_tokens_and_the_template_of_transformers(name):
    model = untuned(name) if name in WRITERS else reader(name)
    for text in [*SOURCES, "eins  zwei", "Five one", ">>en<< eins"]:
        assert our_ids(model, text) == their_ids(tiny(name), text), text


@pytest.mark.parametrize("name", WRITERS)
def test_targets_get_the_tokens_of_transformers(name):
    tokenizer, space = their_tokenizer(tiny(name)), " " * (name == "gpt2")
    for text in ["one two, Six.", "eins fünf"]:
        ids = untuned(name).token_ids(text)
        assert ids == tokenizer(text_target=space + text, add_special_tokens=False).input_ids
        assert untuned(name).task().codec.tokenizer.decode(ids) == text


@pytest.mark.parametrize(("prompt", "whole"), [("say: ", "say: drei"), ("say {source} now", "say drei now")])
def test_prompt_stands_inside_the_template_and_is_no_text_of_the_input(prompt, whole):
    model = prepared(half("llama", prompt=prompt), "llama")
    assert our_ids(model, "drei") == their_ids(tiny("llama"), whole)
    texts = model.network.featurizers["encoder.main"].texts("drei")
    assert (len(texts), "".join(texts)) == (len(our_ids(model, "drei")), "drei ")


def test_table_is_read_as_its_fields_and_values():
    model, table = untuned("t5"), {"name": "eins", "food": "zwei drei"}
    assert our_ids(model, table) == their_ids(tiny("t5"), "food: zwei drei | name: eins")
    assert "zwei drei" in model.generate([table], require_fields=["food"], max_length=5)[0].text


@pytest.mark.parametrize("name", [*WRITERS, "bert"])
def test_special_tokens_typed_in_a_text_stay_text_also_after_pickling(name):
    tokenizer = their_tokenizer(tiny(name))
    special = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id} or {tokenizer.eos_token_id}
    model, text = untuned(name) if name in WRITERS else reader(name), tokenizer.eos_token or tokenizer.sep_token
    for copy in (model, pickle.loads(pickle.dumps(model))):
        typed, plain = (our_ids(copy, source) for source in (f"eins {text}", "eins"))
        assert [id for id in typed if id in special] == [id for id in plain if id in special]
        ours = copy.network.featurizers["encoder.main"].tokenizer
        assert ours.decode(ours.encode(text)).replace(" ", "").lower() == text.lower()


@pytest.mark.parametrize("name", WRITERS)
def test_greedy_search_of_a_padded_batch_is_that_of_transformers(name):
    expect_greedy_search_of_transformers(untuned(name), tiny(name), SOURCES)


@pytest.mark.parametrize("name", WRITERS)
def test_beam_search_reports_what_scoring_gives(name):
    model = untuned(name)
    for source, output in zip(SOURCES, model.generate(SOURCES, beam=3, n_best=3, max_length=5), strict=True):
        wanted = model.score([source] * 3, output.n_best)
        assert [found.log_prob for found in output.n_best] == pytest.approx(wanted, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "finetune"), [("t5", False), ("marian", True), ("bert", False), ("bert", True), ("roberta", True)]
)
def test_states_of_a_text_are_those_of_transformers(name, finetune):
    theirs = transformers.AutoModel.from_pretrained(tiny(name))
    theirs = theirs.get_encoder() if name in WRITERS else theirs
    for source, states in zip(SOURCES, memory_of(prepared(half(name, finetune=finetune), LSTM), SOURCES), strict=True):
        wanted = theirs(torch.tensor([their_ids(tiny(name), source)])).last_hidden_state[0]
        torch.testing.assert_close(states, wanted, atol=1e-4 if finetune else 3e-3, rtol=0)


@pytest.mark.parametrize("name", ["vit", "dinov2"])
def test_states_of_a_picture_are_those_of_transformers_pooled_to_the_grid(name, tmp_path):
    pairs = pictures(tmp_path)
    pixels = transformers.AutoImageProcessor.from_pretrained(tiny(name))(Image.open(pairs[0][0]), return_tensors="pt")
    wanted = transformers.AutoModel.from_pretrained(tiny(name))(**pixels).last_hidden_state[0]
    pooled = torch.cat([wanted[:1], wanted[1:].view(2, 2, 2, 2, -1).mean((1, 3)).flatten(0, 1)])
    for options, states in [({"finetune": True}, wanted), ({"grid": 2}, pooled)]:
        (found,) = memory_of(prepared(half(name, **options), LSTM, pairs=pairs), [pairs[0][0]])
        torch.testing.assert_close(found, states, atol=3e-3, rtol=0)


@pytest.mark.parametrize("name", [*WRITERS, "bert", "roberta", "vit", "dinov2"])
def test_halves_keep_the_contract(name, tmp_path):
    samples = [path for path, _ in pictures(tmp_path)] if name in ("vit", "dinov2") else SOURCES
    condgen.testing.check(PretrainedEncoder, samples, model=str(tiny(name)), finetune=True)
    if name in WRITERS:
        condgen.testing.check(PretrainedDecoder, model=str(tiny(name)))


@pytest.mark.parametrize("name", ["t5", "gpt2", "llama", "bert"])
def test_tokenizer_file_keeps_the_contract_and_spells_what_it_decodes(name):
    path, text = tiny(name) / "tokenizer.json", "one zwei und sechs" + " é" * (name in ("gpt2", "llama"))
    condgen.testing.check(JsonTokenizer, path=path)
    (tokenizer := JsonTokenizer(JsonTokenizer.Options(path=path))).fit(())
    ids = tokenizer.encode(text)
    written = "".join(tokenizer.written(tokenizer.tokens[id], id) for id in ids)
    assert written.encode(errors="surrogateescape").decode().strip() == tokenizer.decode(ids) == text


@pytest.mark.parametrize("name", ["t5", "bart", "gpt2", "llama"])
def test_outputs_keep_a_prefix_and_required_and_banned_phrases(name):
    def favouring(scores, _):
        return scores.index_add(-1, torch.tensor(model.token_ids("one six")[-1:]), torch.full_like(scores[..., :1], 9))

    model = untuned(name)
    search = {"prefix": "two", "require": ["three four"], "beam": 3, "max_length": 8, "rule": favouring}
    (free,), (output,) = (model.generate(SOURCES[:1], ban=ban, **search) for ban in ([], ["six"]))
    assert "six" in free.text.split()
    assert re.fullmatch(r"two.*\bthree four\b.*", output.text, re.DOTALL)
    assert not re.search(r"\bsix\b(?!\ufffd)", output.text)  # half a character counts as a letter


@BOTH_KINDS
def test_samples_repeat_with_their_seed_and_mbr_chooses_among_them(name):
    model, search = untuned(name), {"method": "sample", "seed": 1, "max_length": 4}
    first, again = (model.generate(SOURCES[:1], n_best=4, **search)[0].n_best for _ in range(2))
    assert first == again
    assert len({found.tokens for found in first}) == 4
    assert [found.log_prob for found in first] == pytest.approx(model.score(SOURCES[:1] * 4, first), abs=1e-3)
    assert model.generate(SOURCES[:1], mbr="chrf", candidates=4, **search)[0].tokens in [
        found.tokens for found in first
    ]


@BOTH_KINDS
def test_exact_search_finds_what_a_beam_over_all_tokens_does(name):
    model, search = untuned(name), {"min_length": 1, "max_length": 1}
    (exact,) = model.generate(SOURCES[:1], method="exact", **search)
    (wide,) = model.generate(SOURCES[:1], beam=400, n_best=50, length_penalty=0, **search)
    assert (exact.proved, exact.log_prob) == (
        True,
        pytest.approx(max(found.log_prob for found in wide.n_best), abs=1e-3),
    )


def test_ensemble_averages_the_probabilities_of_its_members():
    members = [untuned("t5"), untuned("flan-t5")]
    (output,) = members[0].generate(SOURCES[:1], ensemble=members[1:], beam=2, max_length=4)
    probs = torch.tensor([[t.log_prob for t in m.explain(SOURCES[0], output).details] for m in members]).exp()
    assert output.log_prob == pytest.approx(probs.mean(0).log().sum().item(), abs=1e-3)


@pytest.mark.parametrize(
    "precision", ["bf16", pytest.param("int8", marks=pytest.mark.skipif(not has_int8(), reason="needs VNNI"))]
)
@pytest.mark.parametrize("name", ["flan-t5", "bart", "gpt2", "llama"])
def test_low_precision_stays_near_the_true_log_probabilities(name, precision):
    outputs = untuned(name).generate(SOURCES, precision=precision, beam=2, max_length=4)
    assert [output.log_prob for output in outputs] == pytest.approx(untuned(name).score(SOURCES, outputs), rel=0.03)


@BOTH_KINDS
def test_details_attend_over_the_inputs_tokens_and_reach_the_report(name, tmp_path):
    model = untuned(name)
    for source, output in zip(SOURCES, model.generate(SOURCES, details=True, max_length=3), strict=True):
        assert {len(token.attention) for token in output.details} == {len(our_ids(model, source))}
        assert [sum(token.attention) for token in output.details] == pytest.approx([1] * len(output.details), abs=1e-2)
    condgen.write_report(model, tmp_path / "report.html", [Example("sechs vier", ("six four",))], max_length=3)
    assert "sechs" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_server_answers_as_generate_does_and_refuses_a_long_input():
    model = untuned("gpt2")
    with TestClient(make_app(model)) as client:
        good, bad = (client.post("/generate", json={"inputs": inputs}) for inputs in (SOURCES, ["eins " * POSITIONS]))
    assert [output["text"] for output in good.json()["outputs"]] == [found.text for found in model.generate(SOURCES)]
    assert (bad.status_code, "Shorten it" in bad.text) == (422, True)


def test_pickled_model_works_in_a_process_that_never_built_one(monkeypatch):
    model = prepared(half("gpt2", lora=2))
    wanted, pickled = model.generate(SOURCES, max_length=3), pickle.dumps(model)
    monkeypatch.delitem(transformers.AttentionInterface._global_mapping, "condgen")
    assert pickle.loads(pickled).generate(SOURCES, max_length=3) == wanted


@pytest.mark.parametrize("name", ["bart", "gpt2", "bert", "roberta"])
def test_input_may_fill_the_positions_and_no_more(name):
    model = reader(name)
    fitting = "eins" + " eins" * (POSITIONS - len(our_ids(model, "eins")))
    assert len(memory_of(model, [fitting, "eins"])[0]) == POSITIONS
    for call in (model.generate, lambda sources: model.score(sources, ["one"])):
        with pytest.raises(condgen.CondgenError, match=f"input 1: the input has {POSITIONS + 1} tokens.*Shorten"):
            call([fitting + " eins"])


@pytest.mark.parametrize(("name", "start"), [("bart", 2), ("marian", 1), ("gpt2", None), ("llama", None)])
def test_output_ends_at_the_last_position_and_a_longer_target_is_refused(name, start):
    model, sources = untuned(name), ["eins " * 40, "eins " * 45]
    rooms = [POSITIONS - (start or len(our_ids(model, source))) for source in sources]
    stop = torch.tensor([model.task().codec.tokenizer.stop])
    outputs = model.generate(sources, beam=1, max_length=99, rule=lambda scores, _: scores.index_fill(-1, stop, -1e3))
    assert [len(output.tokens) for output in outputs] == rooms
    assert [output.log_prob for output in outputs] == pytest.approx(model.score(sources, outputs), abs=1e-2)
    with pytest.raises(condgen.CondgenError, match=f"has {rooms[0] + 1} tokens.*positions for {rooms[0]}"):
        model.score(sources[:1], [" ".join(["one"] * (rooms[0] + 1))])


@pytest.mark.parametrize(
    ("name", "source", "target"),
    [("mbart", "de_DE", "en_XX"), ("mbart-50", "de_DE", "en_XX"), ("nllb", "deu_Latn", "eng_Latn")],
)
def test_translator_reads_and_writes_its_languages_as_transformers_does(name, source, target):
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(tiny(name))
    model = prepared(half(name, language=source), half(name, language=target))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny(name), src_lang=source, tgt_lang=target)
    pair = tokenizer("eins zwei", text_target="one two", return_tensors="pt")
    log_probs = theirs(**pair).logits.log_softmax(-1)[0].gather(1, pair.labels.T)[:, 0]
    wanted = log_probs[pair.labels[0] != tokenizer.convert_tokens_to_ids(target)].sum().item()
    assert model.score(["eins zwei"], ["one two"]) == pytest.approx([wanted], abs=1e-3)


def test_translator_must_be_told_a_language_that_it_does_not_name_itself(tmp_path):
    with pytest.raises(condgen.CondgenError, match=r"needs a 'language' for its decoder\. Give a code such as en_XX"):
        prepared("mbart-50")
    with pytest.raises(condgen.CondgenError, match=r"has no language 'de'\. Give a code such as deu_Latn"):
        prepared(half("nllb", language="de"), half("nllb", language="eng_Latn"))
    german = transformers.AutoTokenizer.from_pretrained(tiny("mbart-50")).convert_tokens_to_ids("de_DE")
    folder = copy_of("mbart-50", tmp_path, "generation_config.json", forced_bos_token_id=german)
    assert prepared(folder).task().decoder.start_ids == [2, german]


def test_bart_with_a_table_for_each_half_equals_transformers():
    expect_greedy_search_of_transformers(prepared("untied-bart"), tiny("untied-bart"), SOURCES[:1])


def test_every_stop_token_of_a_chat_model_ends_the_output(tmp_path):
    (free,) = untuned("llama").generate(SOURCES[:1], beam=1, max_length=3)
    folder = copy_of("llama", tmp_path, "generation_config.json", eos_token_id=[2, free.tokens[2]])
    (output,) = (model := prepared(folder)).generate(SOURCES[:1], beam=1, max_length=9)
    assert (output.tokens, output.finished) == (free.tokens[: free.tokens.index(free.tokens[2])], True)
    assert model.score(SOURCES[:1], [output]) == pytest.approx([output.log_prob], abs=1e-3)


def from_the_hub(*halves):
    try:
        return prepared(*halves, pairs=[("a", "b"), ("c", "d")])
    except condgen.CondgenError as error:
        if "could not be fetched" in str(error):
            pytest.skip("needs the Hugging Face Hub")
        raise


def test_t5_small_writes_what_it_does_in_transformers():
    model = from_the_hub("google-t5/t5-small")
    sources = ["translate English to German: The house is wonderful.", "translate English to French: Thanks."]
    expect_greedy_search_of_transformers(model, "google-t5/t5-small", sources)
    readings = {
        "2½ rooms": "2 1/2 rooms",
        "10²": "10 superscript two",
        "Dvořák": "Dvorák",
        "a < b": "a less-than sign b",
    }
    for text, reading in readings.items():
        assert our_ids(model, text) == their_ids("google-t5/t5-small", reading)


def test_minilm_has_the_states_of_transformers_and_its_revision_is_recorded():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = from_the_hub(name, LSTM)
    wanted = transformers.AutoModel.from_pretrained(name)(torch.tensor([their_ids(name, "A dog.")])).last_hidden_state
    torch.testing.assert_close(memory_of(model, ["A dog."])[0], wanted[0], atol=5e-3, rtol=0)
    commit = Path(huggingface_hub.hf_hub_download(name, "config.json")).parent.name
    assert json.loads(model.network.featurizers["encoder.main"].save()["model.json"])["revision"] == commit
