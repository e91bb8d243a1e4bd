"""The processes of a benchmark: a command, with what it cost, or a server."""

import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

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
def serving(model: object, *flags: str) -> Iterator[tuple[subprocess.Popen[str], int]]:
    """A process of `condgen serve`, and its port."""
    command = [sys.executable, "-m", "condgen", "serve", str(model), "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = next(found[1] for line in server.stderr if (found := re.search(r"Serving on .*:(\d+)/", line)))
            threading.Thread(target=server.stderr.read, daemon=True).start()  # or its warnings would fill the pipe
            yield server, int(port)
        finally:
            server.terminate()


@contextmanager
def mock_llm(respond: Callable[[dict[str, Any]], object]) -> Iterator[str]:
    """The address of a local server that answers each request for a chat completion with `respond(request)`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            response = respond(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            with suppress(OSError):  # the client was killed
                self.send_response(200)
                self.end_headers()
                self.wfile.write(json.dumps(response).encode())

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket.listen(128)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()
