"""The new rows of an update: reads them, sets them against a model's old rows, and chooses those to hold out."""

import copy
import logging
import os
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from condgen.data.corpus import Skipped
from condgen.data.examples import Example, RecordText, as_target, is_blank
from condgen.data.featurizers import make_featurizer
from condgen.data.overlap import source_key
from condgen.data.readers.inputs import describe_inputs
from condgen.data.readers.logs import Job, job_of
from condgen.data.schemas import schema_of
from condgen.errors import CondgenError, Unwritable, at
from condgen.evaluation.fields import as_record
from condgen.inference.calibration import Rows
from condgen.inference.model import Model

logger = logging.getLogger("condgen")
_HELD_OUT = 10  # one new row in so many
_FEWEST_TO_HOLD_OUT = 30  # of fewer rows, every one is learnt
_MOST_HELD_OUT = 500
_FULL_DEV = 1500  # rows. More prove little more.
_LARGE_LOG = 300  # rows


@dataclass(frozen=True)
class NewRows:
    """Examples by the key of their source, with the system prompt that they were asked under."""

    examples: Mapping[int, Example]
    system_prompt: str | None
    are_logged: bool


def read_new_rows(
    model: Model, task: str, new: Sequence[Any], prompt: str | None, schema: Path | None, options: Mapping[str, Any]
) -> NewRows:
    """`new` holds paths, or else pairs. Of a log, only the rows of the model's job are read.

    Of rows with the same source the last one counts; but in a file of texts they are several references.
    """
    system = model.facts[task].system_prompt if prompt is None else prompt
    examples: dict[int, Example] = {}
    are_logged, writable = True, _Writable(model, task, schema)
    for rows, logged_under in _files(model, task, new, system, options):
        system, are_logged = logged_under or system, are_logged and logged_under is not None
        found: dict[int, Example] = {}
        for row in writable(rows, skips=logged_under is not None):
            earlier = found.get(key := source_key(row))
            joins = earlier and logged_under is None and not model.codec(task).tokenizer.writes_records
            found[key] = replace(row, references=(*earlier.references, *row.references)) if earlier and joins else row
        examples |= found
    return NewRows(examples, system, are_logged)


def _files(
    model: Model, task: str, new: Sequence[Any], system: str | None, options: Mapping[str, Any]
) -> Iterator[tuple[Iterable[Example], str | None]]:
    """Each file's rows; and for a log, the system prompt of those."""
    if not all(isinstance(item, str | os.PathLike) for item in new):
        yield Rows.read(model, task, new).examples, None
        return
    paths, codec = iter(map(Path, new)), model.codec(task)
    for path in paths:
        files = describe_inputs(model.config.tasks[task], path, options)
        if files is None and codec.sources:
            if (targets := next(paths, None)) is None:
                raise CondgenError(f"{path} is read as lines, which hold no targets. Name the file of those after it.")
            yield model.read(path, references=[targets], task=task, **options), None
        elif files is None or (job := job_of(files)) is None:
            yield model.read(path, references=True, task=task, **options), None
        else:
            fields = list(schema_of(codec.tokenizer).get("properties", ())) if codec.tokenizer.writes_records else []
            system = _only_prompt(path, job) if system is None else system
            selection: dict[str, Any] = {"skip_others": True, "fields": fields, "system": system}
            yield model.read(path, references=True, task=task, **selection | dict(options)), system


def _only_prompt(path: Path, job: Job) -> str:
    """For a model that remembers none, and so is asked without one, or under one that its server is told."""
    if len(job.prompts) > 1 and "" not in job.prompts:
        raise CondgenError(f"{path} has several system prompts, and the model knows none. Name its own with --prompt.")
    return min(job.prompts, default="")


class _Writable:
    """Keeps the pairs whose target the updated model will be able to write."""

    def __init__(self, model: Model, task: str, schema: Path | None) -> None:
        self.has_sources, self.tokenizer = bool(model.codec(task).sources), None
        if (stored := model.codec(task).tokenizer).writes_records:
            self.tokenizer = make_featurizer(
                "decoder", model.config.decoders[model.config.tasks[task].decoder]
            ).tokenizer
            self.tokenizer.load(stored.save())
            if schema:
                self.tokenizer.options = self.tokenizer.options.model_copy(update={"json_schema": schema})
            self.tokenizer.extend_pairs([])
        elif schema:
            raise CondgenError("The model writes text, so it takes no --schema.")

    def __call__(self, rows: Iterable[Example], *, skips: bool) -> Iterator[Example]:
        """An LLM's bad answers are skipped. A user's are refused, since the user can mend them."""
        skipped = Skipped("new row")
        for row in rows:
            if not any(row.references) or (self.has_sources and is_blank(row.source)):
                skipped.add("with a blank side", row)
                continue
            try:
                with at(row.place):
                    checked = replace(row, references=tuple(map(self._checked, row.references)))
            except Unwritable as error:
                remedy = "The schema is not inferred, so add to its file what is new, or give another with --schema."
                if not skips:
                    raise Unwritable(f"{error} {remedy}") from None
                if not skipped.counts["whose answer breaks the schema"]:
                    logger.warning(f"{error} {remedy}")
                skipped.add("whose answer breaks the schema", row)
            else:
                yield checked
        skipped.warn()

    def _checked(self, target: str) -> str:
        if self.tokenizer is None:
            return str(target)
        try:
            self.tokenizer.encode(target)
        except Unwritable:
            grown = copy.copy(self.tokenizer)
            grown.extend_pairs([("", target)])  # which raises it again, unless the schema may grow
            self.tokenizer = grown
        return target


def compare_with_old(new: Mapping[int, Example], old: Iterable[Example]) -> tuple[set[int], dict[int, Example]]:
    """The keys of the new rows whose source is among the old ones; and those rows that change its references.

    A new reference replaces the old one. Where the source had several, none of which was the only right one, it joins.
    """
    known: dict[int, dict[str, str]] = defaultdict(dict)
    for row in old:
        if (key := source_key(row)) in new:
            known[key] |= {_plain(reference): reference for reference in row.references}
    changed = {}
    for key, references in known.items():
        given = {_plain(reference): reference for reference in new[key].references}
        joins = len(references) > 1 and not any(map(as_record, given))
        if (result := references | given if joins else given).keys() != references.keys():
            changed[key] = replace(new[key], references=tuple(result.values()))
    return set(known), changed


def _plain(reference: str) -> str:
    """Equal for the same record, however it was written."""
    record = None if isinstance(reference, RecordText) else as_record(reference)
    return reference.strip() if record is None else as_target(record)


def hold_out(keys: Iterable[int], dev_accepted: Sequence[bool], *, are_all_traffic: bool) -> list[int]:
    """The keys of the unseen new rows that are not trained on. `dev_accepted` is the old model's verdict on dev.

    The log of a model that accepts nothing is all of its traffic, and so can fill up a small dev split.
    """
    keys = sorted(keys)
    count = min(len(keys) // _HELD_OUT, _MOST_HELD_OUT) if len(keys) >= _FEWEST_TO_HOLD_OUT else 0
    if any(dev_accepted):
        count = min(count, max(dev_accepted.count(False) // 2, len(dev_accepted) // 20))  # they replace hard dev rows
    elif are_all_traffic and len(keys) >= _LARGE_LOG:
        count = max(count, min(_FULL_DEV - len(dev_accepted), len(keys) // 3))
    return random.Random(0).sample(keys, count)


def like_the_traffic(dev: Sequence[tuple[Example, bool]], held_out: Sequence[tuple[Example, bool]]) -> list[Example]:
    """The rows of dev and the held-out new ones, with as many easy inputs for each hard one as dev had.

    Each comes with whether the old model accepts it. A log holds only hard inputs, so these replace dev's hard ones.
    """
    easy = [row for row, accepted in (*held_out, *dev) if accepted]
    old_hard = [row for row, accepted in dev if not accepted]
    random.Random(0).shuffle(old_hard)
    new_hard, old_easy = [row for row, accepted in held_out if not accepted], len(dev) - len(old_hard)
    room = max(round(len(easy) * len(old_hard) / old_easy) - len(new_hard), 0) if old_easy else None
    return easy + new_hard + old_hard[:room]
