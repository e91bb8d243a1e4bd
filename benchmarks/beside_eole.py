"""Runs condgen and Eole in turns on Multi30k de→en, and prints ratios with their spread. Needs an idle Linux machine.

Both train in bf16 where the processor has it, and in fp32 where not.

Run: CONDGEN_DATA=... python benchmarks/beside_eole.py WORK_FOLDER
"""

import argparse
import os
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean

import torch

from decoding import compare_decoding
from own import CONFIGS, DTYPE, measure
from peer import Eole
from processes import run, run_condgen

REFERENCE = {
    "encoder": {"type": "text", "hidden": 512, "embedding": 256, "layer_norm": False, "tokenizer": {"size": 4000}},
    "decoder": {
        "type": "lstm", "hidden": 512, "embedding": 256, "readout": 512, "attention": "bilinear",
        "input_feeding": True, "tie_embeddings": False, "layer_norm": False, "tokenizer": {"size": 4000},
    },
    "train.optimizer": "adamw", "train.dropout": 0.2, "train.learning_rate": 0.001, "train.batch_tokens": 1100,
}  # fmt: skip
PRECISION = "bf16" if DTYPE is torch.bfloat16 else "fp32"
STEPS = 30
PARTS = ["training", "throughput", "decoding"]

figures: dict[str, list[float]] = defaultdict(list)


def note(name: str, value: float) -> float:
    figures[name].append(value)
    print(f"  {name}: {value:,.2f}", flush=True)
    return value


def training(eole: Eole, work: Path, seeds: int, peer_seeds: int, share: float) -> None:
    """Whole processes. condgen's defaults get a `share` of Eole's last time, as `train.minutes`."""
    for seed in range(1, seeds + 1):
        if seed <= peer_seeds:
            theirs = {key: note(f"Eole training: {key}", value) for key, value in eole.train(seed).items()}
        folder, recipe = work / f"seed-{seed}", CONFIGS / "multi30k-de-en.yaml"
        settings = ["--set", f"seed={seed}", "--set", f"train.minutes={share * theirs['seconds'] / 60}"]
        done = run_condgen("train", recipe, "--out", folder, "--overwrite", *settings)
        note("RATIO less training time", theirs["seconds"] / note("condgen training: seconds", done.seconds))
        note("RATIO training memory", note("condgen training: megabytes", done.megabytes) / theirs["megabytes"])
        for split, bleu in measure("bleu", folder).items():
            note(f"GAIN in {split} BLEU", note(f"condgen training: {split}", bleu) - theirs[split])


def throughput(eole: Eole) -> None:
    theirs = note("Eole reference model, tokens/s", eole.reference_speed(STEPS))
    ours = note("condgen reference model, tokens/s", measure("train_briefly", 3 * STEPS, REFERENCE)["speed"])
    note("RATIO reference model", ours / theirs)
    for precision in dict.fromkeys((PRECISION, "fp32")):
        briefly = partial(measure, "train_briefly", 5 * STEPS, {"train.precision": precision})
        both, one = briefly(), note(f"{precision}, one core, tokens/s", briefly(OMP_NUM_THREADS="1")["speed"])
        note(f"RATIO {precision}, all cores to one", note(f"{precision}, all cores, tokens/s", both["speed"]) / one)
        limit = note(f"{precision}, product, GFLOP/s", measure("multiply", precision)["speed"] / 1e9)
        note(f"RATIO {precision}, share of the limit", both["speed"] * both["flop"] / 1e9 / limit)
        if precision == PRECISION:  # what the machine itself allows, since its cores may share their units
            with ThreadPoolExecutor(2) as pool:
                apart = sum(run["speed"] for run in pool.map(lambda start: start(OMP_NUM_THREADS="1"), [briefly] * 2))
            note("RATIO two separate runs on a core each, to one", apart / one)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="gets Eole's environment, and the models")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="by default all")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--peer-seeds", type=int, default=1, help="Eole's runs take the most time")
    parser.add_argument("--share", type=float, default=0.2, help="of Eole's time, for condgen's budget")
    parser.add_argument("--rounds", type=int, default=1, help="of the measures after training")
    parser.add_argument(
        "--model", type=Path, help="one of multi30k-de-en.yaml, to decode with; by default it is trained"
    )
    parser.add_argument("--student", type=Path, help="one of multi30k-student.yaml, to decode with too")
    args = parser.parse_args()
    work = args.work.absolute()
    eole = Eole(Path(os.environ["CONDGEN_DATA"]) / "multi30k/raw", work / "eole", PRECISION)
    for python in (sys.executable, eole.program.with_name("python")):
        print(
            python,
            run(python, "-c", "import torch; print(torch.__version__, torch.get_num_threads(), 'threads')").output,
        )
    if "training" in args.only:
        training(eole, work, args.seeds, max(args.peer_seeds, 1), args.share)
    if "throughput" in args.only:
        for _ in range(args.rounds):
            throughput(eole)
    if "decoding" in args.only:
        if not (eole.work / "best").exists():
            eole.train(1)
        if not args.model:
            run_condgen("train", CONFIGS / "multi30k-de-en.yaml", "--out", work / "default", "--resume")
        for _ in range(args.rounds):
            compare_decoding(eole, work, args.model or work / "default", args.student, note)
    print("\n| measure | mean | least | most |\n|---|---|---|---|")
    for name, values in sorted(figures.items()):
        print(f"| {name} | {fmean(values):,.2f} | {min(values):,.2f} | {max(values):,.2f} |")


if __name__ == "__main__":
    main()
