"""`export`: a copy of a model; or an ONNX graph, which is traced, written, and checked against torch."""

import logging
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from torch import nn

from condgen.config.calibration import ACCURACY, EXACT, Calibration
from condgen.config.schema import SPLITS
from condgen.config.search import SearchOptions
from condgen.config.stored import override_stored, portable
from condgen.data.codec import Source
from condgen.data.examples import Example
from condgen.data.readers.reading import join_sources
from condgen.errors import CondgenError, suggest
from condgen.exporting.choice import Trial, fastest_search
from condgen.exporting.contents import check_featurizer, write_contents
from condgen.exporting.package import Package
from condgen.extras import import_extra
from condgen.folder import ModelFolder
from condgen.inference.calibration import Criterion, Data, Rows, fit_calibration, store
from condgen.inference.model import Model, as_examples, load
from condgen.inference.onnx_backend import FOLLOWED
from condgen.inference.results import EMPTY, Generation
from condgen.model.task import Task
from condgen.nn.output import OutputLayer

if TYPE_CHECKING:
    from onnx import ModelProto

logger = logging.getLogger("condgen")
_TRACED = 16  # inputs, among which tracing finds short and long ones
_CHECK_SECONDS = 20  # about as long as torch may take over the inputs that the graph is compared on
_MAX_BYTES = 2**31 - 2**24  # of the weights in one ONNX file, which leaves room for its nodes
_SMALL = 10_000_000  # weights. Much of such a model's step is a fixed cost, which a larger batch shares.
_SMALL_MODELS_BATCH = 128
_FORMATS = ["condgen", "onnx", "web"]
Row = dict[str, Any]
Precision = Literal["fp32", "int8"]


def export(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    format: Literal["condgen", "onnx", "web"] = "condgen",
    precision: Literal["fp32", "int8"] | None = None,
    task: str | None = None,
    inputs: Iterable[Any] | str | os.PathLike[str] | None = None,
    calibrate_on: Data = None,
    overrides: Mapping[str, Any] | None = None,
    plugins: Iterable[str | os.PathLike[str]] = (),
) -> list[Row]:
    """Writes the folder `model` to the new folder `out`, without training state. Paths are cut to file names.

    By default that is a copy. With `format="onnx"`, one `task` becomes a graph that runs without torch; "web" adds
    a JavaScript package that runs it. The `precision` is by default int8 for "web", and else fp32. `overrides`
    may change the search of any. A copy keeps the model's calibration. The graph of a calibrated model is
    calibrated anew: on `calibrate_on`, which is as the data of `calibrate`, or else on the same rows. An int8 graph
    gets the fastest beam and margin that keep its dev score, unless those were set or a confidence needs them.

    Returns what was measured, which for a copy is an empty list. The model and its graph both decode `inputs`, a list
    or a file, or else the dev split's. Each has a row: its search, the outputs that equal torch's, the score, size and
    speed.
    """
    precision = precision or ("int8" if format == "web" else "fp32")
    for name, value, choices in (("format", format, _FORMATS), ("precision", precision, ["fp32", "int8"])):
        if value not in choices:
            raise CondgenError(f"There is no {name} '{value}' to export in. {suggest(str(value), choices)}")
    if format == "condgen":
        if precision != "fp32" or task or inputs is not None or calibrate_on is not None:
            raise CondgenError(
                "A precision, a task, inputs and rows to calibrate on are for the formats onnx and web. Choose one."
            )
        _copy(ModelFolder(model), ModelFolder(out), overrides or {})
        return []
    import_extra("onnx", "onnx")
    with ModelFolder(out).filling() as staged:
        trained = load(model, plugins=plugins, device="cpu", overrides=overrides)
        name = trained.task_name(task)
        _check_search(trained.config.search)
        package = Package(trained.codec(name), trained.facts[name]) if format == "web" else None
        trial, rows = make_trial(trained, name, inputs), _calibration_rows(trained, name, calibrate_on)
        given = _given_settings(trained.config.search, overrides or {})
        # A confidence needs the runners-up, which a narrow search drops.
        needs_beam = rows is not None or _is_for_confidence(trained, trial)
        choose = precision == "int8" and not needs_beam and given.isdisjoint({"beam", "margin", "n_best"})
        exported = write_graph(
            trained, staged, trial, precision, choose_search=choose, choose_batch="batch_size" not in given
        )
        measured = _compare(trained, exported, trial, precision)
        if rows:
            store(_calibration(trained, exported, name, rows), exported, staged)
        if package:
            package.write(staged)
        return measured


def make_trial(model: Model, task: str, inputs: Any = None) -> Trial:
    """What a graph is traced and tried on: `inputs`, which are a list or a file, or else the dev split."""
    return Trial.of(model, task, _examples(model, model.task(task), inputs))


def write_graph(
    model: Model,
    out: ModelFolder,
    trial: Trial,
    precision: Precision,
    *,
    choose_search: bool,
    choose_batch: bool = True,
) -> Model:
    """Writes the graph of the trial's task to the empty folder `out`, and opens it. `model` must be on the CPU.

    With `choose_search`, it gets the fastest beam and margin that keep its score in the trial. With `choose_batch`,
    a small model gets a larger `batch_size`.
    """
    import_extra("onnx", "onnx")
    from condgen.exporting.defaults import set_defaults

    task, search = model.task(trial.task), model.config.search.changed({"precision": "auto"})
    if choose_batch and sum(weight.numel() for weight in task.parameters()) < _SMALL:
        search = search.changed({"batch_size": _SMALL_MODELS_BATCH})
    _check_search(search)
    _check_size(model, task, trial.examples[0], precision)
    graph = _graph(model, task, trial.examples, search, precision)
    write_contents(out, model, task, graph.SerializeToString(), search, precision)
    exported = load(out.path)
    if not choose_search or (fastest := fastest_search(exported, trial)) == search:
        return exported
    set_defaults(graph, fastest)
    write_contents(out, model, task, graph.SerializeToString(), fastest, precision)
    return load(out.path)


def _calibration_rows(model: Model, task: str, data: Data) -> Rows | None:
    """The rows to calibrate the graph on; or None if it gets no calibration."""
    if data is not None:
        return Rows.read(model, task, data)
    if (earlier := model.calibrations.get(task)) is None:
        return None
    try:
        if earlier.path:
            return Rows.read(model, task, earlier.path)
        if earlier.data not in SPLITS:
            raise CondgenError(f"it cannot read {earlier.data} again")
        return Rows(model.examples(earlier.data, task=task), earlier.data)
    except CondgenError as error:
        logger.warning(
            f"The graph will have no confidence, since the rows that calibrated the model are out of reach ({error}). "
            "Give them with --calibrate-on, or run 'condgen calibrate' on the graph."
        )
        return None


def _calibration(trained: Model, exported: Model, task: str, rows: Rows) -> Calibration:
    """The graph's own, for what was asked of the model."""
    earlier = trained.calibrations.get(task)
    accuracy, right = (earlier.accuracy, earlier.right) if earlier else (ACCURACY, EXACT)
    criterion = Criterion.parse(right, trained, task)
    return fit_calibration(exported, task, replace(rows, path=None), accuracy, criterion, {}, trained)


def _copy(source: ModelFolder, out: ModelFolder, overrides: Mapping[str, Any]) -> None:
    config = override_stored(source.read_manifest().config, overrides)
    if names := [name for name in ("ensemble", "reverse", "fusion") if getattr(config.search, name)]:
        raise CondgenError(
            f"The model's search names other models, which a copy would lack. To search without them, export it with "
            f"{' '.join(f'--set search.{name}=null' for name in names)}."
        )
    if config.search != source.read_manifest().config.search and source.read_calibrations():
        logger.warning("The copy has a confidence only if it was calibrated under this search. If not, calibrate it.")
    source.copy_to(out, portable(config))


def _check_search(search: SearchOptions) -> None:
    if names := search.set_beyond(FOLLOWED):
        raise CondgenError(
            f"The model's search sets '{names[0]}', which an exported model cannot follow. "
            f"Export it with --set search.{names[0]}=null."
        )


def _given_settings(search: SearchOptions, overrides: Mapping[str, Any]) -> set[str]:
    """The names of those that the user has set, in the model's configuration or for this export."""
    dotted = (key.removeprefix("search.") for key in overrides)
    return {*search.set_beyond(()), *dotted, *(overrides.get("search") or ())}


def _is_for_confidence(model: Model, trial: Trial) -> bool:
    """Whether its outputs are right or wrong as a whole, so that it is likely to be calibrated later."""
    return model.codec(trial.task).tokenizer.writes_records or trial.metric.type == EXACT


def _examples(model: Model, task: Task, inputs: Any) -> list[Example]:
    if isinstance(inputs, str | os.PathLike):
        examples = list(model.read(inputs, task=task.name))
    elif inputs is not None:
        examples = as_examples(inputs)
    else:
        try:
            examples = model.examples("dev", task=task.name)
        except CondgenError as error:
            examples = _synthetic_examples(task, error)
    if not (filled := [example for example in examples if not task.codec.is_blank(example)]):
        raise CondgenError("There are no inputs to trace and check the model with. Give some, with --inputs.")
    return filled if task.encoders else filled[:1]


def _synthetic_examples(task: Task, error: CondgenError) -> list[Example]:
    """Random words from the sources' vocabularies, for a model whose data is out of reach."""
    tokenizers = [source.featurizer.tokenizer for source in task.codec.sources.values()]
    refusal = CondgenError(f"The dev split cannot be read, so give a few inputs, with --inputs. ({error})")
    if task.codec.reads_files or None in tokenizers:
        raise refusal
    rng, names = np.random.default_rng(0), list(task.codec.sources)
    texts = (
        [tokenizer.decode(rng.integers(len(tokenizer), size=2 + n).tolist()) for tokenizer in tokenizers]
        for n in range(_TRACED)
    )
    examples = [Example(join_sources(names, values)) for values in texts]
    if any(isinstance(item, CondgenError) for item in task.codec.try_encode(examples)):  # it reads no plain text
        raise refusal
    logger.warning("The dev split cannot be read, so the check uses synthetic inputs. For real ones, give --inputs.")
    return examples


def _check_size(model: Model, task: Task, example: Example, precision: str) -> None:
    """Refuses a graph that one ONNX file cannot hold.

    A table that is both looked up and multiplied by, as tied embeddings are, stands in it twice: once transposed.
    """
    looked_up: set[nn.Parameter] = set()
    with ExitStack() as hooks:
        for module in task.modules():
            if isinstance(module, nn.Embedding):
                hooks.enter_context(module.register_forward_pre_hook(lambda table, _: looked_up.add(table.weight)))
        model.score([example], [EMPTY], task=task.name)
    multiplied = {module.weight for module in task.modules() if isinstance(module, nn.Linear)}
    multiplied |= {module.embedding.weight for module in task.modules() if isinstance(module, OutputLayer)}
    twice = sum(weight.numel() for weight in looked_up & multiplied)
    whole, decoder = (sum(weight.numel() for weight in part.parameters()) for part in (task, task.decoder))
    size = 4 * (whole + twice if precision == "fp32" else max(whole, decoder + twice))  # int8 is made of fp32 traces
    if size > _MAX_BYTES:
        raise CondgenError(
            f"The graph would take {size / 2**30:.2f} GB, and one ONNX file holds less than 2. Distill a smaller model."
        )


def _graph(
    model: Model, task: Task, examples: Sequence[Example], search: SearchOptions, precision: str
) -> "ModelProto":
    from condgen.exporting.assembly import build_graph  # these import the extra
    from condgen.exporting.quantization import Int8Graph
    from condgen.exporting.shapes import FoldingGraph

    codec = replace(
        task.codec, sources={name: Source(source.featurizer) for name, source in task.codec.sources.items()}
    )
    items = codec.encode(examples[:_TRACED])
    for column in zip(*map(codec.values, examples[:_TRACED]), strict=True):
        check_featurizer(column[0][0], [value for _, value in column])
    facts = model.facts[task.name]
    limit = codec.fitting_length(items[0], search.max_length or facts.output_limit(facts.longest_source or 0))
    graph = Int8Graph() if precision == "int8" else FoldingGraph()
    return build_graph(graph, task.float(), items, search, limit)


def _compare(trained: Model, exported: Model, trial: Trial, precision: str) -> list[Row]:
    """A row of measurements for the trained model and one for the exported, each under its own search."""
    task = trained.task(trial.task)
    probe = _timed(trained, task, trial.examples[:_TRACED])[1]
    examples = trial.examples[: max(round(probe * _CHECK_SECONDS), _TRACED)]
    assert trained.folder is not None and exported.folder is not None
    runs = {
        "torch": (*_timed(trained, task, examples), ModelFolder(trained.folder).weight_files()),
        f"onnx {precision}": (*_timed(exported, task, examples), list(exported.folder.iterdir())),
    }
    if precision == "fp32":
        _check_agreement(trained, task, examples, *(outputs for outputs, _, _ in runs.values()))
    rows: list[Row] = []
    for model, (name, (outputs, speed, files)) in zip((trained, exported), runs.items(), strict=True):
        equal = np.mean([ours.text == theirs.text for ours, theirs in zip(outputs, runs["torch"][0], strict=True)])
        scores = trial.scores(outputs) if all(example.references for example in examples) else {}
        rows.append(
            {"model": name, "search": _describe(model.config.search), "inputs": len(examples)}
            | {"% equal": round(100 * float(equal), 1)}
            | {metric: round(score, 2) for metric, score in scores.items()}
            | {"MB": round(sum(file.stat().st_size for file in files) / 1e6, 1), "inputs/s": round(speed, 1)}
        )
    return rows


def _describe(search: SearchOptions) -> str:
    return f"beam {search.beam}" + ("" if search.margin is None else f", margin {search.margin:g}")


def _check_agreement(
    trained: Model, task: Task, examples: Sequence[Example], expected: list[Generation], found: list[Generation]
) -> None:
    """Refuses an fp32 graph that computes something else than torch. Outputs that tie may differ."""
    differing = [index for index, output in enumerate(found) if output.text != expected[index].text]
    exact = trained.generate([examples[index] for index in differing], task=task.name, precision="fp32")
    wrong = sum(abs(found[index].score - output.score) > 0.01 for index, output in zip(differing, exact, strict=True))
    if wrong > len(examples) / 10:
        raise CondgenError(
            f"The graph gives other outputs than the model for {wrong:,} of {len(examples):,} inputs, so it was not "
            "kept. Check any plugin with condgen.testing.check_export, on inputs like these."
        )


def _timed(model: Model, task: Task, examples: Sequence[Example]) -> tuple[list[Generation], float]:
    """The outputs, and the inputs a second."""
    began = time.perf_counter()
    outputs = model.generate(examples, task=task.name)
    return outputs, len(examples) / (time.perf_counter() - began)
