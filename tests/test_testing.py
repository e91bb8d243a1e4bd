import numpy as np
import pytest
import torch
from torch import nn

import condgen
from condgen.registry import registry
from condgen.testing import ContractError, check
from toy import tiny_config

TEXTS = ["a b", "c d e f g h a", "b"]


@pytest.mark.parametrize(
    ("name", "samples", "options"),
    [
        ("text", TEXTS, {}),
        ("text", TEXTS, {"cell": "peephole_lstm", "layers": 2}),
        ("table", [{"a": 1}, {"a": "x y z", "b": [{"c": 2}, {"c": 3}]}], {}),
        ("image", [np.full((9, 9, 3), n, np.uint8) for n in (0, 200)], {"backbone": "cnn"}),
    ],
)
def test_built_in_encoders_keep_the_contract(name, samples, options):
    assert check(registry.find("encoder", name).load(), samples, hidden=16, **options) is None


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("simple", "stacked", "peephole_lstm", "gru", "trigram", "loglinear", "feedforward")),
        ("lstm", {"copy": True, "coverage": True, "input_feeding": True}),
    ],
)
def test_built_in_decoders_keep_the_contract(name, options):
    assert check(registry.find("decoder", name).load(), **options) is None


def broken_encoder(states=lambda self, x: x, mask=lambda mask: mask, featurizer=condgen.TextFeaturizer):
    class Broken(condgen.Encoder):
        def __init__(self, options, inputs):
            super().__init__(width=4)
            self.embedding, self.loose = nn.Embedding(400, 4), torch.randn(4)

        def forward(self, batch):
            return condgen.Memory(states(self, self.embedding(batch["tokens"])), mask(batch.mask))

    Broken.featurizer = featurizer
    return Broken


class Forgetful(condgen.TextFeaturizer):
    def load(self, files):
        pass


@pytest.mark.parametrize(
    ("encoder", "advice"),
    [
        (broken_encoder(lambda self, x: x[..., :3]), "declared width"),
        (broken_encoder(lambda self, x: x.transpose(0, 1)), "must be .B, S, width"),
        (broken_encoder(lambda self, x: x.mean(1)), "must be .B, S, width"),
        (broken_encoder(mask=torch.ones_like), "Padding changes"),
        (broken_encoder(mask=lambda mask: mask.long()), "must be booleans"),
        (broken_encoder(mask=lambda mask: mask & False), "true at real ones"),
        (broken_encoder(lambda self, x: x + x.mean(1, keepdim=True)), "Padding changes"),
        (broken_encoder(lambda self, x: x - x.mean(0)), "Batch mates"),
        (broken_encoder(lambda self, x: nn.functional.dropout(x)), "only if self.training"),
        (broken_encoder(lambda self, x: x.detach()), "'embedding.weight' gets no gradient"),
        (broken_encoder(lambda self, x: (x * 0).sqrt()), "not finite"),
        (broken_encoder(lambda self, x: x + self.loose), "parameter or a buffer"),
        (broken_encoder(featurizer=Forgetful), "Save and load all"),
    ],
)
def test_broken_encoder_is_told_what_to_fix(encoder, advice):
    with pytest.raises(ContractError, match=advice):
        check(encoder, TEXTS)


def broken_decoder(hidden=lambda self, x, memory: x, finish=lambda self, x: self.output(x), **methods):
    class Broken(condgen.Decoder):
        def __init__(self, options, vocabulary):
            super().__init__(memory_width=4)
            self.embedding, self.loose = nn.Embedding(vocabulary.size, 4), torch.randn(4)
            self.output = condgen.nn.OutputLayer(vocabulary, 4, self.embedding)

        def forward(self, memory, tokens):
            return finish(self, hidden(self, self.embedding(tokens).cumsum(1), memory))

    return type("Broken", (Broken,), methods)


def forgets_the_prefix(self, tokens, state):
    return condgen.Step(self.output(self.embedding(tokens)), state)


def averages(self, memory, targets, smoothing):
    loss = condgen.Decoder.loss(self, memory, targets, smoothing)
    return condgen.Loss(loss.total / loss.tokens, loss.nll, loss.tokens)


@pytest.mark.parametrize(
    ("decoder", "advice"),
    [
        (broken_decoder(finish=lambda self, x: x), "gave the shape"),
        (broken_decoder(finish=lambda self, x: self.output(x) + 1), "log_softmax"),
        (broken_decoder(finish=lambda self, x: self.output(x).clamp(min=-30)), "vocabulary.banned"),
        (broken_decoder(lambda self, x, memory: x + x.mean(1, keepdim=True)), "peeks"),
        (broken_decoder(lambda self, x, memory: x + memory.states.mean(1, keepdim=True)), "memory.mask"),
        (broken_decoder(lambda self, x, memory: x - x.mean(0)), "Batch mates"),
        (broken_decoder(lambda self, x, memory: x + self.loose), "parameter or a buffer"),
        (broken_decoder(finish=lambda self, x: self.output(x).detach()), "gets no gradient"),
        (broken_decoder(step=forgets_the_prefix), "'step' disagrees with 'forward' at token 2"),
        (broken_decoder(loss=averages), "not means"),
    ],
)
def test_broken_decoder_is_told_what_to_fix(decoder, advice):
    with pytest.raises(ContractError, match=advice):
        check(decoder)


def test_the_unbroken_ones_pass():
    assert check(broken_encoder(), TEXTS) is check(broken_decoder()) is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (type("Options", (), {}), "must derive from"),
        (type("Options", (condgen.Options,), {"__annotations__": {"freeze": bool}}), "'freeze', a key that"),
    ],
)
def test_options_that_no_configuration_could_set_are_refused(options, message):
    encoder = type("Odd", (broken_encoder(),), {"Options": options})
    condgen.register("odd")(encoder)
    for attempt in (lambda: check(encoder, TEXTS), lambda: condgen.load_config(tiny_config() | {"encoder": "odd"})):
        with pytest.raises(condgen.CondgenError, match=message):
            attempt()


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_check_gives_the_same_verdicts_where_gradients_are_off(mode):
    with mode():
        check(registry.find("encoder", "text").load(), TEXTS, hidden=16)
        check(registry.find("decoder", "lstm").load(), hidden=16)
        with pytest.raises(ContractError, match="not finite"):
            check(broken_encoder(lambda self, x: (x * 0).sqrt()), TEXTS)
        assert not torch.is_grad_enabled()


@pytest.mark.parametrize("name", ["subwords", "words", "chars", "muon", "adamw", "sgd"])
def test_built_in_tokenizers_and_optimizers_keep_the_contract(name):
    check(registry.find("optimizer" if name in ("muon", "adamw", "sgd") else "tokenizer", name).load())


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"stop": 0}, "different ids"),
        ({"tokenize": lambda self, text: [1]}, "neither 'stop' nor 'pad'"),
        ({"decode": lambda self, ids: "a"}, "has other ids"),
        ({"locate": lambda self, text: []}, "'locate' must"),
        ({"load": lambda self, files: None}, "Save and load"),
    ],
)
def test_faulty_tokenizer_is_told_why(fault, message):
    with pytest.raises(ContractError, match=message):
        check(type("Faulty", (registry.find("tokenizer", "chars").load(),), fault))


class Counting(torch.optim.SGD):
    steps = 0

    def step(self):
        self.steps += 1
        for group in self.param_groups:
            group["params"][0].data *= 1 - group["lr"] / self.steps


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda groups: torch.optim.SGD(groups[1:]), "exactly one group"),
        (lambda groups: torch.optim.SGD([{"params": group["params"]} for group in groups]), "keep its keys"),
        (lambda groups: torch.optim.SGD(groups, maximize=True), "do not lower"),
        (Counting, "resumed optimizer"),
    ],
)
def test_faulty_optimizer_is_told_why(build, message):
    with pytest.raises(ContractError, match=message):
        check(type("Faulty", (condgen.Optimizer,), {"build": staticmethod(build)}))
