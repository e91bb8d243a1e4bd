"""Passes a request for a chat completion on to an LLM at an address, and its answer back, whole or as a stream."""

import asyncio
import json
import logging
import re
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import Any

from fastapi import HTTPException, Response
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from condgen.inference.endpoint import Endpoint, without_key
from condgen.serving import completions

logger = logging.getLogger("condgen")
MAX_WAITING = 256  # half of the server's connections, so that a fallback that hangs leaves the others to the model
_RETRY_HEADERS = "retry-after", "retry-after-ms", "x-should-retry"
_LINE_END = re.compile(rb"\r\n|\r|\n")
_Recorder = Callable[[Mapping[str, Any]], None]


class Relay:
    """It tries each request once, and returns the status of an error, so that only the client retries."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint, self._waiting = endpoint, 0
        self._client = endpoint.async_client().with_options(max_retries=0)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with self._client:
            yield

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Counts a request as waiting for the LLM, or refuses it."""
        if self._waiting >= MAX_WAITING:
            message = f"{MAX_WAITING} requests are waiting for the fallback. Try again shortly."
            raise HTTPException(503, message, {"Retry-After": "1"})
        self._waiting += 1
        try:
            yield
        finally:
            self._waiting -= 1

    async def pass_on(self, body: Mapping[str, Any], fields: Mapping[str, Any], record: _Recorder) -> Response:
        """The LLM's response to `body`, with `fields` set in it. `record` gets its first choice at the end."""
        body = {key: value for key, value in self.endpoint.request.items() if value is not None} | dict(body)
        body |= {"model": self.endpoint.model} if self.endpoint.model else {}
        create = self._client.chat.completions.with_streaming_response.create
        async with AsyncExitStack() as stack:
            stack.enter_context(self.waiting())
            try:
                async with asyncio.timeout(self.endpoint.timeout):
                    answer = await stack.enter_async_context(create(messages=[], model="", extra_body=body))
                    if body.get("stream"):
                        return _Stream(self._events(answer.iter_bytes(), fields, record), stack.pop_all())
                    completion = json.loads(await answer.read())
                if completion.get("error"):
                    return Response(json.dumps(_their_error(502, completion)), 502, None, "application/json")
                record(completion["choices"][0])
            except Exception as error:  # of the connection, or from a body of any shape
                return self._failure(error)
        return Response(json.dumps(completion | fields), media_type="application/json")

    async def _events(
        self, stream: AsyncIterator[bytes], fields: Mapping[str, Any], record: _Recorder
    ) -> AsyncIterator[bytes]:
        """The LLM's events. One that breaks off ends in an error, so that a client does not take it as whole."""
        message, reason = _Deltas(), None
        try:
            async for data in _event_data(stream):
                if data == b"[DONE]":
                    reason = reason or "unknown"
                    break
                chunk = json.loads(data)
                if chunk.get("error"):
                    yield completions.event(_their_error(502, chunk))
                    return
                for choice in chunk.get("choices") or ():
                    if not choice.get("index"):
                        message.add(choice.get("delta") or {})
                        reason = choice.get("finish_reason") or reason
                yield completions.event(chunk | fields)
        except Exception as error:  # of the connection, or from a chunk of any shape
            self._tell_owner(error)
            reason = None
        if reason is None:
            yield completions.event(completions.error(502, "The fallback's answer broke off. Try again."))
            return
        record({"message": message.joined(), "finish_reason": reason})
        yield completions.DONE

    def _failure(self, error: Exception) -> Response:
        import openai

        self._tell_owner(error)
        status, headers = 502, {}
        if isinstance(error, TimeoutError | openai.APITimeoutError):
            status, body = 504, completions.error(504, f"The fallback {self.endpoint.explain(error)}.")
        elif not isinstance(error, openai.APIStatusError) or error.status_code < 400:
            body = completions.error(502, "The fallback cannot be reached, or its answer cannot be read.")
        elif error.status_code in (401, 403):  # no fault of the client's, and the message may quote a part of the key
            headers = {"x-should-retry": "false"}
            body = completions.error(502, "The fallback refused this server's key. Tell the server's owner.")
        else:
            status, body = error.status_code, _their_error(error.status_code, error.body)
            headers = {name: error.response.headers[name] for name in _RETRY_HEADERS if name in error.response.headers}
        return Response(json.dumps(body), status, headers, "application/json")

    def _tell_owner(self, error: Exception) -> None:
        logger.warning(f"The fallback at {self.endpoint.address} {self.endpoint.explain(error)}.")


def _their_error(status: int, body: Any) -> dict[str, Any]:
    """The LLM's error in OpenAI's shape, without the key."""
    theirs = body.get("error", body) if isinstance(body, dict) else body
    if not (isinstance(theirs, dict) and theirs.get("message")):
        theirs = {"message": f"The fallback failed: {theirs}"}
    error = completions.error(status, "")["error"]
    for name in error:
        if (value := theirs.get(name)) is not None:
            error[name] = value if isinstance(value, int) else without_key(str(value))[:2000]
    return {"error": error}


class _Stream(StreamingResponse):
    """Server-sent events, after which `resources` are closed, even if the client leaves before the first."""

    def __init__(self, events: AsyncIterator[bytes], resources: AsyncExitStack) -> None:
        super().__init__(events, headers=completions.STREAM_HEADERS)
        self._resources = resources

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._resources:
            try:
                await super().__call__(scope, receive, send)
            except asyncio.CancelledError:  # the server is stopping, and it is too late for a status
                event = completions.event(completions.error(503, "The server is stopping."))
                await send({"type": "http.response.body", "body": event})


async def _event_data(stream: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """The data of each server-sent event."""
    rest = b""
    async for part in stream:
        *lines, rest = _LINE_END.split(rest + part)
        for line in lines:
            if line.startswith(b"data:") and (data := line.removeprefix(b"data:").strip()):
                yield data


class _Deltas:
    """Joins the chunks of a streamed message."""

    def __init__(self) -> None:
        self._texts: dict[str, list[str]] = defaultdict(list)
        self._calls: dict[int, dict[str, Any]] = {}

    def add(self, delta: Mapping[str, Any]) -> None:
        for name in ("content", "refusal"):
            if delta.get(name):
                self._texts[name].append(str(delta[name]))
        for part in delta.get("tool_calls") or ():
            empty = {"id": part.get("id"), "type": "function", "function": {"name": "", "arguments": ""}}
            function = self._calls.setdefault(part.get("index", 0), empty)["function"]
            for name in function:
                function[name] += (part.get("function") or {}).get(name) or ""

    def joined(self) -> dict[str, Any]:
        message = {"role": "assistant", "content": None} | {name: "".join(parts) for name, parts in self._texts.items()}
        return message | ({"tool_calls": list(self._calls.values())} if self._calls else {})
