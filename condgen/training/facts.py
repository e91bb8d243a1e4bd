"""Measures what a model is to remember of its training data."""

from condgen.config.facts import DataFacts
from condgen.data.codec import Codec
from condgen.data.corpus import Corpus
from condgen.data.splits import Splits
from condgen.inference.sentences import are_single_sentences


def measure_facts(codec: Codec, splits: Splits, corpus: Corpus) -> DataFacts:
    sources, targets = corpus.lengths.sum(0)
    is_summary = targets < sources / 2  # which is meant to leave things out
    return DataFacts(
        longest_target=int(corpus.lengths[:, 1].max()),
        cut=splits.cut_digest,
        single_sentences=not is_summary and are_single_sentences(codec, splits.train()),
        keeps_spaces=corpus.keeps_spaces,
    )
