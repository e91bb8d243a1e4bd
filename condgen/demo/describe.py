"""Synthetic match results in a table, each with a sentence. Only the scores tell who won."""

import csv
import io
import random

from condgen.demo.names import invent

_CONFIG = """\
# A sentence for each row of a synthetic table. The model must compare the scores, and copy the names.
data:
  source: "*"
  target: report
  train: train.csv
  dev: dev.csv
  test: test.csv
encoder: {type: table, hidden: 64}
decoder: {type: lstm, hidden: 64, copy: true, tokenizer: words}
metrics: [exact_match, invented_numbers]
train: {epochs: 5}
"""


def files() -> dict[str, bytes]:
    rng = random.Random(0)
    texts = {"task.yaml": _CONFIG}
    for split, count in {"test": 100, "dev": 50, "train": 2000}.items():
        table = io.StringIO()
        header = ["home", "home score", "away", "away score", "report"]
        csv.writer(table, lineterminator="\n").writerows([header, *(_match(rng) for _ in range(count))])
        texts[f"{split}.csv"] = table.getvalue()
    return {name: text.encode() for name, text in texts.items()}


def _match(rng: random.Random) -> list[object]:
    home, away = invent(rng), invent(rng)
    ours, theirs = rng.sample(range(60, 130), 2)
    if ours > theirs:
        return [home, ours, away, theirs, f"{home} beat {away} at home, {ours} to {theirs}."]
    return [home, ours, away, theirs, f"{away} beat {home} on the road, {theirs} to {ours}."]
