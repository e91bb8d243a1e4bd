"""Turns a search's settings, and what each input asks for, into rules and a selection."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from condgen.config.search import SearchOptions
from condgen.data.codec import Item
from condgen.data.examples import Example, as_text
from condgen.data.sources import located, source_values
from condgen.errors import CondgenError
from condgen.interfaces.featurizer import Featurizer
from condgen.interfaces.tokens import UNKNOWN
from condgen.model.task import Task
from condgen.search.diversity import Diverse
from condgen.search.phrases import Banned, Phrase, Required, TowardsPhrases
from condgen.search.rules import CoveragePenalty, MinLength, NoRepeats, Prefixes, Rule, ScoreRule, UserRule
from condgen.search.sampling import Sampling
from condgen.search.selection import Selection
from condgen.search.spelling import Matcher

MAX_PHRASES = 64
MAX_PHRASE_LENGTH = 500


@dataclass(frozen=True)
class Request:
    """One input, with what holds for it alone."""

    example: Example
    number: int
    prefix: str
    phrases: Sequence[str]


@dataclass(frozen=True)
class Demands:
    """A request in the target's tokens."""

    number: int
    item: Item
    prefix: Sequence[int]
    phrases: Sequence[tuple[bytes, Sequence[int]]]
    limit: int


class Constraints:
    def __init__(self, task: Task, options: SearchOptions, longest: int, rule: ScoreRule | None) -> None:
        """`longest` is the limit on an output's length where the settings have none."""
        self.codec, self.options, self.longest, self.rule = task.codec, options, longest, rule
        self._task = task
        patterns = [task.spellings.pattern(phrase) for phrase in _phrases(options.ban)]
        self._banned = Matcher(patterns, task.spellings) if patterns else None
        self._entropy = np.random.SeedSequence(options.seed).entropy
        offered = [type(source.featurizer).phrases is not Featurizer.phrases for source in self.codec.sources.values()]
        if options.require_fields and not any(offered):
            raise CondgenError("require_fields needs an encoder whose inputs have fields, such as table.")
        if options.shortlist and (task.lexicon is None or self.codec.copies):
            raise CondgenError("shortlist needs a task that was trained with 'lexicon: true', and that does not copy.")

    def demands(self, request: Request, item: Item) -> Demands:
        texts = _phrases([*self.options.require, *request.phrases, *self._field_values(request.example)])
        if len(texts) > MAX_PHRASES:
            raise CondgenError(f"{len(texts)} phrases are required, over the limit of {MAX_PHRASES}. Require fewer.")
        prefix = self._tokens(request.prefix, item) if request.prefix else []
        phrases = [(self._task.spellings.pattern(text), self._tokens(text, item)) for text in texts]
        if self.options.shortlist and (prefix or phrases):
            raise CondgenError("a shortlist may lack the tokens of a prefix or a required phrase. Leave it out.")
        extra = len(prefix) + sum(len(tokens) + 1 for _, tokens in phrases)
        limit = self.options.max_length or max(self.longest + extra, self.options.min_length)
        if len(prefix) > limit:
            raise CondgenError(f"the prefix has {len(prefix)} tokens, and max_length is {limit}. Raise it.")
        return Demands(request.number, item, prefix, phrases, limit)

    def build(self, batch: Sequence[Demands]) -> tuple[Selection, list[Rule]]:
        """For one search. Under the method exact, that is the beam search which gives the first bound."""
        options, rules = self.options, self._rules(batch)
        width, penalty = max(options.beam, options.wanted), options.applied_length_penalty
        if any(each.phrases for each in batch):
            required = Required(list(map(self._required, batch)))
            return TowardsPhrases(required, width, options.wanted, penalty), [*rules, required]
        if options.method == "sample":
            seeds = [np.random.SeedSequence(self._entropy, spawn_key=[each.number]) for each in batch]
            return Sampling(options, list(map(np.random.default_rng, seeds))), rules
        return Diverse(options) if options.diversity else Selection(width, options.wanted, penalty), rules

    def are_met(self, demands: Demands, outputs: Sequence[Sequence[int]]) -> bool:
        """Whether every output holds every required phrase."""
        return all(phrase.is_in(output) for phrase in self._required(demands) for output in outputs)

    def _required(self, demands: Demands) -> list[Phrase]:
        single = self._task.spellings.single
        return [Phrase(single(pattern), tokens, demands.item.unseen) for pattern, tokens in demands.phrases]

    def _rules(self, batch: Sequence[Demands]) -> list[Rule]:
        options = self.options
        rules: list[Rule] = []
        if self.rule:
            rules.append(UserRule(self.rule, [each.number for each in batch], may_raise=options.method != "exact"))
        if options.min_length:
            rules.append(MinLength(options.min_length))
        if options.no_repeat_ngram:
            rules.append(NoRepeats(options.no_repeat_ngram))
        if any(each.prefix for each in batch):
            rules.append(Prefixes([each.prefix for each in batch]))
        if options.coverage_penalty:
            rules.append(CoveragePenalty(options.coverage_penalty))
        if self._banned:
            rules.append(Banned(self._banned, [each.item.unseen for each in batch]))
        return rules

    def _tokens(self, text: str, item: Item) -> Sequence[int]:
        tokens = self.codec.with_target(item, text).target[:-1]
        if UNKNOWN in tokens:
            word = self.codec.target.tokenizer.locate(as_text(text))[tokens.index(UNKNOWN)].spelling.strip()
            raise CondgenError(
                f"the model cannot write '{word}', which its vocabulary lacks. A subword model can write anything."
            )
        return tokens

    def _field_values(self, example: Example) -> list[str]:
        fields, sources = self.options.require_fields, self.codec.sources
        values = zip(sources.values(), source_values(example, list(sources)), strict=True) if fields else ()
        return [
            text
            for source, raw in values
            for text in source.featurizer.phrases(located(raw, example, source.featurizer), fields)
        ]


def _phrases(texts: Sequence[str]) -> list[str]:
    phrases = list(dict.fromkeys(filter(None, (" ".join(as_text(text).split()) for text in texts))))
    if any(len(phrase) > MAX_PHRASE_LENGTH for phrase in phrases):
        raise CondgenError(f"a phrase is over the limit of {MAX_PHRASE_LENGTH} characters. Shorten it.")
    return phrases
