"""Generation above any backend: adapt and split the inputs, search for each piece, and join the outputs.

Under a calibration each output is also judged, and a fallback answers the inputs that are not accepted.
"""

import heapq
import json
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain
from typing import Any

from condgen.data.batching import CHUNK
from condgen.data.codec import Codec
from condgen.data.examples import Example
from condgen.data.facts import conform, is_empty_table, pieces_of
from condgen.data.language import separator
from condgen.errors import CondgenError
from condgen.inference.backend import Search, Settings
from condgen.inference.confidence import Judge
from condgen.inference.results import EMPTY, IMPOSSIBLE, Generation, TokenDetail

logger = logging.getLogger("condgen")
_FILE_PIECE_COST = 64  # in a chunk, a piece of a file, such as seconds of sound, counts as this many texts
Fallback = Callable[[Sequence[Example]], Sequence[Generation | None]]  # None where it has no usable answer
_Piece = tuple[int, Example]  # its input's position, and the piece


@dataclass
class Generator:
    """Generates under one call's settings, for inputs that may come in several chunks."""

    search: Search
    codec: Codec
    settings: Settings
    sentences: bool | str | None
    judge: Judge | None = None
    fallback: Fallback | None = None
    _count: int = 0  # of the inputs so far

    def __call__(self, examples: Sequence[Example]) -> list[Generation]:
        """An output for each example. A blank one, or a recording of silence, gives the empty output."""
        if self.fallback is None:
            return self._generate(examples)
        if constrained := next(filter(self._has_its_own_constraints, examples), None):
            raise CondgenError(
                f"{constrained.place}: a fallback needs a confidence, and there is none for an input with a prefix or "
                "phrases of its own. Leave those out."
            )
        return hand_over(examples, self._generate(examples), self.fallback)

    def _generate(self, examples: Sequence[Example]) -> list[Generation]:
        first, self._count = self._count, self._count + len(examples)
        found: list[list[list[Generation]]] = [[] for _ in examples]  # for each input and piece, the best outputs
        texts: list[list[str] | None] = [None] * len(examples)  # the pieces of each input that was split

        def is_piece_of_file(piece: _Piece) -> bool:
            return texts[piece[0] - first] is not None and not isinstance(piece[1].source, str)

        for chunk in _in_chunks(self._pieces(examples, first, texts), is_piece_of_file):
            positions, pieces = zip(*chunk, strict=True)
            for position, piece, best in zip(positions, pieces, self.search(pieces, positions), strict=True):
                if not best:
                    logger.warning(f"{piece.place}: no output was found that keeps the constraints, so it is blank.")
                    best = [IMPOSSIBLE]
                found[position - first].append([self._judged(examples[position - first], piece, best[0]), *best[1:]])
        return [
            self._output(outputs, sources) if outputs else self._judged(example, example, EMPTY)
            for example, outputs, sources in zip(examples, found, texts, strict=True)
        ]

    def _judged(self, example: Example, piece: Example, output: Generation) -> Generation:
        return self.judge(piece, output) if self.judge and not self._has_its_own_constraints(example) else output

    def _has_its_own_constraints(self, example: Example) -> bool:
        """Whether it is searched otherwise than the calibration's rows were."""
        options = self.settings.options
        return example.prefix != options.prefix or list(example.require) != options.require

    def _pieces(self, examples: Sequence[Example], first: int, texts: list[list[str] | None]) -> Iterator[_Piece]:
        """The pieces to search for. Fills in `texts`."""
        codec, facts = self.codec, self.settings.facts
        for position, example in enumerate(examples, first):
            if is_empty_table(example, facts):
                conform(example, codec, facts)  # which refuses it
            pieces: Iterable[Example] = (
                () if codec.is_blank(example) else pieces_of(example, codec, facts, self.sentences)
            )
            if example.require:
                pieces = self._with_phrases_assigned(list(pieces), position)
            sources: list[str] = []
            for piece in pieces:
                if piece.source is not example.source:
                    texts[position - first] = sources
                yield position, conform(replace(piece, prefix="") if sources and piece.prefix else piece, codec, facts)
                sources.append(piece.source if isinstance(piece.source, str) else "")

    def _with_phrases_assigned(self, pieces: list[Example], position: int) -> list[Example]:
        """Requires each phrase of the one piece whose output loses the least probability by it."""
        if len(pieces) < 2:
            return pieces

        def log_probs(phrases: tuple[str, ...]) -> list[float]:
            tried = [conform(replace(p, prefix="", require=phrases), self.codec, self.settings.facts) for p in pieces]
            found = self.search(tried, [position] * len(pieces))
            return [best[0].log_prob if best else -math.inf for best in found]

        free, assigned = log_probs(()), [list[str]() for _ in pieces]
        for phrase in pieces[0].require:
            losses = [before - after for before, after in zip(free, log_probs((phrase,)), strict=True)]
            assigned[losses.index(min(losses))].append(phrase)
        return [replace(piece, require=tuple(phrases)) for piece, phrases in zip(pieces, assigned, strict=True)]

    def _with_records(self, outputs: list[Generation]) -> list[Generation]:
        """A beam may find one record with its fields in several orders. It is kept once."""
        if self.settings.options.method != "sample":
            outputs = list({output.text: output for output in reversed(outputs)}.values())
            outputs.sort(key=lambda output: -output.score)
        return [replace(output, record=json.loads(output.text)) if output.text else output for output in outputs]

    def _output(self, found: list[list[Generation]], texts: list[str] | None) -> Generation:
        options = self.settings.options
        if texts is None:
            best = self._with_records(found[0]) if self.codec.tokenizer.writes_records else found[0]
        elif options.method == "sample":
            best = [join(outputs, texts) for outputs in zip(*found, strict=False)]
        else:
            best = [join(outputs, texts) for outputs in _best_combinations(found, options.n_best)]
        if options.n_best == 1 or replace(best[0], confidence=None, accepted=None) == IMPOSSIBLE:
            return best[0]
        return replace(best[0], n_best=tuple(best))


def hand_over(
    examples: Sequence[Example],
    outputs: Sequence[Generation],
    fallback: Fallback,
) -> list[Generation]:
    """`outputs`, with the fallback's in place of those that are not accepted. It gets all their inputs at once."""
    unsure = [example for example, output in zip(examples, outputs, strict=True) if not output.accepted]
    answers = iter(fallback(unsure) if unsure else ())
    return [
        replace(output, answered_by="model")
        if output.accepted or (answer := next(answers)) is None
        else replace(answer, confidence=output.confidence, accepted=False, answered_by="fallback")
        for output in outputs
    ]


def _in_chunks(pieces: Iterable[_Piece], is_piece_of_file: Callable[[_Piece], bool]) -> Iterator[list[_Piece]]:
    chunk, weight = [], 0
    for piece in pieces:
        chunk.append(piece)
        weight += _FILE_PIECE_COST if is_piece_of_file(piece) else 1
        if weight >= CHUNK:
            yield chunk
            chunk, weight = [], 0
    if chunk:
        yield chunk


def _best_combinations(found: Sequence[Sequence[Generation]], count: int) -> list[tuple[Generation, ...]]:
    """The `count` ways to choose one output for each piece that have the highest sum of scores."""
    best: list[tuple[float, Any]] = [(0.0, None)]  # a sum, and the outputs as a linked list, last first
    for outputs in found:
        extended = (
            (total + output.score, (output, earlier))
            for rank, (total, earlier) in enumerate(best, 1)
            for output in outputs[: count // rank]
        )
        best = heapq.nlargest(count, extended, key=lambda combination: combination[0])
    return [tuple(_unlinked(outputs))[::-1] for _, outputs in best]


def _unlinked(linked: Any) -> Iterator[Generation]:
    while linked:
        output, linked = linked
        yield output


def join(outputs: Sequence[Generation], sources: Sequence[str]) -> Generation:
    """One output from those for an input's pieces. `sources` are the pieces' texts, which tell its line breaks."""
    separators = [separator(output.text, source) for output, source in zip(outputs, sources, strict=True)]
    text = "".join(output.text + after for output, after in zip(outputs, separators, strict=True)).rstrip()
    confidences = [output.confidence for output in outputs if output.confidence is not None]
    is_judged = len(confidences) == len(outputs)
    return Generation(
        text,
        tokens=tuple(chain.from_iterable(output.tokens for output in outputs)),
        log_prob=math.fsum(output.log_prob for output in outputs),
        score=math.fsum(output.score for output in outputs) / len(outputs),
        finished=all(output.finished for output in outputs),
        confidence=min(confidences) if is_judged else None,
        accepted=all(output.accepted for output in outputs) if is_judged else None,
        proved=None if outputs[0].proved is None else all(output.proved for output in outputs),
        details=tuple(_joined_details(outputs, [*separators[:-1], ""])) if all(o.details for o in outputs) else (),
        pieces=tuple(outputs),
    )


def _joined_details(outputs: Sequence[Generation], separators: Sequence[str]) -> Iterator[TokenDetail]:
    """Weights are over the memories of all pieces, end to end. A piece's STOP stands for the separator."""
    sizes = [len(output.details[0].attention or output.details[0].copied or ()) for output in outputs]
    for output, after, end, size in zip(outputs, separators, accumulate(sizes), sizes, strict=True):
        left, right = (0.0,) * (end - size), (0.0,) * (sum(sizes) - end)
        for detail in (*output.details[:-1], replace(output.details[-1], text=after)):
            attention, copied = (weights and left + weights + right for weights in (detail.attention, detail.copied))
            yield replace(detail, attention=attention, copied=copied)
