"""Runs condgen and Eole in turns on Multi30k de→en, and prints ratios with their spread. Needs an idle Linux machine.

Both train in bf16 where the processor has it, and in fp32 where not.

Run: CONDGEN_DATA=... python benchmarks/beside_eole.py WORK_FOLDER
"""

import argparse
import os
import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import torch

from decoding import compare_decoding
from own import DTYPE, measure
from peer import Eole
from processes import run

REFERENCE = {
    "encoder": {"type": "text", "hidden": 512, "embedding": 256, "layer_norm": False, "tokenizer": {"size": 4000}},
    "decoder": {
        "type": "lstm", "hidden": 512, "embedding": 256, "readout": 512, "attention": "bilinear",
        "input_feeding": True, "tie_embeddings": False, "layer_norm": False, "tokenizer": {"size": 4000},
    },
    "train.optimizer": "adamw", "train.dropout": 0.2, "train.learning_rate": 0.001, "train.batch_tokens": 1100,
}  # fmt: skip
AVX2 = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
PRECISION = "bf16" if DTYPE is torch.bfloat16 else "fp32"
STEPS = 30

figures: dict[str, list[float]] = defaultdict(list)


def note(name: str, value: float) -> float:
    figures[name].append(value)
    print(f"  {name}: {value:,.2f}", flush=True)
    return value


def training(eole: Eole, work: Path, seeds: int, peer_seeds: int) -> None:
    """Seeds past `peer_seeds` are set against Eole's last run."""
    for seed in range(1, seeds + 1):
        if seed <= peer_seeds:
            theirs = {key: note(f"Eole training: {key}", value) for key, value in eole.train(seed).items()}
        ours = measure("train", "multi30k-quick.yaml", work / f"seed-{seed}", {"seed": seed})
        for key in ("seconds", "whole", "speed", "megabytes"):
            note(f"condgen training: {key}", ours[key])
        bleu = note("condgen training: bleu", measure("decode", work / f"seed-{seed}", "dev", {})["bleu"])
        note("GAIN in dev BLEU", bleu - theirs["bleu"])
        note("RATIO less training time", theirs["seconds"] / ours["seconds"])
        note("RATIO less time for the whole command", theirs["whole"] / ours["whole"])
        note("RATIO training memory", ours["megabytes"] / theirs["megabytes"])


def kernels(eole: Eole) -> None:
    theirs = note("Eole reference model, tokens/s", eole.reference_speed(STEPS))
    ours = note("condgen reference model, tokens/s", measure("train_briefly", 2 * STEPS, REFERENCE)["speed"])
    note("RATIO reference model", ours / theirs)
    limit, default = measure("multiply")["speed"], measure("train_briefly", 4 * STEPS, {})
    lstm = note("condgen default model, tokens/s", default["speed"])
    note("RATIO share of the limit", lstm * default["flop"] / 1e9 / note("product, GFLOP/s", limit / 1e9))
    for cell in ("simple", "peephole_lstm"):
        for where, changes in (("the decoder", {}), ("both", {"encoder.cell": cell})):
            speed = measure("train_briefly", 4 * STEPS, {"decoder": cell, **changes})["speed"]
            note(f"RATIO {cell} in {where} to lstm", speed / lstm)
    plain = measure("train_briefly", 2 * STEPS, {}, **AVX2)["speed"]
    note(f"RATIO fp32 on AVX2 to {PRECISION} with every instruction", plain / lstm)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="gets Eole's environment, and the models")
    parser.add_argument("--only", choices=["training", "decoding"], help="by default both")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--peer-seeds", type=int, default=1, help="Eole's runs take the most time")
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
    if args.only != "decoding":
        training(eole, work, args.seeds, max(args.peer_seeds, 1))
        for _ in range(args.rounds):
            kernels(eole)
    if args.only != "training":
        if not (eole.work / "best").exists():
            eole.train(1)
        if not args.model:
            measure("train", "multi30k-de-en.yaml", work / "default", {})
        for _ in range(args.rounds):
            compare_decoding(eole, work, args.model or work / "default", args.student, note)
    print("\n| measure | mean | least | most |\n|---|---|---|---|")
    for name, values in sorted(figures.items()):
        print(f"| {name} | {fmean(values):,.2f} | {min(values):,.2f} | {max(values):,.2f} |")


if __name__ == "__main__":
    main()
