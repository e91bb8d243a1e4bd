"""Runs a command for a benchmark, and reports what it cost."""

import os
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Finished:
    output: str
    seconds: float
    megabytes: float  # at the peak


def run(*command: object, folder: Path | None = None, **environment: str) -> Finished:
    with tempfile.TemporaryFile("w+") as log:
        began = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)), cwd=folder, stdout=log, stderr=log, env=os.environ | environment
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - began, status
        log.seek(0)
        if status:
            raise SystemExit(f"{command} failed:\n{log.read()[-3000:]}")
        return Finished(log.read(), seconds, usage.ru_maxrss / 1024)
