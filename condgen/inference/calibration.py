"""`calibrate`: gathers the rows, generates for them, marks each output right or wrong, and stores what is fitted."""

import heapq
import operator
import os
import random
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from condgen.config.calibration import ACCURACY, EXACT, Calibration
from condgen.config.document import parse_value
from condgen.data.examples import Example, as_rows, group_by_source
from condgen.data.facts import conform
from condgen.data.overlap import source_key
from condgen.data.readers.reading import read_examples
from condgen.data.splits import Splits
from condgen.errors import CondgenError, at
from condgen.evaluation.scores import as_references, make_metrics, sentence_scores
from condgen.folder import ModelFolder
from condgen.inference.confidence import Pair, features, may_be_accepted, token_pairs
from condgen.inference.guarantee import FEWEST_ROWS, RISK, Floats, fit_and_prove, risk_after_choosing, rows_to_prove
from condgen.inference.model import Model, load
from condgen.inference.results import Generation
from condgen.interfaces.metric import Metric, Sample

Data = str | os.PathLike[str] | Iterable[Any] | None
_CONDITION = re.compile(r"(?P<metric>[^<>=]+?)\s*(?P<comparison>[<>]=?)\s*(?P<level>-?\d*\.?\d+)")
_COMPARISONS = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt}
_COUNTED = 10_000  # training inputs, at most, whose pairs of tokens are counted
_USUAL_CHECKPOINTS = 10  # that dev is taken to have chosen among, where no log tells
_MOST_PAIRS = 1024
_LEAST_INPUTS = 5  # that must hold a pair, so that none gives a rare word away


def calibrate(
    model: Model | str | os.PathLike[str],
    data: "Data | Rows" = None,
    *,
    accuracy: float = ACCURACY,
    right: str = EXACT,
    task: str | None = None,
    **search: Any,
) -> Calibration:
    """Fits the probability that an output is right, and proves a threshold above which `accuracy` of them are.

    The result is stored in the model's folder, and from then on its outputs have `confidence` and `accepted`.
    `data` is a record file, or (source, reference) pairs or `Example`s; by default the dev split. `right` may name a
    metric and a level, as in "chrf>=50". Further arguments are keys of `search:`; it holds under no others.
    """
    if not 0 < accuracy < 1:
        raise CondgenError(f"The accuracy must lie between 0 and 1, as 0.95 does, and not be {accuracy:g}.")
    model = model if isinstance(model, Model) else load(model)
    name = model.task_name(task)
    criterion = Criterion.parse(right, model, name)
    folder = ModelFolder(model.folder) if model.folder else None
    with folder.locked() if folder else nullcontext():
        calibration = fit_calibration(model, name, Rows.read(model, name, data), accuracy, criterion, search)
        store(calibration, model, folder if _has_its_folders_weights(model, calibration, search) else None)
    return calibration


@dataclass(frozen=True)
class Criterion:
    """What makes an output right: its own score under a metric reaches a level."""

    text: str
    metric: Metric
    comparison: str
    level: float

    @classmethod
    def parse(cls, text: str, model: Model, task: str) -> "Criterion":
        """From a text such as "chrf>=50". If the task has that metric, it keeps its options."""
        if not (match := _CONDITION.fullmatch(f"{EXACT}>=100" if text == EXACT else text.strip())):
            raise CondgenError(f'--right takes a metric and a level, as in "chrf>=50" or "wer<=10", not {text!r:.60}.')
        named = match["metric"]
        configured = [choice for choice in model.config.tasks[task].metrics if choice.type == named]
        with at("--right"):
            (metric,) = make_metrics(configured[:1] or [parse_value(named, "--right")]).values()
        if metric.needs_model:
            raise CondgenError(f"--right needs a metric of the output, such as chrf, and {named} is not one.")
        if metric.higher_is_better != (match["comparison"][0] == ">"):
            better, sign = ("higher", ">=") if metric.higher_is_better else ("lower", "<=")
            raise CondgenError(f'A {better} {named} is better. Write --right "{named}{sign}{match["level"]}".')
        return cls(text.strip(), metric, match["comparison"], float(match["level"]))

    def __call__(self, samples: Sequence[Sample]) -> list[bool]:
        scores = sentence_scores(self.metric, samples)
        return [bool(_COMPARISONS[self.comparison](round(score, 9), self.level)) for score in scores]


@dataclass(frozen=True)
class Rows:
    """Examples to calibrate on, with what they are called and the file that holds them, if any."""

    examples: Sequence[Example]
    name: str = "dev"
    path: Path | None = None

    @classmethod
    def read(cls, model: Model, task: str, data: "Data | Rows") -> "Rows":
        if isinstance(data, Rows):
            return data
        if data is None:
            return cls(model.examples("dev", task=task))
        if isinstance(data, str | os.PathLike):
            path = Path(data)
            return cls(list(model.read(path, references=True, task=task)), path.name, path.absolute())
        return cls([_as_example(row, number) for number, row in enumerate(as_rows(data), 1)], "the given examples")


def fit_calibration(
    model: Model,
    task: str,
    rows: Rows,
    accuracy: float,
    criterion: Criterion,
    search: Mapping[str, Any],
    trained: Model | None = None,
) -> Calibration:
    """`trained` is the model that knows the training data, if `model` was exported from it."""
    trained = trained or model
    if not model.codec(task).sources:
        raise CondgenError("A model without an encoder has no inputs to be sure or unsure about.")
    if name := next((name for name in ("rule", "sentences", "fallback") if search.get(name) is not None), None):
        raise CondgenError(f"A calibration cannot be bound to '{name}'. Leave it out.")
    setup = model.setup(task=task, **search)
    grouped = group_by_source(rows.examples)
    answered = [example for example in grouped if any(example.references)]
    # Inputs that differ only in case, spaces or marks would fit the score and prove it too, so one stands for them all.
    given = list(
        {source_key(example): example for example in sorted(answered, key=lambda row: str(row.source))}.values()
    )
    unseen = _not_in_training(trained, task, given)
    examples = sorted(given if unseen is None else unseen, key=source_key)  # so that the file's order has no effect
    if len(examples) < FEWEST_ROWS:
        raise _too_few(rows.name, len(examples), len(given) - len(examples), accuracy)
    random.Random(0).shuffle(examples)
    pairs = _common_pairs(trained, task)
    outputs, common = model.generate(examples, task=task, **search), frozenset(pairs)
    results = list(zip(examples, outputs, strict=True))
    right = criterion([Sample(output.text, example.references, source=example.source) for example, output in results])
    rows_features = [_features_of_pieces(model, task, example, output, common) for example, output in results]
    formula, proof = fit_and_prove(rows_features, np.array(right), accuracy, _risk(trained, task, rows))
    return Calibration(
        task=task,
        accuracy=accuracy,
        right=criterion.text,
        data=rows.name,
        path=rows.path,
        rows=len(examples),
        left_out=None if unseen is None else len(given) - len(examples),
        unanswered=len(grouped) - len(answered),
        proof=proof,
        setup=setup,
        formula=formula,
        pairs=pairs,
    )


def store(calibration: Calibration, model: Model, folder: ModelFolder | None) -> None:
    """Gives the calibration to the model, and to its folder, which the caller has locked."""
    if folder:
        folder.write_calibrations(folder.read_calibrations() | {calibration.task: calibration})
    model.calibrations = {**model.calibrations, calibration.task: calibration}


def _has_its_folders_weights(model: Model, calibration: Calibration, search: Mapping[str, Any]) -> bool:
    """False if the weights were changed in memory, so that storing this would replace a calibration that holds."""
    stored = ModelFolder(model.folder).read_calibrations().get(calibration.task) if model.folder else None
    if model.folder is None or stored is None or stored.setup.weights == calibration.setup.weights:
        return True
    return load(model.folder).setup(task=calibration.task, **search).weights == calibration.setup.weights


def _as_example(row: Any, number: int) -> Example:
    if isinstance(row, Example):
        return row
    if not (isinstance(row, tuple | list) and len(row) == 2):
        raise CondgenError(f"row {number}: expected a (source, reference) pair or an Example, not {row!r:.60}.")
    return Example(row[0], as_references(row[1]), place=f"row {number}")


def _too_few(name: str, count: int, left_out: int, accuracy: float) -> CondgenError:
    cause = f" Another {left_out:,} stand in the training data." if left_out else ""
    fewest = max(rows_to_prove(accuracy) or 10**6, FEWEST_ROWS)
    return CondgenError(
        f"There are too few rows to calibrate on: {count:,} distinct inputs with a reference, in {name}.{cause} "
        f"Proving {100 * accuracy:g}% takes {fewest:,} rows if the model gets all right, and hundreds if it does not."
    )


def _risk(model: Model, task: str, rows: Rows) -> float:
    """The level of the test, which is lower for the dev split, under whatever name."""
    dev_file = getattr(model.config.tasks[task].data.dev, "path", None)  # a copy keeps only its name
    is_dev = rows.name in ("dev", dev_file and dev_file.name)
    with suppress(CondgenError):
        dev = set() if is_dev else set(map(source_key, Splits(model.config.tasks[task]).examples("dev")))
        is_dev |= sum(source_key(example) in dev for example in rows.examples) > len(rows.examples) / 2
    if not is_dev:
        return RISK
    if validations := ModelFolder(model.folder).read_validations() if model.folder else []:
        kept = max((index for index, is_best in enumerate(validations) if is_best), default=0)
        return risk_after_choosing(len(validations), kept)
    earlier = model.calibrations.get(task)  # a copy has no log
    return earlier.proof.risk if earlier and earlier.data == "dev" else RISK / _USUAL_CHECKPOINTS


def _training_inputs(model: Model, task: str) -> Iterator[Example]:
    """The task's training inputs: those with references, and those that a teacher completed."""
    if model.folder and ModelFolder(model.folder).is_exported:
        raise CondgenError("An exported model keeps no paths to its data.")
    splits = Splits(model.config.tasks[task])
    taught = (read_examples(part, splits.sources, targets=False) for part in splits.data.parts if part.targets_from)
    return chain(splits.train(), chain.from_iterable(taught))


def _not_in_training(model: Model, task: str, examples: list[Example]) -> list[Example] | None:
    """The examples whose source is not in the training data; or None if that cannot be read."""
    keys = list(map(source_key, examples))
    try:
        seen = set(keys).intersection(map(source_key, _training_inputs(model, task)))
    except CondgenError:
        return None
    return [example for example, key in zip(examples, keys, strict=True) if key not in seen]


def _common_pairs(model: Model, task: str) -> list[Pair]:
    """The pairs of tokens that most training inputs hold. An earlier calibration has them, if the data is gone."""
    if (earlier := model.calibrations.get(task)) and earlier.pairs:
        return earlier.pairs
    codec, counts = model.codec(task), Counter[Pair]()
    if all(source.featurizer.tokenizer is None for source in codec.sources.values()):
        return []
    with suppress(CondgenError):
        sample = heapq.nsmallest(_COUNTED, _training_inputs(model, task), key=source_key)
        for example in {source_key(example): example for example in sample}.values():
            with suppress(CondgenError):  # training skipped it too
                counts.update(set(token_pairs(codec, conform(example, codec, model.facts[task]))))
    ranked = sorted(counts, key=lambda pair: (-counts[pair], pair))
    return sorted(pair for pair in ranked[:_MOST_PAIRS] if counts[pair] >= _LEAST_INPUTS)


def _features_of_pieces(
    model: Model, task: str, example: Example, output: Generation, common: frozenset[Pair]
) -> Floats:
    outputs = output.pieces or (output,)
    if not all(map(may_be_accepted, outputs)):
        return np.zeros(0)
    pairs: list[Sequence[Pair]] = [()] * len(outputs)
    if common:
        pairs = [token_pairs(model.codec(task), piece) for piece in model.pieces(example, output, task=task)]
    return np.array([features(*piece, common) for piece in zip(outputs, pairs, strict=True)])
