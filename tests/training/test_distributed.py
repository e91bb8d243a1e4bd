import json
import subprocess
import sys

import torch

import condgen
from toy import PAIRS, two_tasks


def torchrun(*arguments):
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
    ]
    command = [sys.executable, *launcher, "--local-addr=127.0.0.1", "-m", "condgen", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr


def test_two_processes_make_the_updates_of_one_with_the_doubled_batch_across_a_resume(here, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    config = two_tasks(
        width=12, steps=12, dropout=0, batch_tokens=20, accumulate=2, decay=0, validate_every=50, temperature=100
    )
    config["tasks"]["first"] |= {"encoder": {"type": "text", "hidden": 10, "tokenizer": "words"}}  # unused by `whole`
    config["tasks"]["first"]["data"]["train"] = PAIRS[10:11]  # one process gets no pair
    (here / "task.yaml").write_text(json.dumps(config, ensure_ascii=False), encoding="utf-8")
    torchrun("train", "task.yaml", "--out", "two", "--set", "train.steps=5")
    torchrun("train", "task.yaml", "--out", "two", "--resume")
    condgen.train("task.yaml", "one", overrides={"train.batch_tokens": 80, "train.accumulate": 1}, progress=False)

    from condgen.training.checkpoint import read_checkpoint

    (one, ours), (two, theirs) = (read_checkpoint(here / name / "checkpoint.safetensors") for name in ("one", "two"))
    assert (one.tokens, one.positions) == (two.tokens, two.positions)
    assert all(position.pairs for position in two.positions.values())
    torch.testing.assert_close(ours["weights"], theirs["weights"], atol=2e-5, rtol=0)
