"""The routes of the HTTP API, and the checks on a request's body."""

import asyncio
import json
import queue
import re
import time
from collections.abc import AsyncIterator, Callable, Collection, Coroutine, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import asdict
from functools import partial
from importlib import metadata, resources
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.routing import APIRoute
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from condgen.config.search import SearchOptions, folder_and_task
from condgen.data.codec import Codec
from condgen.data.examples import Example
from condgen.data.facts import check_splittable, pieces_of
from condgen.data.readers.structured import parse_json
from condgen.errors import CondgenError
from condgen.inference.results import Generation
from condgen.options import dotted
from condgen.serving import messages
from condgen.serving.batcher import MAX_WAITING, Batcher, Job
from condgen.serving.messages import MAX_BODY, MAX_PIECES, as_examples, as_targets, describe

if TYPE_CHECKING:
    from condgen.inference.model import Model

_FILE_COST = 1000  # a picture is about as much work as a text of so many bytes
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


def make_app(model: "Model", example: Any = None, fallback: Any = None) -> FastAPI:
    """An ASGI application for `model`. `example` and `fallback` are as `serve` takes them."""
    description = describe(model, example)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        app.state.batcher = Batcher()
        yield
        app.state.batcher.close()

    # FastAPI's own documentation pages load scripts from elsewhere, so only /openapi.json is served.
    app = FastAPI(
        title="condgen", version=metadata.version("condgen"), lifespan=lifespan, docs_url=None, redoc_url=None
    )
    app.router.route_class = _Route
    app.add_middleware(_BodyLimit)
    for kind in (CondgenError, RequestValidationError):
        app.add_exception_handler(kind, partial(_refusal, [*model.config.search.other_models, fallback]))

    async def run(job: Job, connection: Request) -> Sequence[Any]:
        try:
            result = asyncio.wrap_future(app.state.batcher.submit(job))
        except queue.Full:
            message = f"{MAX_WAITING} requests are waiting. Try again shortly."
            raise HTTPException(503, message, {"Retry-After": "1"}) from None
        left = asyncio.ensure_future(connection.receive())  # after the body, all that can come is a disconnect
        try:
            await asyncio.wait([result, left], return_when=asyncio.FIRST_COMPLETED)
            if not result.done():
                raise HTTPException(503, "The client left.")
            return result.result()
        finally:
            result.cancel()
            left.cancel()

    @app.post("/generate", responses=_RESPONSES)
    async def generate(request: messages.GenerateRequest, connection: Request) -> messages.GenerateResponse:
        """One output for each input, as `condgen generate` gives it."""
        task, codec = model.task_name(request.task), model.codec(request.task)
        search = request.search.model_dump(exclude_none=True)
        seeded = search.get("seed", model.config.search.seed) is not None  # a sample depends on its input's place
        key = object() if seeded else (task, request.sentences, request.search.model_dump_json())
        options = model.config.search.changed(search)
        stream = partial(model.stream, task=task, sentences=request.sentences, fallback=fallback, **search)
        with as_examples(codec, request.inputs) as examples:
            costs = await run_in_threadpool(_search_costs, model, task, examples, request.sentences, options)
            outputs = await run(Job(key, stream, examples, costs), connection)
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

        def score_pairs(slices: Iterable[list[Any]]) -> Iterator[list[float]]:
            return (model.score(*zip(*pairs, strict=True), task=task) for pairs in slices)

        with as_examples(codec, inputs) as examples:
            pairs = list(zip(examples, targets, strict=True))
            costs = [_cost(codec, example, 1 + _bytes(target)) for example, target in pairs]
            log_probs = await run(Job(task, score_pairs, pairs, costs), connection)
            warnings = await run_in_threadpool(_input_warnings, codec, examples)
        placed = [f"input {number}: {text}" for number, texts in enumerate(warnings, 1) for text in texts]
        return messages.ScoreResponse(log_probs=list(log_probs), warnings=placed)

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
        return messages.Health(waiting=app.state.batcher.waiting, tasks=tasks)

    @app.get("/", include_in_schema=False)
    async def page() -> HTMLResponse:
        return HTMLResponse(resources.files(__package__).joinpath("page.html").read_bytes())

    return app


def _search_costs(
    model: "Model", task: str, examples: Sequence[Example], sentences: bool | str | None, options: SearchOptions
) -> list[float]:
    """The most work that each input's search may be."""
    codec, facts, costs = model.codec(task), model.facts[task], []
    if sentences:
        check_splittable(codec)
    hypotheses = max(options.beam, options.n_candidates) * (1 + len(options.require) + len(options.require_fields))
    forced = len(options.prefix) + sum(map(len, options.require))
    for example in examples:
        pieces = sum(1 for _ in islice(pieces_of(example, codec, facts, sentences), MAX_PIECES + 1))
        if pieces > MAX_PIECES:
            raise CondgenError(f"{example.place}: it has over {MAX_PIECES} sentences or pieces. Send less at once.")
        usual_limit = facts.output_limit(_size(codec, example) // max(pieces, 1))
        length = options.max_length or max(usual_limit + forced, options.min_length)
        costs.append(_cost(codec, example, pieces * hypotheses * length))
    return costs


def _cost(codec: Codec, example: Example, steps: int) -> float:
    """The work for an input, in steps. Encoding a byte is about one, and attending to 400 doubles each later one."""
    files = sum(isinstance(value, Path) for _, value in codec.values(example))
    size = _size(codec, example) + files * _FILE_COST
    return size + steps * (1 + size / 400)


def _size(codec: Codec, example: Example) -> int:
    """An estimate of an input's positions that needs no featurizing: the bytes of a text, the kilobytes of a file."""
    values = (value for _, value in codec.values(example))
    return sum(value.stat().st_size // 1000 if isinstance(value, Path) else _bytes(str(value)) for value in values)


def _bytes(text: str) -> int:
    return len(text.encode(errors="replace"))


def _input_warnings(codec: Codec, examples: Sequence[Example]) -> list[list[str]]:
    """For each example, its featurizers' warnings."""
    values = ([] if codec.is_blank(example) else codec.values(example) for example in examples)
    return [[text for featurizer, value in pairs for text in featurizer.input_warnings(value)] for pairs in values]


def _output_warnings(output: Generation) -> list[str]:
    if output.finished:
        return []
    return ["The output was cut off at the length limit." if output.tokens else "No output keeps the constraints."]


def _refusal(other_models: Sequence[Any], request: Request, error: Exception) -> Response:
    """The response to bad input. It calls the `other_models` by their names, and not by their paths."""
    faults = error.errors()[:5] if isinstance(error, RequestValidationError) else []
    detail = " ".join(f"{dotted(fault['loc'][1:]) or 'The body'}: {fault['msg']}." for fault in faults) or str(error)
    for other in filter(None, other_models):
        folder, _ = folder_and_task(other)
        detail = detail.replace(str(folder), folder.name)
    return Response(json.dumps({"detail": detail[:2000]}), 422, media_type="application/json")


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
            if request.method == "POST" and "json" not in request.headers.get("content-type", "").lower():
                raise HTTPException(400, "Send JSON, with the header 'Content-Type: application/json'.")
            return await handler(_Request(request.scope, request.receive))

        return handle


class HostCheck:
    """Refuses a request that calls the server by another name than one of `hosts`. That stops DNS rebinding."""

    def __init__(self, app: ASGIApp, hosts: Collection[str]) -> None:
        self.app, self.hosts = app, hosts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        respond = self.app
        if scope["type"] == "http":
            host = re.sub(r":\d+$", "", Request(scope).headers.get("host", "")).lower()
            if host not in self.hosts:
                respond = JSONResponse({"detail": f"The Host must be one of {', '.join(sorted(self.hosts))}."}, 400)
        await respond(scope, receive, send)


class _BodyLimit:
    """Limits the body's time, and its size by counting bytes as they arrive, since it need not declare its length."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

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
            if size > MAX_BODY:
                raise HTTPException(413, f"The body is over the limit of {MAX_BODY:,} bytes. Send less at once.")
            return message

        try:
            await self.app(scope, counted, send)
        except asyncio.CancelledError:  # the server is stopping, and this request has had its time to end
            if scope["type"] != "http":
                raise
            await JSONResponse({"detail": "The server is stopping."}, 503)(scope, receive, send)
