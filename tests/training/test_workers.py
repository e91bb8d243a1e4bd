"""Training on several threads: the same gradients, exact resuming, and a plain step for modules that need one."""

import threading
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import condgen
from condgen.interfaces.module import is_thread_safe
from condgen.model.task import Task
from condgen.registry import registry
from condgen_rnn.decoder import LstmDecoder
from condgen_text.encoder import TextEncoder
from toy import PAIRS, same_weights, tiny_config, two_tasks


class StopAt(condgen.Callback):
    def __init__(self, step):
        self.step = step

    def on_update(self, update):
        if update.step == self.step:
            raise KeyboardInterrupt


def train(folder, config, **arguments):
    return condgen.train(config, folder, progress=False, **arguments)


@pytest.fixture
def two_cores():
    """torch as on a machine with two cores, whatever OMP_NUM_THREADS says."""
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def threads_of(owner, method, monkeypatch):
    """The threads on which a method is called from here on."""
    threads, original = set(), getattr(owner, method)

    def spy(*arguments):
        threads.add(threading.current_thread())
        return original(*arguments)

    monkeypatch.setattr(owner, method, spy)
    return threads


def test_by_default_two_cores_share_the_steps_and_learn_what_one_does(tmp_path, two_cores, monkeypatch):
    config = tiny_config(steps=3, batch_tokens=400, dropout=0.0, optimizer="sgd", warmup=0)
    torch.set_num_threads(1)
    alone = train(tmp_path / "alone", config)
    torch.set_num_threads(2)
    passes, batches = threads_of(Task, "forward", monkeypatch), threads_of(Task, "collate", monkeypatch)
    shared = train(tmp_path / "shared", config)
    assert passes - {threading.current_thread()}
    assert batches == {threading.current_thread()}  # so a tokenizer's `perturb` need not be safe on threads
    assert torch.get_num_threads() == 2
    torch.testing.assert_close(shared.network.weights(), alone.network.weights())


def test_the_default_recipe_on_two_cores_learns_and_repeats_exactly(tmp_path, two_cores, monkeypatch):
    passes, config = threads_of(Task, "forward", monkeypatch), tiny_config(steps=15, warmup=0, batch_tokens=400)
    first, second = (train(tmp_path / name, config) for name in ("first", "second"))
    assert passes - {threading.current_thread()}
    assert same_weights(first, second)
    before, after = (
        sum(model.score(*zip(*PAIRS[:10], strict=True))) for model in (condgen.prepare(config).model, first)
    )
    assert after > before + 1


def test_workers_give_a_transformer_the_steps_of_one_thread(tmp_path, monkeypatch):
    module, passes = {"type": "transformer", "layers": 1}, threads_of(Task, "forward", monkeypatch)
    config = tiny_config(encoder=module, decoder=module, steps=3, dropout=0.0, optimizer="sgd", warmup=0)
    alone, shared = (train(tmp_path / str(n), config, overrides={"train.workers": n}) for n in (1, 2))
    assert passes - {threading.current_thread()}
    torch.testing.assert_close(shared.network.weights(), alone.network.weights())


def test_every_built_in_module_is_declared_safe():
    modules = [entry.load() for entry in registry.entries() if entry.offer.kind in ("encoder", "decoder")]
    built_in = [module for module in modules if module.__module__.startswith("condgen_")]
    assert len(built_in) > 10
    assert [module for module in built_in if not is_thread_safe(object.__new__(module))] == []


def register_stateful_decoder(declared=False):
    """A subclass of a safe decoder that keeps its input in a dict. Returns the threads that have done so."""
    threads = set()

    @condgen.register("stateful")
    class Stateful(LstmDecoder):
        kept = {}
        if declared:
            thread_safe = True

        def keep(self, memory):
            threads.add(threading.current_thread())
            self.kept["memory"] = memory

        def loss(self, memory, targets, smoothing):
            self.keep(memory)
            return super().loss(memory, targets, smoothing)

        def start(self, memory):
            self.keep(memory)
            return super().start(memory)

    return threads


@pytest.mark.parametrize("workers", [None, 2])
def test_a_module_that_is_not_declared_safe_trains_on_one_thread(tmp_path, two_cores, caplog, workers):
    threads = register_stateful_decoder()
    train(tmp_path, tiny_config(decoder={"type": "stateful"}, steps=3, batch_tokens=400, workers=workers))
    assert threads == {threading.current_thread()}
    assert ("Stateful does not declare 'thread_safe" in caplog.text) == bool(workers)


def test_a_run_that_was_shared_resumes_on_one_thread_without_the_declaration(tmp_path):
    config = tiny_config(decoder={"type": "stateful"}, workers=2)
    threads = register_stateful_decoder(declared=True)
    train(tmp_path, config, overrides={"train.steps": 2})
    assert threads != {threading.current_thread()}
    threads = register_stateful_decoder()
    train(tmp_path, config, overrides={"train.steps": 4}, resume=True)
    assert threads == {threading.current_thread()}


def test_a_search_takes_threads_only_if_all_its_models_are_declared_safe(two_cores, monkeypatch):
    register_stateful_decoder()
    safe, stateful = (condgen.prepare(tiny_config(decoder={"type": name})).model for name in ("lstm", "stateful"))
    threads = threads_of(Task, "start", monkeypatch)

    def takes_threads(model, **search):
        threads.clear()
        model.generate([source for source, _ in PAIRS[:8]], batch_size=2, max_length=2, **search)
        return threads != {threading.current_thread()}

    assert takes_threads(safe)
    assert not takes_threads(stateful)
    assert not takes_threads(safe, ensemble=[stateful])


def test_a_plugins_optimizer_steps_on_the_calling_thread(tmp_path, monkeypatch):
    @condgen.register("plain")
    class Plain(condgen.Optimizer):
        def build(self, groups):
            return torch.optim.SGD(groups)

    threads = threads_of(torch.optim.SGD, "step", monkeypatch)
    train(tmp_path, tiny_config(steps=3, workers=2, optimizer="plain"))
    assert threads == {threading.current_thread()}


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
        thread_safe = True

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
        thread_safe = True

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
