"""The one search loop. Rules change the next tokens' scores, and a selection chooses who survives."""

from collections.abc import Sequence
from typing import Any

from condgen.interfaces.language_model import ConditionalLM
from condgen.search.beams import Beams, Hypothesis
from condgen.search.rules import Rule, Rules
from condgen.search.selection import Selection


def search(
    lm: ConditionalLM, inputs: Any, limits: list[int], selection: Selection, rules: Sequence[Rule] = ()
) -> list[list[Hypothesis]]:
    """The outputs for each input, with at most `limits[i]` tokens for input i."""
    step = lm.start(inputs)
    beams, rule = Beams(limits, selection.length_penalty, step.log_probs), Rules(rules)
    while True:
        scores = rule.apply(step.log_probs, step, beams)
        beams.end_at_limit(step.log_probs, scores, rule.bonus())
        chosen = selection.choose(scores, beams)
        beams.extend(chosen, step.log_probs, rule.bonus())
        survivors = beams.keep(selection.open_rows(beams), chosen.parents)
        if survivors is None:
            return [selection.results(ended) for ended in beams.ended]
        rule.follow(survivors, beams)
        step = lm.step(beams.last_tokens, step.state.select(survivors))
