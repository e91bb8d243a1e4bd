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
    return json.loads(line) | {"whole": done.seconds, "megabytes": done.megabytes}


class Record(condgen.Callback):
    def __init__(self) -> None:
        self.updates: list[condgen.Update] = []

    def on_update(self, update: condgen.Update) -> None:
        self.updates.append(update)


def train(recipe: str, folder: str, overrides: dict[str, Any]) -> dict[str, float]:
    """The seconds are those of the training loop. The speed, in target tokens, leaves out its first half."""
    record = Record()
    model = condgen.train(
        CONFIGS / recipe, folder, overwrite=True, overrides=overrides, callbacks=[record], progress=False
    )
    first, *rest = record.updates[len(record.updates) // 2 :]
    speed = sum(update.tokens for update in rest) / (rest[-1].seconds - first.seconds)
    return {"seconds": rest[-1].seconds, "speed": speed, "flop": flop_per_token(model)}


def train_briefly(steps: int, overrides: dict[str, Any]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        return train("multi30k-de-en.yaml", folder, {"train.steps": steps, "metrics": ["perplexity"], **overrides})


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


def decode(folder: str, split: str, search: dict[str, Any]) -> dict[str, float]:
    """From raw text to raw text, in a fresh process, without loading the model."""
    model = condgen.load(folder)
    examples = model.examples(split)
    began = time.perf_counter()
    outputs = model.generate(examples, **search)
    speed = len(examples) / (time.perf_counter() - began)
    return {"speed": speed, **condgen.compute_metrics(outputs, [example.references for example in examples], ["bleu"])}


def multiply() -> dict[str, float]:
    """FLOP a second of a 1024³ product, in the precision that training takes on this processor."""
    matrix = torch.randn(1024, 1024).to(DTYPE)
    matrix @ matrix
    began = time.perf_counter()
    for _ in range(200):
        matrix @ matrix
    return {"speed": 200 * 2 * 1024**3 / (time.perf_counter() - began)}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
