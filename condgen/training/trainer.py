"""The training loop."""

import logging
import math
import threading
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from condgen.data.corpus import Corpus
from condgen.errors import CondgenError, Diverged, Interrupted
from condgen.inference.model import Model
from condgen.model.device import compute_dtype
from condgen.model.folder import ModelFolder, write_tensors
from condgen.nn.layers import set_dropout
from condgen.training.averaging import WeightAverage
from condgen.training.callbacks import Callback, Update, Validation
from condgen.training.checkpoint import RunState, read_checkpoint, write_checkpoint
from condgen.training.clock import Clock
from condgen.training.distributed import Team
from condgen.training.interruption import deferred_signals
from condgen.training.schedule import Schedule, default_batch_tokens, default_dropout
from condgen.training.stream import BatchStream
from condgen.training.update import Updater
from condgen.training.validation import Validator

logger = logging.getLogger("condgen")
_MAX_BAD_STEPS = 10
_SAVE_SECONDS = 60


class Trainer:
    def __init__(self, model: Model, corpora: Mapping[str, Corpus], folder: ModelFolder, team: Team) -> None:
        self.network, self.folder, self.team = model.network, folder, team
        self.config, self.options = model.config, model.config.train
        trained = {name: corpus for name, corpus in corpora.items() if self.network.tasks[name].is_trainable}
        self.streams = {name: self._stream(name, corpus) for name, corpus in trained.items()}
        rates = [self.options.learning_rate, *(module.learning_rate for _, _, module in self.config.modules())]
        pairs = sum(len(corpus.items) for corpus in trained.values()) or 1
        self.schedule = Schedule(self.options, pairs, chooses_peak=not any(rates))
        self.state = RunState(digests={name: corpus.digest for name, corpus in corpora.items()})
        team.require_same(self.state.digests, "their data")
        team.require_same(
            (self.options, compute_dtype(self.options.precision, team.device)), "'train', or in precision"
        )
        self.updater = Updater(self.network, team)
        self.average = WeightAverage(self.network, self.options.average)
        self.validator = Validator(model, corpora)
        self.clock = Clock(team, 0.0)
        self._callbacks: Sequence[Callback] = ()
        self._saved_at = 0.0

    def run(self, callbacks: Sequence[Callback]) -> None:
        """Trains until the budget ends, leaving the best weights in the folder."""
        self._callbacks, state = callbacks, self.state
        self.clock, self._saved_at = Clock(self.team, state.seconds), state.seconds
        interval = self.options.validate_every or self._default_interval()
        if self._is_over() and state.validated_at == state.step:
            budgets = self.options.model_dump(include={"epochs", "steps", "minutes", "patience"}, exclude_none=True)
            logger.warning(
                f"The run in {self.folder.path} has already ended, at the first of its limits: "
                f"{budgets or 'the default'}. To train on, raise that one."
            )
        self.network.train()
        with deferred_signals() as interrupted:
            while not self._is_over():
                self._update(interrupted)
                if state.step % interval == 0 and not self._ends_soon(interval):
                    self._validate()
                elif self._checkpoint_is_due() or self.clock.interrupted:
                    self._save_checkpoint()
                if self.clock.interrupted and not self._is_over():
                    self._pause()
            if state.validated_at != state.step:
                self._validate()
        if state.best is None:
            raise Diverged("The dev loss was never finite, so no model was saved. Lower train.learning_rate.")

    def resume(self) -> None:
        state, groups = read_checkpoint(self.folder.checkpoint_path)
        if state.digests != self.state.digests:
            raise CondgenError(
                f"The training or dev data has changed since {self.folder.path} was saved, so the run cannot go on. "
                "Restore the data, or start again with --overwrite."
            )
        if any(size != self.streams[name].tokens for name, size in state.batch_tokens.items()):
            raise CondgenError(f"{self.folder.path} was trained by another number of processes. Use as many again.")
        self.state = state
        self.updater.optimizer.load_state(groups.get("optimizer", {}))
        for name, tensor in groups.get("average", {}).items():
            self.average.tensors[name].copy_(tensor)
        for name, position in state.positions.items():
            self.streams[name].seek(position)

    def _update(self, interrupted: threading.Event) -> None:
        state, options = self.state, self.options
        rng = np.random.default_rng((self.config.seed, state.step))
        torch.manual_seed(int(rng.integers(2**62)) + self.team.rank)
        name = self._choose_task(rng)
        stream = self.streams[name]
        set_dropout(self.network, default_dropout(stream.passes) if options.dropout is None else options.dropout)
        rate = self.updater.optimizer.peak * self.schedule.rate_factor(state.step, self._spent())
        outcome = self.updater.update(name, stream, rate)
        state.step += 1
        state.tokens += outcome.tokens
        self._note_finiteness(outcome.applied)
        self.average.update(state.step)
        self.clock.tick()
        update = Update(
            step=state.step,
            task=name,
            epoch=self._epochs(),
            seconds=self.clock.seconds,
            spent=self._spent(),
            learning_rate=rate,
            tokens=outcome.tokens,
            loss=outcome.loss,
            auxiliary=outcome.auxiliary,
        )
        answers = [callback.on_update(update) for callback in self._callbacks]
        self.clock.tick(interrupted=interrupted.is_set(), stopped=any(answers))

    def _validate(self) -> None:
        began, state = self.clock.seconds, self.state
        with self.average.applied():
            scores = self.team.from_leader(self.validator.scores() if self.team.leads else {})
            rank = self.validator.rank(scores)
            best = all(map(math.isfinite, rank)) and (state.best is None or rank > state.best)
            if best:
                self._save_weights()
                state.best = rank
        self.clock.tick()
        state.validated_at, state.validation_seconds = state.step, self.clock.seconds - began
        state.validations_since_best = 0 if best else state.validations_since_best + 1
        validation = Validation(
            step=state.step, epoch=self._epochs(), seconds=self.clock.seconds, scores=scores, best=best
        )
        answers = [callback.on_validation(validation) for callback in self._callbacks]
        self.clock.tick(stopped=any(answers))
        self._save_checkpoint()

    def _pause(self) -> None:
        if self.state.best is None:  # so that the folder is a model, however early the run was stopped
            self._save_weights()
        raise Interrupted(
            f"Stopped after step {self.state.step:,} and saved. "
            "To go on, run the same command with --resume (in Python, resume=True)."
        )

    def _save_weights(self) -> None:
        if self.team.leads:
            write_tensors(self.folder.weights_path, self.network.weights())

    def _save_checkpoint(self) -> None:
        self._saved_at = self.state.seconds = self.clock.seconds
        self.state.positions = {name: stream.position for name, stream in self.streams.items()}
        self.state.batch_tokens = {name: stream.tokens for name, stream in self.streams.items()}
        groups = {
            "weights": self.network.weights(),
            "optimizer": self.updater.optimizer.state(),
            "average": self.average.tensors,
        }
        if self.team.leads:
            write_checkpoint(self.folder.checkpoint_path, self.state, groups)

    def _note_finiteness(self, finite: bool) -> None:
        self.state.bad_steps = 0 if finite else self.state.bad_steps + 1
        if self.state.bad_steps == 1:
            logger.warning(f"Step {self.state.step:,} was skipped: its loss or gradient is not finite.")
        if self.state.bad_steps == _MAX_BAD_STEPS:
            raise Diverged(
                f"The loss was not finite for {_MAX_BAD_STEPS} steps in a row. Resume with train.precision "
                "set to fp32, start again with a lower train.learning_rate, or look for NaN in the inputs. "
                "What was saved before is intact."
            )

    def _stream(self, name: str, corpus: Corpus) -> BatchStream:
        tokens = self.options.batch_tokens or default_batch_tokens(int(corpus.lengths[:, 1].sum()))
        codec = self.network.tasks[name].codec
        return BatchStream(name, codec, corpus, tokens * self.options.accumulate * self.team.size, self.config.seed)

    def _choose_task(self, rng: np.random.Generator) -> str:
        most = max(map(len, self.streams.values()))
        odds = np.array(
            [
                self.config.tasks[name].weight * (len(stream) / most) ** (1 / self.options.temperature)
                for name, stream in self.streams.items()
            ]
        )
        return list(self.streams)[rng.choice(len(odds), p=odds / odds.sum())]

    def _default_interval(self) -> int:
        """About an epoch, but no more than 2,000 steps; and rarely enough to take a tenth of the time at most."""
        epoch = sum(map(len, self.streams.values()))
        tokens = max((stream.tokens for stream in self.streams.values()), default=1)
        return max(min(epoch, 2000), 10 * self.validator.tokens // tokens, 100)

    def _ends_soon(self, interval: int) -> bool:
        """Whether a timed run is so near its end that the final validation will do."""
        return bool(self.options.minutes) and (1 - self._spent()) * self.state.step < interval / 2

    def _checkpoint_is_due(self) -> bool:
        if self.options.save_every:
            return self.state.step % self.options.save_every == 0
        return self.clock.seconds - self._saved_at > _SAVE_SECONDS

    def _is_over(self) -> bool:
        out_of_patience = self.state.validations_since_best >= (self.options.patience or math.inf)
        ended = self._spent() >= 1 or out_of_patience or self.clock.stopped
        return not self.streams or (self.state.step > 0 and ended)

    def _spent(self) -> float:
        reserve = self.state.validation_seconds
        if reserve is None:  # until one is timed: validating a token costs about as much as training on it
            reserve = self.validator.tokens * self.clock.seconds / max(self.state.tokens, 1) * self.team.size
        return self.schedule.spent(self.state.step, self._epochs(), self.clock.seconds, reserve)

    def _epochs(self) -> float:
        return sum(stream.position.pairs for stream in self.streams.values()) / self.schedule.pairs
