import json
import os
import signal
import subprocess
import sys

import pytest
import safetensors.torch
import torch

import condgen
from condgen.config.schema import TrainOptions
from condgen.errors import Interrupted
from condgen.model.device import has_bf16
from condgen.model.task import Task
from condgen.training.schedule import Schedule
from condgen_text.encoder import TextEncoder
from toy import PAIRS, same_weights, tiny_config


class Recorder(condgen.Callback):
    def __init__(self, step=None, action=None):
        self.updates, self.validations, self.step, self.action = [], [], step, action

    def on_update(self, update):
        self.updates.append(update)
        if update.step == self.step:
            self.action()

    def on_validation(self, validation):
        self.validations.append(validation)


def train(config, out, *callbacks, **arguments):
    return condgen.train(config, out, callbacks=callbacks, progress=False, **arguments)


def recorded(config, out, **arguments):
    recorder = Recorder()
    train(config, out, recorder, **arguments)
    return recorder


def log(folder):
    return [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]


def crash():
    raise ZeroDivisionError


@pytest.mark.parametrize("budget", [{"steps": 25, "average": 4}, {"epochs": 3, "optimizer": "adamw"}])
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, None])
def test_resumed_run_has_the_weights_of_an_unbroken_one(tmp_path, budget, stop):
    subwords = {"tokenizer": {"dropout": 0.2}}
    config = tiny_config(encoder=subwords, dropout=0.2, batch_tokens=80, validate_every=10, save_every=4, **budget)
    whole = train(config, tmp_path / "whole")
    with pytest.raises(Interrupted if stop else ZeroDivisionError, match="--resume" if stop else None):
        train(config, tmp_path / "cut", Recorder(13, lambda: signal.raise_signal(stop) if stop else crash()))
    assert same_weights(train(config, tmp_path / "cut", resume=True), whole)
    steps = [
        [line["step"] for line in log(tmp_path / name) if line["event"] == "validation"] for name in ("whole", "cut")
    ]
    assert steps[0] == steps[1]


def test_accumulation_gives_the_update_of_one_large_batch(tmp_path):
    common = {"steps": 3, "optimizer": "sgd", "warmup": 0, "dropout": 0.0}
    large = train(tiny_config(batch_tokens=150, **common), tmp_path / "a")
    parts = train(tiny_config(batch_tokens=50, accumulate=3, **common), tmp_path / "b")
    torch.testing.assert_close(parts.network.weights(), large.network.weights())


def test_clipping_bounds_the_step(tmp_path):
    def after(rate):
        config = tiny_config(steps=1, optimizer="sgd", warmup=0, clip=0.01, learning_rate=rate)
        return torch.cat([w.flatten() for w in train(config, tmp_path / str(rate)).network.weights().values()])

    assert (after(2.0) - after(1.0)).norm().item() == pytest.approx(0.01, rel=1e-2)


def test_rate_warms_up_holds_and_falls_and_a_short_run_still_saves(tmp_path):
    run = recorded(tiny_config(steps=10, warmup=2, decay=0.5, learning_rate=0.01), tmp_path)
    assert [100 * u.learning_rate for u in run.updates] == pytest.approx([0.5, 1, 1, 1, 1, 1, 0.8, 0.6, 0.4, 0.2])
    assert [(v.step, v.best) for v in run.validations] == [(10, True)]
    assert [line["event"] for line in log(tmp_path)] == ["train", "validation"]
    assert condgen.load(tmp_path).generate(["eins"])[0].log_prob < 0


@pytest.mark.parametrize("tick", [0.5, 2.0])
def test_timed_run_anneals_and_ends_on_time_at_any_speed(tmp_path, monkeypatch, tick):
    class Clock(Recorder):
        def monotonic(self):
            return tick * len(self.updates)

    clock = Clock()
    monkeypatch.setattr("condgen.training.schedule.time", clock)
    train(tiny_config(minutes=1, warmup=0), tmp_path, clock)
    assert 57 <= clock.monotonic() <= 60 + 2 * tick
    assert clock.updates[-1].learning_rate < 0.1 * clock.updates[0].learning_rate


def test_best_model_is_kept_and_patience_ends_the_run(tmp_path):
    values = iter([0, 5, 3, 4, 6, 1])  # the first is for the trial before training

    @condgen.register("scripted")
    class Scripted(condgen.Metric):
        higher_is_better = False

        def statistics(self, samples):
            return [(next(values), 100)] * len(samples)

    run = recorded(tiny_config(steps=99, validate_every=2, patience=2) | {"metrics": "scripted"}, tmp_path)
    assert [v.best for v in run.validations] == [True, True, False, False]
    kept = condgen.load(tmp_path).evaluate(*zip(*PAIRS[:10], strict=True), metrics=["perplexity"])
    assert kept.scores["perplexity"] == pytest.approx(run.validations[1].scores["main"]["perplexity"], rel=1e-4)


def test_average_is_the_mean_of_the_last_weights(tmp_path):
    def weights(name, **train_options):
        return train(tiny_config(decay=0, **train_options), tmp_path / name).network.weights()

    one, two, mean = weights("a", steps=1), weights("b", steps=2), weights("c", steps=2, average=2)
    torch.testing.assert_close(mean, {name: (one[name] + two[name]) / 2 for name in one})


def poison(monkeypatch, steps):
    forward, calls = Task.forward, iter(range(1, 999))

    def poisoned(self, *arguments):
        loss = forward(self, *arguments)
        factor = torch.nan if next(calls) in steps else 1
        return condgen.Loss(loss.total * factor, loss.nll * factor, loss.tokens)

    monkeypatch.setattr(Task, "forward", poisoned)


def test_nan_loss_makes_no_update(tmp_path, monkeypatch):
    clean = train(tiny_config(steps=2, decay=0), tmp_path / "clean")
    poison(monkeypatch, [3])
    assert same_weights(train(tiny_config(steps=3, decay=0), tmp_path / "poisoned"), clean)


def test_repeated_nan_stops_with_advice(tmp_path, monkeypatch):
    poison(monkeypatch, range(3, 99))
    with pytest.raises(condgen.CondgenError, match=r"lower train\.learning_rate"):
        train(tiny_config(steps=50, validate_every=2), tmp_path)
    assert all(weight.isfinite().all() for weight in condgen.load(tmp_path).network.weights().values())


def test_used_folder_needs_a_choice_and_overwrite_removes_only_its_own(tmp_path):
    train(tiny_config(steps=1), tmp_path, resume=True)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(condgen.CondgenError, match=r"--resume.*--overwrite"):
        train(tiny_config(steps=1), tmp_path)
    train(tiny_config(steps=1, decoder={"tokenizer": "subwords"}), tmp_path, overwrite=True)
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert not (tmp_path / "decoder.main.tokens.json").exists()


def test_overwrite_with_bad_data_loses_nothing(tmp_path):
    model = train(tiny_config(steps=1), tmp_path)
    with pytest.raises(condgen.CondgenError, match="does not exist"):
        train(tiny_config(data={"path": "missing.csv"}), tmp_path, overwrite=True)
    assert same_weights(condgen.load(tmp_path, device="cpu"), model)


def test_resume_takes_a_larger_budget_but_no_other_model_or_data(tmp_path):
    train(tiny_config(steps=2), tmp_path)
    assert [u.step for u in recorded(tiny_config(steps=4), tmp_path, resume=True).updates] == [3, 4]
    with pytest.raises(condgen.CondgenError, match="hidden was 16 and is now 8"):
        train(tiny_config(steps=6, width=8), tmp_path, resume=True)
    with pytest.raises(condgen.CondgenError, match="data has changed"):
        train(tiny_config(steps=6, data={"train": PAIRS[10:90], "dev": PAIRS[:10]}), tmp_path, resume=True)


def test_second_run_on_a_folder_is_refused(tmp_path):
    second = Recorder(1, lambda: train(tiny_config(steps=1), tmp_path, resume=True))
    with pytest.raises(condgen.CondgenError, match="Another run is training"):
        train(tiny_config(steps=2), tmp_path, second)


def test_full_disk_during_a_save_leaves_the_last_good_files(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    config = tiny_config(steps=6, validate_every=2)
    with pytest.raises(condgen.CondgenError, match="No space left"):
        train(config, tmp_path / "cut", Recorder(3, lambda: monkeypatch.setattr(os, "fsync", full)))
    monkeypatch.undo()
    condgen.load(tmp_path / "cut")
    assert same_weights(train(config, tmp_path / "cut", resume=True), train(config, tmp_path / "whole"))


def test_training_leaves_global_state_alone(tmp_path):
    def state():
        return torch.get_rng_state().tolist(), torch.get_num_threads(), signal.getsignal(signal.SIGINT)

    before = state()
    train(tiny_config(steps=1), tmp_path)
    assert state() == before


@pytest.mark.parametrize("name", ["lstm", "gru", "peephole_lstm"])
def test_bf16_training_follows_fp32(tmp_path, name):
    def losses(precision):
        config = tiny_config(steps=8, warmup=0, precision=precision, encoder={"cell": name}, decoder={"type": name})
        return [update.loss for update in recorded(config, tmp_path / precision).updates]

    # Where the processor lacks bf16, torch's own kernels emulate it.
    with torch.backends.mkldnn.flags(enabled=has_bf16(torch.device("cpu")), allow_tf32=None):
        reduced = losses("bf16")
    exact = losses("fp32")
    assert reduced != exact
    assert reduced == pytest.approx(exact, rel=0.03)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_model_trained_on_a_gpu_scores_alike_on_the_cpu(tmp_path):
    model = train(tiny_config(steps=20, device="cuda", precision="auto"), tmp_path)
    outputs = model.generate(["eins zwei"])
    on_cpu = condgen.load(tmp_path, device="cpu").score(["eins zwei"], outputs)
    assert on_cpu == pytest.approx([outputs[0].log_prob], abs=1e-2)


@pytest.mark.parametrize(
    "change", [{"losses": {"coverag": 1}}, {"metrics": [{"type": "stated_values", "fields": ["nme"]}]}]
)
def test_a_mistake_is_found_before_a_model_is_replaced(change, here):
    config = tiny_config(steps=1)
    before = condgen.train(config, "model", progress=False)
    for attempt in (condgen.check, lambda changed: condgen.train(changed, "model", overwrite=True)):
        with pytest.raises(condgen.CondgenError, match=r"coverag|nme"):
            attempt(config | change)
    assert same_weights(condgen.load("model"), before)


def test_a_kill_during_a_save_leaves_the_last_good_files(here):
    model = condgen.train(tiny_config(steps=1), "model", progress=False)
    program = (
        "import os, pathlib; from condgen.atomic import write_atomically; os.fsync = lambda _: os.kill(os.getpid(), 9);"
        "write_atomically(pathlib.Path('model/checkpoint.safetensors'), b'half')"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == -9
    assert same_weights(condgen.load("model"), model)
    resumed = condgen.train(tiny_config(steps=2), "model", resume=True, progress=False)
    assert 2 in {json.loads(line)["step"] for line in (resumed.folder / "log.jsonl").read_text().splitlines()}


def test_a_long_run_lowers_the_default_learning_rate():
    schedule = Schedule(TrainOptions(), 1)
    assert [schedule.long_run_factor(steps // 2, 0.5) for steps in (200, 800, 3200)] == [1, 1, 0.5]


@pytest.mark.parametrize(("fixed", "expected"), [(None, {1: 0.0, 2: 0.15, 4: 0.3, 8: 0.4}), (0.2, {1: 0.2, 8: 0.2})])
def test_dropout_grows_with_the_epochs_unless_it_is_fixed(fixed, expected, monkeypatch, tmp_path):
    forward, seen = Task.forward, []

    def spy(task, *arguments):
        seen.append((task.decoder.dropout.rate, task.encoders[0].dropout.rate))
        return forward(task, *arguments)

    monkeypatch.setattr(Task, "forward", spy)
    train(tiny_config(epochs=9, batch_tokens=9999, dropout=fixed, encoder={"dropout": 0.05}), tmp_path)
    assert {epochs: seen[epochs][0] for epochs in expected} == pytest.approx(expected)  # a step is an epoch
    assert {encoder for _, encoder in seen} == {0.05}


def test_progress_in_a_notebook_has_no_cursor_codes(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    condgen.train(tiny_config(steps=3), tmp_path)
    shown = capsys.readouterr().err
    assert "perplexity" in shown
    assert "\x1b" not in shown


def test_a_model_too_large_for_the_memory_is_refused(tmp_path):
    with pytest.raises(condgen.CondgenError, match=r"not enough memory.*hidden"):
        train(tiny_config(decoder={"hidden": 1_000_000}), tmp_path)


@pytest.mark.parametrize(
    ("groups", "limits"),
    [
        ("0::/", {"memory.max": "{}"}),  # a container
        ("0::/job/step", {"job/memory.max": "{}", "job/step/memory.max": "max"}),  # a cluster's job
        ("5:cpu,cpuacct:/docker/1\n4:memory:/docker/1\n0::/", {"memory/memory.limit_in_bytes": "{}"}),  # cgroups v1
    ],
)
def test_a_model_too_large_for_its_container_is_refused(groups, limits, tmp_path, monkeypatch):
    def check_within(limit):
        for name, text in {"cgroup": groups, **limits}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text.format(limit) + "\n")
        return condgen.check(tiny_config())

    monkeypatch.setattr("condgen.model.device._OWN_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr("condgen.model.device._CGROUP_ROOT", tmp_path)
    weights = 4 * check_within(2**30)["sizes"]["parameters"]
    with pytest.raises(condgen.CondgenError, match="not enough memory"):
        check_within(weights)


def test_running_out_of_memory_in_a_step_is_explained(tmp_path, monkeypatch):
    monkeypatch.setattr(Task, "forward", lambda *_: torch.empty(2**50))
    with pytest.raises(condgen.CondgenError, match=r"not enough memory.*batch_tokens"):
        train(tiny_config(), tmp_path)


@pytest.mark.parametrize("decoder", ["trigram", "loglinear"])
def test_a_decoder_that_ignores_its_encoder_is_announced(decoder, caplog):
    condgen.check(tiny_config() | {"decoder": decoder, "encoder": "none"})
    assert "ignores" not in caplog.text
    condgen.check(tiny_config() | {"decoder": decoder})
    assert f"'{decoder}' ignores its input" in caplog.text


def test_no_steps_saves_the_model_as_it_starts(tmp_path):
    assert not recorded(tiny_config(steps=0), tmp_path).updates
    assert same_weights(condgen.load(tmp_path), condgen.prepare(tiny_config()).model)


def test_frozen_weights_are_written_once_unless_they_change(tmp_path):
    def stored(name):
        return {key.removeprefix("weights:") for key in safetensors.torch.load_file(tmp_path / f"{name}.safetensors")}

    class Drifting(TextEncoder):
        def forward(self, batch):
            self.norm.bias.data += 0.01 * self.training
            return super().forward(batch)

    condgen.register("drifting")(Drifting)
    config = tiny_config(encoder={"type": "drifting", "freeze": True}, steps=2)
    model = train(config, tmp_path)
    frozen = {name for name in model.network.weights() if name.startswith("encoder")}
    assert stored("frozen") == frozen
    assert stored("weights") & frozen == stored("checkpoint") & frozen == {"encoder.main/norm.bias"}
    assert condgen.load(tmp_path).task().encoders[0].norm.bias.tolist() == pytest.approx([0.02] * 16)
    (tmp_path / "frozen.safetensors").unlink()
    with pytest.raises(condgen.CondgenError, match=r"frozen\.safetensors is damaged or missing"):
        condgen.load(tmp_path)


def test_small_data_gets_advice_and_unknown_tokens_are_counted(caplog):
    data = {"train": [("eins", "one one one two")], "dev": PAIRS[:1]}
    report = condgen.check(tiny_config(data=data, decoder={"tokenizer": {"type": "words", "min_count": 2}}))
    assert "t5-small" in report["advice"]
    assert report["sizes"]["tasks"]["main"]["unknown_tokens"] == {"source": 0, "target": 0.2}
    assert "1 target tokens of the training data (20.00%) are unknown" in caplog.text
    assert "advice" not in condgen.check(tiny_config(data=data | {"train": PAIRS[:100] * 50}))
    assert condgen.check(tiny_config(data={"train": PAIRS, "dev": PAIRS[7:], "first": 7}))["sizes"]["tasks"]["main"][
        "examples"
    ] == {"train": 7, "dev": 7}


def test_a_model_with_pretrained_weights_gets_no_advice_to_use_them():
    @condgen.register("loaded")
    class Loaded(TextEncoder):
        has_pretrained_weights = True

    assert "advice" not in condgen.check(tiny_config(encoder={"type": "loaded"}))
