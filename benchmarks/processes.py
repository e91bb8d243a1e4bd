"""The processes of a benchmark: a command, with what it cost, or a server."""

import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Finished:
    output: str
    log: str  # standard error
    seconds: float
    megabytes: float  # the peak PSS of the process and its children together, sampled twice a second


def run(*command: object, folder: Path | None = None, **environment: str) -> Finished:
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as log:
        began, peak, ended = time.perf_counter(), [0], threading.Event()
        process = psutil.Popen(
            list(map(str, command)),
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=log,
            env=os.environ | environment,
        )

        def watch_memory() -> None:
            while not ended.wait(0.5):
                with suppress(psutil.Error):
                    peak.append(sum(each.memory_full_info().pss for each in (process, *process.children(True))))

        threading.Thread(target=watch_memory, daemon=True).start()
        _, status = os.waitpid(process.pid, 0)
        seconds = time.perf_counter() - began
        ended.set()
        output.seek(0)
        log.seek(0)
        if status:
            raise SystemExit(f"{command} failed:\n{log.read()[-3000:]}")
        return Finished(output.read(), log.read(), seconds, max(peak) / 2**20)


def run_condgen(*arguments: object) -> Finished:
    return run(sys.executable, "-m", "condgen", *arguments)


@contextmanager
def serving(model: str) -> Iterator[tuple[subprocess.Popen[str], int]]:
    """A process of `condgen serve`, and its port."""
    command = [sys.executable, "-m", "condgen", "serve", model, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield server, int(re.findall(r":(\d+)/", server.stderr.readline())[0])
        finally:
            server.terminate()
