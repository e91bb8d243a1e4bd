"""The share of test outputs that an fp32 ONNX graph has in common with torch, under each model's own search.

Run: python benchmarks/exports.py MODEL...
"""

import operator
import sys
import tempfile
from pathlib import Path

import condgen
from processes import run_condgen

for folder in sys.argv[1:]:
    model = condgen.load(folder)
    inputs = model.examples("test")
    with tempfile.TemporaryDirectory() as work:
        run_condgen("export", folder, "--out", Path(work) / "onnx", "--format", "onnx")
        ours, theirs = ([output.text for output in m.generate(inputs)] for m in (model, condgen.load(f"{work}/onnx")))
    print(f"{folder}: {sum(map(operator.eq, ours, theirs)):,} of {len(inputs):,} outputs are equal", flush=True)
