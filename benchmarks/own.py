"""condgen's side of the benchmarks. Each measure runs in a process of its own, and prints its result as JSON."""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

import condgen
from condgen.model.device import compute_dtype
from processes import run

CONFIGS = Path(__file__).parent.parent / "configs"
DTYPE = compute_dtype("auto", torch.device("cpu"))


def measure(name: str, *arguments: Any, **environment: str) -> dict[str, float]:
    done = run(sys.executable, __file__, name, json.dumps(arguments, default=str), **environment)
    (line,) = (line for line in done.output.splitlines() if line.startswith("{"))
    return json.loads(line)


class Record(condgen.Callback):
    def __init__(self) -> None:
        self.updates: list[condgen.Update] = []

    def on_update(self, update: condgen.Update) -> None:
        self.updates.append(update)


def train_briefly(steps: int, overrides: dict[str, Any]) -> dict[str, float]:
    """Target tokens a second in the second half of the steps, and the work for each."""
    record, settings = Record(), {"train.steps": steps, "metrics": ["perplexity"], "encoder.hidden": 256}
    with tempfile.TemporaryDirectory() as folder:
        model = condgen.train(
            CONFIGS / "multi30k-de-en.yaml", folder, overrides=settings | overrides, callbacks=[record], progress=False
        )
    first, *rest = record.updates[len(record.updates) // 2 :]
    speed = sum(update.tokens for update in rest) / (rest[-1].seconds - first.seconds)
    return {"speed": speed, "flop": flop_per_token(model)}


def flop_per_token(model: condgen.Model) -> float:
    """6 × the forward multiply-adds of the weight matrices on real tokens, for each target token."""
    task, examples = model.task(), model.examples("dev")
    items = task.codec.encode(examples)
    lengths = [task.codec.lengths(task.codec.pairs(*pair)[0]) for pair in zip(items, examples, strict=True)]
    sources, targets = map(sum, zip(*lengths, strict=True))
    total = task.decoder.output.embedding.weight.numel()
    for name, module in task.named_modules():
        if isinstance(module, torch.nn.Linear):
            total += module.weight.numel() * (sources / targets if "encoders" in name or name.endswith("key") else 1)
    return 6 * total


def bleu(folder: str) -> dict[str, float]:
    model = condgen.load(folder)
    return {split: model.evaluate(split=split, metrics=["bleu"]).scores["bleu"] for split in ("dev", "test")}


def multiply(precision: str) -> dict[str, float]:
    """FLOP a second of a 1024³ product."""
    matrix = torch.randn(1024, 1024).to(compute_dtype(precision, torch.device("cpu")))
    matrix @ matrix
    began = time.perf_counter()
    for _ in range(200):
        matrix @ matrix
    return {"speed": 200 * 2 * 1024**3 / (time.perf_counter() - began)}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
