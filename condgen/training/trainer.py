"""The training loop."""

import logging
import math
import time
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from condgen.data.corpus import Corpus
from condgen.errors import CondgenError, Interrupted
from condgen.model.folder import ModelFolder, write_tensors
from condgen.model.hardware import compute_dtype
from condgen.model.model import Model
from condgen.nn.layers import Dropout
from condgen.training.averaging import WeightAverage
from condgen.training.checkpoint import RunState, read_checkpoint, write_checkpoint
from condgen.training.events import Callback, Update, Validation
from condgen.training.interruption import deferred_signals
from condgen.training.optimizer import Optimizer
from condgen.training.schedule import Schedule, default_batch_tokens, default_dropout
from condgen.training.stream import BatchStream
from condgen.training.update import update_weights
from condgen.training.validation import Validator

logger = logging.getLogger("condgen")
_MAX_BAD_STEPS = 10
_SAVE_SECONDS = 60


class Trainer:
    def __init__(self, model: Model, corpora: Mapping[str, Corpus], folder: ModelFolder) -> None:
        self.network, self.folder = model.network, folder
        self.config, self.options = model.config, model.config.train
        trained = {name: corpus for name, corpus in corpora.items() if self.network.tasks[name].is_trainable}
        self.streams = {name: self._stream(name, corpus) for name, corpus in trained.items()}
        self.schedule = Schedule(self.options, sum(len(corpus.items) for corpus in trained.values()) or 1)
        device = next(iter(self.network.tasks.values())).device
        self.optimizer = Optimizer(self.network, self.options, compute_dtype(self.options.precision, device))
        self.average = WeightAverage(self.network, self.options.average)
        self.validator = Validator(model, corpora)
        self.state = RunState(digests={name: corpus.digest for name, corpus in corpora.items()})
        self._dropouts = [m for m in self.network.modules() if isinstance(m, Dropout) and m.follows_trainer]
        self._callbacks: Sequence[Callback] = ()
        self._stop_requested = False
        self._tokens, self._update_seconds = 0, 0.0  # since this process began

    def run(self, callbacks: Sequence[Callback]) -> None:
        """Trains until the budget ends, leaving the best weights in the folder."""
        self._callbacks, state = callbacks, self.state
        self._saved_at = time.monotonic()
        self._origin = self._saved_at - state.seconds
        interval = self.options.validate_every or self._default_interval()
        self.network.train()
        with deferred_signals() as interrupted:
            while not self._is_over():
                self._update()
                if interrupted.is_set() and not self._is_over():
                    self._pause(validate=state.step % interval == 0)
                if state.step % interval == 0 and not self._ends_soon(interval):
                    self._validate()
                elif self._checkpoint_is_due():
                    self._save_checkpoint()
            if state.validated_at != state.step:
                self._validate()
        if state.best is None:
            raise CondgenError("The dev loss was never finite, so no model was saved. Lower train.learning_rate.")

    def resume(self) -> None:
        state, groups = read_checkpoint(self.folder.checkpoint_path)
        if state.digests != self.state.digests:
            raise CondgenError(
                f"The training or dev data has changed since {self.folder.path} was saved, so the run cannot go on. "
                "Restore the data, or start again with --overwrite."
            )
        self.state = state
        self.optimizer.load_state(groups.get("optimizer", {}))
        for name, tensor in groups.get("average", {}).items():
            self.average.tensors[name].copy_(tensor)
        for name, position in state.positions.items():
            self.streams[name].seek(position)
        self._origin = time.monotonic() - state.seconds
        if self._is_over() and state.validated_at == state.step:
            logger.warning(f"The run in {self.folder.path} has already ended. To train on, raise its budget.")

    def _update(self) -> None:
        began, state, options = time.monotonic(), self.state, self.options
        rng = np.random.default_rng((self.config.seed, state.step))
        torch.manual_seed(int(rng.integers(2**63)))
        name = self._choose_task(rng)
        stream = self.streams[name]
        for dropout in self._dropouts:
            dropout.rate = default_dropout(stream.passes) if options.dropout is None else options.dropout
        rate = self.optimizer.peak * self.schedule.rate_factor(state.step, self._spent())
        parts = [part for part in np.array_split(stream.draw(), options.accumulate) if len(part)]
        outcome = update_weights(self.network.tasks[name], map(stream.batch, parts), self.optimizer, rate, self.config)

        state.step += 1
        self._note_finiteness(outcome.applied)
        self.average.update(state.step)
        self._tokens += outcome.tokens
        self._update_seconds += time.monotonic() - began
        update = Update(
            step=state.step,
            task=name,
            epoch=self._epochs(),
            seconds=self._seconds(),
            spent=self._spent(),
            learning_rate=rate,
            tokens=outcome.tokens,
            loss=outcome.loss,
            auxiliary=outcome.auxiliary,
        )
        for callback in self._callbacks:
            self._stop_requested |= bool(callback.on_update(update))

    def _validate(self) -> None:
        began, state = time.monotonic(), self.state
        with self.average.applied():
            scores = self.validator.scores()
            rank = self.validator.rank(scores)
            best = all(map(math.isfinite, rank)) and (state.best is None or rank > state.best)
            if best:
                write_tensors(self.folder.weights_path, self.network.weights())
                state.best = rank
        state.validated_at, state.validation_seconds = state.step, time.monotonic() - began
        state.validations_since_best = 0 if best else state.validations_since_best + 1
        validation = Validation(
            step=state.step, epoch=self._epochs(), seconds=self._seconds(), scores=scores, best=best
        )
        for callback in self._callbacks:
            self._stop_requested |= bool(callback.on_validation(validation))
        self._save_checkpoint()

    def _pause(self, validate: bool) -> None:
        if validate:
            self._validate()
        else:
            self._save_checkpoint()
        if self.state.best is None:  # so that the folder is a model, however early the run was stopped
            write_tensors(self.folder.weights_path, self.network.weights())
        raise Interrupted(
            f"Stopped after step {self.state.step:,} and saved in {self.folder.path}. "
            "To go on, run the same command with --resume (in Python, resume=True)."
        )

    def _save_checkpoint(self) -> None:
        self.state.seconds = self._seconds()
        self.state.positions = {name: stream.position for name, stream in self.streams.items()}
        groups = {
            "weights": self.network.weights(),
            "optimizer": self.optimizer.state(),
            "average": self.average.tensors,
        }
        write_checkpoint(self.folder.checkpoint_path, self.state, groups)
        self._saved_at = time.monotonic()

    def _note_finiteness(self, finite: bool) -> None:
        self.state.bad_steps = 0 if finite else self.state.bad_steps + 1
        if self.state.bad_steps == 1:
            logger.warning(f"Step {self.state.step:,} was skipped: its loss or gradient is not finite.")
        if self.state.bad_steps == _MAX_BAD_STEPS:
            raise CondgenError(
                f"The loss was not finite for {_MAX_BAD_STEPS} steps in a row. Resume with train.precision "
                "set to fp32, start again with a lower train.learning_rate, or look for NaN in the inputs. "
                "What was saved before is intact."
            )

    def _stream(self, name: str, corpus: Corpus) -> BatchStream:
        tokens = self.options.batch_tokens or default_batch_tokens(int(corpus.lengths[:, 1].sum()))
        codec = self.network.tasks[name].codec
        return BatchStream(name, codec, corpus, tokens * self.options.accumulate, self.config.seed)

    def _choose_task(self, rng: np.random.Generator) -> str:
        odds = np.array([self.config.tasks[name].weight * len(stream) for name, stream in self.streams.items()])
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
        return time.monotonic() - self._saved_at > _SAVE_SECONDS

    def _is_over(self) -> bool:
        out_of_patience = self.state.validations_since_best >= (self.options.patience or math.inf)
        ended = self._spent() >= 1 or out_of_patience or self._stop_requested
        return not self.streams or (self.state.step > 0 and ended)

    def _spent(self) -> float:
        reserve = self.state.validation_seconds
        if reserve is None:  # until one is timed: validating a token costs about as much as training on it
            reserve = self.validator.tokens * self._update_seconds / max(self._tokens, 1)
        return self.schedule.spent(self.state.step, self._epochs(), self._seconds(), reserve)

    def _epochs(self) -> float:
        return sum(stream.position.pairs for stream in self.streams.values()) / self.schedule.pairs

    def _seconds(self) -> float:
        return time.monotonic() - self._origin
