"""The server's fallback: a model on threads of its own, or an LLM at an address. Neither holds up the first model."""

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from typing import Any

import anyio

from condgen.data.chat import write_messages
from condgen.data.examples import Example
from condgen.errors import CondgenError
from condgen.inference.endpoint import Endpoint, as_endpoint
from condgen.inference.endpoint_answers import LlmFallback, as_message
from condgen.inference.generate import hand_over
from condgen.inference.model import Model
from condgen.inference.results import Generation
from condgen.serving import completions
from condgen.serving.log import ExchangeLog
from condgen.serving.relay import Relay
from condgen.serving.runner import Runner

logger = logging.getLogger("condgen")


class Fallback(ABC):
    """What answers in place of `model`. `prompt` is the system prompt that the server's owner gave for its job."""

    def __init__(self, model: Model, log: ExchangeLog | None, prompt: str | None) -> None:
        self.model, self.log, self.prompt = model, log, prompt
        for task in model.config.tasks:
            self.check(task)

    def check(self, task: str, **search: Any) -> None:
        """Refuses a search under which the model has no confidence. Any fallback would, so the model stands in."""
        self.model.generate([], task=task, fallback=self.model, **search)

    def system_prompt(self, task: str) -> str | None:
        return self.prompt or self.model.facts[task].system_prompt

    def record(self, request: Mapping[str, Any], choice: Mapping[str, Any]) -> None:
        """Logs an exchange, unless its answer was cut, filtered or refused, which nothing should learn from."""
        message, has_ended = choice["message"], choice.get("finish_reason") in ("stop", "tool_calls")
        has_answer = (message.get("content") or message.get("tool_calls")) and not message.get("refusal")
        if self.log and has_ended and has_answer:
            self.log.add(request, message)

    @abstractmethod
    def running(self) -> AbstractAsyncContextManager[None]:
        """The context in which it can answer."""

    @abstractmethod
    async def generate(self, task: str, examples: list[Example]) -> Sequence[Generation | None]:
        """Its outputs for inputs of the first model's `task`; None where it has no usable one."""

    async def complete(self, task: str, examples: list[Example], outputs: Sequence[Generation]) -> list[Generation]:
        """The first model's `outputs`, with its own in place of those that are not accepted."""
        unsure = [example for example, output in zip(examples, outputs, strict=True) if not output.accepted]
        if self.model.codec(task).tokenizer.grammar is None:
            search = self.model.config.search
            unsure = [replace(example, prefix=search.prefix, require=tuple(search.require)) for example in unsure]
        answers = await self.generate(task, unsure) if unsure else []
        for example, answer in zip(unsure, answers, strict=True):
            if self.log and answer:
                messages = write_messages(self.system_prompt(task), as_message(example))
                self.record({"messages": messages}, completions.choice(answer.text, None, finished=answer.finished))
        return hand_over(examples, outputs, lambda _: answers)


class ModelFallback(Fallback):
    """Another model.

    Attributes:
        tasks: For each of the first model's tasks, its own that does the same job.
    """

    def __init__(self, model: Model, log: ExchangeLog | None, prompt: str | None, name: Any) -> None:
        super().__init__(model, log, prompt)
        self.tasks = {}
        for task in model.config.tasks:
            other, self.tasks[task] = model.fallback_model(name, task=task)
        self.runner = Runner(other)

    def running(self) -> AbstractAsyncContextManager[None]:
        return self.runner.running()

    async def generate(self, task: str, examples: list[Example]) -> Sequence[Generation]:
        return await self.runner.generate(self.tasks[task], examples)


class EndpointFallback(Fallback):
    """An LLM at an address. Its `relay` takes requests for chat completions as they are."""

    def __init__(self, model: Model, log: ExchangeLog | None, endpoint: Endpoint) -> None:
        super().__init__(model, log, endpoint.prompt)
        uncached = replace(endpoint, cache=False)  # only the log may put what clients send on the disk
        self._ask = {task: LlmFallback(uncached, model.codec(task), facts) for task, facts in model.facts.items()}
        self.relay = Relay(endpoint)

    def running(self) -> AbstractAsyncContextManager[None]:
        return self.relay.running()

    async def generate(self, task: str, examples: list[Example]) -> Sequence[Generation | None]:
        threads = anyio.CapacityLimiter(1)  # outside the pool that all requests share
        try:
            with self.relay.waiting():
                return await anyio.to_thread.run_sync(
                    self._ask[task], examples, abandon_on_cancel=True, limiter=threads
                )
        except CondgenError as error:  # it names the address, which no client may learn
            logger.warning(f"The fallback failed: {error}")
            return [None] * len(examples)


def open_fallback(model: Model, name: Any, log: str | os.PathLike[str] | None, prompt: str | None) -> Fallback | None:
    """`name`, `log` and `prompt` are as `serve` takes them."""
    if log is not None and name is None:
        raise CondgenError("The log holds what a fallback answers, and there is none. Name one with --fallback.")
    if log is not None and any(model.codec(task).reads_files for task in model.config.tasks):
        raise CondgenError("The log holds only text, and this model reads files. Leave out --log.")
    if name is None:
        return None
    exchanges = None if log is None else ExchangeLog(log)
    if endpoint := as_endpoint(name):
        return EndpointFallback(model, exchanges, replace(endpoint, prompt=endpoint.prompt or prompt))
    return ModelFallback(model, exchanges, prompt, name)
