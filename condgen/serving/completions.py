"""The bodies of OpenAI's chat completions: a request's parameters, a completion, its stream, and an error."""

import json
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from condgen.errors import CondgenError

MAX_CHOICES = 20
DONE = b"data: [DONE]\n\n"
STREAM_HEADERS = {"Content-Type": "text/event-stream; charset=utf-8", "Cache-Control": "no-cache"}
# These change nothing in the model's most probable answer.
_HARMLESS = {"temperature", "top_p", "seed", "reasoning_effort", "verbosity", "prediction", "parallel_tool_calls"}
_HARMLESS |= {"user", "safety_identifier", "metadata", "store", "service_tier"}
_HARMLESS |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
# And these are harmless at the value that turns them off.
_OFF = {"frequency_penalty": 0, "presence_penalty": 0, "logprobs": False, "top_logprobs": 0, "logit_bias": {}}
_OFF |= {"modalities": ["text"]}


class ChatRequest(BaseModel):
    """The parameters that the model obeys. Others are kept for the fallback."""

    model_config = ConfigDict(extra="allow", strict=True)

    messages: list[dict[str, Any]] = Field(min_length=1)
    model: str = ""
    """Names the task, if there are several."""
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    response_format: dict[str, Any] | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    n: int | None = Field(default=None, ge=1)
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    stop: str | list[str] | None = None


@dataclass(frozen=True)
class Wanted:
    """What a request wants of its answer.

    Attributes:
        is_json: Whether it must be a JSON object.
        schema: The JSON Schema that it must fit, if any.
        tool: The function whose arguments it is, if any.
    """

    choices: int
    max_tokens: int | None
    stops: Sequence[str]
    is_json: bool = False
    schema: Any = None
    tool: str | None = None


def read_wanted(request: ChatRequest) -> Wanted:
    """Raises a `CondgenError` for a parameter that no model here obeys."""
    for name, value in (request.model_extra or {}).items():
        if name not in _HARMLESS and value not in (None, _OFF.get(name)):
            raise CondgenError(f"it does not obey the parameter {name!r:.40}")
    stops = [stop for stop in ([request.stop] if isinstance(request.stop, str) else request.stop or []) if stop]
    if (request.n or 1) > MAX_CHOICES or len(stops) > MAX_CHOICES:
        raise CondgenError(f"it takes up to {MAX_CHOICES} for 'n', and as many sequences in 'stop'")
    limits = request.n or 1, min(filter(None, [request.max_tokens, request.max_completion_tokens]), default=None), stops
    if function := _function_to_call(request):
        return Wanted(*limits, is_json=True, schema=function.get("parameters") or {}, tool=function["name"])
    match request.response_format:
        case None | {"type": "text"}:
            return Wanted(*limits)
        case {"type": "json_object"} if len(request.response_format) == 1:  # llama.cpp takes a schema there
            return Wanted(*limits, is_json=True)
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return Wanted(*limits, is_json=True, schema=schema)
    raise CondgenError("it takes as 'response_format' only text, json_object, or json_schema with a schema")


def _function_to_call(request: ChatRequest) -> dict[str, Any] | None:
    """The one function that the request allows, if it has tools."""
    tools = request.tools or []
    match request.tool_choice:
        case "none":
            return None
        case None | "auto" if not tools:
            return None
        case {"type": "function", "function": {"name": name}}:
            tools = [tool for tool in tools if isinstance(f := tool.get("function"), dict) and f.get("name") == name]
        case None | "auto" | "required":
            pass
        case _:
            tools = []
    match tools:
        case [{"type": "function", "function": {"name": str()} as function}]:
            return dict(function)
    raise CondgenError("it cannot choose a tool, and 'tools' and 'tool_choice' do not leave it just one")


def choice(text: str, tool: str | None, *, finished: bool) -> dict[str, Any]:
    """A choice whose message says `text`, or calls `tool` with it."""
    message: dict[str, Any] = {"role": "assistant", "content": None if tool else text, "refusal": None}
    if tool:
        function = {"name": tool, "arguments": text}
        message["tool_calls"] = [{"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}]
    reason = "length" if not finished else "tool_calls" if tool else "stop"
    return {"message": message, "logprobs": None, "finish_reason": reason}


def completion(choices: Sequence[dict[str, Any]], read: int, written: int) -> dict[str, Any]:
    """`read` and `written` count tokens."""
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "choices": [{"index": index, **choice} for index, choice in enumerate(choices)],
        "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
    }


def as_events(completion: Mapping[str, Any], *, with_usage: bool) -> Iterator[bytes]:
    """A whole completion as a stream. Each message comes in one chunk, since only a whole one has a confidence."""
    head = {key: value for key, value in completion.items() if key != "usage"} | {"object": "chat.completion.chunk"}
    for choice in completion["choices"]:
        delta = dict(choice["message"])
        if "tool_calls" in delta:
            delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(delta["tool_calls"])]
        for part, reason in ((delta, None), ({}, choice["finish_reason"])):
            chunk = {"index": choice["index"], "delta": part, "logprobs": None, "finish_reason": reason}
            yield event(head | {"choices": [chunk]})
    if with_usage:
        yield event(head | {"choices": [], "usage": completion["usage"]})
    yield DONE


def event(data: Mapping[str, Any]) -> bytes:
    return f"data: {json.dumps(data)}\n\n".encode()


def error(status: int, message: str, code: Any = None, param: Any = None) -> dict[str, Any]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}
