"""Training on several threads: the same gradients, exact resuming, and a plain step for modules that need one."""

import threading
from functools import partial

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
                change(self, memory)
            return memory

    return threads


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda module, memory: None, None),
        (lambda module, memory: module.batch_norm(memory.states.flatten(0, 1)), "running statistics"),
        (lambda module, memory: setattr(module, "last", memory), "attributes"),
    ],
)
def test_a_module_that_changes_itself_stays_on_one_thread(tmp_path, caplog, change, reason):
    threads = register_encoder(change)
    train(tmp_path, tiny_config(encoder={"type": "own"}, steps=3, workers=2))
    assert (threads == {threading.current_thread()}) == bool(reason)
    assert reason in caplog.text if reason else "not shared" not in caplog.text


DROPOUT = condgen.nn.Dropout(0.5)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda states: (torch.nn.functional.dropout(states), {}), "global random numbers"),
        (lambda states: (checkpoint(DROPOUT, states, use_reentrant=False), {}), "repeat its dropout"),
        (lambda states: (checkpoint(DROPOUT, states, use_reentrant=True), {}), "torch raised"),
        (lambda states: (states, {"spread": states.var(0).mean()}), "auxiliary loss"),
    ],
)
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_pass_that_workers_would_change_is_done_on_one_thread(tmp_path, caplog, change, reason):
    @condgen.register("own")
    class Own(TextEncoder):
        def forward(self, batch):
            memory = super().forward(batch)
            states, losses = change(memory.states) if self.training else (memory.states, {})
            return condgen.Memory(states, memory.mask, losses=losses)

    configs = [tiny_config(encoder={"type": "own"}, steps=3, workers=workers) for workers in (1, 2)]
    assert same_weights(*(train(tmp_path / str(n), config) for n, config in enumerate(configs)))
    assert reason in caplog.text


def test_gradient_checkpointing_repeats_the_dropout(tmp_path):
    @condgen.register("own")
    class Own(TextEncoder):
        def forward(self, batch):
            memory = super().forward(batch)
            return condgen.Memory(drop(memory.states), memory.mask)

    drop, config = DROPOUT, tiny_config(encoder={"type": "own"}, steps=3, workers=1)
    plain = train(tmp_path / "plain", config)
    drop = partial(checkpoint, DROPOUT, use_reentrant=False)
    assert same_weights(train(tmp_path / "checkpointed", config), plain)


def test_workers_can_be_turned_off_on_resuming(tmp_path):
    threads, config = register_encoder(lambda module, memory: None), tiny_config(encoder={"type": "own"})
    train(tmp_path, config, overrides={"train.steps": 2, "train.workers": 2})
    threads.clear()
    train(tmp_path, config, overrides={"train.steps": 4, "train.workers": 1}, resume=True)
    assert threads == {threading.current_thread()}


def test_an_error_in_a_worker_ends_the_run_and_its_threads(tmp_path):
    main, before, torch_threads = threading.current_thread(), threading.active_count(), torch.get_num_threads()
    register_encoder(lambda module, memory: 1 / (threading.current_thread() is main))
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, tiny_config(encoder={"type": "own"}, steps=3, workers=2))
    assert (threading.active_count(), torch.get_num_threads()) == (before, torch_threads)
