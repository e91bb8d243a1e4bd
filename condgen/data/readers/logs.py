"""Reads an LLM's logs: the user's message is the source, and the assistant's answer the target."""

import json
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

from rapidfuzz.distance import Prefix

from condgen.config.data_section import CHAT
from condgen.config.schema import SplitFiles
from condgen.data.chat import Prompt, as_system_prompt, read_answer, read_prompt, read_tool_call
from condgen.data.readers.structured import parse_json, read_json
from condgen.errors import CondgenError
from condgen.interfaces.reader import Reader, Record
from condgen.textfile import open_bytes, read_lines

logger = logging.getLogger("condgen")
T = TypeVar("T")
Row = Mapping[str, Any]
_SURVEYED = 1000  # exchanges at the top of a log, most of which are taken to be of its job
_SNIFFED = 10  # rows
_KEYS = re.compile(rb'"(messages|custom_id)"\s*:')  # without one near its top, a large file need not be parsed
_SKIP_THEM = "To leave out such rows, set 'skip_others: true' (--read skip_others=true)."


@dataclass(frozen=True)
class _Exchange:
    """A request of one turn. Without an `answer`, `fault` says why."""

    row: Row
    prompt: Prompt
    schema: Row | None
    wants_json: bool
    tool: str | None
    answer: str
    fault: str


@dataclass(frozen=True)
class Job:
    """What a log's requests have in common.

    Attributes:
        schema: That of their `response_format` or their tool, if they give one.
        fields: The names that a request's schema must have to be of this job; none, if it may have no schema.
        tool: The function that the answers call, if any.
        prompts: All the system prompts that were seen, of which `system` is the job's.
    """

    system: str
    schema: Row | None
    fields: frozenset[str]
    tool: str | None
    has_records: bool
    prompts: frozenset[str]


class ChatReader(Reader):
    """OpenAI's `messages`, logged requests with their responses, or a batch. A JSON answer is a record.

    Its rows must be of one job: single turns under one system prompt, which the model remembers.
    """

    class Options(Reader.Options):
        skip_others: bool = False
        """Leave out and count the rows of another job: other system prompts, schemas and tools, conversations, and
        damaged lines. By default they are refused."""
        system: str | None = None
        """The job's system prompt. By default the most common one."""
        fields: list[str] | None = None
        """Those that the job's schema has at least, or [] for a job of free text. By default just those of the most
        common schema."""
        responses: str | None = None
        """The output file of a batch, relative to the file of its requests."""

    options: Options

    @classmethod
    def recognizes(cls, path: Path) -> bool:
        def is_chat(row: Any) -> bool:
            messages = _holder(row, "messages").get("messages")
            has_roles = isinstance(messages, list) and any("role" in _as_object(message) for message in messages)
            return (has_roles and "source" not in row) or _is_batch_output(row)

        if not path.is_file():  # a pipe can be read only once
            return False
        with open_bytes(path) as stream:
            may_be = _KEYS.search(stream.read(2**20))
        return bool(may_be) and any(is_chat(row) for _, row in islice(_rows(path, "utf-8"), _SNIFFED))

    def read(self, path: Path, wanted: Sequence[str]) -> Iterator[Record]:
        exchanges, left_out = self._exchanges(path), dict[str, list[int]]()
        head = list(islice(exchanges, _SURVEYED))
        job, needs_answers = self._job_of(head), not wanted or "target" in wanted
        for line, exchange in chain(head, exchanges):
            if other := self._why_not_of(job, exchange):
                if not self.options.skip_others:
                    raise CondgenError(f"{path}:{line}: {other[1]} {_SKIP_THEM}")
                left_out.setdefault(other[0], []).append(line)
                continue
            assert isinstance(exchange, _Exchange)
            target = _as_record(exchange.answer) if job.has_records else exchange.answer
            if needs_answers and (exchange.fault or target is None):
                left_out.setdefault(exchange.fault or "whose answer is no JSON object", []).append(line)
            else:
                yield Record({**exchange.row, "source": exchange.prompt.user, "target": target}, line)
        for reason, lines in left_out.items():
            logger.warning(f"{path}:{lines[0]}: left out {len(lines):,} row{'s' * (len(lines) > 1)} {reason}.")

    def job(self, path: Path) -> Job:
        return self._job_of(list(islice(self._exchanges(path), _SURVEYED)))

    def _job_of(self, head: Sequence[tuple[int, _Exchange | CondgenError]]) -> Job:
        found, options = [exchange for _, exchange in head if isinstance(exchange, _Exchange)], self.options
        prompts = [row.prompt.system for row in found]
        system = _most_common(prompts) or "" if options.system is None else as_system_prompt(options.system)
        found = [row for row in found if row.prompt.system == system]
        asked = options.fields if options.fields is not None else _most_common(_fields(row.schema) for row in found)
        fields = frozenset(asked or ())
        found = [row for row in found if self._has_schema_of(fields, row)]
        answers = [row.answer for row in found if not row.fault]
        is_mostly_json = sum(_as_record(answer) is not None for answer in answers) > len(answers) / 2
        return Job(
            system=system,
            schema=next((row.schema for row in reversed(found) if row.schema), None),  # a later one may have grown
            fields=fields,
            tool=_most_common(row.tool for row in found),
            has_records=bool(fields) or (options.fields is None and is_mostly_json),
            prompts=frozenset(prompts),
        )

    def _has_schema_of(self, fields: frozenset[str], exchange: _Exchange) -> bool:
        if self.options.fields == []:
            return not exchange.wants_json
        asked = _fields(exchange.schema)
        return asked is None or asked == fields or (bool(self.options.fields) and asked > fields)

    def _why_not_of(self, job: Job, exchange: _Exchange | CondgenError) -> tuple[str, str] | None:
        """What such rows are called, and what is wrong with this one."""
        if isinstance(exchange, CondgenError):
            return "with a conversation, a picture or damage", str(exchange)
        if exchange.prompt.system != job.system:
            ours, theirs = _where_they_differ(job.system, exchange.prompt.system)
            return "with another system prompt", (
                f"the system prompt has {theirs!r} where the usual one has {ours!r}, and a model learns one job. "
                "If that is part of the input, move it to the user's message."
            )
        if not self._has_schema_of(job.fields, exchange):
            return "with another schema", "the request has another schema than the usual one."
        if exchange.tool not in (None, job.tool) and job.tool:
            return "with a call of another tool", (
                f"the answer calls {exchange.tool!r:.60}, and others call {job.tool!r:.60}. A model learns one tool."
            )
        return None

    def _exchanges(self, path: Path) -> Iterator[tuple[int, _Exchange | CondgenError]]:
        encoding, has_requests, has_outputs = self.options.encoding, False, False
        outputs = path.parent / self.options.responses if self.options.responses else path
        batch = cache(partial(_batch_outputs, outputs, encoding))
        for line, row in _rows(path, encoding):
            if _is_batch_output(row):
                has_outputs = True
                continue
            has_requests = True
            try:
                if isinstance(row, CondgenError):
                    raise row
                is_batched = "custom_id" in _as_object(row) and "response" not in row
                yield line, _read_exchange(row | batch().get(str(row["custom_id"]), {}) if is_batched else row)
            except CondgenError as error:
                yield line, CondgenError(str(error).removeprefix(f"{path}:{line}: "))
        if has_outputs and not has_requests:
            raise CondgenError(f"{path} holds only the answers of a batch. Name the file of its requests before it.")


def job_of(files: SplitFiles) -> Job | None:
    """That of a split, if it is a chat log."""
    if files.format != CHAT or files.path is None:
        return None
    return ChatReader(ChatReader.Options.model_validate(files.model_extra)).job(files.path)


def holds_batch_outputs(path: Path, encoding: str = "utf-8") -> bool:
    return all(_is_batch_output(row) for _, row in _rows(path, encoding))


def _rows(path: Path, encoding: str) -> Iterator[tuple[int, Any]]:
    """Each line's JSON, or the error in its place; or the items of a file that is one array."""
    if next(filter(None, map(str.strip, read_lines(path, encoding))), "").startswith("["):
        yield from enumerate(read_json(path, encoding), 1)
        return
    for number, line in enumerate(read_lines(path, encoding), 1):
        try:
            if line.strip():
                yield number, parse_json(line, path, number)
        except CondgenError as error:
            yield number, error


def _is_batch_output(row: Any) -> bool:
    return {"custom_id", "response"} <= _as_object(row).keys() and not _holder(row, "messages")


def _batch_outputs(path: Path, encoding: str) -> dict[str, Row]:
    rows = (row for _, row in _rows(path, encoding) if _is_batch_output(row))
    return {str(row["custom_id"]): {"response": row["response"]} for row in rows}


def _read_exchange(row: Any) -> _Exchange:
    request, messages = _holder(row, "messages"), _holder(row, "messages").get("messages")
    if not request:
        raise CondgenError("there are no 'messages', neither at the top nor under 'request' or 'body'.")
    choice: Row = {}
    if isinstance(choices := _holder(row, "choices").get("choices"), list) and choices:
        choice = _as_object(choices[0])
    elif isinstance(response := row.get("response"), str) or "role" in _as_object(response):
        choice = {"message": {"content": response} if isinstance(response, str) else response}
    elif isinstance(messages, list) and messages and _as_object(messages[-1]).get("role") == "assistant":
        choice, messages = {"message": messages[-1]}, messages[:-1]
    if request.get("system") and isinstance(messages, list):  # as other makers' APIs have it
        messages = [{"role": "system", "content": request["system"]}, *messages]
    prompt, message = read_prompt(messages), _as_object(choice.get("message"))
    ending = choice.get("finish_reason") or message.get("finish_reason") or row.get("finish_reason")
    tool, answer, fault = None, "", ""
    try:
        tool, answer = str((read_tool_call(message) or {}).get("name") or "") or None, read_answer(message)
    except CondgenError as error:
        fault = f"in which {str(error).rstrip('.')}"
    if ending in ("length", "content_filter"):
        fault = "whose answer was cut off or filtered"
    elif not (answer or fault) or message.get("weight") == 0:
        fault = "without an answer"
    wants_json = bool(tool) or _as_object(request.get("response_format")).get("type", "text") != "text"
    return _Exchange(row, prompt, _schema(request, tool), wants_json, tool, answer, fault)


def _schema(request: Row, tool: str | None) -> Row | None:
    """That of the tool which was called, or else of the `response_format`."""
    tools = request.get("tools") or request.get("functions")
    for offered in map(_as_object, tools if tool and isinstance(tools, list) else ()):
        if (function := _as_object(offered.get("function", offered))).get("name") == tool:
            return _as_object(function.get("parameters")) or None
    return _as_object(_as_object(_as_object(request.get("response_format")).get("json_schema")).get("schema")) or None


def _fields(schema: Row | None) -> frozenset[str] | None:
    return frozenset(_as_object((schema or {}).get("properties"))) or None


def _holder(row: Any, key: str) -> Row:
    """The object that has the key, among the places where logs keep a request or a response; or an empty one."""
    outer = [_as_object(row), *(_as_object(_as_object(row).get(name)) for name in ("request", "response"))]
    return next((inner for place in outer for inner in (place, _as_object(place.get("body"))) if key in inner), {})


def _as_object(value: Any) -> Row:
    return value if isinstance(value, Mapping) else {}


def _as_record(answer: str) -> Row | None:
    with suppress(CondgenError, ValueError):
        if answer.startswith("{"):
            json.dumps(record := parse_json(answer, ""), allow_nan=False)
            return record
    return None


def _most_common(values: Iterable[T | None]) -> T | None:
    counts = Counter(value for value in values if value is not None)
    return max(counts, key=counts.__getitem__, default=None)


def _where_they_differ(first: str, second: str) -> tuple[str, str]:
    start = max(Prefix.similarity(first, second) - 20, 0)
    return first[start : start + 60], second[start : start + 60]
