"""A local server that speaks OpenAI's chat completions, and misbehaves on request."""

import json
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HANG = object()


@dataclass
class Raw:
    """A whole response, in place of an answer's text."""

    body: object
    status: int = 200
    headers: dict = field(default_factory=dict)


def completion(content, finish_reason="stop", **more):
    choice = {"message": {"role": "assistant", "content": content, **more}, "finish_reason": finish_reason}
    return Raw({"choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": 3}})


def error(status, message="no"):
    return Raw({"error": {"message": message}}, status, {"retry-after-ms": "1"})


class MockLlm(ThreadingHTTPServer):
    """`answer` maps a user's message to a text, a `Raw` or `HANG`. `first` has other replies for a message's first
    requests."""

    request_queue_size = 64

    def __init__(self, answer):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address, self.answer, self.first = f"http://127.0.0.1:{self.server_port}/v1", answer, {}
        self.models, self.requests, self.keys, self.closing = ["mock"], [], set(), threading.Event()

    @property
    def asked(self):
        return Counter(request["messages"][-1]["content"] for request in self.requests if request)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(None)
        self._send(Raw({"data": [{"id": name} for name in self.server.models]}))

    def do_POST(self):
        self.server.requests.append(request := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.server.keys.add(self.headers["Authorization"])
        message = request["messages"][-1]["content"]
        reply = self.server.first[message].pop(0) if self.server.first.get(message) else self.server.answer(message)
        if reply is HANG:
            self.server.closing.wait()
        else:
            self._send(reply if isinstance(reply, Raw) else completion(reply))

    def _send(self, reply):
        body = (reply.body if isinstance(reply.body, str) else json.dumps(reply.body)).encode()
        with suppress(OSError):
            self.send_response(reply.status)
            for name, value in {
                "Content-Type": "application/json",
                "Content-Length": len(body),
                **reply.headers,
            }.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def mock_llm(answer):
    with MockLlm(answer) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
