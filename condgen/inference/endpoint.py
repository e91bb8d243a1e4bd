"""An LLM behind an address: where it is, what it is asked, and the official clients that reach it."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TYPE_CHECKING, Any

from condgen.config.address import MAX_PARALLEL, base_url, is_address
from condgen.errors import CondgenError
from condgen.extras import import_extra

if TYPE_CHECKING:
    from openai import AsyncOpenAI, OpenAI

KEY = "OPENAI_API_KEY"
_RETRIES = 4  # of a 408, 409, 429 or 5xx, or a lost connection; the client pauses for about 7 seconds in all


@dataclass
class Usage:
    """The answers that an LLM gave, and the tokens that it read and wrote for them, as its server counts those."""

    answers: int = 0
    read: int = 0
    written: int = 0

    def add(self, read: int, written: int) -> None:
        self.answers, self.read, self.written = self.answers + 1, self.read + read, self.written + written

    def __str__(self) -> str:
        tokens = f", for which it read {self.read:,} tokens and wrote {self.written:,}" * bool(self.read)
        return f"{self.answers:,} answer{'s' * (self.answers != 1)}{tokens}"


@dataclass(frozen=True)
class Endpoint:
    """A server that speaks OpenAI's chat completions, as a teacher or a fallback. Its key is in OPENAI_API_KEY.

    Attributes:
        address: As in "http://127.0.0.1:8080/v1".
        model: The model's name there. By default the only one that the server lists.
        prompt: The system prompt's text. For a fallback, by default the one that the model remembers.
        schema: A JSON Schema, sent as `response_format`. For a fallback, by default the model's.
        request: Further fields of each request, as {"max_tokens": 200}. The temperature is 0; None leaves a field out.
        parallel: The most requests in flight.
        timeout: The seconds that one answer may take.
        cache: Whether answers are kept on disk, so that no request is paid for twice.
        usage: The `answers` that it has given as a fallback, with the tokens `read` and `written`.
    """

    address: str
    model: str | None = None
    prompt: str | None = None
    _: KW_ONLY
    schema: Mapping[str, Any] | None = field(default=None, hash=False)
    request: Mapping[str, Any] = field(default_factory=dict, hash=False)
    parallel: int = 8
    timeout: float = 60
    cache: bool = True
    usage: Usage = field(default_factory=Usage, compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "address", base_url(self.address))
        if not isinstance(self.prompt, str | None):
            raise CondgenError("An Endpoint's prompt is the text itself. Read its file first.")
        if not isinstance(self.schema, Mapping | None):
            raise CondgenError("An Endpoint's schema is a dict. Read its file, or call model_json_schema(), first.")
        if not (isinstance(self.parallel, int) and 1 <= self.parallel <= MAX_PARALLEL):
            raise CondgenError(f"parallel must be from 1 to {MAX_PARALLEL} requests, not {self.parallel!r}.")
        if not (isinstance(self.timeout, int | float) and 0 < self.timeout <= 86_400):
            raise CondgenError(f"timeout must be a number of seconds, up to a day, not {self.timeout!r}.")
        if taken := self.request.keys() & {"model", "messages", "stream"}:
            raise CondgenError(f"The field '{min(taken)}' of a request is set by condgen. Leave it out.")

    def client(self) -> OpenAI:
        """A new official client. It follows no redirect, so the key and the inputs reach this address alone."""
        openai = import_extra("openai", "llm")
        return openai.OpenAI(**self._client_options(openai.DefaultHttpxClient))

    def async_client(self) -> AsyncOpenAI:
        """As `client`, for asyncio."""
        openai = import_extra("openai", "llm")
        return openai.AsyncOpenAI(**self._client_options(openai.DefaultAsyncHttpxClient))

    def named(self) -> Endpoint:
        """The endpoint with a `model`. If it has none, the server is asked for the one that it serves."""
        if self.model:
            return self
        remedy = "Name one with --teacher-model or --fallback-model, or as 'model'."
        with self.client() as client:
            try:
                names = [str(model.id) for model in client.with_options(max_retries=0).models.list().data]
            except (import_extra("openai", "llm").APIError, AttributeError, TypeError, ValueError) as error:
                raise CondgenError(f"{self.address} {self.explain(error)}, so its model is unknown. {remedy}") from None
        if len(names) != 1:
            raise CondgenError(f"{self.address} serves {len(names):,} models: {names!s:.200}. {remedy}")
        return replace(self, model=names[0])

    def explain(self, error: Exception) -> str:
        """What the server did, in words that follow its address. They never hold the key."""
        openai = import_extra("openai", "llm")
        if isinstance(error, TimeoutError | openai.APITimeoutError):
            return f"gave no answer in {self.timeout:g} seconds"
        if isinstance(error, openai.APIConnectionError):
            return f"cannot be reached ({_quoted(error.__cause__ or error)})"
        if isinstance(error, openai.APIStatusError):
            message = error.body.get("message", error.body) if isinstance(error.body, dict) else error.body
            return f"answered {error.status_code} ({_quoted(message or error.response.reason_phrase)})"
        return "answered in another form than OpenAI's"

    def _client_options(self, http_client: Any) -> dict[str, Any]:
        # A proxy from the environment would read the key, unless TLS hides it.
        http = http_client(follow_redirects=False, trust_env=self.address.startswith("https"))
        options = {"base_url": self.address, "timeout": self.timeout, "max_retries": _RETRIES, "http_client": http}
        return options | {"api_key": _key() or "none"}


def as_endpoint(name: object) -> Endpoint | None:
    """The endpoint that a teacher or a fallback is, or None if it is a model."""
    return name if isinstance(name, Endpoint) else Endpoint(str(name)) if is_address(name) else None


def _key() -> str:
    key = os.environ.get(KEY, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise CondgenError(f"{KEY} holds a line break or a letter that is not ASCII. Copy the key anew.")
    return key


def without_key(text: str) -> str:
    """A server may echo the key in its errors."""
    return text.replace(key, KEY) if (key := _key()) else text


def _quoted(message: object) -> str:
    """Another program's message: short, on one line, and without the key."""
    line = " ".join(without_key(str(message)).split())
    return json.dumps(line[:200], ensure_ascii=False)[1:-1].replace('\\"', '"')
