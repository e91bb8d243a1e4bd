"""Distillation and back-translation: a teacher writes the missing side of a part, into a cache on disk."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import filelock

from condgen.atomic import writing
from condgen.config.schema import LlmTeacher, Teacher, TrainingPart
from condgen.config.search import folder_and_task, only_these
from condgen.data.batching import in_chunks
from condgen.data.cache import CACHE_REMEDY, cache_folder
from condgen.data.corpus import Skipped
from condgen.data.examples import Example, as_text, fingerprint, is_blank
from condgen.data.overlap import HeldOut, Rows
from condgen.data.readers.reading import read_examples
from condgen.data.splits import Rereadable, Splits
from condgen.errors import CondgenError, TooLong
from condgen.exporting.choice import keeps
from condgen.exporting.run import make_trial, write_graph
from condgen.folder import ModelFolder
from condgen.inference.model import load
from condgen.inference.onnx_backend import FOLLOWED
from condgen.training.llm_teacher import LlmLabeller, Output, Progress

_CHUNK = 512  # inputs between two writes, and so the most that a kill can lose
_WORTH_A_GRAPH = 3000  # inputs, over which a graph repays its export and its trial
_REHEARSED = 8  # inputs that a dry run tries
_NOT_IN_THE_KEY = {"ensemble", "reverse", "fusion", "batch_size"}  # other models count by their files


@dataclass(frozen=True)
class Labelled:
    """A part of a task's data, with the pairs that its teacher has completed."""

    task: str
    part: TrainingPart
    pairs: Iterable[Example]
    inputs: int  # a dry run completes only a few of them


def label_parts(
    tasks: Mapping[str, Splits],
    held_out: HeldOut,
    device: str,
    progress: Progress,
    say: Callable[[str], None] = lambda _: None,
    *,
    dry_run: bool,
    resumed: bool,
) -> list[Labelled]:
    """Has each teacher write its part. Raises if one fails on over half of its inputs, unless the run is `resumed`."""

    def open_teacher(part: TrainingPart, task: str) -> _Teacher | LlmLabeller:
        if isinstance(part.teacher, LlmTeacher):  # new answers would change the data of a resumed run
            return LlmLabeller(part.teacher, say, may_ask=not resumed)
        return _Teacher(part, task, tasks[task], device)

    jobs = [  # all inputs are read, and all teachers opened, before any long work
        (task, part, _inputs(part, splits, partial(held_out.holds, task)), open_teacher(part, task))
        for task, splits in tasks.items()
        for part in splits.data.parts
        if part.teacher
    ]
    labelled = []
    for task, part, inputs, teacher in jobs:
        outputs = teacher.rehearse(inputs) if dry_run else teacher.write(inputs, progress)
        read, failed = partial(_pairs, part, inputs, outputs), Skipped("input")
        written = sum(1 for _ in read(failed))
        is_enough = written >= failed.counts.total() or (dry_run and written)  # too few are labelled to tell a rate
        if not (is_enough or resumed):
            raise CondgenError(
                f"The teacher {teacher.name} fails on over half of its inputs. {' '.join(failed.messages())} "
                + teacher.remedy
            )
        failed.warn()
        labelled.append(Labelled(task, part, Rereadable(partial(read, Skipped(""))), sum(1 for _ in inputs)))
    return labelled


def training_rows(task: str, splits: Splits, labelled: Iterable[Labelled]) -> Rows:
    """The rows that a task was given, and then those that teachers wrote."""
    written = [result for result in labelled if result.task == task]
    return Rereadable(
        lambda: chain(splits.train_with_parts(), ((result.part, pair) for result in written for pair in result.pairs))
    )


class _Teacher:
    """A model in a folder."""

    remedy = "Raise its max_length, mend the inputs, or choose another teacher."

    def __init__(self, part: TrainingPart, name: str, splits: Splits, device: str) -> None:
        options, default_task = part.teacher, name if part.targets_from else None
        assert isinstance(options, Teacher)
        self._skips_unreadable = splits.data.skip_unreadable
        folder, task = folder_and_task(options.model[0])
        self.name, self.model = folder.name, load(folder, device="cpu" if ModelFolder(folder).is_exported else device)
        self.task = self.model.task_name(task or (default_task if default_task in self.model.config.tasks else None))
        self.codec = self.model.codec(self.task)
        ensemble = {"ensemble": options.model[1:]} if options.model[1:] else {}
        self._given, self._is_on_cpu = (options.model_extra or {}) | ensemble, device == "cpu"
        self.search = self.model.config.search.changed(self._given | {"n_best": None})
        self._folders = [folder, *(folder_and_task(other)[0] for other in self.search.other_models)]

    def rehearse(self, inputs: Iterable[Example]) -> list[Output]:
        return self._generate(list(islice(inputs, _REHEARSED)), 0)

    def write(self, inputs: Iterable[Example], progress: Progress) -> Iterable[Output]:
        """An output for each input, from the cache. Those that it lacks are written to it first."""
        key, total = self._key(inputs)
        path = cache_folder() / "labels" / f"{self.name}-{key}.jsonl"
        with writing(path, CACHE_REMEDY):
            path.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(f"{path}.lock"), path.open("a+b") as file:  # runs may share the cache
                done = _keep_whole_chunks(file, total)
                if self.search.precision == "auto" and self._is_on_cpu and total - done >= _WORTH_A_GRAPH:
                    progress(str(path), done, total)
                    self._try_graph()
                for chunk in in_chunks(islice(inputs, done, None), _CHUNK):
                    progress(str(path), done, total)
                    outputs = self._generate(chunk, done)
                    file.writelines(json.dumps(row, ensure_ascii=False).encode() + b"\n" for row in outputs)
                    file.flush()
                    os.fsync(file.fileno())
                    done += len(chunk)
        progress(str(path), total, total)
        return Rereadable(lambda: _read(path))

    def _try_graph(self) -> None:
        """Takes the model's int8 graph in its place, if it has one that keeps its dev score."""
        with suppress(CondgenError), TemporaryDirectory() as folder:  # no extra, no dev split, or no graph of it
            trial, is_open = make_trial(self.model, self.task), self._given.keys() == {"precision"}
            if trial.is_conclusive and not self.search.set_beyond(FOLLOWED):
                graph = write_graph(self.model, ModelFolder(folder), trial, "int8", choose_search=is_open)
                if keeps(trial.score(graph, **self._given), trial.score(self.model, **self._given)):
                    self.model, self.search = graph, graph.config.search.changed(self._given | {"n_best": None})

    def _generate(self, inputs: list[Example], first: int) -> list[Output]:
        """Samples are seeded by the first input's number, so that a resumed run draws the same."""
        search = {name: value for name, value in self.search if value != type(self.search).model_fields[name].default}
        search = only_these(search)
        if self.search.method == "sample":
            search["seed"] = fingerprint([self.search.seed, first])
        try:
            outputs = self.model.generate(inputs, task=self.task, **search)
            found = [{"output": output.text, "finished": output.finished} for output in outputs]
        except CondgenError as error:
            if not (isinstance(error, TooLong) or (self._skips_unreadable and self.codec.reads_files)):
                raise
            if half := len(inputs) // 2:
                return self._generate(inputs[:half], first) + self._generate(inputs[half:], first + half)
            found = [{"output": None, "finished": False}]
        shown = (example.source if isinstance(example.source, str) else example.place for example in inputs)
        return [{"input": input, **output} for input, output in zip(shown, found, strict=True)]

    def _key(self, inputs: Iterable[Example]) -> tuple[str, int]:
        """A digest of the teacher's files, its search and the inputs; and the number of those."""
        digest = hashlib.sha256(repr((self.task, self.search.model_dump(exclude=_NOT_IN_THE_KEY))).encode())
        count = 0
        for folder in self._folders:
            digest.update(_identity(folder))
        for example in inputs:
            count += 1
            digest.update(fingerprint(example.source).to_bytes(8))
            for _, value in self.codec.values(example) if self.codec.reads_files else ():
                digest.update(_file_digest(value) if isinstance(value, Path) else b"")
        return digest.hexdigest()[:16], count


def _inputs(part: TrainingPart, splits: Splits, is_held_out: Callable[[Example], bool]) -> Iterable[Example]:
    """What the teacher reads. A source that stands in several rows in turn, as for several captions, is read once."""
    sources, real = splits.sources, [(other.path, other.source) for other in splits.data.parts if not other.teacher]
    is_also_real = (part.path, part.source) in real  # then dev and test may well be cut from it
    if part.sources_from and sources != [""]:
        raise CondgenError("sources_from needs a task with one source, which is text.")

    def read(skipped: Skipped) -> Iterator[Example]:
        if part.targets_from:
            rows = (replace(row, references=()) for row in read_examples(part, sources, targets=False))
        else:
            rows = (
                Example(text, place=row.place) for row in read_examples(part, []) for text in row.references or [""]
            )
        for _, (example, *_) in groupby(rows, lambda row: fingerprint(row.source)):
            if is_blank(example.source):
                skipped.add("with no content", example)
            elif not is_held_out(example):
                yield example
            elif not is_also_real:
                skipped.add("found in a dev or test split", example)

    skipped = Skipped("unlabelled input")
    for _ in read(skipped):
        pass
    skipped.warn()
    return Rereadable(lambda: read(Skipped("")))


def _pairs(
    part: TrainingPart, inputs: Iterable[Example], outputs: Iterable[Output], failed: Skipped
) -> Iterator[Example]:
    for example, output in zip(inputs, outputs, strict=False):
        if fault := output.get("fault"):
            failed.add(fault, example)
        elif output["output"] is None:
            failed.add("that the teacher cannot read, being too long or damaged", example)
        elif not output["finished"]:
            failed.add("whose output was cut off at the teacher's max_length", example)
        elif not (text := as_text(output["output"])):
            failed.add("whose output is blank", example)
        elif part.targets_from:
            yield replace(example, references=(text,))
        else:
            yield replace(example, source=text, references=(example.source,))


def _keep_whole_chunks(file: Any, total: int) -> int:
    """Cuts off what a kill left of the last chunk, and returns the number of lines that stay."""
    file.seek(0)
    done = size = 0
    for count, line in enumerate(iter(file.readline, b""), 1):
        if line.endswith(b"\n") and (count % _CHUNK == 0 or count == total):
            done, size = count, file.tell()
    file.truncate(size)
    return done


def _read(path: Path) -> Iterator[Output]:
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                output = json.loads(line)
                yield {key: output[key] for key in ("output", "finished")}
            except (ValueError, KeyError, TypeError):
                raise CondgenError(
                    f"{path}:{number}: the line is damaged. Delete the file to have it redone."
                ) from None


def _identity(path: Path) -> bytes:
    """A model's configuration and weights, as bytes for the cache's key."""
    if ModelFolder(path).is_exported:
        return ModelFolder(path).read_export_manifest().model_dump_json().encode()
    folder = ModelFolder(path)
    manifest = folder.read_manifest()
    described = repr((manifest.files, manifest.data, manifest.config.encoders)).encode()
    return described + b"".join(map(_file_digest, folder.weight_files()))


def _file_digest(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
    return b""
