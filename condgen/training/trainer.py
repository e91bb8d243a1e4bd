"""The training loop. `Trainer.train_step` is one whole update, from drawing a batch to stepping the optimizer."""

import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from condgen.atomic import write_all_atomically
from condgen.config.choice import Choice
from condgen.data.batching import Indices
from condgen.data.corpus import Corpus
from condgen.data.examples import Example
from condgen.errors import CondgenError, Diverged, Interrupted
from condgen.inference.model import Model
from condgen.interfaces.module import TrainedModule, is_thread_safe
from condgen.model.device import autocast, compute_dtype, seed
from condgen.model.folder import ModelFolder, tensor_file
from condgen.model.network import Network
from condgen.model.task import Batch
from condgen.nn.layers import set_dropout
from condgen.training.callbacks import Callback, Update, Validation
from condgen.training.checkpoint import RunState, checkpoint_file, read_checkpoint
from condgen.training.clock import Clock
from condgen.training.distributed import Distributed
from condgen.training.objectives import Objective
from condgen.training.optimization import ScheduledOptimizer, WeightAverage
from condgen.training.schedule import MAX_DEFAULT_EPOCHS, Schedule, default_batch_tokens, default_dropout
from condgen.training.stream import BatchStream
from condgen.training.validation import Validator
from condgen.training.workers import UnfitToShare, Workers, default_workers, module_state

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
        modules = [part for part in self.network.parts.values() if isinstance(part, TrainedModule)]
        epochs = min(module.max_default_epochs or MAX_DEFAULT_EPOCHS for module in modules)
        self.schedule = Schedule(self.options, sum(corpus.epoch_size for corpus in trained.values()) or 1, epochs)
        self.state = RunState(digests={name: each.digest for name, each in corpora.items()}, max_default_epochs=epochs)
        dtype = compute_dtype(self.options.precision, group.device)
        group.require_same(self.state.digests, "their data")
        group.require_same((self.options, dtype), "'train', or in precision")
        objective, own_options = Choice.model_validate(self.options.objective).load("objective")
        losses = _TaskLosses(self.network, {name: objective(own_options, model, model.task(name)) for name in trained})
        batch_tokens = max((stream.tokens for stream in self.streams.values()), default=0)
        self.optimizer = ScheduledOptimizer(self.network, dtype, objective.lr_scale, batch_tokens)
        self.losses = group.wrap(losses) if self.optimizer.parameters else losses
        is_one_pass = group.world_size == self.options.accumulate == 1 and all(
            map(is_thread_safe, losses.objectives.values())
        )
        self._can_share = group.device.type == "cpu" and is_one_pass
        if self._can_share:
            self.state.workers = default_workers(batch_tokens, sum(p.numel() for p in self.network.parameters()))
        elif (self.options.workers or 1) > 1:
            logger.warning("train.workers has no effect with a GPU, torchrun, 'accumulate' or another objective.")
        self.workers = Workers(1)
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
        self.workers = Workers((self.options.workers or state.workers) if self._can_share else 1)
        for task in self.streams if self.workers.count > 1 else ():
            if unsafe := self.network.tasks[task].unsafe_modules:
                self._stop_sharing(task, f"{unsafe[0]} does not declare 'thread_safe = True'")
        with closing(self.workers), self.clock.deferring_signals():
            while not self._is_over():
                update = self.train_step()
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

    def train_step(self) -> Update:
        """One update down the mean loss per token of one task's next pairs. It is skipped if not finite."""
        state, options, group = self.state, self.options, self.distributed
        rng = np.random.default_rng((self.config.seed, state.step))  # so that a resumed run draws the same
        seed(group.device, step_seed := int(rng.integers(2**62)) + group.rank)
        task = self._sample_task(rng)
        stream = self.streams[task]
        set_dropout(self.network, default_dropout(stream.epochs) if options.dropout is None else options.dropout)
        progress = self._progress()
        lr_factor = self.schedule.lr_factor(state.step, progress)
        long_run_factor = 1.0 if options.learning_rate else self.schedule.long_run_factor(state.step, progress)

        pairs, may_share = stream.draw(), self.workers.count > 1 and state.shares_safely.get(task)
        shared = self._backward_on_workers(task, pairs, step_seed) if may_share else None
        names, sums, norm = shared or self._backward(task, pairs)  # sums: tokens, the NLL, then the auxiliary losses
        divisor = sums[0] / group.world_size  # the gradient is already a mean over the processes
        if options.clip:
            divisor = torch.maximum(divisor, norm / options.clip)
        skip = (~(norm + sums[1]).isfinite()).float()
        self.optimizer.step(lr_factor, long_run_factor, divisor, skip, self.workers if shared else Workers(1))
        self.optimizer.zero_grad()

        tokens, nll, *auxiliary, grad_norm = torch.cat([sums, norm[None]]).tolist()  # the one wait for the device
        state.step += 1
        state.tokens += int(tokens)
        self._count_bad_steps(math.isfinite(grad_norm + nll))
        self.average.update(state.step, self.workers)
        self.clock.tick()
        return Update(
            step=state.step,
            task=task,
            epoch=self._epochs(),
            seconds=self.clock.seconds,
            spent=self._progress(),
            learning_rate=self.optimizer.reported_lr * (lr_factor * long_run_factor),
            tokens=int(tokens),
            loss=nll / tokens,
            auxiliary={name: total / tokens for name, total in zip(names, auxiliary, strict=True)},
        )

    def _backward(self, task: str, pairs: Indices) -> tuple[list[str], Tensor, Tensor]:
        """Sets the gradients. Returns the auxiliary losses' names, the losses' sums, and the gradients' norm.

        A task's first step also shows whether its later ones may be shared among workers.
        """
        group, stream, rows = self.distributed, self.streams[task], []
        is_first = self.workers.count > 1 and task not in self.state.shares_safely
        before = is_first and module_state(self.network)
        parts = np.array_split(pairs, group.world_size * self.options.accumulate)
        own = [part for part in parts[group.rank :: group.world_size] if len(part)]
        # A process with no pairs of its own must still take part, so it runs one that counts for nothing.
        for number, part in enumerate(own or [parts[0][:1]], 1):
            more_to_come = number < len(own) and group.world_size > 1
            with self.losses.no_sync() if more_to_come else nullcontext():  # type: ignore[operator]
                total, names, sums = self.losses(task, stream.batch(part), stream.examples(part))
                (total * bool(own)).backward()
            rows.append(sums)
        if is_first:
            self.state.shares_safely[task] = True
            if module_state(self.network) != before:
                self._stop_sharing(task, "a module changes its attributes or running statistics")
        norm = nn.utils.get_total_norm(self.optimizer.gradients(), foreach=group.device.type != "mps").float()
        return names, group.all_reduce(torch.stack(rows).sum(0) * bool(own)), norm

    def _backward_on_workers(
        self, task: str, pairs: Indices, step_seed: int
    ) -> tuple[list[str], Tensor, Tensor] | None:
        """As `_backward`, or None if the pass proves unfit to share."""
        names = self.network.tasks[task].per_pair_losses

        def forward(batch: Batch) -> tuple[Tensor, Tensor]:
            total, auxiliary, sums = self.losses(task, batch, ())
            if auxiliary != names:
                raise UnfitToShare("it has an auxiliary loss, which may compare a batch's pairs")
            return total, sums

        try:
            count = min(self.workers.count, len(pairs))
            batches = (self.streams[task].batch(pairs[share::count]) for share in range(count))
            return names, *self.workers.backward(forward, batches, self.optimizer.parameters, step_seed)
        except UnfitToShare as reason:
            self._stop_sharing(task, str(reason))
            return None

    def _stop_sharing(self, task: str, reason: str) -> None:
        self.state.shares_safely[task] = False
        log = logger.warning if self.options.workers else logger.info
        log(f"The steps of the task '{task}' are not shared among workers: {reason}.")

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

    def _sample_task(self, rng: np.random.Generator) -> str:
        most = max(map(len, self.streams.values()))
        sizes = {name: (len(stream) / most) ** (1 / self.options.temperature) for name, stream in self.streams.items()}
        probs = np.array([self.config.tasks[name].weight * size for name, size in sizes.items()])
        return list(self.streams)[rng.choice(len(probs), p=probs / probs.sum())]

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


class _TaskLosses(nn.Module):
    """All tasks behind one `forward`, which is what DistributedDataParallel must wrap."""

    def __init__(self, network: Network, objectives: Mapping[str, Objective]) -> None:
        super().__init__()
        self.network, self.objectives = network, objectives

    def forward(self, name: str, batch: Batch, examples: Sequence[Example]) -> tuple[Tensor, list[str], Tensor]:
        """The weighted loss; the auxiliary losses' names; and the sums of the tokens, the NLL and each of those."""
        task, config = self.network.tasks[name], self.network.config
        with autocast(config.train.precision, task.device):
            loss = self.objectives[name].loss(batch, examples)
        weights = config.tasks[name].losses
        total = sum((weights.get(key, 1) * value for key, value in loss.auxiliary.items()), loss.total)
        sums = [value.detach().float() for value in (loss.tokens, loss.nll, *loss.auxiliary.values())]
        return total, list(loss.auxiliary), torch.stack(sums)
