"""A pretrained model is fetched safely, opens offline afterwards, and is refused with a reason where it cannot work."""

import copy
import hashlib
import json
import re
import shutil
import socket
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import httpx2
import huggingface_hub
import pytest
import torch
import transformers
from huggingface_hub import errors

import condgen
from condgen.model.network import Network
from condgen_pretrained import attention
from tiny_models import SOURCES, config, copy_of, half, pictures, prepared, tiny, untuned, update

LSTM = {"type": "lstm", "hidden": 8, "tokenizer": "words"}
CODE = {
    "auto_map": dict.fromkeys(["AutoConfig", "AutoModelForCausalLM"], "own.Own") | {"AutoTokenizer": ["own.Own", None]},
    "attn_implementation": "example/kernel",
    "_attn_implementation": "example/kernel",
    "_attn_implementation_internal": "example/kernel",
    "transformers_weights": "adapter_model.bin",
}


@pytest.fixture(autouse=True)
def _nothing_is_fetched(monkeypatch):
    attempts = []

    def refuse(*arguments, **_):
        attempts.append(arguments)
        raise OSError("no network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    yield
    assert not attempts


def update_architectures(run, values):
    sums = json.loads((run / "condgen.json").read_bytes())["files"]
    for path in run.glob("*.model.json"):
        update(path, values)
        sums[path.name] = hashlib.sha256(path.read_bytes()).hexdigest()
    update(run / "condgen.json", {"files": sums})


def refused(match):
    return pytest.raises(condgen.CondgenError, match=match)


@pytest.mark.parametrize("name", ["marian", "llama", "dinov2"])
def test_export_opens_after_the_source_is_gone(name, tmp_path):
    source, pairs = copy_of(name, tmp_path), pictures(tmp_path)
    settings = config(source, LSTM, pairs=pairs, steps=1) if name == "dinov2" else config(half(source, lora=2), steps=1)
    inputs = [path for path, _ in pairs] if name == "dinov2" else SOURCES
    wanted = condgen.train(settings, tmp_path / "run", progress=False).generate(inputs, max_length=3)
    shutil.rmtree(source)
    condgen.export(tmp_path / "run", tmp_path / "copy")
    shutil.rmtree(tmp_path / "run")
    assert condgen.load(tmp_path / "copy").generate(inputs, max_length=3) == wanted
    assert not [path for path in (tmp_path / "copy").iterdir() if tmp_path.name.encode() in path.read_bytes()]


def test_code_that_a_fetched_or_stored_configuration_names_never_runs(tmp_path):
    source, run = copy_of("gpt2", tmp_path, **CODE), tmp_path / "run"
    update(source / "tokenizer_config.json", {"auto_map": CODE["auto_map"]})
    (source / "own.py").write_text("raise SystemExit('it ran')")
    condgen.train(config(source, steps=0), run, progress=False)
    update_architectures(run, {"config": json.loads((run / "decoder.main.model.json").read_bytes())["config"] | CODE})
    assert condgen.load(run).score(SOURCES, SOURCES) == untuned("gpt2").score(SOURCES, SOURCES)


def test_only_a_real_download_of_weights_shows_progress_and_all_comes_from_one_commit(tmp_path, monkeypatch):
    def download(name, *, revision, allow_patterns, **_):
        calls.append((revision, not huggingface_hub.utils.are_progress_bars_disabled()))
        for path in (path for pattern in allow_patterns for path in tiny("t5").glob(pattern)):
            shutil.copy(path, snapshot)
        return snapshot

    calls, snapshot = [], tmp_path / "c0ffee"
    snapshot.mkdir()
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    prepared(half("example/model", revision="v1"))
    assert [revision for revision, shows in calls if shows] == ["c0ffee"]
    assert {revision for revision, _ in calls} == {"v1", "c0ffee"}


def answer(kind, status):
    return kind("refused", response=httpx2.Response(status, request=httpx2.Request("GET", "https://example.invalid")))


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (answer(errors.RepositoryNotFoundError, 401), "is no folder, and no model.*Check the name"),
        (answer(errors.GatedRepoError, 403), "is gated. Accept its terms"),
        (answer(errors.RevisionNotFoundError, 404), "has no revision 'v1'"),
        (errors.LocalEntryNotFoundError("no connection"), "could not be fetched.*Check the network"),
    ],
)
def test_failed_download_is_explained(error, message, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", Mock(side_effect=error))
    with refused(f"'example/model' {message}"):
        prepared(half("example/model", revision="v1"))


@pytest.mark.parametrize("library", ["transformers", "peft"])
def test_missing_extra_is_named(library, monkeypatch):
    section = half("t5", lora=2)
    monkeypatch.setitem(sys.modules, library, None)
    with refused(r"needs the 'pretrained' extra.*pip install"):
        prepared(section)


def test_pickled_weights_are_refused(tmp_path):
    folder = copy_of("t5", tmp_path)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with refused("has no model.safetensors"):
        prepared(folder)


@pytest.mark.parametrize(
    ("name", "files", "message"),
    [
        ("t5", "config.json", "has no config.json"),
        ("t5", "token*", "has no tokenizer"),
        ("gpt2", "token*", "has no tokenizer"),
        ("bert", "token*", "has no tokenizer"),
    ],
)
def test_missing_file_is_named(name, files, message, tmp_path):
    for path in list((folder := copy_of(name, tmp_path)).glob(files)):
        path.unlink()
    with refused(message):
        prepared(folder, LSTM)


def test_damaged_or_incomplete_weights_are_refused(tmp_path):
    with refused("lacks weights, such as"):
        prepared(folder := copy_of("gpt2", tmp_path, n_layer=3))
    (folder / "model.safetensors").write_bytes(b"cut short")
    with refused("could not be loaded.*damaged"):
        prepared(folder)


@pytest.mark.parametrize("kind", ["resnet", "clip", "wav2vec2", "unheard-of"])
def test_unsupported_architecture_is_refused(kind, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind}))
    with refused(f"not supported: .*'{kind}'.*Supported are"):
        prepared(tmp_path, LSTM)


def test_flan_t5_is_untied_also_as_the_hub_describes_it(tmp_path):
    settings = json.loads((path := copy_of("flan-t5", tmp_path) / "config.json").read_bytes())
    del settings["scale_decoder_outputs"]
    path.write_text(json.dumps(settings | {"tie_word_embeddings": False}))
    assert prepared(path.parent).score(SOURCES, SOURCES) == untuned("flan-t5").score(SOURCES, SOURCES)


def test_marian_with_two_vocabularies_is_refused(tmp_path):
    shutil.copy((folder := copy_of("marian", tmp_path)) / "vocab.json", folder / "target_vocab.json")
    with refused("not supported: it has a vocabulary for each side"):
        prepared(folder)


def test_decoder_that_transformers_computes_otherwise_is_refused(monkeypatch):
    settings, forward = config("gpt2"), transformers.GPT2LMHeadModel.forward
    doubled = lambda model, **inputs: SimpleNamespace(logits=2 * forward(model, **inputs).logits)  # noqa: E731
    monkeypatch.setattr(transformers.GPT2LMHeadModel, "forward", doubled)
    with refused("its outputs here differ from those of transformers"):
        condgen.prepare(settings)


def test_encoder_that_transformers_computes_otherwise_is_refused(monkeypatch):
    settings = config("t5")
    monkeypatch.setattr(attention, "additive", lambda allowed: torch.where(allowed.cumsum(-1) > 5, -1e30, 0.0))
    with refused("its outputs here differ from those of transformers"):
        condgen.prepare(settings)


def test_model_that_caps_its_logits_is_refused(tmp_path):
    with refused("not supported: it caps its logits"):
        prepared(copy_of("llama", tmp_path, model_type="gemma2", head_dim=4))


def test_masked_autoencoder_is_refused(tmp_path):
    with refused("not supported: a 'vit_mae' model hides and shuffles"):
        prepared(copy_of("vit", tmp_path, model_type="vit_mae"), LSTM, pairs=pictures(tmp_path))


def test_left_over_adapter_is_named(tmp_path):
    ((folder := copy_of("t5", tmp_path)) / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with refused("holds adapter_config.json.*Merge it.*delete it"):
        prepared(folder)


def test_tokenizer_may_have_a_special_token_that_the_model_lacks(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder := copy_of("bart", tmp_path))
    tokenizer.add_special_tokens({"mask_token": "<gap>"})
    tokenizer.save_pretrained(folder)
    assert prepared(folder).score(["eins <gap>"], ["<gap>"]) == untuned("bart").score(["eins <gap>"], ["<gap>"])


def test_weights_that_another_transformers_named_otherwise_are_found(tmp_path):
    """Earlier versions had a checkpoint's names inside too, such as attention.attention.query for attention.q_proj."""
    settings, run = config(half("dinov2", lora=2), LSTM, pairs=pictures(tmp_path), steps=1), tmp_path / "run"
    saved = condgen.train(settings, run, progress=False).network
    stored = json.loads((run / "encoder.main.model.json").read_bytes())
    assert stored["transformers"] == transformers.__version__
    featurizers = saved.featurizers | {"encoder.main": copy.copy(saved.featurizers["encoder.main"])}
    architecture = featurizers["encoder.main"].architecture
    featurizers["encoder.main"].architecture = replace(architecture, version="5.0.0", checkpoint_names={})
    layers = {
        "q_proj": "attention.query",
        "k_proj": "attention.key",
        "v_proj": "attention.value",
        "o_proj": "output.dense",
    }
    earlier = {re.sub(r"[qkvo]_proj", lambda found: layers[found[0]], name): w for name, w in saved.weights().items()}
    assert earlier.keys() != saved.weights().keys()
    (network := Network(saved.config, featurizers)).load_weights(earlier)
    torch.testing.assert_close(list(network.parameters()), list(saved.parameters()), atol=0, rtol=0)


@pytest.mark.parametrize(("name", "family"), [("bert", "text encoder"), ("vit", "picture encoder")])
def test_encoder_is_refused_as_a_decoder(name, family):
    with refused(f"it is a {family}, and cannot write"):
        prepared("t5", name)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("vit", {"prompt": "say: "}, "'prompt' is for text"),
        ("t5", {"size": 32}, "'size' is for pictures"),
        ("bert", {"grid": 2}, "'grid' is for pictures"),
        ("t5", {"revision": "v1"}, "'revision' is for a model on the Hub"),
        ("t5", {"lora": 2, "finetune": False}, "'lora' is for an encoder that is trained"),
        ("bert", {"dropout": 0.1}, "'dropout' is for an encoder that is trained"),
    ],
)
def test_option_that_cannot_apply_is_refused(name, options, message):
    with refused(message):
        prepared(half(name, **options), LSTM)


def test_required_fields_are_refused_for_inputs_without_any(tmp_path):
    pairs = pictures(tmp_path)
    for model, value in [(untuned("t5"), "eins"), (prepared("vit", LSTM, pairs=pairs), pairs[0][0])]:
        with refused("require_fields needs an encoder whose inputs have fields"):
            model.generate([value], require_fields=["name"])


def test_label_smoothing_is_off_by_default_only_with_a_pretrained_decoder():
    def smoothing(*halves, **train):
        return condgen.load_config(config(*halves, **train)).train.label_smoothing

    assert [smoothing("t5"), smoothing("t5", label_smoothing=0.2), smoothing("t5", {"type": "lstm"})] == [0, 0.2, 0.1]
