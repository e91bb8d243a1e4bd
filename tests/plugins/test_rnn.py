from itertools import product

import pytest
import torch

import condgen
from condgen.interfaces.tokens import STOP
from condgen.nn import output
from equations import assert_same_values_and_gradients, run_cell
from toy import PAIRS, batch_of, tiny_config, untrained

DECODERS = ["simple", "stacked", "lstm", "peephole_lstm", "gru"]
ATTENTIONS = ["multihead", "dot", "bilinear", "additive", "none"]
LETTERS = {"train": [("a b c", "x y"), ("c", "y"), ("b a", "x x y")], "dev": [("a", "x")]}
SOURCES = ["a b c a b", "c", "b a"]


@pytest.fixture(scope="module", params=product(DECODERS, ATTENTIONS, [False, True]), ids=str)
def random_model(request):
    name, attention, feeding = request.param
    decoder = {"type": name, "attention": attention, "input_feeding": feeding}
    return untrained(tiny_config(data=LETTERS, width=8, decoder=decoder), spread=0.6)


def test_stepping_equals_whole_sequence_scoring(random_model):
    task = random_model.task()
    batch = batch_of(task, zip(SOURCES, ["x", "y x y y", "x y"], strict=True))
    steps = [task.start(batch)]
    for tokens in batch.targets.inputs[:, 1:].split(1, dim=1):
        steps.append(task.step(tokens, steps[-1].state))
    whole, real = task.decoder(task.memory(batch), batch.targets.inputs), batch.targets.mask
    torch.testing.assert_close(torch.cat([step.log_probs for step in steps], dim=1)[real], whole[real])
    torch.testing.assert_close(whole.exp().sum(-1), torch.ones_like(whole[..., 0]))
    assert whole[..., [0, task.codec.start]].isneginf().all()


@pytest.mark.parametrize("penalty", [0, 1])
def test_wide_beam_finds_the_brute_force_optimum(random_model, penalty):
    sequences = [tokens for length in range(4) for tokens in product([2, 3, 4], repeat=length)]
    candidates = [condgen.Generation("", tokens=t, log_prob=0, score=0, finished=True) for t in sequences]
    found = random_model.generate(SOURCES, beam=200, n_best=3, max_length=3, length_penalty=penalty)
    for source, generation in zip(SOURCES, found, strict=True):
        log_probs = random_model.score([source] * len(sequences), candidates)
        ranked = sorted((p / (len(t) + 1) ** penalty, t) for p, t in zip(log_probs, sequences, strict=True))[:-4:-1]
        assert [output.tokens for output in generation.n_best] == [tokens for _, tokens in ranked]
        assert [output.score for output in generation.n_best] == pytest.approx([score for score, _ in ranked])


def test_padding_and_batch_mates_change_nothing(random_model):
    targets = ["x", "y x y y", "x y"]
    alone = [random_model.score([s], [t])[0] for s, t in zip(SOURCES, targets, strict=True)]
    assert random_model.score(SOURCES, targets) == pytest.approx(alone, abs=1e-10)
    together, apart = (random_model.generate(SOURCES, beam=3, batch_size=size) for size in (64, 1))
    assert [output.tokens for output in together] == [output.tokens for output in apart]
    assert random_model.score(SOURCES, together) == pytest.approx([output.log_prob for output in apart])


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("tied", [False, True])
def test_fused_loss_equals_the_plain_one(smoothing, tied, monkeypatch):
    monkeypatch.setitem(output._LOGITS_AT_ONCE, "cpu", 1)  # several chunks
    monkeypatch.setattr(output, "_MIN_CHUNK", 32)
    task = untrained(tiny_config(decoder={"tie_embeddings": tied})).task()
    batch = batch_of(task, PAIRS[:40])
    fused, plain = (
        task(batch, smoothing),
        condgen.Decoder.loss(task.decoder, task.memory(batch), batch.targets, smoothing),
    )
    assert (fused.tokens, fused.nll.item()) == (plain.tokens, pytest.approx(plain.nll.item()))
    assert_same_values_and_gradients(fused.total, plain.total, task.parameters())


@pytest.mark.parametrize(("name", "depth"), [*product(DECODERS, [2]), ("simple", 1), ("peephole_lstm", 1)])
def test_textbook_model_equals_its_equations_in_values_and_gradients(name, depth):
    config = tiny_config(width=6, decoder={"type": name, "layers": depth}) | {"preset": "textbook"}
    task = untrained(config).task()
    encoder, decoder, batch = task.encoders[0], task.decoder, batch_of(task, PAIRS[:4])
    assert not [key for key, _ in task.named_parameters() if "layers" in key and "bias" in key]

    def log_probability(source, target):
        inputs, states = [5 * encoder.embedding.weight[token] for token in source], []
        for cell in encoder.layers.rightward:
            inputs, last = run_cell(name, cell, inputs)
            states.append(last)
        inputs = [5 * decoder.embedding.weight[token] for token in [task.codec.start, *target]]
        for cell, state in zip(decoder.layers.rightward, states, strict=True):
            inputs, _ = run_cell(name, cell, inputs, state)
        total = 0
        for h, token in zip(inputs, [*target, STOP], strict=True):
            hidden = torch.tanh(decoder.combine.weight @ h + decoder.combine.bias)
            scores = (decoder.output.embedding.weight @ hidden + decoder.output.bias).exp()
            total += (scores[token] / scores[1:-1].sum()).log()  # no mass on padding or START
        return total

    def expected():
        featurizer, tokenizer = task.codec.sources[""].featurizer, task.codec.tokenizer
        return torch.stack(
            [log_probability(featurizer.featurize(s)["tokens"], tokenizer.encode(t)) for s, t in PAIRS[:4]]
        )

    assert_same_values_and_gradients(task.score(batch).sum(1), expected(), task.parameters())
    assert_same_values_and_gradients(task(batch).total, -expected().sum(), task.parameters())


def test_textbook_preset_changes_only_defaults():
    config = condgen.load_config(tiny_config(decoder={"attention": "dot"}) | {"preset": "textbook"})
    assert (config.train.label_smoothing, config.search.length_penalty) == (0, 0)
    assert config.decoders["main"].attention == "dot"


@pytest.mark.parametrize(("cell", "name"), [("gru", "lstm"), ("lstm", "simple"), ("stacked", "peephole_lstm")])
def test_any_encoder_shape_pairs_with_any_decoder(cell, name):
    encoder, decoder = {"cell": cell, "hidden": 7, "embedding": 5}, {"type": name, "layers": 3, "embedding": 6}
    model = untrained(tiny_config(encoder=encoder, decoder=decoder))
    (found,) = model.generate(["eins zwei"])
    assert model.score(["eins zwei"], [found]) == pytest.approx([found.log_prob])
