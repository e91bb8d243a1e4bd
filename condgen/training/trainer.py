"""The training loop. `Trainer.train_step` is one whole update, from drawing a batch to stepping the optimizer."""

import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np
import torch

from condgen.atomic import write_all_atomically
from condgen.data.corpus import Corpus
from condgen.errors import CondgenError, Diverged, Interrupted
from condgen.folder import ModelFolder, tensor_file
from condgen.inference.model import Model
from condgen.model.device import compute_dtype, seed
from condgen.nn.layers import set_dropout
from condgen.training.callbacks import Callback, Update, Validation
from condgen.training.checkpoint import RunState, checkpoint_file, read_checkpoint
from condgen.training.distributed import Distributed
from condgen.training.optimizers import ScheduledOptimizer, WeightAverage
from condgen.training.schedule import MAX_DEFAULT_EPOCHS, Clock, Schedule, default_batch_tokens
from condgen.training.strategies import StepLoss, Strategy, TaskLosses, choose_strategy, default_workers
from condgen.training.stream import BatchStream
from condgen.training.validation import Validator

logger = logging.getLogger("condgen")
_MAX_BAD_STEPS = 10
_SAVE_SECONDS = 60


class Trainer:
    """Trains a model's tasks until the budget ends, validating and saving into `folder`."""

    def __init__(self, model: Model, corpora: Mapping[str, Corpus], folder: ModelFolder, group: Distributed) -> None:
        self.network, self.folder, self.distributed = model.network, folder, group
        self.config, self.options = model.config, model.config.train
        trained = {name: corpus for name, corpus in corpora.items() if self.network.tasks[name].is_trainable}
        self.streams = {name: self._stream(name, corpus) for name, corpus in trained.items()}
        epochs = min(module.max_default_epochs or MAX_DEFAULT_EPOCHS for module in self.network.trained_modules)
        self.schedule = Schedule(self.options, sum(corpus.epoch_size for corpus in trained.values()) or 1, epochs)
        batch_tokens = max((stream.tokens for stream in self.streams.values()), default=0)
        self.state = RunState(
            digests={name: corpus.digest for name, corpus in corpora.items()},
            max_default_epochs=epochs,
            workers=default_workers(self.network, batch_tokens) if group.device.type == "cpu" else 1,
        )
        dtype = compute_dtype(self.options.precision, group.device)
        group.require_same(self.state.digests, "their data")
        group.require_same((self.options, dtype), "'train', or in precision")
        objective, options = self.options.objective.load("objective")
        self.losses = TaskLosses(self.network, {name: objective(options, model, model.task(name)) for name in trained})
        self.optimizer = ScheduledOptimizer(self.network, dtype, objective.lr_scale, batch_tokens)
        self.average = WeightAverage(self.network, self.options.average)
        self.validator = Validator(model, corpora)
        self.clock = Clock(group, 0.0)
        self._saved_at = 0.0

    def run(self, callbacks: Sequence[Callback]) -> None:
        """Trains until the budget ends, leaving the best weights in the folder."""
        state = self.state
        self.clock, self._saved_at = Clock(self.distributed, state.seconds), state.seconds
        interval = self.options.validate_every or self._default_interval()
        if self._is_over() and state.validated_at == state.step:
            budgets = self.options.model_dump(include={"epochs", "steps", "minutes", "patience"}, exclude_none=True)
            logger.warning(
                f"The run in {self.folder.path} has already ended, at the first of its limits: "
                f"{budgets or 'the default'}. To train on, raise that one."
            )
        self.network.train()
        with closing(choose_strategy(self.losses, self.distributed, state)) as strategy, self.clock.deferring_signals():
            while not self._is_over():
                update = self.train_step(strategy)
                self.clock.tick(stopped=any([callback.on_update(update) for callback in callbacks]))  # noqa: C419
                if state.step % interval == 0 and not self._ends_soon(interval):
                    self._validate(callbacks)
                elif self._checkpoint_is_due():
                    self._save()
                if self.clock.interrupted and not self._is_over():
                    # Weights too, if there are none yet, so that the folder is a model however early it stops.
                    self._save(with_weights=state.best is None)
                    raise Interrupted(
                        f"Stopped after step {state.step:,} and saved. "
                        "To go on, run the same command with --resume (in Python, resume=True)."
                    )
            if state.validated_at != state.step:
                self._validate(callbacks)
        if state.best is None:
            raise Diverged("The dev loss was never finite, so no model was saved. Lower train.learning_rate.")

    def train_step(self, strategy: Strategy) -> Update:
        """One update down the mean loss per token of one task's next pairs. It is skipped if not finite."""
        state, schedule, group = self.state, self.schedule, self.distributed

        # All randomness follows from the step's number, so a resumed run draws the same.
        rng = np.random.default_rng((self.config.seed, state.step))
        step_seed = int(rng.integers(2**62)) + group.rank
        seed(group.device, step_seed)
        stream = self._sample_stream(rng)

        # The schedules.
        progress = self._progress()
        lr_factor = schedule.lr_factor(state.step, progress)
        long_run_factor = schedule.long_run_factor(state.step, progress)  # a long run takes a lower peak rate
        set_dropout(self.network, schedule.dropout(stream.epochs))

        # Forward and backward.
        loss = strategy.backward(stream, stream.draw(), step_seed)

        # The update. One divisor takes the mean over the tokens and clips the norm; it stays on the device.
        divisor = loss.tokens / group.world_size  # the gradient is already a mean over the processes
        if self.options.clip:
            divisor = torch.maximum(divisor, loss.grad_norm / self.options.clip)
        skip = (~(loss.grad_norm + loss.nll).isfinite()).float()
        self.optimizer.set_learning_rates(lr_factor, long_run_factor)
        self.optimizer.step(divisor, skip, strategy.run)
        self.optimizer.zero_grad()
        state.step += 1
        strategy.run(self.average.updates(state.step))

        return self._record(stream.task.name, loss, self.optimizer.reported_lr * (lr_factor * long_run_factor))

    def _record(self, task: str, loss: StepLoss, learning_rate: float) -> Update:
        """Counts a finished step. Reading its losses is the step's one wait for the device."""
        scalars = torch.stack([loss.tokens, loss.nll, loss.grad_norm, *loss.auxiliary.values()])
        tokens, nll, grad_norm, *auxiliary = scalars.tolist()
        self.state.tokens += int(tokens)
        self._count_bad_steps(math.isfinite(grad_norm + nll))
        self.clock.tick()
        return Update(
            step=self.state.step,
            task=task,
            epoch=self._epochs(),
            seconds=self.clock.seconds,
            progress=self._progress(),
            learning_rate=learning_rate,
            tokens=int(tokens),
            loss=nll / tokens,
            auxiliary={name: total / tokens for name, total in zip(loss.auxiliary, auxiliary, strict=True)},
        )

    def _validate(self, callbacks: Sequence[Callback]) -> None:
        began, state, group = self.clock.seconds, self.state, self.distributed
        with self.average.applied():
            scores = group.broadcast(self.validator.scores() if group.is_main else {})
        rank = self.validator.rank(scores)
        best = all(map(math.isfinite, rank)) and (state.best is None or rank > state.best)
        state.best, state.validations_since_best = (rank, 0) if best else (state.best, state.validations_since_best + 1)
        self.clock.tick()
        state.validated_at, state.validation_seconds = state.step, self.clock.seconds - began
        self._save(with_weights=best)
        validation = Validation(step=state.step, epoch=self._epochs(), seconds=state.seconds, scores=scores, best=best)
        self.clock.tick(stopped=any([callback.on_validation(validation) for callback in callbacks]))  # noqa: C419

    def _save(self, *, with_weights: bool = False) -> None:
        """Writes the checkpoint, and with it any new best weights: both or neither."""
        self._saved_at = self.state.seconds = self.clock.seconds
        self.state.positions = {name: stream.position for name, stream in self.streams.items()}
        self.state.batch_tokens = {name: stream.tokens for name, stream in self.streams.items()}
        if not self.distributed.is_main:
            return
        weights = self.folder.unsaved(self.network.weights())
        groups = {"weights": weights, "optimizer": self.optimizer.state(), "average": self.average.tensors}
        files = {self.folder.weights_path: tensor_file(weights | self.average.tensors)} if with_weights else {}
        write_all_atomically(files | {self.folder.checkpoint_path: checkpoint_file(self.state, groups)})
        if with_weights and self.state.best is not None:
            self.folder.commit()  # a model that this run replaces stays until this one is validated

    def resume(self) -> None:
        """Restores all but the weights from the folder's checkpoint."""
        state, groups = read_checkpoint(self.folder.checkpoint_path)
        if state.digests != self.state.digests:
            raise CondgenError(
                f"The training or dev data has changed since {self.folder.path} was saved, so the run cannot go on. "
                "Restore the data, or start again with --overwrite."
            )
        if any(size != self.streams[name].tokens for name, size in state.batch_tokens.items()):
            raise CondgenError(f"{self.folder.path} was trained by another number of processes. Use as many again.")
        self.state, self.schedule = state, replace(self.schedule, max_default_epochs=state.max_default_epochs)
        self.optimizer.load_state(groups.get("optimizer", {}))
        for name, tensor in groups.get("average", {}).items():
            self.average.tensors[name].copy_(tensor)
        for name, position in state.positions.items():
            self.streams[name].seek(position)

    def _count_bad_steps(self, finite: bool) -> None:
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
        tokens *= self.options.accumulate * self.distributed.world_size
        return BatchStream(self.network.tasks[name], corpus, tokens, self.config.seed)

    def _sample_stream(self, rng: np.random.Generator) -> BatchStream:
        most = max(map(len, self.streams.values()))
        sizes = {name: (len(stream) / most) ** (1 / self.options.temperature) for name, stream in self.streams.items()}
        probs = np.array([self.config.tasks[name].weight * size for name, size in sizes.items()])
        return list(self.streams.values())[rng.choice(len(probs), p=probs / probs.sum())]

    def _default_interval(self) -> int:
        """About an epoch, but no more than 2,000 steps; and rarely enough to take a tenth of the time at most."""
        epoch = sum(map(len, self.streams.values()))
        tokens = max((stream.tokens for stream in self.streams.values()), default=1)
        return max(min(epoch, 2000), 10 * self.validator.tokens // tokens, 100)

    def _ends_soon(self, interval: int) -> bool:
        """Whether a timed run is so near its end that the final validation will do."""
        return bool(self.options.minutes) and (1 - self._progress()) * self.state.step < interval / 2

    def _checkpoint_is_due(self) -> bool:
        if self.options.save_every:
            return self.state.step % self.options.save_every == 0
        return self.clock.seconds - self._saved_at > _SAVE_SECONDS

    def _is_over(self) -> bool:
        out_of_patience = self.state.validations_since_best >= (self.options.patience or math.inf)
        ended = self._progress() >= 1 or out_of_patience or self.clock.stopped
        return not self.streams or self.options.steps == 0 or (self.state.step > 0 and ended)

    def _progress(self) -> float:
        reserve = self.state.validation_seconds
        if reserve is None:  # until one is timed: validating a token costs about as much as training on it
            reserve = (
                self.validator.tokens * self.clock.seconds / max(self.state.tokens, 1) * self.distributed.world_size
            )
        return self.schedule.progress(self.state.step, self._epochs(), self.clock.seconds, reserve)

    def _epochs(self) -> float:
        return sum(stream.position.pairs for stream in self.streams.values()) / self.schedule.pairs
