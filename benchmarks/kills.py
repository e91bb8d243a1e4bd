"""Kills one run 50 times, ten of them during a save, and compares its end with an unbroken run's. Needs Linux.

Run: python benchmarks/kills.py WORK_FOLDER
"""

import os
import random
import signal
import sys
import time
from pathlib import Path

import torch

import condgen
from condgen.demo import write_job
from condgen.training.checkpoint import read_checkpoint

torch.set_num_threads(1)  # a process with threads cannot fork
work = Path(sys.argv[1])
config, folder, rng = write_job("translate", work), work / "killed", random.Random(0)
SETTINGS = {
    "train.epochs": None,
    "train.steps": 400,
    "train.save_every": 3,
    "train.validate_every": 20,
    "train.batch_tokens": 200,
}
condgen.train(config, work / "unbroken", overrides=SETTINGS, overwrite=True, progress=False)


def step() -> int:
    return (
        read_checkpoint(folder / "checkpoint.safetensors")[0].step if (folder / "weights.safetensors").exists() else 0
    )


def stamp() -> int:
    return (folder / "checkpoint.safetensors").stat().st_mtime_ns if (folder / "weights.safetensors").exists() else 0


kills = during_saves = 0
while kills < 50 or during_saves < 10:
    before, saved, in_a_save = step(), stamp(), during_saves < 10 and kills % 3 == 0
    if not (child := os.fork()):  # forking spares each run the import of torch
        condgen.train(config, folder, overrides=SETTINGS, resume=True, progress=False)
        os._exit(0)
    while stamp() == saved or (in_a_save and not list(folder.glob(".*.partial"))):
        assert os.waitpid(child, os.WNOHANG) == (0, 0), "the run ended too soon"
        time.sleep(0.0002)
    time.sleep(0 if in_a_save else rng.uniform(0, 0.05))
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    kills, during_saves = kills + 1, during_saves + (in_a_save and bool(list(folder.glob(".*.partial"))))
    assert step() > before or not before
    condgen.load(folder).generate(["개가 짖었다"])
print(f"{kills} kills, {during_saves} of them in a save; the folder opened after each. Now at step {step()}.")
condgen.train(config, folder, overrides=SETTINGS, resume=True, progress=False)
ours, theirs = (
    read_checkpoint(work / name / "checkpoint.safetensors")[1]["weights"] for name in ("killed", "unbroken")
)
print("Temporary files left:", len(list(folder.glob(".*"))))
print("Equal final weights:", all(torch.equal(ours[name], theirs[name]) for name in theirs))
print(
    "Equal best weights:",
    len({(work / name / "weights.safetensors").read_bytes() for name in ("killed", "unbroken")}) == 1,
)
