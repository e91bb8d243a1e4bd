"""Beam search as ONNX nodes. It finds what `search/beam.py` finds, under `Selection` or `Margin`.

The search's own small arrays keep a place for all K hypotheses of all B inputs. The model computes only the R
groups of G places that hold a live one. Under a margin G is 1. Without, it is K, so that hypotheses share their keys.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from condgen.exporting.graph import FLOAT, INT, Graph, Value
from condgen.search.grammar import CUT_OFF

# From tokens [R, G] and the state, fixed [R, ...] and moving [R, G, ...], to log-probabilities and the moving state.
StepFunction = Callable[[Value, list[Value], list[Value]], list[Value]]
_NEVER = -np.inf
_BLOCK = 32
_BLOCKS_FROM = 30_000  # scores in a step


class Beams(NamedTuple):
    totals: Value  # [B, K]: the log-probabilities of live hypotheses, and −∞ in an empty place
    tokens: Value  # [B, K, T]
    places: Value  # [B, K, 2]: where each stands in the model's [R, G]
    best_scores: Value  # [B, n]: of the best hypotheses that have ended, where n is n_best + runners_up
    best_tokens: Value  # [B, n, T], padded with −1
    ended: Value  # [B, 1]: how many have


class Survivors(NamedTuple):
    """What the model's next step computes."""

    groups: Value  # [B · K / G]: true for the R groups that hold a live hypothesis
    tokens: Value  # [R, G]
    parents: Value  # [R, G, 2]: places in the model's last [R, G]


class BeamSearch:
    """`settings` are scalars, but for `max_length`. `first` [B, 1, V] holds the first token's log-probabilities."""

    def __init__(self, graph: Graph, settings: Mapping[str, Value], stop: int, first: Value) -> None:
        g = self.g = graph
        self.stop, self.first = stop, first
        self.beam, self.n_best, self.ngram = (
            g.Reshape(settings[key], [1]) for key in ("beam", "n_best", "no_repeat_ngram")
        )
        self.n_kept, self.last_rank = self.n_best + settings["runners_up"], self.n_best - 1
        self.margin, self.min_length, self.alpha = (settings[key] for key in ("margin", "min_length", "length_penalty"))
        self.inputs, self.vocabulary = g.Shape(first, end=1), g.Shape(first, start=2)
        self.candidates = g.Min(self.beam, self.vocabulary)  # tokens that are considered after each hypothesis
        self.limits = g.Expand(g.Reshape(settings["max_length"], [-1, 1]), self._shape(self.inputs, 1))  # [B, 1]
        self.longest = g.ReduceMax(self.limits, keepdims=0)
        lengths = self._range(self.longest + 1)
        self.penalties = self._penalty(lengths)  # by the length without STOP
        self.final_penalties = self._penalty(self.limits)
        self.has_rules = (g.Less(lengths, self.min_length) | (self.ngram > 0)) | (
            lengths >= g.ReduceMin(self.limits, keepdims=0)
        )
        self.padding = g.Expand(-1, self._shape(self.inputs, self.n_kept, 1))
        self.no_stop = g.Where(g.Equal(self._range(self.vocabulary), stop), _NEVER, 0.0)  # [V]
        self.only_first = g.Where(self._range(self.candidates) > 0, _NEVER, 0.0)
        self.block_padding = self._shape(0, g.Mod(self.vocabulary * -1, _BLOCK))
        self.blocks_from = g.Where(self.vocabulary > self.candidates * 4 * _BLOCK, _BLOCKS_FROM, 2**62)
        self.plain_up_to = g.Where(self.has_rules, -1, self.blocks_from)  # scores in a step, by the length
        group = g.Where(g.IsInf(self.margin), self.beam, 1)
        self.by_group, self.places_by_group = self._shape(-1, group), self._shape(-1, group, 2)
        self.group, self.by_place = group, self._shape(self.inputs, self.beam, 2)
        self.owners = self._range(self.inputs * self.beam / group) * group / self.beam  # each group's input
        # [1 + B · K / G, G, 2]: a group's places, by the number of live groups up to and with it
        counts = g.Unsqueeze(self._range(self.inputs * self.beam / group + 1) - 1, [1, 2])
        self.places = counts * [1, 0] + g.Unsqueeze(self._range(group), [1]) * [0, 1]

    def run(self, step: StepFunction, fixed: list[Value], moving: list[Value]) -> tuple[Value, Value, Value]:
        """From the state after the first step: the tokens [B, n, T], scores [B, n] and log-probabilities [B, n]."""
        g = self.g

        def body(iteration: Value, *carried: Value) -> list[Value]:
            beams, survivors, length = Beams(*carried[:6]), Survivors(*carried[6:9]), iteration + 1
            inputs = g.Compress(self.owners, survivors.groups, axis=0)
            live_fixed = [g.Gather(tensor, inputs) for tensor in fixed]
            live_moving = [g.GatherND(tensor, survivors.parents) for tensor in carried[9:]]
            log_probs, *moving = step(survivors.tokens, live_fixed, live_moving)
            scores, tokens = g.branch(  # a branch is as dear as five nodes, so a small search takes only one
                g.Size(log_probs) > g.Gather(self.plain_up_to, length),
                lambda: g.branch(
                    g.Gather(self.has_rules, length),
                    lambda: self._best_under_rules(log_probs, beams, survivors, inputs, length),
                    lambda: self._best_by_blocks(log_probs),
                ),
                lambda: g.TopK(log_probs, self.candidates, outputs=2),
            )
            beams, survivors = self._advance(beams, scores, tokens, length)
            return [g.ReduceMax(survivors.groups, keepdims=0), *beams, *survivors, *moving]

        first = self.first + g.Where(self.min_length > 0, self.no_stop, 0.0)
        scores, tokens = self._best(first)
        beams, survivors = self._advance(self._empty_beams(), scores, tokens, g.value(0))
        carried = g.loop(body, self.longest, g.ReduceMax(survivors.groups, keepdims=0), [*beams, *survivors, *moving])
        return self._results(Beams(*carried[:6]))

    def _empty_beams(self) -> Beams:
        g, (inputs, beam, n_kept) = self.g, (self.inputs, self.beam, self.n_kept)
        return Beams(
            g.Expand(g.Where(self._range(beam) > 0, _NEVER, 0.0), self._shape(inputs, beam)),
            g.Expand(0, self._shape(inputs, beam, 0)),
            g.Expand(g.Unsqueeze(self._range(inputs), [1, 2]) * [1, 0], self.by_place),
            g.Expand(_NEVER, self._shape(inputs, n_kept)),
            g.Expand(0, self._shape(inputs, n_kept, 0)),
            g.Expand(0, self._shape(inputs, 1)),
        )

    def _advance(self, beams: Beams, scores: Value, tokens: Value, length: Value) -> tuple[Beams, Survivors]:
        """Extends hypotheses of `length`, given each one's best next `tokens` and their `scores`, both [R, G, k]."""
        g = self.g
        candidates = g.GatherND(scores, beams.places) + g.Unsqueeze(beams.totals, [2])  # [B, K, k]
        totals, chosen = g.TopK(g.Flatten(candidates), self.beam, outputs=2)  # [B, K]
        tokens = g.GatherElements(g.Flatten(g.GatherND(tokens, beams.places)), chosen, axis=1)
        parents = g.Unsqueeze(chosen / self.candidates, [2])
        history = g.Concat(g.GatherND(beams.tokens, parents, batch_dims=1), g.Unsqueeze(tokens, [2]), axis=2)

        ends, penalty = g.Equal(tokens, self.stop) | g.Equal(self.limits, length), g.Gather(self.penalties, length)
        final = g.Where(ends, totals / penalty, _NEVER)
        best_scores, best = g.TopK(g.Concat(beams.best_scores, final, axis=1), self.n_kept, outputs=2)
        texts = g.Concat(g.Concat(beams.best_tokens, self.padding, axis=2), history, axis=1)
        best_tokens = g.GatherND(texts, g.Unsqueeze(best, [2]), batch_dims=1)
        ended = beams.ended + g.ReduceSum(g.Cast(final > _NEVER, to=INT), [1])

        to_beat, live = g.Gather(best_scores, self.last_rank, axis=1), g.Where(ends, _NEVER, totals)
        is_open = g.ReduceMax(live, [1]) / g.Where(ended >= self.beam, penalty, self.final_penalties) > to_beat
        floor = g.Max(g.Gather(totals, self.last_rank, axis=1), to_beat * penalty) - self.margin
        kept = is_open & (live >= floor) & (live > _NEVER)

        groups = g.ReduceMax(g.Reshape(kept, self.by_group), [1], keepdims=0)
        places = g.Gather(self.places, g.CumSum(g.Cast(groups, to=INT), 0))
        parent_places = g.Reshape(g.GatherND(beams.places, parents, batch_dims=1), self.places_by_group)
        return (
            Beams(
                g.Where(kept, live, _NEVER), history, g.Reshape(places, self.by_place), best_scores, best_tokens, ended
            ),
            Survivors(
                groups,
                *(g.Compress(tensor, groups, axis=0) for tensor in (g.Reshape(tokens, self.by_group), parent_places)),
            ),
        )

    def _best(self, scores: Value) -> list[Value]:
        """The k highest of `scores` [R, G, V], and their tokens."""
        return self.g.branch(
            self.g.Size(scores) > self.blocks_from,
            lambda: self._best_by_blocks(scores),
            lambda: self.g.TopK(scores, self.candidates, outputs=2),
        )

    def _best_by_blocks(self, scores: Value) -> list[Value]:
        """The k highest scores lie in the k blocks of the vocabulary with the highest maxima."""
        g, count = self.g, self.candidates
        blocks = g.Reshape(g.Pad(scores, self.block_padding, _NEVER, [2]), [0, 0, -1, _BLOCK])
        _, chosen = g.TopK(g.ReduceMax(blocks, [3], keepdims=0), count, outputs=2)  # [R, G, k]
        inside = g.GatherND(blocks, g.Unsqueeze(chosen, [3]), batch_dims=2)
        best, index = g.TopK(g.Reshape(inside, [0, 0, -1]), count, outputs=2)
        tokens = g.GatherElements(chosen, index / _BLOCK, axis=2) * _BLOCK + g.Mod(index, _BLOCK)
        return [best, g.Min(tokens, self.vocabulary - 1)]

    def _best_under_rules(
        self, log_probs: Value, beams: Beams, survivors: Survivors, inputs: Value, length: Value
    ) -> list[Value]:
        """At its limit, a hypothesis pays for STOP, and takes its best token only to show whether that was STOP."""
        g = self.g
        allowed = log_probs + g.Where(self.min_length > length, self.no_stop, 0.0)
        scores, tokens = g.branch(
            (self.ngram > 0) & (length >= self.ngram),
            lambda: self._best(self._without_repeats(allowed, beams, survivors, length)),
            lambda: self._best(allowed),
        )
        is_full = g.Unsqueeze(g.Equal(g.Gather(self.limits, inputs), length), [2])
        return [
            g.Where(is_full, g.Max(g.Gather(log_probs, [self.stop], axis=2), CUT_OFF) + self.only_first, scores),
            tokens,
        ]

    def _without_repeats(self, scores: Value, beams: Beams, survivors: Survivors, length: Value) -> Value:
        g, size = self.g, self.ngram
        by_group = g.Reshape(beams.tokens, self._shape(-1, self.group, g.Reshape(length, [1])))
        history, starts = g.Compress(by_group, survivors.groups, axis=0), length - size + 1  # [R, G, T]
        ngrams = g.Gather(history, g.Unsqueeze(self._range(starts), [1]) + self._range(size), axis=2)  # [R, G, N, size]
        tail = g.Pad(g.Slice(history, starts, starts + size, [2]), [0, 1], -1, [2])  # −1 stands for the next token
        matches = g.ReduceSum(g.Cast(g.Equal(ngrams, g.Unsqueeze(tail, [2])), to=INT), [3], keepdims=0)
        bans = g.Where(g.Equal(matches, size - 1), _NEVER, 0.0)
        return g.ScatterElements(scores, g.Gather(ngrams, -1, axis=3), bans, axis=2, reduction="add")

    def _results(self, beams: Beams) -> tuple[Value, Value, Value]:
        g, tokens = self.g, beams.best_tokens
        is_stop, positions = g.Equal(tokens, self.stop), self._range(g.Shape(tokens, start=2))
        real = (is_stop | (g.Unsqueeze(self.limits, [2]) > positions)) & g.Unsqueeze(beams.best_scores > _NEVER, [2])
        tokens = g.Where(real, tokens, -1)
        lengths = g.ReduceSum(g.Cast((tokens >= 0) & g.Not(is_stop), to=INT), [2], keepdims=0)
        return tokens, beams.best_scores, beams.best_scores * self._penalty(lengths)

    def _penalty(self, lengths: Value) -> Value:
        return self.g.Pow(self.g.Cast(lengths + 1, to=FLOAT), self.alpha)

    def _range(self, size: Value) -> Value:
        return self.g.Range(0, self.g.Squeeze(size), 1)

    def _shape(self, *sizes: Value | int) -> Value:
        return self.g.Concat(*([size] if isinstance(size, int) else size for size in sizes), axis=0)
