"""Turns what is asked of each output, as text, into constraints in the target's tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

from condgen.config.facts import DataFacts
from condgen.config.search import SearchOptions
from condgen.data.codec import Item
from condgen.data.examples import Example, as_text
from condgen.errors import CondgenError
from condgen.model.task import Task
from condgen.search.methods import Constraints
from condgen.search.phrases import Phrase
from condgen.search.spelling import MARK, Matcher

MAX_PHRASES = 64
MAX_PHRASE_LENGTH = 500


class ConstraintBuilder:
    """Builds each input's constraints, from the search's settings and from what rides on its example."""

    def __init__(self, task: Task, options: SearchOptions, facts: DataFacts) -> None:
        self.task, self.options, self.facts = task, options, facts
        self._matcher = lru_cache(1024)(lambda text: Matcher([task.spellings.pattern(text)], task.spellings))
        banned = [form for phrase in _phrases(options.ban) for form in _banned_forms(task.spellings.pattern(phrase))]
        self._banned = Matcher(banned, task.spellings) if banned else None

    def build(self, example: Example, position: int, item: Item) -> Constraints:
        options, texts = self.options, _phrases([*example.require, *self._field_values(example)])
        if (texts or example.prefix) and self.task.codec.tokenizer.grammar is not None:
            raise CondgenError("a prefix or a phrase is for free text, and this model's outputs keep to a schema.")
        if len(texts) > MAX_PHRASES:
            raise CondgenError(f"{len(texts)} phrases are required, over the limit of {MAX_PHRASES}. Require fewer.")
        if texts and (options.method == "sample" or options.diversity):
            options.check_phrases_can_be_required()
        prefix = self._tokens(text, item) if (text := as_text(example.prefix)) else []
        plain = replace(item, copyable="") if texts else item  # a phrase is matched in its usual spelling
        phrases = [Phrase(self._matcher(text), self._within_text(text, plain), item.unseen) for text in texts]
        if options.shortlist and (prefix or phrases):
            raise CondgenError("a shortlist may lack the tokens of a prefix or a required phrase. Leave it out.")
        forced = len(prefix) + sum(len(phrase.tokens) + 1 for phrase in phrases)
        limit = self.task.codec.output_limit(item, options, self.facts, forced)
        if len(prefix) > limit:
            raise CondgenError(f"the prefix has {len(prefix)} tokens, and max_length is {limit}. Raise it.")
        return Constraints(position, limit, prefix, phrases, self._banned, item.unseen)

    def _field_values(self, example: Example) -> list[str]:
        if not (fields := self.options.require_fields):
            return []
        found = [featurizer.phrases(value, fields) for featurizer, value in self.task.codec.values(example)]
        if all(phrases is None for phrases in found):
            raise CondgenError("require_fields needs an encoder whose inputs have fields, such as table.")
        return [phrase for phrases in found for phrase in phrases or ()]

    def _within_text(self, phrase: str, item: Item) -> Sequence[int]:
        """A phrase's tokens after another word. Byte-level BPE spells a text's first word differently."""
        if not self.task.codec.tokenizer.lossless:
            return self._tokens(phrase, item)
        return self._tokens(f"a {phrase}", item)[len(self._tokens("a", item)) :]

    def _tokens(self, text: str, item: Item) -> Sequence[int]:
        codec = self.task.codec
        tokens = codec.with_target(item, text).target[:-1]
        if codec.tokenizer.unknown in tokens:
            word = codec.tokenizer.locate(as_text(text))[tokens.index(codec.tokenizer.unknown)].spelling.strip()
            raise CondgenError(f"the model cannot write '{word}', which its vocabulary lacks. Use other words.")
        return tokens


def _phrases(texts: Sequence[str]) -> list[str]:
    phrases = list(dict.fromkeys(filter(None, (" ".join(as_text(text).split()) for text in texts))))
    if any(len(phrase) > MAX_PHRASE_LENGTH for phrase in phrases):
        raise CondgenError(f"a phrase is over the limit of {MAX_PHRASE_LENGTH} characters. Shorten it.")
    return phrases


def _banned_forms(pattern: bytes) -> Iterator[bytes]:
    """The pattern; and each start of it followed by the subwords' joiner, with which it has other spellings."""
    yield pattern
    yield from (pattern[:end] + b"\xff" for end in range(2, len(pattern)) if pattern[end - 1] == MARK[0])
