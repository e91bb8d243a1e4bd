"""Loads `condgen serve` with one client and then with 32, each sending one test input at a time. Needs Linux.

Run: python benchmarks/clients.py MODEL
"""

import http.client
import itertools
import json
import re
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import condgen
from processes import serving

model = condgen.load(sys.argv[1])
sources = [example.source for example in model.examples("test")]
pairs = itertools.cycle(list(zip(sources, (output.text for output in model.generate(sources)), strict=True)))


def client(port: int, until: float) -> Counter[str]:
    connection, counts = http.client.HTTPConnection("127.0.0.1", port), Counter[str]()
    while time.monotonic() < until:
        source, expected = next(pairs)
        connection.request(
            "POST", "/generate", json.dumps({"inputs": [source]}).encode(), {"Content-Type": "application/json"}
        )
        response = connection.getresponse()
        body = json.load(response)
        counts[
            "errors" if response.status != 200 else "same" if body["outputs"][0]["text"] == expected else "different"
        ] += 1
    return counts


def load(server: subprocess.Popen[str], port: int, clients: int, seconds: int) -> float:
    with ThreadPoolExecutor(clients) as pool:
        running, memory = [pool.submit(client, port, time.monotonic() + seconds) for _ in range(clients)], []
        for _ in range(seconds // 10):
            time.sleep(10)
            memory.append(int(re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())[0]) // 1024)
    counts = sum((future.result() for future in running), Counter[str]())
    print(f"{clients} clients: {counts.total() / seconds:.0f} requests/s, {dict(counts)}; MB every 10 s: {memory}")
    return counts.total() / seconds


with serving(sys.argv[1]) as (server, port):
    client(port, time.monotonic() + 5)  # compiles the kernels
    alone = load(server, port, 1, 10)
    print(f"{load(server, port, 32, 60) / alone:.1f} times one client's throughput")
