"""Has an LLM label a user's inputs, and drafts the student that learns from them.

The answers become a chat log in the student's folder. So the student is like any model that was trained on a log, and
needs neither the address nor the cache again.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from condgen.atomic import write_atomically
from condgen.config.address import Address, server_digest
from condgen.config.data_section import describe_file
from condgen.config.resolve import load_config
from condgen.config.schema import LlmTeacher
from condgen.data.chat import write_messages
from condgen.data.corpus import Skipped
from condgen.data.examples import Example, as_text, fingerprint, is_blank
from condgen.data.overlap import source_key
from condgen.data.readers.inputs import read_inputs
from condgen.data.readers.reading import read_examples
from condgen.data.schemas import record_tokenizer
from condgen.data.splits import Splits, why_no_pairs
from condgen.datasets.draft import SAMPLE, guess_encoder, should_copy
from condgen.errors import CondgenError, at
from condgen.evaluation.fields import are_records
from condgen.folder import ModelFolder
from condgen.inference.endpoint import Endpoint
from condgen.inference.endpoint_answers import Answer
from condgen.training.llm_teacher import LlmLabeller
from condgen.training.progress import ProgressDisplay


class LlmLesson:
    """The inputs for an LLM, and any true `dev` examples. Files and options are checked before any request."""

    def __init__(
        self,
        endpoint: Endpoint,
        paths: Sequence[Path],
        dev: Path | None,
        reading: Mapping[str, Any],
        overrides: Mapping[str, Any],
        *,
        progress: bool,
    ) -> None:
        self._endpoint, self._display = endpoint, ProgressDisplay() if progress else None
        files = dev and describe_file(dev, reading, {})
        if dev and not files:
            raise CondgenError(f"{dev} is read as lines, which hold no targets. Give dev as records, as in JSON Lines.")
        self._data = {"dev": files.model_dump()} if files else {}
        task = load_config(self._config({"records": []}, [], has_records=bool(endpoint.schema)), overrides=overrides)
        data = task.tasks["main"].data
        held_out = {name: Splits(task.tasks["main"]).examples(name) for name in ("dev", "test") if getattr(data, name)}
        self.dev = held_out.get("dev", [])
        if data.dev and not any(example.references for example in self.dev):
            raise CondgenError(why_no_pairs(data.dev, self.dev, "dev"))
        rows = (
            row for path in paths for row in read_inputs(task.tasks["main"], path, False, _for_inputs(path, reading))
        )
        self._inputs = _distinct_texts(rows, {source_key(row) for rows in held_out.values() for row in rows})

    def student_config(self, folder: ModelFolder, *, overwrite: bool) -> dict[str, Any]:
        """A run that is in the folder keeps the answers that it began with, unless it is to be overwritten."""
        endpoint, texts = self._endpoint, [example.source for example in self._inputs]
        key = fingerprint([endpoint.address, endpoint.model, endpoint.prompt, endpoint.schema, endpoint.request, texts])
        with folder.locked():
            folder.check_replaceable()
            if folder.holds_model and not overwrite:
                log = self._earlier_log(folder, f"model-labelled-{key:x}-")
            else:
                lines = "".join(map(self._log_line, self._label()))
                log = folder.path.absolute() / f"model-labelled-{key:x}-{fingerprint(lines) % 2**32:x}.jsonl"
                write_atomically(log, lines.encode())
        files = describe_file(log, {"format": "chat"}, {})
        assert files is not None
        pairs = list(read_examples(files, [""]))
        has_records = are_records([pair.references[0] for pair in pairs])
        return self._config({"path": log, "format": "chat"}, pairs, has_records=has_records)

    def dev_outputs(self) -> list[str]:
        """The teacher's outputs for the dev split. One that cannot be used is blank."""
        answers = iter(self._answers([example for example in self.dev if not is_blank(example.source)]))
        found = (Answer() if is_blank(example.source) else next(answers) for example in self.dev)
        return ["" if answer.fault else answer.text for answer in found]

    def _earlier_log(self, folder: ModelFolder, prefix: str) -> Path:
        for run in (folder.staged(), folder):  # a replacement comes first
            for task in run.read_manifest().config.tasks.values() if run.holds_model else ():
                if (path := task.data.parts[0].path) and path.name.startswith(prefix):
                    return folder.path.absolute() / path.name
        raise CondgenError(
            f"{folder.path} holds a model that learnt from other inputs, or from another teacher or prompt. "
            "Pass --overwrite to replace it; cached answers are not asked for again."
        )

    def _label(self) -> list[Example]:
        pairs, failed = [], Skipped("input")
        for example, answer in zip(self._inputs, self._answers(self._inputs), strict=True):
            if answer.fault:
                failed.add(answer.fault, example)
            else:
                pairs.append(replace(example, references=(answer.text,)))
        if failed.counts.total() > len(pairs):
            raise CondgenError(
                f"The teacher {self._labeller.name} fails on over half of its inputs. {' '.join(failed.messages())} "
                + self._labeller.remedy
            )
        failed.warn()
        return pairs

    @cached_property
    def _labeller(self) -> LlmLabeller:
        keys = asdict(self._endpoint.named())
        address, *_ = map(keys.pop, ("address", "cache", "usage"))
        teacher = LlmTeacher(address=Address(address), server=server_digest(address), **keys)
        return LlmLabeller(teacher, self._display.console.print if self._display else lambda _: None)

    def _answers(self, inputs: Sequence[Example]) -> list[Answer]:
        if self._display is None:
            return self._labeller.answers(inputs, lambda *_: None)
        try:
            return self._labeller.answers(inputs, self._display.on_labelling)
        finally:
            self._display.on_end()

    def _log_line(self, pair: Example) -> str:
        messages = write_messages(self._endpoint.prompt, pair.source, pair.references[0])
        return json.dumps({"messages": messages}, ensure_ascii=False) + "\n"

    def _config(self, train: Mapping[str, Any], pairs: Sequence[Example], *, has_records: bool) -> dict[str, Any]:
        config: dict[str, Any] = {"data": {"train": train, **self._data}, "encoder": "text"}
        if has_records:
            tokenizer = {"type": record_tokenizer(), "schema": self._endpoint.schema}
            return config | {"decoder": {"type": "lstm", "copy": True, "tokenizer": tokenizer}}
        are_labels = len({pair.references for pair in pairs}) < len(pairs) / 2
        decoder = {"type": "lstm", "copy": bool(pairs) and should_copy(pairs[:SAMPLE])}
        return config | {"decoder": decoder, "metrics": ["exact_match", "chrf"] if are_labels else ["chrf", "bleu"]}


def _for_inputs(path: Path, reading: Mapping[str, Any]) -> Mapping[str, Any]:
    """A file of lines has no fields, so those that are named are for the other files."""
    is_lines = describe_file(path, reading, {}) is None
    return {key: value for key, value in reading.items() if not (is_lines and key in ("source", "target"))}


def _distinct_texts(rows: Iterable[Example], held_out: set[int]) -> list[Example]:
    found, skipped = dict[str, Example](), Skipped("unlabelled input")
    for row in rows:
        with at(row.place):
            text = as_text(row.source)
        if not text:
            skipped.add("with no content", row)
        elif source_key(row) in held_out:
            skipped.add("found in a dev or test split", row)
        else:
            found.setdefault(text, replace(row, source=text))
    skipped.warn()
    if len(found) < 2:
        raise CondgenError(f"The LLM has {len(found)} inputs to label. Name a file of them, with one on each line.")
    if guess_encoder(list(found)[:SAMPLE]) != "text":
        raise CondgenError("An LLM is sent only text, and these inputs name files. Name a model as the teacher.")
    return list(found.values())
