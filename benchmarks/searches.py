"""The ways to search, on a model's test split: BLEU, search errors, and time against beam 5.

Run: python benchmarks/searches.py MODEL [OTHER_SEEDS...]
"""

import random
import re
import sys
import time
from typing import Any

import condgen

model, others = condgen.load(sys.argv[1]), [condgen.load(folder) for folder in sys.argv[2:]]
examples = model.examples("test")
references = [example.references for example in examples]
rng = random.Random(0)
words = [rng.choice(re.findall(r"\w+", own[0])) for own in references]
SEARCHES: dict[str, dict[str, Any]] = {
    "beam 5": {},
    "exact": {"method": "exact"},
    "greedy": {"beam": 1},
    "beam 5, no length penalty": {"length_penalty": 0},
    "beam 50": {"beam": 50},
    "MBR by BLEU over beam 12": {"beam": 12, "mbr": "bleu"},
    "beam 5, one reference word required": {"require": [[word] for word in words]},
} | ({f"ensemble of {len(others) + 1}": {"ensemble": others}} if others else {})


def bleu(outputs: list[condgen.Generation]) -> float:
    return condgen.compute_metrics(outputs, references, ["bleu"])["bleu"]


model.generate(examples)  # compiles the kernels
found, seconds = {}, {}
for name, search in SEARCHES.items():
    began = time.perf_counter()
    found[name] = model.generate(examples, **search)
    seconds[name] = time.perf_counter() - began
print("| search | BLEU | search errors | seconds | against beam 5 |\n|---|---|---|---|---|")
for name, outputs in found.items():
    missed = sum(best.log_prob > own.log_prob + 1e-3 for best, own in zip(found["exact"], outputs, strict=True))
    errors = "" if SEARCHES[name].keys() & {"require", "ensemble"} else f"{missed / len(outputs):.1%}"
    print(
        f"| {name} | {bleu(outputs):.2f} | {errors} | {seconds[name]:.1f} | {seconds[name] / seconds['beam 5']:.1f}× |"
    )
required = zip(words, found["beam 5, one reference word required"], strict=True)
print("Outputs with their word:", sum(bool(re.search(rf"\b{word}\b", output.text)) for word, output in required))
print("Proofs completed:", sum(bool(output.proved) for output in found["exact"]), "of", len(examples))
print("Other seeds alone:", *(f"{bleu(other.generate(examples)):.2f}" for other in others))
