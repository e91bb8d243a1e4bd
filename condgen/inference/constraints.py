"""Turns what is asked of each output, as text, into constraints in the target's tokens."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

from condgen.config.search import SearchOptions
from condgen.data.codec import Item
from condgen.data.examples import Example, as_text
from condgen.errors import CondgenError
from condgen.interfaces.featurizer import Featurizer
from condgen.model.task import Task
from condgen.search.methods import Constraints
from condgen.search.phrases import Phrase
from condgen.search.spelling import Matcher

MAX_PHRASES = 64
MAX_PHRASE_LENGTH = 500
_MISSING: Any = object()


class ConstraintBuilder:
    """Builds the constraints of a stream of inputs, in order.

    `per_input` may hold a `prefix` and a `require` with an entry for each input. `max_length` is the limit
    where the settings have none.
    """

    def __init__(self, task: Task, options: SearchOptions, max_length: int, **per_input: Iterable[Any]) -> None:
        self.task, self.options, self.max_length = task, options, max_length
        self._per_input: dict[str, Iterator[Any]] = {name: iter(values) for name, values in per_input.items()}
        self._count = 0
        self._matcher = lru_cache(1024)(lambda text: Matcher([task.spellings.pattern(text)], task.spellings))
        banned = [task.spellings.pattern(phrase) for phrase in _phrases(options.ban)]
        self._banned = Matcher(banned, task.spellings) if banned else None
        featurizers = [type(source.featurizer) for source in task.codec.sources.values()]
        if options.require_fields and all(each.phrases is Featurizer.phrases for each in featurizers):
            raise CondgenError("require_fields needs an encoder whose inputs have fields, such as table.")

    def build(self, example: Example, item: Item | None) -> Constraints:
        """For the next input. A blank one has no `item`, and only uses up its entries."""
        options, own, index = self.options, self._next_entries(), self._count - 1
        if item is None:
            return Constraints(index, 0)
        required = own.get("require") or ()
        texts = _phrases([*options.require, *([required] if isinstance(required, str) else required)])
        if options.require_fields:
            values = self.task.codec.values(example)
            texts = _phrases([*texts, *(t for f, value in values for t in f.phrases(value, options.require_fields))])
        if len(texts) > MAX_PHRASES:
            raise CondgenError(f"{len(texts)} phrases are required, over the limit of {MAX_PHRASES}. Require fewer.")
        prefix = self._tokens(text, item) if (text := as_text(own.get("prefix", options.prefix))) else []
        phrases = [Phrase(self._matcher(text), self._within_text(text, item), item.unseen) for text in texts]
        if options.shortlist and (prefix or phrases):
            raise CondgenError("a shortlist may lack the tokens of a prefix or a required phrase. Leave it out.")
        extra = len(prefix) + sum(len(phrase.tokens) + 1 for phrase in phrases)
        limit = self.task.codec.output_limit(item, options, self.max_length, extra)
        if len(prefix) > limit:
            raise CondgenError(f"the prefix has {len(prefix)} tokens, and max_length is {limit}. Raise it.")
        return Constraints(index, limit, prefix, phrases, self._banned, item.unseen)

    def finish(self) -> None:
        """Refuses entries that are left over after the last input."""
        for name, values in self._per_input.items():
            if any(values):
                raise CondgenError(f"{name} has more entries than the {self._count:,} inputs. They must match.")

    def _next_entries(self) -> dict[str, Any]:
        own = {name: next(values, _MISSING) for name, values in self._per_input.items()}
        for name in (name for name, value in own.items() if value is _MISSING):
            raise CondgenError(f"{name} has only {self._count:,} entries, and there are more inputs. They must match.")
        self._count += 1
        return own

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
