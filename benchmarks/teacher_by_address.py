"""Distils from a served model by its address, with a kill midway, and compares the labels with those by its folder.

Run: python benchmarks/teacher_by_address.py TEACHER INPUTS.txt WORK_FOLDER
"""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx

import condgen

teacher, inputs, work = map(Path, sys.argv[1:])
os.environ["CONDGEN_CACHE"] = str(work / "cache")
CONDGEN, asked = [sys.executable, "-m", "condgen"], Counter()
with socket.socket() as free:
    free.bind(("127.0.0.1", 0))
    port = free.getsockname()[1]
served = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=600)


class Counting(BaseHTTPRequestHandler):
    """Stands before the server, and counts the requests for each input."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        asked[request["messages"][-1]["content"]] += 1
        response = served.post(self.path, json=request)
        with suppress(OSError):  # the client was killed
            self.send_response(response.status_code)
            self.end_headers()
            self.wfile.write(response.content)

    def log_message(self, *_):
        pass


def is_up():
    with suppress(httpx.TransportError):
        return served.get("/health")


counting = ThreadingHTTPServer(("127.0.0.1", 0), Counting)
threading.Thread(target=counting.serve_forever, daemon=True).start()
distill = [*CONDGEN, "distill", f"http://127.0.0.1:{counting.server_port}/v1", inputs, "--teacher-model", "teacher"]
distill += ["--out", work / "student", "--timeout", "600", "--set", "train.steps=1", "--set", "search.beam=1"]
server = subprocess.Popen([*CONDGEN, "serve", teacher, "--port", str(port)])
try:
    while server.poll() is None and not is_up():
        time.sleep(0.5)
    run, half = subprocess.Popen(distill), len(inputs.read_text().splitlines()) // 2
    while run.poll() is None and len(asked) < half:
        time.sleep(0.01)
    run.kill()
    run.wait()
    before_kill = len(asked)
    subprocess.run(distill, check=True)
finally:
    server.terminate()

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
