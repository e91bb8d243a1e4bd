"""A local server that speaks OpenAI's chat completions, and misbehaves on request."""

import json
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HANG = object()


@dataclass
class Raw:
    """A whole response, in place of an answer's text. A `body` that is a generator is sent as server-sent events."""

    body: object
    status: int = 200
    headers: dict = field(default_factory=dict)


def completion(content, finish_reason="stop", **more):
    choice = {"message": {"role": "assistant", "content": content, **more}, "finish_reason": finish_reason}
    return Raw({"choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": 3}})


def chunk(delta, finish_reason=None):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def error(status, message="no"):
    return Raw({"error": {"message": message}}, status, {"retry-after-ms": "1"})


class MockLlm(ThreadingHTTPServer):
    """`answer` maps a user's message to a text, a `Raw` or `HANG`. `first` has other replies for a message's first
    requests."""

    request_queue_size = 64

    def __init__(self, answer):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address, self.answer, self.first = f"http://127.0.0.1:{self.server_port}/v1", answer, {}
        self.models, self.requests, self.headers, self.closing = ["mock"], [], [], threading.Event()

    @property
    def asked(self):
        return Counter(request["messages"][-1]["content"] for request in self.requests if request)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(None)
        self._send(Raw({"data": [{"id": name} for name in self.server.models]}))

    def do_POST(self):
        self.server.requests.append(request := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.server.headers.append(self.headers)
        message = str(request["messages"][-1]["content"])
        reply = self.server.first[message].pop(0) if self.server.first.get(message) else self.server.answer(message)
        if reply is HANG:
            self.server.closing.wait()
        else:
            self._send(reply if isinstance(reply, Raw) else completion(reply))

    def _send(self, reply):
        with suppress(OSError):  # the client has left
            self.send_response(reply.status)
            for name, value in {"Content-Type": "application/json", **reply.headers}.items():
                self.send_header(name, value)
            self.end_headers()
            if isinstance(reply.body, Iterator):
                for event in reply.body:
                    self.wfile.write(b": ping\r\n\r\ndata: %s\r\n\r\n" % _as_bytes(event))
            else:
                self.wfile.write(_as_bytes(reply.body))

    def log_message(self, *_):
        pass


def _as_bytes(body):
    return (body if isinstance(body, str) else json.dumps(body, ensure_ascii=False)).encode()


@contextmanager
def mock_llm(answer):
    with MockLlm(answer) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
