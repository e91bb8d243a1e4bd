import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import condgen
from condgen.training.distributed import Team
from condgen.training.stream import BatchStream
from condgen.training.update import Updater
from equations import assert_same_values_and_gradients
from toy import PAIRS, batch_of, tiny_config, untrained

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
DECODERS = [{}, {"copy": True, "coverage": True}, {"type": "peephole_lstm", "input_feeding": True}]


def first_update(device, decoder):
    bench = condgen.prepare(tiny_config(decoder=decoder, device=device, precision="auto"))
    task = bench.model.task()
    stream = BatchStream("main", task.codec, bench._corpora["main"], 100, 0)
    return Updater(bench.model.network, Team(task.device)), stream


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

    updater, stream = first_update("cpu", decoder)
    batch = stream.batch(stream.draw())  # made on the host
    monkeypatch.setattr(stream, "batch", lambda _: batch)
    with Waits():
        updater.queue("main", stream, 0.01)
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
def test_a_step_on_a_gpu_never_waits_for_it(decoder):
    updater, stream = first_update("cuda", decoder)
    assert updater.update("main", stream, 0.01).applied
    torch.cuda.set_sync_debug_mode("error")
    try:
        updater.queue("main", stream, 0.01)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_gpu
@pytest.mark.parametrize(
    "search",
    [{}, {"require": ["two"], "ban": ["one"]}, {"method": "sample", "seed": 0}, {"diversity": 1}, {"method": "exact"}],
)
def test_search_on_a_gpu_finds_what_the_cpu_does(trained, model, search):
    found, expected = (
        each.generate(["eins drei", "vier"], **search) for each in (condgen.load(trained, device="cuda"), model)
    )
    assert [each.text for each in found] == [each.text for each in expected]
