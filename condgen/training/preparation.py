"""From a configuration to a model that is ready for its next update, and its featurized data."""

import logging
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from condgen.atomic import writing
from condgen.config.choice import Choice
from condgen.config.facts import DataFacts
from condgen.config.schema import Config
from condgen.data.codec import Source, located, source_values
from condgen.data.corpus import Corpus, Progress, TrainingSplits, prepare_corpus, require_enough
from condgen.data.examples import as_text
from condgen.data.facts import measure_facts, with_earlier_training
from condgen.data.overlap import HeldOut, without_leaks
from condgen.data.splits import Splits
from condgen.errors import CondgenError, TooLong, at, suggest
from condgen.evaluation.scores import make_metrics, statistics
from condgen.folder import ModelFolder
from condgen.inference.model import Model
from condgen.inference.torch_backend import TorchBackend
from condgen.interfaces.decoder import Decoder, Targets
from condgen.interfaces.featurizer import Featurizer
from condgen.interfaces.language_model import map_tensors
from condgen.interfaces.metric import Sample
from condgen.interfaces.module import TrainedModule
from condgen.interfaces.tokens import Tokenizer
from condgen.model.device import out_of_memory, seed, weights_must_fit
from condgen.model.network import Network, make_featurizers
from condgen.model.task import collate_targets
from condgen.training.checkpoint import read_checkpoint
from condgen.training.progress import ProgressDisplay
from condgen.training.sizing import with_sizes
from condgen.training.teachers import label_parts, training_rows
from condgen.training.transfer import cannot_grow, load_vectors, transfer_featurizer, transfer_weights

logger = logging.getLogger("condgen")
Corpora = dict[str, Corpus]  # by task
Use = tuple[Splits, str | None]  # a task's data, and the name of a source or None for the target


def prepare_run(
    config: Config,
    device: torch.device,
    scratch: Path | None = None,
    *,
    resumed: ModelFolder | None = None,
    dry_run: bool = False,
    display: ProgressDisplay | None = None,
) -> tuple[Model, Corpora]:
    """Starts afresh, or from the featurizers and the checkpoint's weights of the `resumed` run.

    A `dry_run` reads all the data, but loads no pretrained weights, runs no frozen stage and only tries teachers.
    """
    progress = display.on_preparing if display else lambda _: None
    labelling = display.on_labelling if display else lambda *_: None
    say = display.console.print if display else lambda _: None

    given = {name: _open_splits(config, name, resumed, progress) for name in config.tasks}
    held_out = HeldOut(given)
    labelled = label_parts(given, held_out, str(device), labelling, say, dry_run=dry_run, resumed=bool(resumed))
    rows = without_leaks(given, {name: training_rows(name, given[name], labelled) for name in given}, held_out)
    splits = {name: TrainingSplits(given[name], rows[name]) for name in given}

    config = config if resumed else with_sizes(config, splits, device)
    network = _starting_network(config, device, splits, resumed, dry_run=dry_run)
    objective, options = config.train.objective.load("objective")
    corpora = {}
    for name, task in network.tasks.items():
        with _naming_task(config, name), writing(f"The scratch files in {scratch or 'TMPDIR'}"):
            corpus = prepare_corpus(
                splits[name], task.codec, scratch, config.seed, progress, keep_examples=objective.needs_examples
            )
        unlabelled = sum(part.inputs for part in labelled if part.task == name) if dry_run else 0
        corpora[name] = replace(corpus, unlabelled=unlabelled)
    if resumed:
        return Model(TorchBackend(network), resumed.read_manifest().data), corpora

    model = Model(TorchBackend(network), {name: _facts(network, name, splits[name], corpora[name]) for name in corpora})
    for name, corpus in corpora.items():
        with _naming_task(config, name):
            require_enough(corpus, splits[name].data.parts, dry_run=dry_run)
    if not dry_run:
        _fit_to_targets(network, corpora)
    _check_tasks(model, corpora, dry_run)
    for task in network.tasks.values():
        objective(options, model, task)  # which may refuse it
    return model, corpora


def _facts(network: Network, name: str, splits: Splits, corpus: Corpus) -> DataFacts:
    config, facts = network.config, measure_facts(network.tasks[name].codec, splits, corpus)
    origins = filter(None, (config.encoders[encoder].origin for encoder in config.tasks[name].encoders.values()))
    earlier = [stored for origin in origins for stored in ModelFolder(origin).read_manifest().data.values()]
    if config.train.steps == 0 and not earlier:  # then this data must not restrict the inputs
        earlier, codec = [DataFacts(longest_target=0, cut="")], network.tasks[name].codec
        facts = facts.model_copy(
            update={"piecewise": facts.piecewise or (codec.reads_files and len(codec.sources) == 1)}
        )
    return with_earlier_training(facts, earlier)


def _naming_task(config: Config, name: str) -> AbstractContextManager[None]:
    return at(f"Task {name}" if len(config.tasks) > 1 else "")


def _open_splits(config: Config, name: str, resumed: ModelFolder | None, progress: Progress) -> Splits:
    splits = Splits(config.tasks[name], keep_spaces=not resumed or resumed.read_manifest().data[name].keeps_spaces)
    splits.progress = progress
    with _naming_task(config, name):
        splits.require_pairs()
    return splits


def _starting_network(
    config: Config, device: torch.device, splits: Mapping[str, Splits], resumed: ModelFolder | None, *, dry_run: bool
) -> Network:
    """The network with the checkpoint's weights, or else with new, pretrained and transferred ones."""
    network, old_sizes = _build(config, device, splits, resumed)
    if resumed:
        with at(resumed.checkpoint_path):
            network.load_weights(resumed.read_frozen() | read_checkpoint(resumed.checkpoint_path)[1].get("weights", {}))
    else:
        _initialize(network, pretrained=not dry_run)
        transfer_weights(network, old_sizes)
    if dry_run:  # which runs no frozen stage
        for task in network.tasks.values():
            sources = {name: Source(source.featurizer) for name, source in task.codec.sources.items()}
            task.codec = replace(task.codec, sources=sources)
    return network


def _build(
    config: Config,
    device: torch.device,
    splits: Mapping[str, Splits],
    resumed: ModelFolder | None,
    fixed: Set[str] = frozenset(),
) -> tuple[Network, dict[str, int]]:
    """The network on fitted featurizers; and the saved vocabulary's size for each module that starts `from` one.

    Those vocabularies grow with the new data, but for a module that is frozen or `fixed`.
    """
    featurizers, old_sizes = make_featurizers(config), {}
    uses: dict[str, list[Use]] = {part: [] for part in featurizers}
    for name, task in config.tasks.items():
        uses[f"decoder.{task.decoder}"].append((splits[name], None))
        for source, encoder in task.encoders.items():
            uses[f"encoder.{encoder}"].append((splits[name], source))
    for kind, name, module in config.modules():
        part = f"{kind}.{name}"
        if resumed:
            resumed.load_featurizer(resumed.read_manifest(), part, featurizers[part])
        elif module.origin:
            old_sizes[part] = transfer_featurizer(kind, module, featurizers[part])
            grows = config.train.grow_vocabulary and not (module.freeze or part in fixed)
            if grows and kind == "decoder" and featurizers[part].tokenizer.writes_records:
                pairs = _TrainingPairs(config, name, splits, featurizers)
                with at(pairs.place):
                    featurizers[part].tokenizer.extend_pairs(pairs)
            elif grows:
                _extend_featurizer(featurizers[part], uses[part])
        elif kind == "decoder" and _is_fitted_on_pairs(module, featurizers[part].tokenizer):
            pairs = _TrainingPairs(config, name, splits, featurizers)
            with at(pairs.place):
                featurizers[part].tokenizer.fit_pairs(pairs)
        else:
            featurizers[part] = _fit_featurizer(featurizers[part], uses[part])
    seed(device, config.seed)
    with out_of_memory("The model is too large. Lower its widths, such as 'hidden'."), weights_must_fit():
        network = Network(config, featurizers).to(device)
    if misfits := cannot_grow(network, old_sizes):
        return _build(config, device, splits, resumed, misfits)
    return network, old_sizes


def _is_fitted_on_pairs(decoder: Choice, tokenizer: Tokenizer) -> bool:
    component, options = decoder.load("decoder")
    return tokenizer.writes_records or (tokenizer.has_words and component.copies_under(options))


def _fit_featurizer(featurizer: Featurizer, uses: Sequence[Use]) -> Featurizer:
    """The featurizer, fitted on one side of each task's training pairs. Under `skip_unreadable`, the readable ones."""
    values = _TrainingValues(featurizer, uses)
    if featurizer.reads_files and any(splits.data.skip_unreadable for splits, _ in uses):
        with suppress(Exception):  # a fault that is no file's is raised again below
            featurizer.fit(values)
            return featurizer
        # Screening reads every file twice, so it is done only once one has failed.
        featurizer, values.screened = type(featurizer)(featurizer.options), True
    with at(lambda: values.place):
        try:
            featurizer.fit(values)
        except OSError as error:  # a featurizer that opens its file unguarded
            raise CondgenError(f"{error}. To go on without it, set data.skip_unreadable.") from None
    return featurizer


def _extend_featurizer(featurizer: Featurizer, uses: Sequence[Use]) -> None:
    """Lets a loaded featurizer add what the training pairs need."""
    values = _TrainingValues(featurizer, uses)
    with at(lambda: values.place):
        featurizer.extend(values)


class _TrainingValues:
    """One featurizer's training values, which can be read many times. `place` is the current row's, for errors."""

    def __init__(self, featurizer: Featurizer, uses: Sequence[Use]) -> None:
        self.featurizer, self.uses = featurizer, uses
        self.place, self.screened = "", False

    def __iter__(self) -> Iterator[Any]:
        for splits, source in self.uses:
            for example in filter(splits.is_pair, splits.train()):
                self.place = example.place
                if source is None:
                    yield from example.references
                else:
                    value = source_values(example, splits.sources)[splits.sources.index(source)]
                    value = located(value, example, self.featurizer)
                    if not (self.screened and splits.data.skip_unreadable) or self._is_readable(value):
                        yield value
                self.place = ""

    def _is_readable(self, value: Any) -> bool:
        """A new featurizer is fitted on the value alone, since an unfitted one cannot featurize."""
        try:
            type(self.featurizer)(self.featurizer.options).fit([value])
        except Exception:  # libraries raise all kinds for a damaged file
            return False
        return True


class _TrainingPairs:
    """The input's text and the target of each pair of a decoder's tasks, whose encoders' featurizers are fitted."""

    def __init__(
        self, config: Config, decoder: str, splits: Mapping[str, Splits], featurizers: Mapping[str, Featurizer]
    ) -> None:
        self.tasks = [
            (splits[name], [featurizers[f"encoder.{encoder}"] for encoder in task.encoders.values()])
            for name, task in config.tasks.items()
            if task.decoder == decoder
        ]
        self._place = ""

    def place(self) -> str:
        """That of the pair which it last gave."""
        return self._place

    def __iter__(self) -> Iterator[tuple[str, str]]:
        for splits, featurizers in self.tasks:
            for example in filter(splits.is_pair, splits.train()):
                self._place = example.place
                sources = zip(featurizers, source_values(example, splits.sources), strict=True)
                text = " ".join(
                    _text_of(featurizer, located(value, example, featurizer)) for featurizer, value in sources
                )
                yield from ((text, reference) for reference in example.references)
        self._place = ""


def _text_of(featurizer: Featurizer, value: Any) -> str:
    """What a span may be taken from. A plain text is taken as it came, in its own letter case."""
    is_plain = isinstance(value, str) and not featurizer.filled_fields(value)
    with suppress(TooLong):  # training skips it
        text = "".join(featurizer.texts(value)).strip()
        return as_text(value) if text and is_plain else text
    return as_text(value) if is_plain else ""


def _initialize(network: Network, *, pretrained: bool) -> None:
    for kind, name, module in network.config.modules():
        part = network.components[f"{kind}.{name}"]
        assert isinstance(part, TrainedModule)
        if pretrained and not module.origin:
            part.initialize()
        if module.vectors:
            with at(f"The {kind} '{name}'"):
                load_vectors(part, network.featurizers[f"{kind}.{name}"], module.vectors)


def _fit_to_targets(network: Network, corpora: Corpora) -> None:
    for name, module in network.config.decoders.items():
        if isinstance(decoder := network.components[f"decoder.{name}"], Decoder) and not module.origin:
            decoder.fit(_Targets(network, corpora, decoder))
    for name, task in network.tasks.items():
        if task.lexicon:
            task.lexicon.fit(corpora[name].items, task.codec)


def _check_tasks(model: Model, corpora: Corpora, dry_run: bool) -> None:
    """Finds now the mistakes that would otherwise show only during training, or after it."""
    for name, task in model.network.tasks.items():
        config, corpus = model.config.tasks[name], corpora[name]
        dev = corpus.held_out["dev"]
        samples = [Sample("", example.references, source=example.source) for example in dev]
        for metric in make_metrics(config.metrics).values():
            if not metric.needs_model:
                statistics(metric, samples)
        lacks_frozen_stage = dry_run and any(encoder.frozen is not None for encoder in task.encoders)
        if config.losses and task.is_trainable and not lacks_frozen_stage:
            with torch.no_grad():
                offered = task(task.collate([corpus.items[0]])).auxiliary
            if unknown := min(config.losses.keys() - offered.keys(), default=None):
                raise CondgenError(f"losses.{unknown}: the task has no such loss. {suggest(unknown, offered)}")
        values = (pair for example in dev if not task.codec.is_blank(example) for pair in task.codec.values(example))
        is_alone = len(corpora) == 1  # a shared decoder may copy for another task
        if task.codec.copies and is_alone and not any(featurizer.texts(value) for featurizer, value in values):
            logger.warning("The decoder has 'copy: true', but its input has no text to copy.")
        if task.encoders and not task.decoder.reads_memory:
            logger.warning(
                f"The decoder '{model.config.decoders[config.decoder].type}' ignores its input, so the encoder has "
                "no effect. Choose another decoder, or set 'encoder: none'."
            )
        try:
            model.generate([], task=name)
        except CondgenError as error:
            logger.warning(f"As things stand, the task '{name}' cannot use the settings under 'search': {error}")


class _Targets:
    """The targets of every task that a decoder serves, in shuffled batches."""

    def __init__(self, network: Network, corpora: Mapping[str, Corpus], decoder: Decoder) -> None:
        self.tasks = [task for task in network.tasks.values() if task.decoder is decoder]
        self.corpora = corpora

    def __iter__(self) -> Iterator[Targets]:
        rng = np.random.default_rng(0)
        batches = [
            (task, chunk)
            for task in self.tasks
            for order in [rng.permutation(len(self.corpora[task.name].items))]
            for chunk in np.split(order, range(256, len(order), 256))
        ]
        for index in rng.permutation(len(batches)):
            task, chunk = batches[index]
            targets = collate_targets(
                list(map(self.corpora[task.name].items.target, chunk.tolist())), [task.codec.start]
            )
            yield map_tensors(partial(torch.Tensor.to, device=task.device), targets)
