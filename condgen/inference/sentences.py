"""Paragraphs for a model that was trained on sentences: telling that it was, and generating a sentence at a time."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice

from condgen.data.codec import Codec
from condgen.data.examples import Example
from condgen.data.language import SAMPLE, join_sentences, split_sentences
from condgen.errors import CondgenError
from condgen.inference.evaluate import Generates
from condgen.inference.results import Generation
from condgen.interfaces.metric import Sample
from condgen.interfaces.tokens import MAX_CHARACTERS

PARAGRAPH = "This input has several sentences, and the model was trained on single ones, so it may leave some out."


def is_paragraph(example: Example) -> bool:
    source = example.source
    return isinstance(source, str) and len(split_sentences(source[:MAX_CHARACTERS])) > 1


def are_single_sentences(codec: Codec, examples: Iterable[Example]) -> bool:
    """Whether nearly all the first sources are texts of one sentence."""
    sample = list(islice(examples, SAMPLE))
    if not sample or not _can_split(codec) or not all(isinstance(each.source, str) for each in sample):
        return False
    return sum(map(is_paragraph, sample)) <= len(sample) / 20


def _can_split(codec: Codec) -> bool:
    featurizers = [source.featurizer for source in codec.sources.values()]
    return len(featurizers) == 1 and not (featurizers[0].extensions or featurizers[0].form_fields())


@dataclass
class BySentence:
    """Splits each input into sentences, and joins their outputs."""

    generator: Generates
    codec: Codec
    language: str | None

    def __post_init__(self) -> None:
        if not _can_split(self.codec):
            raise CondgenError("Only a model that reads one text can split its inputs into sentences. Leave that out.")

    def generate(self, examples: Sequence[Example], *, last: bool = True) -> list[Generation]:
        split = [
            split_sentences(e.source, self.language) if isinstance(e.source, str) else [e.source] for e in examples
        ]
        parts = [replace(example, source=part) for example, own in zip(examples, split, strict=True) for part in own]
        outputs = iter(self.generator.generate(parts, last=last))
        return [_joined(list(islice(outputs, len(own))), own) for own in split]

    def with_reference_scores(self, examples: Sequence[Example], samples: list[Sample]) -> list[Sample]:
        return self.generator.with_reference_scores(examples, samples)


def _joined(outputs: list[Generation], sentences: list[str]) -> Generation:
    if len(outputs) == 1:
        return outputs[0]
    return Generation(
        join_sentences([each.text for each in outputs], sentences),
        tokens=tuple(chain.from_iterable(each.tokens for each in outputs)),
        log_prob=math.fsum(each.log_prob for each in outputs),
        score=math.fsum(each.score for each in outputs) / len(outputs),
        finished=all(each.finished for each in outputs),
    )
