"""Judges an LLM's answers, so that none that is cut, refused or off its schema is used; and an LLM as a fallback."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from condgen.config.address import server_digest
from condgen.config.facts import DataFacts
from condgen.data.chat import read_answer
from condgen.data.codec import Codec
from condgen.data.corpus import Skipped
from condgen.data.examples import Example, as_target, as_text, is_blank
from condgen.data.readers.structured import parse_json
from condgen.data.schemas import schema_of, tokenizer_for
from condgen.errors import CondgenError, at
from condgen.inference.endpoint import Endpoint
from condgen.inference.endpoint_cache import AnswerCache, Choice, cache_path, open_cache
from condgen.inference.endpoint_requests import ask, request_body
from condgen.inference.results import EMPTY, Generation
from condgen.interfaces.tokens import Tokenizer

logger = logging.getLogger("condgen")


@dataclass(frozen=True)
class Answer:
    """An LLM's text. One with a `fault`, which is worded to follow "inputs", must not be used."""

    text: str = ""
    fault: str | None = None


def as_message(example: Example) -> str:
    """The user's message for an input: its text, or the JSON of a table or of several sources."""
    with at(example.place):
        return str(as_target(example.source))


def cached_answer(cache: AnswerCache, message: str, records: Tokenizer | None) -> Answer:
    """The answer to a message. `records` is a tokenizer of the schema that it must keep to, if there is one."""
    if choice := cache.answer(message):
        return _judged(choice, records)
    if failure := cache.failure(message):
        return Answer(fault=f"for which the server {failure}")
    return Answer(fault="whose answer is not in the cache")


def _judged(choice: Choice, records: Tokenizer | None) -> Answer:
    if choice["finish_reason"] == "content_filter" or choice["message"].get("refusal"):
        return Answer(fault="that the LLM refused")
    try:
        text = as_text(read_answer(choice["message"]))
    except CondgenError:
        text = ""
    if choice["finish_reason"] == "length":
        return Answer(text, "whose answer was cut off at the LLM's length limit")
    if not text:
        return Answer(fault="whose answer is blank or unreadable")
    return as_record_answer(text, records) if records else Answer(text)


def as_record_answer(text: str, records: Tokenizer | None) -> Answer:
    """The answer as the JSON of an object, on one line."""
    fault = "whose answer is no JSON object"
    try:
        if isinstance(record := parse_json(text, ""), dict):
            target, fault = as_target(record), "whose answer breaks the schema"
            if records:
                records.encode(target)
            return Answer(target)
    except CondgenError:
        pass
    return Answer(text, fault)


def _cache_path(endpoint: Endpoint) -> Path:
    body = request_body(endpoint.model, endpoint.prompt, endpoint.schema, endpoint.request)
    return cache_path(server_digest(endpoint.address), body)


class LlmFallback:
    """Asks an LLM in a model's place: by default under the system prompt and the schema that the model has."""

    def __init__(self, endpoint: Endpoint, codec: Codec, facts: DataFacts) -> None:
        if codec.reads_files:
            raise CondgenError("An LLM is sent only text, and this model reads files. Name a model as the fallback.")
        self._records = codec.tokenizer if codec.tokenizer.writes_records else None
        if endpoint.schema:
            self._records = tokenizer_for(endpoint.schema)
        prompt = facts.system_prompt if endpoint.prompt is None else endpoint.prompt
        self._given = replace(endpoint, prompt=prompt, schema=schema_of(self._records) if self._records else None)
        self._given.client().close()  # a missing extra or a bad key is found before any work

    @cached_property
    def _endpoint(self) -> Endpoint:
        return self._given.named()

    def __call__(self, examples: Sequence[Example]) -> list[Generation | None]:
        """An output for each example; None where there is no usable one. A blank input is not sent."""
        if constrained := next((example for example in examples if example.prefix or example.require), None):
            raise CondgenError(f"{constrained.place}: an LLM cannot be held to a prefix or phrases. Leave those out.")
        messages = ["" if is_blank(example.source) else as_message(example) for example in examples]
        if not any(messages):
            return [None] * len(examples)
        outputs, unusable = list[Generation | None](), Skipped("input")
        with open_cache(_cache_path(self._endpoint) if self._endpoint.cache else None) as cache:
            ask(self._endpoint, list(dict.fromkeys(filter(None, messages))), cache)
            for example, message in zip(examples, messages, strict=True):
                answer = cached_answer(cache, message, self._records)
                if answer.fault and message:
                    unusable.add(answer.fault, example)
                outputs.append(None if answer.fault else self._output(answer.text))
        for message in unusable.messages():
            logger.warning(f"The fallback: {message} The model's own output stands there, and is not accepted.")
        return outputs

    def _output(self, text: str) -> Generation:
        """An LLM's answer has no tokens of the model's, and no known probability."""
        record = json.loads(text) if self._records else None
        return replace(EMPTY, text=str(text), record=record, log_prob=float("nan"), score=float("nan"))
