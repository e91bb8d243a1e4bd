"""Chat completions: which requests a model may answer, its answer, and what becomes of the others."""

import json
import math
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from fastapi import HTTPException, Response
from fastapi.concurrency import run_in_threadpool

from condgen.data.chat import Prompt, as_system_prompt, read_prompt, write_messages
from condgen.data.codec import Codec
from condgen.data.examples import Example
from condgen.data.schemas import schema_of
from condgen.errors import CondgenError, suggest
from condgen.inference.results import Generation
from condgen.serving import completions, schemas
from condgen.serving.completions import ChatRequest, Wanted, read_wanted
from condgen.serving.fallback import EndpointFallback, Fallback, ModelFallback
from condgen.serving.messages import as_examples
from condgen.serving.runner import Runner

_FAR_LONGER = 4  # times the longest input of training. A search may take minutes there, and proves nothing.


class _UnknownModel(CondgenError):
    """A request that names none of the tasks."""


@dataclass(frozen=True)
class _Question:
    """A request of one turn for one of the model's tasks.

    Attributes:
        is_known: Whether its system prompt is known to ask for the task's job.
    """

    task: str
    prompt: Prompt
    wanted: Wanted
    is_known: bool


@dataclass(frozen=True)
class _Answer:
    """A model's choices, with the tokens that it `read` and has `written`."""

    choices: list[dict[str, Any]]
    read: int
    written: int
    confidence: float | None
    accepted: bool | None


class Chat:
    """Answers requests for chat completions. `prompt` is a system prompt that asks for the model's job.

    Attributes:
        models: By name, the entries of GET /v1/models.
    """

    def __init__(self, runner: Runner, name: str, fallback: Fallback | None, prompt: str | None) -> None:
        self._runner, self._model, self._fallback = runner, runner.model, fallback
        tasks = list(runner.model.config.tasks)
        self._names = {task: task if len(tasks) > 1 else name for task in tasks}
        given = {as_system_prompt(prompt)} if prompt else set()
        # The system prompts that ask for each task's job. The empty one stands for none.
        self._prompts = {task: {facts.system_prompt or "", *given} for task, facts in runner.model.facts.items()}
        entry = {"object": "model", "created": int(time.time()), "owned_by": "condgen"}
        self.models = {name: {"id": name, **entry} for name in self._names.values()}
        self._writers = {task: _Writer(runner, task, declines_long_inputs=fallback is not None) for task in tasks}
        if isinstance(fallback, ModelFallback):
            self._second_writers = {task: _Writer(fallback.runner, fallback.tasks[task]) for task in tasks}

    async def respond(self, request: ChatRequest) -> Response:
        question = answer = None
        try:
            question = self._question(request)
            answer = await self._first_answer(request, question)
        except _UnknownModel as error:
            refusal: Exception = HTTPException(404, str(error))
        except CondgenError as error:
            refusal = CondgenError(f"The model cannot answer: {str(error).rstrip('.')}.")
        if not (answer and answer.accepted) and (response := await self._hand_over(request, question, answer)):
            return response
        if not (question and answer):
            raise refusal
        verdict = {"confidence": answer.confidence, "accepted": answer.accepted, "answered_by": "model"}
        return _response(request, answer, {"model": self._names[question.task], **verdict})

    def _question(self, request: ChatRequest) -> _Question:
        prompt = read_prompt(request.messages)
        named = [task for task, name in self._names.items() if request.model in (task, name)]
        prompted = [task for task in self._names if prompt.system and prompt.system in self._prompts[task]]
        tasks = named or prompted or list(self._names)
        if len(tasks) != 1:
            raise _UnknownModel(
                f"The model has no task {request.model!r:.80}. {suggest(request.model[:80], self.models)}"
            )
        is_known = prompt.system in self._prompts[tasks[0]] or bool(named and not prompt.system)
        return _Question(tasks[0], prompt, read_wanted(request), is_known)

    async def _first_answer(self, request: ChatRequest, question: _Question) -> _Answer:
        writer, remembered = self._writers[question.task], self._model.facts[question.task].system_prompt
        if question.is_known:
            return await writer.answer(question)
        # A model that learnt from pairs cannot tell what a prompt asks for, but a client that names it has chosen it.
        if remembered is None and self._fallback is None and request.model in self.models:
            return replace(await writer.answer(question), confidence=None, accepted=False)
        if remembered is None:
            raise CondgenError("it does not know this system prompt. If that asks for its job, serve it with --prompt")
        trained = "another" if remembered and question.prompt.system else "a" if remembered else "no"
        raise CondgenError(f"it was trained with {trained} system prompt")

    async def _hand_over(
        self, request: ChatRequest, question: _Question | None, answer: _Answer | None
    ) -> Response | None:
        """The fallback's response; or None if there is no fallback, or it is a model that cannot answer."""
        if (fallback := self._fallback) is None:
            return None
        body = request.model_dump(exclude_unset=True)
        if question and question.is_known and not question.prompt.system:  # an LLM must be told the job
            body["messages"] = [*write_messages(fallback.system_prompt(question.task)), *request.messages]
        verdict = {"confidence": answer and answer.confidence, "accepted": False, "answered_by": "fallback"}
        fields = {"model": request.model, **verdict}  # the fallback's own name may be a path
        record = partial(fallback.record, body)
        if isinstance(fallback, EndpointFallback):
            return await fallback.relay.pass_on(body, fields, record)
        if question:
            writer = self._second_writers[question.task]
            if question.is_known or question.prompt.system == writer.system_prompt:
                with suppress(CondgenError):
                    second = await writer.answer(question)
                    record(second.choices[0])
                    return _response(request, second, fields)
        return None


class _Writer:
    """Writes one task's outputs as a request wants them, or raises a `CondgenError` that says why it cannot."""

    def __init__(self, runner: Runner, task: str, *, declines_long_inputs: bool = False) -> None:
        self._runner, self._task, self._codec = runner, task, runner.model.codec(task)
        facts = runner.model.facts[task]
        self.system_prompt = facts.system_prompt
        longest = facts.longest_source if declines_long_inputs and not facts.piecewise else None
        self._most_tokens = _FAR_LONGER * longest if longest else math.inf
        tokenizer = self._codec.tokenizer
        self._schema = schemas.read_schema(schema_of(tokenizer)) if tokenizer.writes_records else []

    async def answer(self, question: _Question) -> _Answer:
        wanted, codec = question.wanted, self._codec
        if not codec.sources or codec.reads_files:
            raise CondgenError("its input is not a text. Use POST /generate")
        if not question.prompt.user.strip():
            raise CondgenError("the user's message is blank")
        if wanted.is_json and not codec.tokenizer.writes_records:
            raise CondgenError("it writes text, and not JSON")
        schema = None if wanted.schema is None else await run_in_threadpool(self._same_schema, wanted.schema)
        with as_examples(codec, [question.prompt.user]) as examples:
            if (read := await run_in_threadpool(_count_tokens, codec, examples[0])) > self._most_tokens:
                raise CondgenError("the user's message is far longer than any that it learnt from")
            search: dict[str, Any] = {"n_best": wanted.choices} if wanted.choices > 1 else {}
            (best,) = await self._runner.generate(self._task, examples, **search)
        if not (best.text or best.finished):
            raise CondgenError("no output keeps its constraints")
        found = best.n_best or [best]
        outputs = [_shaped(found[index % len(found)], wanted, schema) for index in range(wanted.choices)]
        choices = [completions.choice(output.text, wanted.tool, finished=output.finished) for output in outputs]
        answer = _Answer(choices, read, sum(len(output.tokens) for output in outputs), best.confidence, best.accepted)
        if not outputs[0].finished:
            return replace(answer, confidence=None if best.confidence is None else 0.0, accepted=False)
        return answer if wanted.choices == 1 else replace(answer, confidence=None, accepted=False)

    def _same_schema(self, given: Any) -> schemas.Schema:
        schema = schemas.read_schema(given)
        if difference := schemas.difference(self._schema, schema):
            raise CondgenError(f"the request's schema differs from its own, with {difference}")
        return schema


def _count_tokens(codec: Codec, example: Example) -> int:
    return sum(featurizer.size(featurizer.featurize(value)) for featurizer, value in codec.values(example))


def _shaped(output: Generation, wanted: Wanted, schema: schemas.Schema | None) -> Generation:
    """The output in the form of the request's schema, and cut at its `stop` and `max_tokens`."""
    whole = json.dumps(schemas.fit(output.record, schema), ensure_ascii=False) if schema else output.text
    stops = [place for stop in wanted.stops if not wanted.tool and (place := whole.find(stop)) >= 0]
    text = whole[: min(stops, default=None)]
    # A record's JSON does not grow token by token, so each character counts as an equal share of the tokens.
    count = math.ceil(len(output.tokens) * len(text) / max(len(whole), 1))
    if wanted.max_tokens and count > wanted.max_tokens:
        text = text[: len(text) * wanted.max_tokens // count]
        return replace(output, text=text, tokens=output.tokens[: wanted.max_tokens], finished=False)
    return replace(output, text=text, tokens=output.tokens[:count], finished=output.finished or bool(stops))


def _response(request: ChatRequest, answer: _Answer, fields: Mapping[str, Any]) -> Response:
    completion = completions.completion(answer.choices, answer.read, answer.written) | dict(fields)
    if not request.stream:
        return Response(json.dumps(completion), media_type="application/json")
    events = completions.as_events(completion, with_usage=bool((request.stream_options or {}).get("include_usage")))
    return Response(b"".join(events), headers=completions.STREAM_HEADERS)
