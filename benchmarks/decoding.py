"""The decoding half of beside_eole.py: whole processes on 20,000 lines, single sentences, and cold starts."""

import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import median

from peer import Eole
from processes import run, run_condgen

Note = Callable[[str, float], float]
ONE_AT_A_TIME = """
import statistics, sys, time, condgen
model, seconds = condgen.load(sys.argv[1]), []
for line in open(sys.argv[2], encoding="utf-8").readlines()[:300]:
    began = time.perf_counter()
    model.generate([line])
    seconds.append(time.perf_counter() - began)
print(1000 * statistics.median(seconds))
"""


def compare_decoding(eole: Eole, work: Path, model: Path, student: Path | None, note: Note) -> None:
    many, one = work / "many.de", work / "one.de"
    many.write_text("".join(line + "\n" for line in eole.lines("many", "de")), encoding="utf-8")
    one.write_text(eole.lines("test", "de")[0] + "\n", encoding="utf-8")
    graph = _export(model, work / "int8")
    runs = {
        "torch, fp32, beam 5": [model],
        "onnx, int8, as exported": [graph],
        "onnx, int8, beam 2": [graph, "--beam", 2, "--margin", 1],
        "onnx, int8, greedy": [graph, "--beam", 1],
    }
    if student:
        runs["onnx, int8, the student, greedy"] = [_export(student, work / "student-int8"), "--beam", 1]
    theirs = {key: note(f"Eole decoding: {key}", value) for key, value in eole.decode("many").items()}
    for name, (folder, *flags) in runs.items():
        done = run_condgen("generate", folder, many, *flags)
        outputs = done.output.splitlines()
        note(f"{name}: bleu", eole.bleu(outputs, "many"))
        note(f"RATIO {name}: speed", note(f"{name}: speed", len(outputs) / done.seconds) / theirs["speed"])
        note(f"RATIO {name}: memory", note(f"{name}: megabytes", done.megabytes) / theirs["megabytes"])
    waits, starts = {}, {}
    for name, folder in (("torch", model), ("onnx", graph)):
        waits[name] = note(
            f"one sentence in {name}, ms", float(run(sys.executable, "-c", ONE_AT_A_TIME, folder, many).output)
        )
        starts[name] = note(
            f"cold start in {name}, s", median(run_condgen("generate", folder, one).seconds for _ in range(3))
        )
    note("RATIO one sentence sooner", waits["torch"] / waits["onnx"])
    note("RATIO cold start sooner", starts["torch"] / starts["onnx"])
    note("the int8 folder, MB", sum(path.stat().st_size for path in graph.iterdir()) / 1e6)


def _export(model: Path, out: Path) -> Path:
    shutil.rmtree(out, ignore_errors=True)
    run_condgen("export", model, "--out", out, "--format", "onnx", "--precision", "int8")
    return out
