"""Training on several threads: the same gradients, exact resuming, and a plain step for modules that need one."""

import threading

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import condgen
from condgen_text.encoder import TextEncoder
from toy import same_weights, tiny_config, two_tasks


class StopAt(condgen.Callback):
    def __init__(self, step):
        self.step = step

    def on_update(self, update):
        if update.step == self.step:
            raise KeyboardInterrupt


def train(folder, config, **arguments):
    return condgen.train(config, folder, progress=False, **arguments)


@pytest.mark.parametrize("optimizer", ["muon", "sgd"])
def test_workers_make_the_steps_that_one_thread_does(tmp_path, optimizer):
    configs = [two_tasks(16, steps=6, dropout=0.0, workers=workers, optimizer=optimizer) for workers in (1, 3)]
    one, three = (train(tmp_path / str(n), config).network.weights() for n, config in enumerate(configs))
    assert not all(map(torch.equal, one.values(), three.values()))  # sums are taken in another order
    for name, weight in one.items():
        torch.testing.assert_close(three[name], weight, atol=2e-4, rtol=0)


def test_a_run_on_workers_resumes_exactly_with_any_number_of_cores(tmp_path, monkeypatch):
    monkeypatch.setattr("condgen.training.trainer.default_workers", lambda *_: 3)
    config = tiny_config(steps=12, dropout=0.3, save_every=5, average=4)
    whole = train(tmp_path / "whole", config)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "cut", config, callbacks=[StopAt(8)])
    monkeypatch.setattr("condgen.training.trainer.default_workers", lambda *_: 1)
    assert same_weights(train(tmp_path / "cut", config, resume=True), whole)


def register_encoder(change):
    """Returns the threads that its training passes run on."""
    threads = set()

    @condgen.register("own")
    class Own(TextEncoder):
        def __init__(self, options, inputs):
            super().__init__(options, inputs)
            self.batch_norm = torch.nn.BatchNorm1d(16, affine=False)

        def forward(self, batch):
            memory = super().forward(batch)
            if self.training:
                threads.add(threading.current_thread())
                change(self, memory.states)
            return memory

    return threads


@pytest.mark.parametrize(
    ("change", "is_shared"),
    [
        (lambda module, states: None, True),
        (lambda module, states: torch.nn.functional.dropout(states), False),
        (lambda module, states: module.batch_norm(states.flatten(0, 1)), False),
        (lambda module, states: setattr(module, "last", states), False),
    ],
    ids=["nothing", "torch's dropout", "running statistics", "an attribute"],
)
def test_a_module_that_touches_shared_state_stays_on_one_thread(tmp_path, change, is_shared):
    threads = register_encoder(change)
    train(tmp_path, tiny_config(encoder={"type": "own"}, steps=3, workers=2))
    assert (threads != {threading.current_thread()}) == is_shared


def test_reentrant_gradient_checkpointing_still_trains(tmp_path):
    @condgen.register("own")
    class Own(TextEncoder):
        def forward(self, batch):
            memory = super().forward(batch)
            return condgen.Memory(checkpoint(torch.tanh, memory.states, use_reentrant=True), memory.mask)

    configs = [tiny_config(encoder={"type": "own"}, steps=3, workers=workers) for workers in (1, 2)]
    assert same_weights(*(train(tmp_path / str(n), config) for n, config in enumerate(configs)))


def test_an_error_in_a_worker_ends_the_run_and_its_threads(tmp_path):
    main, before, torch_threads = threading.current_thread(), threading.active_count(), torch.get_num_threads()
    register_encoder(lambda module, states: 1 / (threading.current_thread() is main))
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, tiny_config(encoder={"type": "own"}, steps=3, workers=2))
    assert (threading.active_count(), torch.get_num_threads()) == (before, torch_threads)
