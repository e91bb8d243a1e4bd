"""How time and private memory grow with ten times the input, on synthetic text. Needs Linux.

Run: python benchmarks/scaling.py train WORK_FOLDER [PAIRS]
     python benchmarks/scaling.py generate MODEL SOURCE_FILE [LINES]
     python benchmarks/scaling.py label MODEL SOURCE_FILE [LINES]
"""

import itertools
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import condgen


def watch(*arguments: object) -> tuple[float, float]:
    """A command's seconds, and its peak of anonymous memory in MB. Mapped files are not private."""
    began, peak = time.perf_counter(), 0
    with subprocess.Popen(
        [sys.executable, "-m", "condgen", *map(str, arguments)], stdout=subprocess.DEVNULL
    ) as process:
        while process.poll() is None:
            found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            peak = max(peak, int(found[1]) if found else 0)
            time.sleep(0.02)
    if process.returncode:
        raise SystemExit(process.returncode)
    return time.perf_counter() - began, peak / 1024


def train(work: Path, pairs: int) -> tuple[float, float]:
    """All of preparing, with a dev split to cut, and then two updates."""
    rng = random.Random(0)
    words = ["".join(rng.choices("aeioubdfgklmnprst", k=rng.randint(2, 7))) for _ in range(5000)]
    work.mkdir(parents=True, exist_ok=True)
    with (work / "source").open("w") as sources, (work / "target").open("w") as targets:
        for _ in range(pairs):
            sentence = " ".join(rng.choices(words, k=rng.randint(4, 10)))
            print(sentence, file=sources)
            print(sentence[::-1], file=targets)
    task = (
        "data: {source: source, target: target}\nencoder: text\ndecoder: lstm\nmetrics: perplexity\ntrain: {steps: 2}"
    )
    (work / "task.yaml").write_text(task)
    return watch("train", work / "task.yaml", "--out", work / "model", "--overwrite", "--quiet")


def generate(model: Path, sources: Path, count: int) -> tuple[float, float]:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        file.writelines(line + "\n" for line in itertools.islice(itertools.cycle(condgen.read_lines(sources)), count))
        file.flush()
        return watch("generate", model, file.name)


def label(model: Path, sources: Path, count: int) -> tuple[float, float]:
    """The model labels numbered copies of the lines, greedily, and a student makes two updates."""
    with tempfile.TemporaryDirectory() as folder:
        work, lines = Path(folder), itertools.cycle(condgen.read_lines(sources))
        (work / "inputs").write_text("".join(f"{next(lines)} {n}\n" for n in range(count)), encoding="utf-8")
        part = {"source": "inputs", "targets_from": {"model": str(model.absolute()), "beam": 1}}
        data = {"train": {"parts": [part]}, "dev": dict.fromkeys(["source", "target"], str(sources.absolute()))}
        modules = {"encoder": {"type": "text", "tokenizer": "chars"}, "decoder": {"type": "lstm", "tokenizer": "chars"}}
        (work / "task.yaml").write_text(json.dumps({"data": data, **modules, "train": {"steps": 2}}))
        os.environ["CONDGEN_CACHE"] = folder
        return watch("train", work / "task.yaml", "--out", work / "model", "--quiet")


if __name__ == "__main__":
    job, *rest = sys.argv[1:]
    size = int(rest.pop()) if rest[-1].isdecimal() else {"train": 300_000, "generate": 4000, "label": 10_000}[job]
    small, large = (globals()[job](*map(Path, rest), count) for count in (size, 10 * size))
    print(f"{size:,}: {small[0]:.0f} s, {small[1]:.0f} MB; {10 * size:,}: {large[0]:.0f} s, {large[1]:.0f} MB")
    print(f"{large[0] / small[0]:.1f} times the time, and {large[1] - small[1]:+.0f} MB")
