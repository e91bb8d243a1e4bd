"""An LLM as a teacher: asks for the answers that the cache lacks, and shows what they are and what they cost."""

import json
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import filelock

from condgen.config.schema import LlmTeacher
from condgen.data.examples import Example
from condgen.data.schemas import tokenizer_for
from condgen.errors import CondgenError
from condgen.evaluation.fields import are_records
from condgen.inference.endpoint import Endpoint, Usage
from condgen.inference.endpoint_answers import Answer, as_message, as_record_answer, cached_answer
from condgen.inference.endpoint_cache import cache_path, open_cache
from condgen.inference.endpoint_requests import ask, request_body

_SHOWN = 3  # answers; a dry run asks for no more
_TRIAL = 50  # answers, of which a tenth must be usable for the rest to be paid for
_REMEDY = "Mend the prompt or the schema, allow more max_tokens, or choose another teacher."
Output = dict[str, Any]  # what a teacher wrote: the `output`, whether it is `finished`, and any `fault`
Progress = Callable[[str, int, int], None]  # what is being written, the inputs that are done, and all
Say = Callable[[str], None]


def endpoint_of(teacher: LlmTeacher) -> Endpoint | None:
    """None for a teacher from a stored configuration, which has no address."""
    if teacher.address is None:
        return None
    return Endpoint(teacher.address.url, **teacher.model_dump(exclude={"address", "server"}))


class LlmLabeller:
    """Answers inputs from the cache. If it `may_ask` and has an address, it first asks for those that are missing."""

    def __init__(self, teacher: LlmTeacher, say: Say, *, may_ask: bool = True) -> None:
        self.name, self._say = teacher.model, say
        self._endpoint = endpoint_of(teacher) if may_ask else None
        self.remedy = _REMEDY if self._endpoint else "A stored model's teacher is never called. Restore $CONDGEN_CACHE."
        self._records = tokenizer_for(teacher.json_schema) if teacher.json_schema else None
        body = request_body(teacher.model, teacher.prompt, teacher.json_schema, teacher.request)
        self._path = cache_path(teacher.server, body)

    def rehearse(self, inputs: Iterable[Example]) -> list[Output]:
        return self.write(islice(inputs, _SHOWN), lambda *_: None)

    def write(self, inputs: Iterable[Example], progress: Progress) -> list[Output]:
        answers = self.answers(inputs, progress)
        return [{"output": answer.text, "finished": True, "fault": answer.fault} for answer in answers]

    def answers(self, inputs: Iterable[Example], progress: Progress) -> list[Answer]:
        """An answer for each input. If most are JSON objects, then any other has a fault."""
        messages, show = list(map(as_message, inputs)), partial(progress, str(self._path))
        with open_cache(self._path) as cache, filelock.FileLock(f"{self._path}.lock"):  # so that two runs pay once
            distinct = list(dict.fromkeys(messages))
            missing = [message for message in distinct if not cache.answer(message)]
            if self._endpoint and missing:
                endpoint = replace(self._endpoint, usage=Usage())
                tally = _Tally(endpoint, self._say, show, len(distinct), len(missing))
                ask(endpoint, missing, cache, lambda text: tally.add(text, cached_answer(cache, text, self._records)))
                tally.close()
            answers = [cached_answer(cache, message, self._records) for message in messages]
        usable = [answer.text for answer in answers if not answer.fault]
        show(len(usable), len(usable))
        if not self._records and are_records(usable):
            return [answer if answer.fault else as_record_answer(answer.text, None) for answer in answers]
        return answers


class _Tally:
    """Shows the number of requests, the first answers and the tokens. Stops a run whose answers are of no use."""

    def __init__(
        self, endpoint: Endpoint, say: Say, show: Callable[[int, int], None], total: int, missing: int
    ) -> None:
        self._say, self._show, self._total, self._missing = say, show, total, missing
        self._usage, self._usable, self._fault = endpoint.usage, 0, ""
        cached = f"; {total - missing:,} answers are cached" * (missing < total)
        say(f"Requests to {endpoint.model} at {endpoint.address}: {missing:,}, {endpoint.parallel} at a time{cached}.")

    def add(self, message: str, answer: Answer) -> None:
        answers, tokens = self._usage.answers, self._usage.read + self._usage.written
        self._usable, self._fault = self._usable + (not answer.fault), answer.fault or self._fault
        if answers <= _SHOWN:
            verdict = f"  (left out, as an input {answer.fault})" if answer.fault else ""
            self._say(f"  {_shown(message)}\n    → {_shown(answer.text)}{verdict}")
        if answers == _SHOWN < self._missing and tokens:
            expected = float(f"{tokens * self._missing / _SHOWN:.2g}")
            self._say(f"At that rate, all will take about {expected:,.0f} tokens. Ctrl-C loses no answer.")
        if answers == _TRIAL < self._missing and self._usable < _TRIAL / 10:
            raise CondgenError(
                f"Only {self._usable} of the first {_TRIAL} answers can be used, so no more are asked for. "
                f"The others are for inputs such as one {self._fault}. {_REMEDY}"
            )
        if answers < self._missing:
            self._show(self._total - self._missing + answers, self._total)

    def close(self) -> None:
        self._say(f"The teacher gave {self._usage}.")
        if failed := self._missing - self._usage.answers:
            self._say(f"Requests that failed: {failed:,}. To make them again, run this again with --overwrite.")


def _shown(text: str) -> str:
    """Short, and with nothing that a terminal would obey."""
    short = "".join(letter if letter.isprintable() else json.dumps(letter)[1:-1] for letter in text[:200])
    return short + "…" * (len(text) > 200)
