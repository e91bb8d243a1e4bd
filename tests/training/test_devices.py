import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import condgen
from condgen.folder import ModelFolder
from condgen.training import distributed
from condgen.training.optimizers import ScheduledOptimizer
from condgen.training.strategies import Strategy
from condgen.training.trainer import Trainer
from equations import assert_same_values_and_gradients
from toy import PAIRS, batch_of, tiny_config, untrained

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
DECODERS = [{}, {"copy": True, "coverage": True}, {"type": "peephole_lstm", "input_feeding": True}]


def trainer_on(device, decoder):
    bench = condgen.prepare(tiny_config(decoder=decoder, device=device, precision="auto"))
    group = distributed.Distributed(bench.model.task().device)
    return Trainer(bench.model, bench._corpora, ModelFolder("unused"), group)


@pytest.mark.parametrize("decoder", DECODERS)
def test_a_step_has_no_operation_that_would_wait_for_a_gpu(decoder, monkeypatch):
    class Waits(TorchDispatchMode):
        seen = set()

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            by_mask = function.__name__.startswith("index.") and any(
                i is not None and i.dtype == torch.bool for i in args[1]
            )
            self.seen.add("nonzero" if by_mask else function.__name__.partition(".")[0])
            return function(*args, **(kwargs or {}))

    trainer = trainer_on("cpu", decoder)
    stream = trainer.streams["main"]
    batch = stream.batch(stream.draw())  # made on the host
    monkeypatch.setattr(stream, "batch", lambda _: batch)
    with Waits():
        trainer.train_step(Strategy(trainer.losses))
    assert "_fused_adamw_" in Waits.seen
    assert not Waits.seen & {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "bincount"}


@pytest.mark.parametrize("decoder", [{"input_feeding": True, "layers": 2}, {"coverage": True}, {"type": "simple"}])
def test_unrolled_products_give_the_plain_gradients(decoder, monkeypatch):
    task = untrained(tiny_config(decoder=decoder)).task()
    batch = batch_of(task, PAIRS[:5])
    fast = task(batch).total
    monkeypatch.setattr(condgen.nn.Linear, "forward", torch.nn.Linear.forward)
    assert_same_values_and_gradients(fast, task(batch).total, task.parameters())


@needs_gpu
@pytest.mark.parametrize("decoder", DECODERS)
def test_a_step_on_a_gpu_waits_for_it_only_to_read_the_loss(decoder):
    trainer = trainer_on("cuda", decoder)
    trainer.train_step(Strategy(trainer.losses))
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchronizing") as waits:
            trainer.train_step(Strategy(trainer.losses))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(waits) == 1


@needs_gpu
@pytest.mark.parametrize(
    "search",
    [{}, {"require": ["two"], "ban": ["one"]}, {"method": "sample", "seed": 0}, {"diversity": 1}, {"method": "exact"}],
)
def test_search_on_a_gpu_finds_what_the_cpu_does(trained, model, search):
    found, expected = (
        loaded.generate(["eins drei", "vier"], **search) for loaded in (condgen.load(trained, device="cuda"), model)
    )
    assert [output.text for output in found] == [output.text for output in expected]


@pytest.mark.parametrize(
    ("device", "gpus", "processes", "expected"),
    [
        ("auto", 2, 2, ("cuda:1", "nccl")),
        ("auto", 1, 2, ("cuda:0", "gloo")),
        ("cuda:1", 2, 2, ("cuda:1", "gloo")),
        ("cpu", 2, 2, ("cpu", "gloo")),
        ("auto", 0, 2, ("cpu", "gloo")),  # as on a Mac, where a lone process would take MPS
    ],
)
def test_nccl_is_chosen_only_with_a_gpu_for_each_process(device, gpus, processes, expected, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(processes))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    assert distributed._placement(device) == expected


def test_training_on_the_cpu_leaves_a_gpu_alone(tmp_path, monkeypatch):
    def touched(*_, **__):
        pytest.fail("this would initialize or reseed CUDA")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "current_stream", touched)
    for name in ("_lazy_init", "current_device", "manual_seed_all", "is_current_stream_capturing"):
        monkeypatch.setattr(torch.cuda, name, touched)
    model = condgen.train(tiny_config(steps=2), tmp_path, progress=False)
    assert condgen.load(tmp_path, device="cpu").generate(["eins"]) == model.generate(["eins"])


@pytest.mark.parametrize("skip", [0.0, 1.0])
def test_on_mps_the_optimizer_scales_and_skips_by_itself(skip):
    class OnMps(torch.Tensor):
        is_mps = True

    def after_a_step(divisor):
        network = condgen.prepare(tiny_config(optimizer="sgd")).model.network
        network.tasks["main"](batch_of(network.tasks["main"], PAIRS[:5])).total.backward()
        optimizer = ScheduledOptimizer(network, torch.float32)
        if divisor.is_mps:  # as its kernels do
            optimizer.parts[0].register_step_pre_hook(lambda sgd, *_: vars(sgd).update(grad_scale=None, found_inf=None))
        optimizer.step(divisor, torch.tensor(skip), lambda jobs: [job() for job in jobs])
        return network.weights()

    torch.testing.assert_close(after_a_step(torch.tensor(7.0).as_subclass(OnMps)), after_a_step(torch.tensor(7.0)))
