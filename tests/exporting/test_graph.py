"""The exported graph finds what the search in torch finds, for every built-in module and for a user's."""

from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import condgen
import condgen.testing
import tiny_models
from condgen.nn import OutputLayer
from condgen.registry import registry
from toy import PAIRS, tiny_config

LEN = len
SOURCES = ["eins", "zwei drei vier fünf sechs eins eins zwei", "", "drei Zoë vier", "sechs fünf"]
TABLES = [{"name": "Zed", "rating": 3}, {"name": "Al Bo Cy"}, {"name": "Di", "rating": 4.5, "area": "by the river"}]


def exported(config, folder, inputs, *, spread=0.3, **options):
    """A model with random weights, if `spread` is not 0, and its export."""
    model = condgen.prepare(config).model
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in model.network.parameters() if spread else ():
            parameter.copy_(spread * torch.randn(parameter.shape, generator=generator))
    model.save(folder / "torch")
    with mock.patch("condgen.exporting.run._compare"):  # to save time: the tests compare the two more strictly
        condgen.export(folder / "torch", folder / "onnx", format="onnx", inputs=inputs, **options)
    return condgen.load(folder / "torch", device="cpu"), condgen.load(folder / "onnx")


def expect_same(model, graph, inputs, **search):
    for ours, theirs in zip(graph.generate(inputs, **search), model.generate(inputs, **search), strict=True):
        for a, b in zip(ours.n_best or [ours], theirs.n_best or [theirs], strict=True):
            assert (a.text, a.tokens, a.finished) == (b.text, b.tokens, b.finished)
            assert (a.score, a.log_prob) == pytest.approx((b.score, b.log_prob), abs=2e-3)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """With enough words that the top-k takes its shortcut."""
    words = [(PAIRS[index][0], " ".join(f"w{index}x{place}" for place in range(7))) for index in range(100)]
    config = tiny_config(data={"train": PAIRS[10:400] + words, "dev": PAIRS[:10]}, steps=40, batch_tokens=200)
    folder = tmp_path_factory.mktemp("pair")
    model = condgen.train(config, folder / "torch", progress=False)
    condgen.export(folder / "torch", folder / "onnx", format="onnx", inputs=SOURCES)
    return model, condgen.load(folder / "onnx")


@pytest.mark.parametrize(
    "search",
    [
        {},
        {"beam": 1},
        {"beam": 8, "n_best": 8, "length_penalty": 0},
        {"n_best": 2, "length_penalty": 2.5},
        {"margin": 0},
        {"margin": 1.0},
        {"margin": 0.7, "n_best": 3, "no_repeat_ngram": 2},
        {"min_length": 9, "no_repeat_ngram": 1},
        {"min_length": 9, "no_repeat_ngram": 3, "beam": 1},
        {"max_length": 1, "n_best": 2},
        {"max_length": 3, "n_best": 5},
        {"max_length_ratio": 0.5, "min_length": 6, "margin": 2},
        {"beam": 900, "max_length": 2, "n_best": 3},
    ],
    ids=str,
)
def test_each_setting_gives_what_torch_gives(pair, search):
    expect_same(*pair, SOURCES + [source for source, _ in PAIRS[: 2 if "beam" in search else 30]], **search)


@pytest.mark.parametrize(
    ("encoder", "decoder"),
    [
        ({"cell": "simple"}, {"type": "stacked", "attention": "additive", "coverage": True}),
        ({"cell": "gru", "layers": 2}, {"type": "gru", "attention": "none", "input_feeding": True}),
        ({"cell": "peephole_lstm"}, {"type": "peephole_lstm", "attention": "bilinear", "tie_embeddings": False}),
        ({"bidirectional": False, "bias": False}, {"copy": True}),
        ({"tokenizer": "subwords", "hidden": 8}, {"type": "simple", "copy": True, "tokenizer": "subwords"}),
        ({"type": "transformer", "layers": 1}, {"type": "transformer", "layers": 2}),
        ({}, {"type": "feedforward", "attention": "dot", "window": 3}),
    ],
    ids=str,
)
def test_built_in_modules(encoder, decoder, tmp_path):
    model, graph = exported(tiny_config(encoder=encoder, decoder=decoder), tmp_path, ["eins zwei"])
    expect_same(model, graph, SOURCES, n_best=2)
    expect_same(model, graph, SOURCES, margin=1)


def test_a_language_model(tmp_path):
    texts = [target for _, target in PAIRS[:50]]
    config = tiny_config(data={"train": [{"target": text} for text in texts], "target": "target"}) | {"encoder": "none"}
    expect_same(*exported(config, tmp_path, [None]), [None, None], n_best=3)


def test_a_table_a_text_and_a_picture_together(tmp_path):
    rows = []
    for index, table in enumerate(TABLES * 2):
        Image.new("RGB", (20, 30), (40 * index, 9, 200)).save(path := tmp_path / f"{index}.png")
        rows.append({"table": table, "text": PAIRS[index][0], "picture": str(path), "target": PAIRS[index][1]})
    encoders = {
        "table": {"type": "table", "hidden": 16},
        "text": {"type": "text", "hidden": 8, "tokenizer": "words"},
        "picture": {"type": "image", "backbone": "cnn", "size": 32, "hidden": 16},
    }
    data = {"source": {name: name for name in encoders}, "target": "target", "train": rows[:4], "dev": rows[4:]}
    config = tiny_config(data=data, decoder={"copy": True}) | {"encoder": {"sources": encoders}}
    inputs = [{name: row[name] for name in encoders} for row in rows]
    with mock.patch.multiple("condgen.exporting.slices", _MIN_WEIGHTS=1, _POSITIONS=20):  # as if they were large
        expect_same(*exported(config, tmp_path, inputs[:1]), inputs)


@pytest.mark.parametrize("name", ["t5", "bart", "gpt2", "llama"])
def test_pretrained_models(name, tmp_path):
    config = tiny_models.config(tiny_models.half(name, lora=2))
    model, graph = exported(config, tmp_path, tiny_models.SOURCES, spread=0, overrides={"search.max_length": 4})
    expect_same(model, graph, [*tiny_models.SOURCES, "eins"], beam=3, max_length=6)
    expect_same(model, graph, tiny_models.SOURCES, margin=0.5, max_length=6)


def test_a_frozen_backbone_is_in_the_graph(tmp_path):
    pairs = tiny_models.pictures(tmp_path)
    config = tiny_models.config(tiny_models.half("dinov2"), tiny_config()["decoder"], pairs=pairs)
    inputs = [picture for picture, _ in pairs]
    expect_same(*exported(config, tmp_path, inputs[:1], spread=0), inputs, beam=1, max_length=4)


def test_int8_is_small_and_near_and_the_same_in_any_batch(tmp_path):
    model, graph = exported(tiny_config(width=192), tmp_path, SOURCES, spread=0.05, precision="int8")
    sizes = [(tmp_path / name).stat().st_size for name in ("onnx/model.onnx", "torch/weights.safetensors")]
    assert sizes[0] < 0.3 * sizes[1]
    assert b"MatMulIntegerToFloat" in (tmp_path / "onnx/model.onnx").read_bytes()
    together = graph.generate(SOURCES, beam=1)
    assert [each.log_prob for each in together] == pytest.approx(model.score(SOURCES, together), rel=0.01)
    alone = [graph.generate([source], beam=1)[0].log_prob for source in SOURCES]
    assert alone == pytest.approx([each.log_prob for each in together], abs=1e-4)


class TorchEncoder(condgen.Encoder):
    """Of torch's own layers, as a user would write it."""

    featurizer = condgen.ArrayFeaturizer

    def __init__(self, options, inputs):
        super().__init__(width=8)
        self.rnn = nn.LSTM(inputs.width, 4, batch_first=True, bidirectional=True)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, batch):
        packed = nn.utils.rnn.pack_padded_sequence(batch["values"], batch.mask.sum(1), True, enforce_sorted=False)
        states, _ = nn.utils.rnn.pad_packed_sequence(self.rnn(packed)[0], True, total_length=batch.mask.size(1))
        states = states.reshape(len(states), -1, 8)
        return condgen.Memory(self.layer(states, src_key_padding_mask=~batch.mask), batch.mask)


class ForwardOnly(condgen.Decoder):
    def __init__(self, options, vocabulary):
        super().__init__(memory_width=8)
        self.embedding, self.rnn = nn.Embedding(vocabulary.size, 8), nn.GRU(8, 8, batch_first=True)
        self.output = OutputLayer(vocabulary, 8)

    def forward(self, memory, tokens):
        return self.output(self.rnn(self.embedding(tokens), memory.summary[None])[0])


ARRAYS = [np.random.default_rng(length).normal(size=(length, 3)) for length in (2, 5, 3, 9)]


def test_a_users_modules(tmp_path):
    condgen.register("mine")(TorchEncoder)
    condgen.register("mine")(ForwardOnly)
    condgen.testing.check_export(TorchEncoder, ARRAYS)
    condgen.testing.check_export(ForwardOnly)
    pairs = [(array, target) for array, (_, target) in zip(ARRAYS, PAIRS, strict=False)]
    config = {"data": {"train": pairs[1:], "dev": pairs[:1]}, "encoder": "mine", "decoder": "mine"}
    expect_same(*exported(config, tmp_path, ARRAYS[:2]), ARRAYS, max_length=5)


class Measuring(TorchEncoder):
    """Takes its sizes from `len`, and looks whether anything was patched to make that work."""

    def __init__(self, options, inputs):
        super().__init__(options, inputs)
        self.layer = nn.TransformerEncoder(self.layer, 1)

    def forward(self, batch):
        assert (len, torch.backends.mha.get_fastpath_enabled()) == (LEN, True)
        states = super().forward(batch).states * batch.mask[..., None]
        rows, steps = len(states), states.transpose(0, 1)
        steps = steps + torch.arange(len(steps) + 1)[1:, None, None] + torch.ones(size=(99, 1, 1))[: len(steps)]
        steps = steps.reshape(len(steps), 2 * rows, 4).reshape(len(steps) * steps.size(1), 8).view(-1, rows, 8)
        return condgen.Memory(steps.transpose(0, 1), batch.mask)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_len_is_traced_without_patching_it(tmp_path):
    condgen.register("mine")(Measuring)
    pairs = [(array, target) for array, (_, target) in zip(ARRAYS, PAIRS, strict=False)]
    config = tiny_config(data={"train": pairs[1:], "dev": pairs[:1]}) | {"encoder": "mine"}
    expect_same(*exported(config, tmp_path, ARRAYS[:2]), ARRAYS * 2, max_length=5)


class Looping(TorchEncoder):
    def forward(self, batch):
        rows = [batch["values"][:, place].repeat(1, 3)[:, :8] for place in range(batch.mask.size(1))]
        return condgen.Memory(torch.stack(rows, 1), batch.mask)


class Spectral(TorchEncoder):
    def forward(self, batch):
        return condgen.Memory(torch.fft.fft(batch["values"], 8).real, batch.mask)


class Counting(ForwardOnly):
    def start(self, memory):
        return condgen.State(0, memory.summary[:, None])

    def step(self, tokens, state):
        hidden = state.moving + self.embedding(tokens) * state.fixed
        return condgen.Step(self.output(hidden), condgen.State(state.fixed + 1, hidden))


@pytest.mark.parametrize(
    ("component", "cause"), [(Looping, "Python number"), (Spectral, "aten::fft_fft"), (Counting, "Python number")]
)
def test_what_cannot_be_traced_is_refused_by_name(component, cause, capfd):
    with pytest.raises(condgen.testing.ContractError, match=f"{component.__name__} cannot be exported.*{cause}"):
        condgen.testing.check_export(component, ARRAYS)
    assert capfd.readouterr() == ("", "")


class Doubling(condgen.ArrayFeaturizer):
    def collate(self, batch):
        return super().collate([{"values": 2 * arrays["values"]} for arrays in batch])


class Undeclared(condgen.ArrayFeaturizer):
    def featurize(self, value):
        return {"values": self.options.gain * super().featurize(value)["values"]}


@pytest.mark.parametrize(("featurizer", "cause"), [(Doubling, "more than pad"), (Undeclared, "'gain'.*own Options")])
def test_a_featurizer_that_would_differ_once_exported_is_refused(featurizer, cause):
    class Options(condgen.Options):
        gain: int = 2

    encoder = type("Encoder", (TorchEncoder,), {"featurizer": condgen.register("own")(featurizer), "Options": Options})
    with pytest.raises(condgen.testing.ContractError, match=cause):
        condgen.testing.check_export(encoder, ARRAYS)


def test_the_example_of_graphs():
    registry.load_plugins([Path(__file__).parents[2] / "examples/graph.py"])
    encoder = registry.find("encoder", "graph").load()
    graphs = [{"nodes": ["a", "b"], "edges": [[0, 1]]}, {"nodes": ["a", "b", "c"], "edges": [[0, 1], [2, 1]]}]
    condgen.testing.check_export(encoder, graphs, hidden=8)
