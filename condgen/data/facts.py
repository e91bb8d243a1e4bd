"""Measures what a task's training data is like, and adapts, splits or refuses the inputs that are unlike it."""

import difflib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields as dataclass_fields, replace
from itertools import chain, islice
from typing import Any

import numpy as np
import regex

from condgen.config.facts import DataFacts
from condgen.config.schema import DataConfig, LlmTeacher, SplitFiles
from condgen.data.batching import in_chunks
from condgen.data.chat import as_system_prompt
from condgen.data.codec import Codec, source_values
from condgen.data.corpus import Corpus
from condgen.data.examples import AdaptedExample, Example, is_blank
from condgen.data.language import SAMPLE, split_sentences
from condgen.data.readers.logs import job_of
from condgen.data.readers.reading import join_sources
from condgen.data.readers.snapshot import SNAPSHOT
from condgen.data.splits import Splits
from condgen.errors import CondgenError, at
from condgen.interfaces.featurizer import Featurizer
from condgen.interfaces.tokens import MAX_CHARACTERS

_FEW_PAIRS = 20  # fewer say nothing about how lengths go together
_STRUCTURE = regex.compile(r"[{\[<(=:|;_]|\bSELECT\b")  # as in records, markup and code
_FINAL_MARK = regex.compile(r"\p{Sentence_Terminal}+(\s*)", regex.REVERSE)  # so that `match` begins at the end


def measure_facts(codec: Codec, splits: Splits, corpus: Corpus) -> DataFacts:
    """The facts of a task whose training pairs are in `corpus`."""

    def pairs() -> Iterator[Example]:
        return filter(splits.is_pair, splits.train())

    sample = list(islice(pairs(), 0, None, max(len(corpus.items) // SAMPLE, 1)))
    texts = [example.source[:MAX_CHARACTERS] for example in sample if _is_text(codec, example)]
    counts = sorted(len(split_sentences(text)) for text in texts) or [1]
    held_out = filter(splits.is_pair, chain.from_iterable(corpus.held_out.values()))
    is_transcription = any(metric.type in ("wer", "cer") for metric in splits.task.metrics)
    return DataFacts(
        longest_target=int(corpus.lengths[:, 1].max()),
        longest_source=int(corpus.lengths[:, 0].max()),
        piecewise=_is_piecewise(codec, sample, corpus, is_transcription),
        sentences=1 if counts[len(counts) * 19 // 20] == 1 else counts[-1],
        unpunctuated=len(texts) >= _FEW_PAIRS and not any(_FINAL_MARK.match(str(pair.source)) for pair in pairs()),
        lowercase=[name for name in codec.sources if _is_lowercase(codec, name, pairs())],
        required=_required(codec, chain(held_out, pairs())),
        keeps_spaces=corpus.keeps_spaces,
        system_prompt=_system_prompt(splits.data),
        cut=splits.cut_digest,
    )


def with_earlier_training(facts: DataFacts, earlier: Sequence[DataFacts]) -> DataFacts:
    """The facts of a task whose encoder was first trained on other tasks: it can read what any of them had."""
    required = {
        source: [field for field in fields if all(field in other.required[source] for other in earlier)]
        for source, fields in facts.required.items()
        if all(source in other.required for other in earlier)
    }
    return facts.model_copy(
        update={
            "sentences": max(other.sentences for other in (facts, *earlier)),
            "unpunctuated": all(other.unpunctuated for other in (facts, *earlier)),
            "lowercase": [name for name in facts.lowercase if all(name in other.lowercase for other in earlier)],
            "required": required,
        }
    )


def _system_prompt(data: DataConfig) -> str | None:
    """That of an LLM which teaches the task, or else the one that its logs share."""
    llms = [part.teacher for part in data.parts if isinstance(part.teacher, LlmTeacher)]
    if taught := next((llm.prompt for llm in llms if llm.prompt), None):
        return as_system_prompt(taught)
    prompts = {_prompt_of(files): files.path for files in data.split_files}
    prompts.pop(None, None)
    if len(prompts) > 1:
        prompts.pop("", None)  # as where a file of inputs, or of checked answers, leaves it out
    if len(prompts) > 1:
        first, second, *_ = prompts.values()
        raise CondgenError(f"{first} and {second} have different system prompts, and a task learns one job. Keep one.")
    return next(iter(prompts), "" if llms else None)


def _prompt_of(files: SplitFiles) -> str | None:
    if files.format == SNAPSHOT:
        return (files.model_extra or {}).get("system")
    return job.system if (job := job_of(files)) else None


def _is_piecewise(codec: Codec, sample: Sequence[Example], corpus: Corpus, is_transcription: bool) -> bool:
    """Whether the targets grow with their sources, and are neither records nor summaries."""
    if len(codec.sources) != 1 or codec.tokenizer.writes_records:
        return False
    if any(featurizer.filled_fields(value) for featurizer, value in codec.values(sample[0])):
        return False
    is_text = _is_text(codec, sample[0])
    structured = [
        set(_STRUCTURE.findall(example.references[0])) - set(_STRUCTURE.findall(example.source if is_text else ""))
        for example in sample
    ]
    if sum(map(bool, structured)) > len(sample) / 2:
        return False
    sources, targets = corpus.lengths.T.astype(float)
    if is_text and targets.sum() < sources.sum() / 2:
        return False
    if is_transcription or (len(sources) < _FEW_PAIRS and not is_text):
        return True
    if not sources.std() or not targets.std():
        return is_text and not sources.std()
    return bool(np.corrcoef(sources, targets)[0, 1] > (0.7 if is_text else 0.5))  # people speak at varying speeds


def _is_lowercase(codec: Codec, name: str, pairs: Iterable[Example]) -> bool:
    if codec.sources[name].featurizer.tokenizer is None:
        return False
    names, with_letters = list(codec.sources), 0
    for example in pairs:
        value = source_values(example, names)[names.index(name)]
        if _recased(value, "lower") is not value:
            return False
        with_letters += _recased(value, "upper") is not value
    return with_letters >= _FEW_PAIRS


def _required(codec: Codec, pairs: Iterable[Example]) -> dict[str, list[str]]:
    required: dict[str, set[str]] | None = None
    for example in pairs:
        present = {name: fields for name, fields in _fields(codec, example).items() if fields is not None}
        required = present if required is None else {n: present[n] & required[n] for n in required if n in present}
        if len(codec.sources) < 2 and not any(required.values()):
            return {}
    return {name: sorted(fields) for name, fields in (required or {}).items()}


def _fields(codec: Codec, example: Example) -> dict[str, set[str] | None]:
    """The fields of each of the example's sources; None for a blank source."""
    given = source_values(example, list(codec.sources))
    return {
        name: None if is_blank(raw) else set(featurizer.filled_fields(value))
        for name, raw, (featurizer, value) in zip(codec.sources, given, codec.values(example), strict=True)
    }


def conform(example: Example, codec: Codec, facts: DataFacts) -> Example:
    """The example in the training data's letter case and final punctuation; the same object if it is already.

    Refuses one that lacks what every row of the data had.
    """
    if (codec.is_blank(example) and not is_empty_table(example, facts)) or not (
        facts.required or facts.lowercase or facts.unpunctuated
    ):
        return example
    names = list(codec.sources)
    with at(example.place):
        if facts.required:
            found = {name: set[str]() for name in names} if is_empty_table(example, facts) else _fields(codec, example)
            _check_fields(found, facts.required)
        given = source_values(example, names)
    values = [_recased(v, "lower") if name in facts.lowercase else v for name, v in zip(names, given, strict=True)]
    if facts.unpunctuated and isinstance(text := values[0], str) and (mark := _FINAL_MARK.match(text)):
        values[0] = text[: mark.start()] + mark[1] if text[: mark.start()].strip() else text
    is_unchanged = all(value is raw for value, raw in zip(values, given, strict=True))
    changes = {"source": join_sources(names, values), "given": example.source}
    fields = {field.name: getattr(example, field.name) for field in dataclass_fields(Example)}
    return example if is_unchanged else AdaptedExample(**fields | changes)


def is_empty_table(example: Example, facts: DataFacts) -> bool:
    """Whether the example is `{}`, given to a model that requires fields. That is no blank input, but a wrong one."""
    return isinstance(example.source, Mapping) and not example.source and any(facts.required.values())


def _check_fields(found: Mapping[str, set[str] | None], required: Mapping[str, Sequence[str]]) -> None:
    for source, fields in required.items():
        if (present := found[source]) is None:
            raise CondgenError(f"the source '{source}' is blank, and no training row left it so. Fill it in.")
        if missing := [field for field in fields if field not in present]:
            similar = difflib.get_close_matches(missing[0], [name[:80] for name in present - set(fields)], 1)
            raise CondgenError(
                f"the input has no value for {', '.join(map(repr, missing[:10]))}, which every training row had. "
                + (f"Is {similar[0]!r} misspelt?" if similar else "Fill it in, or train on rows that lack it too.")
            )


def _recased(value: Any, case: str, depth: int = 64) -> Any:
    """`value` with its texts, but not its keys, in the case "lower" or "upper"; the same object if none changes."""
    if isinstance(value, str):
        return value if (changed := getattr(value, case)()) == value else changed
    if not (isinstance(value, Mapping | list | tuple) and depth):
        return value
    items = list(value.values() if isinstance(value, Mapping) else value)
    recased = [_recased(item, case, depth - 1) for item in items]
    if all(new is old for new, old in zip(recased, items, strict=True)):
        return value
    return dict(zip(value, recased, strict=True)) if isinstance(value, Mapping) else recased


def pieces_of(example: Example, codec: Codec, facts: DataFacts, sentences: bool | str | None) -> Iterator[Example]:
    """The example in pieces like the training sources, such as sentences; or else the example itself.

    By default it is split if the task is piecewise. `sentences` overrides that, and may name a text's language.
    """
    if not (facts.piecewise if sentences is None else sentences):
        yield example
        return
    with at(example.place):
        ((featurizer, value),) = codec.values(example)
        pieces: Iterable[Any]
        if _is_text(codec, example) and (sentences or len(value) <= MAX_CHARACTERS):
            split = split_sentences(value, sentences if isinstance(sentences, str) else None)
            groups = list(in_chunks(split, 1 if sentences else facts.sentences))
            if len(groups) > 1 and not sentences and may_write_json(codec, facts):
                groups = [split]
            pieces = map("".join, groups) if len(groups) > 1 else [value]
        else:
            pieces = featurizer.split(value, facts.longest_source)
        for piece in pieces:
            yield example if piece is value else replace(example, source=piece)


def may_write_json(codec: Codec, facts: DataFacts) -> bool:
    """Up to format 2, a model did not store whether its targets were records. Only its vocabulary tells."""
    return facts.longest_source is None and any("{" in token for token in codec.tokenizer.tokens)


def check_splittable(codec: Codec) -> None:
    """Refuses to split into sentences the inputs of a task that reads anything but one text."""
    if codec.tokenizer.writes_records:
        raise CondgenError("A model that writes records cannot join those of several sentences. Leave that out.")
    featurizers: list[Featurizer] = [source.featurizer for source in codec.sources.values()]
    if len(featurizers) != 1 or featurizers[0].reads_files or featurizers[0].form_fields():
        raise CondgenError(
            "Only a model that reads one text can split its inputs into sentences. Leave that out. "
            "To tell Whisper a language, set decoder.language."
        )


def _is_text(codec: Codec, example: Example) -> bool:
    """Whether the example's only source is running text, and neither a file's name nor a typed table."""
    values = codec.values(example)
    return len(values) == 1 and isinstance(values[0][1], str) and not values[0][0].filled_fields(values[0][1])
