"""The routes of the HTTP API, and the checks on a request's body."""

import asyncio
import os
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager, nullcontext
from dataclasses import asdict
from functools import partial
from importlib import metadata
from typing import TYPE_CHECKING, Any, TypeVar

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError, StarletteHTTPException
from fastapi.routing import APIRoute
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from condgen.config.search import folder_and_task
from condgen.data.codec import Codec
from condgen.data.examples import Example
from condgen.data.readers.structured import parse_json
from condgen.errors import CondgenError, suggest
from condgen.inference.results import Generation
from condgen.options import dotted
from condgen.serving import messages, page
from condgen.serving.access import is_openai, refusal
from condgen.serving.chat import Chat
from condgen.serving.completions import ChatRequest
from condgen.serving.fallback import open_fallback
from condgen.serving.messages import as_examples, as_targets, describe
from condgen.serving.runner import Runner

if TYPE_CHECKING:
    from condgen.inference.model import Model

_Result = TypeVar("_Result")
# A page of another origin may send "text/plain; json" without the browser asking this server first.
_JSON_TYPE = re.compile(r"application/([\w.-]+\+)?json\s*(;|$)", re.IGNORECASE)
BODY_PAUSE = 10  # the longest pause within a body, in seconds
BODY_SECONDS = 120  # for a whole body
_ERRORS = {
    400: "The body is not JSON",
    408: "The body stalled",
    413: "The body is too large",
    422: "Bad input",
    503: "The queue is full",
}
_RESPONSES: Any = {status: {"model": messages.Refusal, "description": about} for status, about in _ERRORS.items()}


def make_app(
    model: "Model",
    example: Any = None,
    fallback: Any = None,
    log: str | os.PathLike[str] | None = None,
    prompt: str | None = None,
) -> FastAPI:
    """An ASGI application for `model`. The other arguments are as `serve` takes them."""
    description = describe(model, example, has_fallback=fallback is not None)
    runner, second = Runner(model), open_fallback(model, fallback, log, prompt)
    chat = Chat(runner, description.name, second, prompt or (second.prompt if second else None))

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with runner.running(), second.running() if second else nullcontext():
            yield

    # FastAPI's own documentation pages load scripts from elsewhere, so only /openapi.json is served.
    app = FastAPI(
        title="condgen", version=metadata.version("condgen"), lifespan=lifespan, docs_url=None, redoc_url=None
    )
    app.router.route_class = _Route
    app.add_middleware(_BodyLimit, limit=description.max_body)
    for kind in (CondgenError, RequestValidationError, StarletteHTTPException):
        app.add_exception_handler(kind, partial(_refusal, model.config.search.other_models))
    app.add_exception_handler(500, lambda request, _: refusal(request.scope, 500, "The server failed. See its output."))

    @app.post("/generate", responses=_RESPONSES)
    async def generate(request: messages.GenerateRequest, connection: Request) -> messages.GenerateResponse:
        """One output for each input, as `condgen generate` gives it."""
        task, codec = model.task_name(request.task), model.codec(request.task)
        search = request.search.model_dump(exclude_none=True)
        if second and (search or request.sentences is not None):
            await run_in_threadpool(second.check, task, sentences=request.sentences, **search)
        with as_examples(codec, request.inputs) as examples:
            outputs = await _unless_gone(connection, runner.generate(task, examples, request.sentences, **search))
            if second:
                outputs = await _unless_gone(connection, second.complete(task, examples, outputs))
            warnings = await run_in_threadpool(_input_warnings, codec, examples)
        found = [
            asdict(output) | {"warnings": about_input + _output_warnings(output)}
            for output, about_input in zip(outputs, warnings, strict=True)
        ]
        return messages.GenerateResponse.model_validate({"outputs": found})

    @app.post("/score", responses=_RESPONSES, response_model_exclude_defaults=True)
    async def score(request: messages.ScoreRequest, connection: Request) -> messages.ScoreResponse:
        """The natural log of each target's probability, given its input."""
        task, codec = model.task_name(request.task), model.codec(request.task)
        inputs, targets = request.inputs, as_targets(codec, request.targets)
        if len(inputs) != len(targets):
            raise CondgenError(f"There are {len(inputs)} inputs but {len(targets)} targets. They must match.")
        with as_examples(codec, inputs) as examples:
            log_probs = await _unless_gone(connection, runner.score(task, examples, targets))
            warnings = await run_in_threadpool(_input_warnings, codec, examples)
        placed = [f"input {number}: {text}" for number, texts in enumerate(warnings, 1) for text in texts]
        return messages.ScoreResponse(log_probs=list(log_probs), warnings=placed)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: ChatRequest, connection: Request) -> Response:
        """As OpenAI's, with `confidence`, `accepted` and `answered_by` beside `choices`."""
        return await _unless_gone(connection, chat.respond(request))

    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        """As OpenAI's: the model's name, or those of its tasks if it has several."""
        return {"object": "list", "data": list(chat.models.values())}

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> dict[str, Any]:
        if name not in chat.models:
            raise HTTPException(404, f"There is no model {name!r:.80}. {suggest(name[:80], chat.models)}")
        return chat.models[name]

    @app.get("/model")
    async def about() -> messages.ModelInfo:
        """The model's name, and what each task takes."""
        return description

    @app.get("/health")
    async def health() -> messages.Health:
        """Answers at once, however long the queue is."""
        tasks = {
            name: {source: info.extensions for source, info in task.sources.items()}
            for name, task in description.tasks.items()
        }
        return messages.Health(waiting=runner.batcher.waiting, tasks=tasks)

    app.include_router(page.router)
    return app


async def _unless_gone(connection: Request, work: Awaitable[_Result]) -> _Result:
    """The result of `work`, which is cancelled if the client leaves first."""
    result = asyncio.ensure_future(work)
    left = asyncio.ensure_future(connection.receive())  # after the body, all that can come is a disconnect
    try:
        await asyncio.wait([result, left], return_when=asyncio.FIRST_COMPLETED)
        if not result.done():
            raise HTTPException(503, "The client left.")
        return result.result()
    finally:
        result.cancel()
        left.cancel()


def _input_warnings(codec: Codec, examples: Sequence[Example]) -> list[list[str]]:
    """For each example, its featurizers' warnings."""
    values = ([] if codec.is_blank(example) else codec.values(example) for example in examples)
    return [[text for featurizer, value in pairs for text in featurizer.input_warnings(value)] for pairs in values]


def _output_warnings(output: Generation) -> list[str]:
    if output.answered_by == "model" and not output.accepted:
        return ["The fallback gave no usable answer, so this is the model's own, which it does not accept."]
    if output.finished:
        return []
    return ["The output was cut off at the length limit." if output.tokens else "No output keeps the constraints."]


def _refusal(other_models: Sequence[Any], request: Request, error: Exception) -> Response:
    """The response to bad input. It calls the `other_models` by their names, and not by their paths."""
    if isinstance(error, StarletteHTTPException):
        return refusal(request.scope, error.status_code, error.detail, error.headers)
    faults = error.errors()[:5] if isinstance(error, RequestValidationError) else []
    detail = " ".join(f"{dotted(fault['loc'][1:]) or 'The body'}: {fault['msg']}." for fault in faults) or str(error)
    for other in filter(None, other_models):
        folder, _ = folder_and_task(other)
        detail = detail.replace(str(folder), folder.name)
    return refusal(request.scope, 400 if is_openai(request.scope) else 422, detail)


class _Request(Request):
    async def json(self) -> Any:
        """Parses the body as a data file is parsed, so that a number such as 3.50 stays as it is written."""
        try:
            return parse_json((await self.body()).decode("utf-8-sig"), "The body")
        except (CondgenError, UnicodeError) as error:
            raise HTTPException(400, str(error)[:2000].encode(errors="replace").decode()) from None


class _Route(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def handle(request: Request) -> Response:
            if request.method == "POST" and not _JSON_TYPE.match(request.headers.get("content-type", "")):
                raise HTTPException(400, "Send JSON, with the header 'Content-Type: application/json'.")
            return await handler(_Request(request.scope, request.receive))

        return handle


class _BodyLimit:
    """Limits the body's time, and its size by counting bytes as they arrive, since it need not declare its length."""

    def __init__(self, app: ASGIApp, limit: int) -> None:
        self.app, self.limit = app, limit

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        size, is_arriving, deadline = 0, scope["type"] == "http", time.monotonic() + BODY_SECONDS

        async def counted() -> Message:
            nonlocal size, is_arriving
            try:
                async with asyncio.timeout(min(BODY_PAUSE, deadline - time.monotonic()) if is_arriving else None):
                    message = await receive()
            except TimeoutError:
                raise HTTPException(408, "The body stalled. Send it again.", {"Connection": "close"}) from None
            size, is_arriving = size + len(message.get("body", b"")), message.get("more_body", False)
            if size > self.limit:
                raise HTTPException(413, f"The body is over the limit of {self.limit:,} bytes. Send less at once.")
            return message

        try:
            await self.app(scope, counted, send)
        except asyncio.CancelledError:  # the server is stopping, and this request has had its time to end
            if scope["type"] != "http":
                raise
            await refusal(scope, 503, "The server is stopping.")(scope, receive, send)
