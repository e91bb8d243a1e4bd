"""Synthetic business news, each story with its headline. Every firm's name is new."""

import json
import random

from condgen.demo.names import invent

_OPENINGS = ["", "In a statement on Monday, ", "After weeks of talks, ", "To the surprise of analysts, "]
_CLOSINGS = ["", " It gave no details.", " Its shares did not move.", " A spokesman declined to say more."]
_CONFIG = """\
# A headline for each synthetic story. The names and numbers are new, so the decoder must copy them.
data:
  source: story
  target: headline
  train: train.jsonl
  dev: dev.jsonl
  test: test.jsonl
encoder: {type: text, hidden: 64}
decoder: {type: lstm, hidden: 64, copy: true}
metrics: [rouge1, exact_match]
train: {epochs: 4}
"""


def files() -> dict[str, bytes]:
    rng = random.Random(0)
    texts = {"task.yaml": _CONFIG}
    for split, count in {"test": 100, "dev": 50, "train": 2000}.items():
        texts[f"{split}.jsonl"] = "".join(json.dumps(_story(rng)) + "\n" for _ in range(count))
    return {name: text.encode() for name, text in texts.items()}


def _story(rng: random.Random) -> dict[str, str]:
    firm, other, number = invent(rng), invent(rng), rng.randint(2, 999)
    news, headline = rng.choice(
        [
            (f"has agreed to acquire {other} Ltd for {number} million dollars", f"to buy {other}"),
            (f"plans to dismiss {number} workers at its plant in {other}", f"cuts {number} jobs"),
            (f"will open {number} new stores with the help of {other} Bank", f"opens {number} stores"),
            (f"has filed a suit against {other} Inc over {number} patents", f"sues {other}"),
        ]
    )
    story = f"{rng.choice(_OPENINGS)}{firm} Corp said that it {news}.{rng.choice(_CLOSINGS)}"
    return {"story": story, "headline": f"{firm} {headline}"}
