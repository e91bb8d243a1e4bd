import pytest
import torch

import condgen
from condgen.training.checkpoint import read_checkpoint
from condgen.training.optimizers import ScheduledOptimizer, orthogonalize
from condgen_text.encoder import TextEncoder
from toy import tiny_config


@pytest.mark.parametrize("shape", [(16, 16), (16, 64), (64, 16)])
def test_orthogonalizing_keeps_the_singular_vectors_and_evens_out_the_values(shape):
    generator = torch.Generator().manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape, dtype=torch.float64, generator=generator), False)
    values = left.T @ orthogonalize(left * torch.logspace(0, -1.5, 16).double() @ right) @ right.T
    torch.testing.assert_close(values, values.diag().diag())
    assert 0.1 < values.diag().min() < values.diag().max() < 1.9  # Polar Express's bounds after three steps
    assert values.diag().max() / values.diag().min() < 10**1.5 / 3


def test_orthogonalizing_a_wide_matrix_from_its_gram_equals_the_plain_iteration():
    square = torch.randn(16, 16, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    wide = torch.nn.functional.pad(square, (0, 48))
    torch.testing.assert_close(orthogonalize(wide)[:, :16], orthogonalize(square))


def rates(config, long_run_factor=1.0):
    """Each weight's optimizer and learning rate."""
    network = condgen.prepare(config).model.network
    optimizer = ScheduledOptimizer(network, torch.float32)
    optimizer.set_learning_rates(1.0, long_run_factor)
    groups = [(type(part).__name__, group) for part in optimizer.parts for group in part.param_groups]
    found = {parameter: (name, round(group["lr"], 9)) for name, group in groups for parameter in group["params"]}
    return {name: found.get(weight) for name, weight in network.weights().items()}


MATRIX = "main/layers.rightward.0.input.weight"


def test_muon_takes_the_matrices_and_adamw_the_embeddings_and_vectors():
    found = rates(tiny_config(width=32, encoder={"freeze": True}))
    assert found[f"decoder.{MATRIX}"] == ("Muon", 0.01)
    assert found["decoder.main/embedding.weight"] == found["decoder.main/output.bias"] == ("AdamW", 0.015)
    assert found[f"encoder.{MATRIX}"] is None
    assert set(rates(tiny_config(optimizer="adamw")).values()) == {("AdamW", 0.005)}


@pytest.mark.parametrize("own", [0.002, 0.01])
def test_a_given_learning_rate_exempts_only_its_module_from_the_long_run_rule(own):
    found = rates(tiny_config(encoder={"learning_rate": own}), long_run_factor=0.5)
    assert (found[f"encoder.{MATRIX}"], found[f"decoder.{MATRIX}"]) == (("Muon", own), ("Muon", 0.005))
    assert rates(tiny_config(learning_rate=own), long_run_factor=0.5)[f"decoder.{MATRIX}"] == ("Muon", own)


class Declared(TextEncoder):
    def optimizer_groups(self):
        return [condgen.ParameterGroup(self.layers.parameters(), lr_scale=0.1)]


def test_pretrained_weights_go_to_adamw_at_their_own_scale():
    condgen.register("own")(Declared)
    found = rates(tiny_config(encoder={"type": "own"}))
    assert (found[f"encoder.{MATRIX}"], found["encoder.main/embedding.weight"]) == (("AdamW", 0.001), ("AdamW", 0.015))


def test_resuming_is_exact_for_weights_in_another_memory_layout(tmp_path):
    @condgen.register("channels_last")
    class Convolving(TextEncoder):
        def __init__(self, options, inputs):
            super().__init__(options, inputs)
            self.convolution = torch.nn.Conv2d(16, 16, 3, padding=1).to(memory_format=torch.channels_last)

        def forward(self, batch):
            states = super().forward(batch).states.transpose(1, 2)[..., None]
            return condgen.Memory(self.convolution(states)[..., 0].transpose(1, 2), batch.mask)

    def train(out, steps):
        config = tiny_config(encoder={"type": "channels_last"}, optimizer="adamw", decay=0, steps=steps)
        condgen.train(config, tmp_path / out, resume=True, progress=False)
        return read_checkpoint(tmp_path / out / "checkpoint.safetensors")[1]["weights"]

    train("cut", 2)
    torch.testing.assert_close(train("cut", 4), train("whole", 4), atol=0, rtol=0)


def test_a_group_brings_its_own_defaults_unless_a_rate_is_given():
    @condgen.register("own")
    class Own(TextEncoder):
        def optimizer_groups(self):
            return [condgen.ParameterGroup(self.parameters(), learning_rate=1e-4, weight_decay=0)]

    for train, encoder, expected in [({}, {}, 1e-4), ({"learning_rate": 0.5}, {}, 0.5), ({}, {"learning_rate": 2}, 2)]:
        assert rates(tiny_config(encoder={"type": "own", **encoder}, **train))[f"encoder.{MATRIX}"] == (
            "AdamW",
            expected,
        )
    network = condgen.prepare(tiny_config(encoder={"type": "own"}, optimizer="adamw")).model.network
    (adamw,) = ScheduledOptimizer(network, torch.float32).parts
    assert [group["weight_decay"] for group in adamw.param_groups] == [0, 0.15]


def test_any_torch_optimizer_gets_the_mean_clipped_gradient(tmp_path):
    @condgen.register("plain")
    class Plain(condgen.Optimizer):
        learning_rate = 1.0

        def build(self, groups):
            return torch.optim.SGD([group | {"weight_decay": 0} for group in groups])

    plain, fused = (
        condgen.train(tiny_config(steps=3, warmup=0, clip=0.1, optimizer=name), tmp_path / name, progress=False)
        for name in ("plain", "sgd")
    )
    torch.testing.assert_close(plain.network.weights(), fused.network.weights())
    with pytest.raises(condgen.CondgenError, match=r"no optimizer 'plane'\. Did you mean 'plain'"):
        condgen.load_config(tiny_config(optimizer="plane"))


@pytest.mark.parametrize(("batch_tokens", "expected"), [(100, 1e-4), (400, 4e-4), (1000, 4e-4)])
def test_a_modules_own_rate_falls_with_a_small_batch(batch_tokens, expected):
    @condgen.register("own")
    class Own(TextEncoder):
        def optimizer_groups(self):
            return [condgen.ParameterGroup(self.parameters(), learning_rate=4e-4)]

    network = condgen.prepare(tiny_config(encoder={"type": "own"}, optimizer="adamw")).model.network
    (adamw,) = ScheduledOptimizer(network, torch.float32, batch_tokens=batch_tokens).parts
    assert [group["lr"] for group in adamw.param_groups] == [expected, 0.005]
