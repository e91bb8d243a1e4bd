"""Distils from a served model by its address, with a kill midway, and compares the labels with those by its folder.

Run: python benchmarks/teacher_by_address.py TEACHER INPUTS.txt WORK_FOLDER
"""

import json
import os
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import httpx

import condgen
from processes import mock_llm, serving

teacher, inputs, work = map(Path, sys.argv[1:])
os.environ["CONDGEN_CACHE"] = str(work / "cache")
asked, http = Counter(), httpx.Client(trust_env=False, timeout=600)


def count_and_pass_on(request):
    asked[request["messages"][-1]["content"]] += 1
    return http.post(f"http://127.0.0.1:{port}/v1/chat/completions", json=request).json()


with serving(teacher) as (_, port), mock_llm(count_and_pass_on) as address:
    distill = [sys.executable, "-m", "condgen", "distill", address, inputs, "--teacher-model", "teacher"]
    distill += ["--out", work / "student", "--timeout", "600", "--set", "train.steps=1", "--set", "search.beam=1"]
    run, half = subprocess.Popen(distill), len(inputs.read_text().splitlines()) // 2
    while run.poll() is None and len(asked) < half:
        time.sleep(0.01)
    run.kill()
    run.wait()
    before_kill = len(asked)
    subprocess.run(distill, check=True)

student = condgen.load(work / "student")
by_address = {row.source: row.references[0] for split in ("train", "dev") for row in student.examples(split)}
part = {"source": inputs, "targets_from": {"model": teacher, "precision": "auto"}}  # as `distill FOLDER` writes it
condgen.prepare({"data": {"train": part, "dev": [("a", "b")]}, "encoder": "text", "decoder": "lstm"})
rows = map(json.loads, next(work.glob("cache/labels/*.jsonl")).read_text().splitlines())
by_folder = {row["input"]: row["output"] for row in rows if row["finished"]}
same = sum(by_address.get(source) == label for source, label in by_folder.items())
print(f"{len(by_folder)} labels by folder, {len(by_address)} by address, {same} the same.")
print(
    f"Killed after {before_kill} of {len(asked)} requests; {asked.total() - len(asked)} were repeated, of 8 in flight."
)
