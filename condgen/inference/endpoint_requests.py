"""Asks an LLM for many answers side by side, and tells a request that failed from a server that is down."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Any

from condgen.data.chat import write_messages
from condgen.errors import CondgenError
from condgen.extras import import_extra
from condgen.inference.endpoint import KEY, Endpoint
from condgen.inference.endpoint_cache import AnswerCache, Choice

if TYPE_CHECKING:
    from openai import AsyncOpenAI

_PATIENCE = 8  # failures in a row that mean a dead server; fewer where few requests are in flight
_HOPELESS = {  # by status, the remedy for what no other request would get past
    **dict.fromkeys(range(300, 400), "No redirect is followed, so name the final address."),
    401: f"Set its key as {KEY}.",
    **dict.fromkeys([404, 405], "Check the model's name, and the address, which usually ends in /v1."),
}


@dataclass(frozen=True)
class _Reply:
    """What came of one request: a `choice`, or else the cause of its `failure`."""

    choice: Choice | None = None
    tokens: tuple[int, int] = (0, 0)  # read and written, as the server counts them
    failure: str = ""


def request_body(
    model: str | None, prompt: str | None, schema: Mapping[str, Any] | None, fields: Mapping[str, Any]
) -> dict[str, Any]:
    """All of a request but the user's message."""
    format = schema and {"type": "json_schema", "json_schema": {"name": "record", "schema": schema}}
    body = {"model": model, "messages": write_messages(prompt), "temperature": 0, "response_format": format, **fields}
    return {name: value for name, value in body.items() if value is not None}


def ask(
    endpoint: Endpoint, messages: Sequence[str], cache: AnswerCache, on_answer: Callable[[str], None] = lambda _: None
) -> None:
    """Puts the answers to the user's `messages` into the cache. Those that fail get one more try, at the end.

    Raises if the server is down. Failures say so only if their requests began after the latest answer, since slow
    failures gather in flight while the other requests come and go.
    """
    patience = min(3 * endpoint.parallel, _PATIENCE)
    gently = replace(endpoint, parallel=max(endpoint.parallel // 4, 1))  # the load itself may have made them fail
    for is_retry in (False, True):
        due = [text for text in messages if bool(cache.failure(text)) == is_retry and not cache.answer(text)]
        if not due:
            continue
        answered = in_a_row = 0
        with closing(_replies(gently if is_retry else endpoint, due)) as replies:
            for number, (message, reply, ended_before) in enumerate(replies, 1):
                if reply.choice:
                    cache.add_answer(message, reply.choice)
                    endpoint.usage.add(*reply.tokens)
                    on_answer(message)
                    answered, in_a_row = number, 0
                else:
                    cache.add_failure(message, reply.failure)
                    in_a_row += ended_before >= answered
                if in_a_row >= patience and not is_retry:
                    raise CondgenError(
                        f"{endpoint.address} failed {in_a_row} times in a row. It {reply.failure}. Mend that, or for "
                        "a busy server lower --parallel or raise --timeout. Cached answers are not asked for again."
                    )


def _replies(endpoint: Endpoint, messages: Iterable[str]) -> Generator[tuple[str, _Reply, int]]:
    """Each message and its reply, as they come, with the number of replies that came before its request began.

    A request begins only once the caller is done with a reply, so a kill loses no more than `parallel` answers.
    """
    waiting, running, ended = iter(messages), dict["Future[_Reply]", tuple[str, int]](), 0
    body = request_body(endpoint.model, endpoint.prompt, endpoint.schema, endpoint.request)
    with (  # an event loop in a thread of its own, since the caller's may have one already, as in a notebook
        import_extra("anyio.from_thread", "llm").start_blocking_portal() as portal,
        portal.wrap_async_context_manager(endpoint.async_client()) as client,
    ):
        try:
            while True:
                for message in islice(waiting, endpoint.parallel - len(running)):
                    running[portal.start_task_soon(_request, endpoint, client, body, message)] = message, ended
                if not running:
                    return
                for future in sorted(wait(running, return_when=FIRST_COMPLETED).done, key=_raises):
                    message, ended_before = running.pop(future)
                    yield message, future.result(), ended_before
                    ended += 1
        finally:
            for future in running:
                future.cancel()


def _raises(future: Future[_Reply]) -> bool:
    return future.exception() is not None


async def _request(endpoint: Endpoint, client: AsyncOpenAI, body: Mapping[str, Any], message: str) -> _Reply:
    messages: Any = [*body["messages"], {"role": "user", "content": message}]
    fields = {name: value for name, value in body.items() if name not in ("model", "messages")}
    create = client.chat.completions.with_raw_response.create
    try:
        async with asyncio.timeout(endpoint.timeout):  # for all the client's tries together
            response = await create(model=body["model"], messages=messages, extra_body=fields)
    except (TimeoutError, import_extra("openai", "llm").APIError) as error:
        is_down = type(error.__cause__).__name__ == "ConnectError"  # of httpx or its fork, by the client's version
        if remedy := "Start it, or mend the address." if is_down else _HOPELESS.get(getattr(error, "status_code", 0)):
            raise CondgenError(f"{endpoint.address} {endpoint.explain(error)}. {remedy}") from None
        return _Reply(failure=endpoint.explain(error))
    try:
        return _read(json.loads(response.content))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        return _Reply(failure=endpoint.explain(error))


def _read(completion: Any) -> _Reply:
    choice, usage = completion["choices"][0], completion.get("usage") or {}
    if (reason := choice.get("finish_reason")) in ("error", "abort"):
        return _Reply(failure="broke off its answer")
    message = {key: choice["message"].get(key) for key in ("content", "tool_calls", "refusal")}
    tokens = int(usage.get("prompt_tokens") or 0), int(usage.get("completion_tokens") or 0)
    return _Reply({"message": {"role": "assistant", **message}, "finish_reason": reason}, tokens)
