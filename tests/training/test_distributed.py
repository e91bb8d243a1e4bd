"""Two processes make the updates of one with the doubled batch."""

import json
import os
import subprocess
import sys

import pytest
import torch

import condgen
import tiny_models
from condgen.training.checkpoint import read_checkpoint
from toy import PAIRS, two_tasks

# torchrun, once for each command. It forks its workers, so that the slow imports are done only here.
LAUNCHER = """
import json, sys
import torch._dynamo, torch.distributed.run, transformers.models.t5.modeling_t5, condgen.training.run
options = "--nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
for command in json.loads(sys.argv[1]):
    torch.distributed.run.main(f"{options} --start-method=fork --run-path worker.py {command}".split())
"""
COMMANDS = [
    "train tasks.yaml --out tasks --set train.steps=5",
    "train tasks.yaml --out tasks --resume",
    "train t5.yaml --out t5",
]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The folder in which two processes ran the `COMMANDS`."""
    folder = tmp_path_factory.mktemp("runs")
    tasks = two_tasks(
        width=12, steps=12, dropout=0, batch_tokens=20, accumulate=2, decay=0, validate_every=50, temperature=100
    )
    tasks["tasks"]["first"] |= {"encoder": {"type": "text", "hidden": 10, "tokenizer": "words"}}  # unused by `whole`
    tasks["tasks"]["first"]["data"]["train"] = PAIRS[10:11]  # one process gets no pair
    t5 = tiny_models.config(tiny_models.half("t5", dropout=0), steps=3, batch_tokens=20, validate_every=99)
    for name, config in {"tasks": tasks, "t5": t5}.items():
        (folder / f"{name}.yaml").write_text(json.dumps(config, ensure_ascii=False), encoding="utf-8")
    (folder / "worker.py").write_text("from condgen.cli import main\nassert main() == 0\n")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    command = [sys.executable, "-c", LAUNCHER, json.dumps(COMMANDS)]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return folder


def test_several_tasks_across_a_resume(runs, tmp_path):
    overrides = {"train.batch_tokens": 80, "train.accumulate": 1}
    condgen.train(runs / "tasks.yaml", tmp_path, overrides=overrides, progress=False)
    (one, ours), (two, theirs) = (read_checkpoint(run / "checkpoint.safetensors") for run in (tmp_path, runs / "tasks"))
    assert (one.tokens, one.positions) == (two.tokens, two.positions)
    assert all(position.pairs for position in two.positions.values())
    torch.testing.assert_close(ours["weights"], theirs["weights"], atol=2e-5, rtol=0)


def test_a_pretrained_model(runs, tmp_path):
    one = condgen.train(runs / "t5.yaml", tmp_path, overrides={"train.batch_tokens": 40}, progress=False)
    torch.testing.assert_close(condgen.load(runs / "t5").network.weights(), one.network.weights(), atol=2e-5, rtol=0)
