"""How long a run lasts, and how the learning rate and dropout move over it."""

import math
from dataclasses import dataclass

from condgen.config.schema import TrainOptions

_SHORT_RUN = 800  # steps. Past this, the best peak rate falls with the root of the run's length.
MAX_DEFAULT_EPOCHS = 40  # on 500 pairs more gain nothing, and their small batches are slow


def default_batch_tokens(tokens: int) -> int:
    """1,000, unless the corpus is so small that an epoch would be only a few updates."""
    return min(max(tokens // 40, 100), 1000)


def default_dropout(passes: float) -> float:
    """None while every example is new, then more with each doubling of the passes."""
    return min(0.15 * math.log2(max(passes, 1)), 0.4)


@dataclass(frozen=True)
class Schedule:
    """The budget of a run over `pairs` training pairs, and its learning-rate schedule."""

    options: TrainOptions
    pairs: int
    max_default_epochs: float = MAX_DEFAULT_EPOCHS

    @property
    def epochs(self) -> float | None:
        """With no budget, a small corpus gets many epochs and a large one few: 8 for 30,000 pairs, 2 for 500,000."""
        options = self.options
        if options.epochs or options.minutes or options.steps is not None:
            return options.epochs
        return min(max(round(1400 / math.sqrt(self.pairs)), 2), self.max_default_epochs)

    def progress(self, step: int, epochs: float, seconds: float, reserve: float) -> float:
        """The fraction used of whichever budget is nearest its end. `reserve` seconds are kept for validating."""
        fractions = [
            epochs / self.epochs if self.epochs else 0,
            step / self.options.steps if self.options.steps else 0,
        ]
        if self.options.minutes:
            allowed = 60 * self.options.minutes
            fractions.append(seconds / max(allowed - reserve, allowed / 2))
        return min(max(fractions), 1.0)

    def lr_factor(self, step: int, progress: float) -> float:
        """Linear warmup, a plateau, then a linear decay that reaches zero as the budget ends."""
        warmup = (step + 1) / max(self.options.warmup, 1)
        decay = (1 - progress) / self.options.decay if self.options.decay else 1.0
        return min(warmup, decay, 1.0)

    def long_run_factor(self, step: int, progress: float) -> float:
        """√(800 / the run's expected steps), at most 1. It lowers default learning rates, and no given one."""
        return math.sqrt(min(_SHORT_RUN * progress / step, 1.0)) if step > self.options.warmup else 1.0
