"""How long short requests to `condgen serve` take beside the heaviest that its limits allow.

Run: python benchmarks/heavy_request.py MODEL
"""

import http.client
import json
import select
import sys
import time
from typing import Any

from processes import serving

SHORT = {"inputs": ["Ein Hund bellt."]}
HEAVY = {
    "inputs": [("Ein Hund bellt. " * 625)[:10_000]] * 64,
    "sentences": False,
    "search": {"beam": 20, "min_length": 500, "max_length": 500},
}


def send(port: int, body: dict[str, Any]) -> http.client.HTTPConnection:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("POST", "/generate", json.dumps(body).encode(), {"Content-Type": "application/json"})
    return connection


def seconds_for_short(port: int) -> float:
    began = time.perf_counter()
    assert send(port, SHORT).getresponse().status == 200
    return time.perf_counter() - began


with serving(sys.argv[1]) as (_, port):
    seconds_for_short(port)
    heavy, began, waits = send(port, HEAVY), time.perf_counter(), []
    while time.perf_counter() - began < 20 and not select.select([heavy.sock], [], [], 0.1)[0]:
        waits.append(seconds_for_short(port))
    print(f"{len(waits)} short requests in {time.perf_counter() - began:.0f} s; the slowest took {max(waits):.2f} s")
