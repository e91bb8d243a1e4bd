"""A study: do 28,000 German→English pairs help a model that has only 1,000 French→English ones?

Run: python examples/low_resource.py MULTI30K_RAW_FOLDER OUT_FOLDER
"""

import sys
from pathlib import Path
from typing import Any

import condgen

SEEDS = (1, 2, 3)


def configs(folder: Path, few: int = 1000) -> dict[str, dict[str, Any]]:
    """The first `few` lines in French; and, for the helper task, the other lines in German."""

    def pairs(split: str, language: str) -> list[tuple[str, str]]:
        sides = (condgen.read_lines(folder / f"{split}.{side}.gz") for side in (language, "en"))
        return list(zip(*sides, strict=True))

    french = {"train": pairs("train", "fr")[:few], "dev": pairs("val", "fr"), "test": pairs("test_2016_flickr", "fr")}
    german = {"train": pairs("train", "de")[few:], "dev": pairs("val", "de")[:100], "test": pairs("val", "de")[:100]}
    task = {"encoder": "source", "decoder": "english", "metrics": ["bleu"]}
    alone = {
        "encoders": {"source": {"type": "text", "tokenizer": {"dropout": 0.1}}},
        "decoders": {"english": "lstm"},
        "tasks": {"french": task | {"data": french}},
    }
    together = alone | {
        "tasks": {"french": task | {"data": french}, "german": task | {"data": german, "selects": False}},
        "train": {"epochs": 2.5, "temperature": 2},
    }
    return {"alone": alone, "together": together}


def study(designs: dict[str, dict[str, Any]], out: Path, seeds: tuple[int, ...] = SEEDS) -> list[condgen.Comparison]:
    systems = {}
    for name, config in designs.items():
        result = condgen.sweep(config, out / name, seeds=seeds, split="test")[0]
        print(f"{name}: BLEU by seed", *(f"{value:.2f}" for value in result.values))
        test = list(zip(*config["tasks"]["french"]["data"]["test"], strict=True))
        systems[name] = [condgen.load(folder).evaluate(*test, task="french") for folder in result.folders]
    return condgen.compare(systems, metrics=["bleu"])


if __name__ == "__main__":
    for row in study(configs(Path(sys.argv[1])), Path(sys.argv[2])):
        print(f"{row.system}: {row.score:.2f} ({row.low:.2f} to {row.high:.2f})", f"p = {row.p:.3f}" if row.p else "")
