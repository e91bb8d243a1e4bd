"""What an export holds beside its graph: featurizers that run without their modules, a manifest, and requirements."""

import logging
import re
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from condgen.config.choice import Choice
from condgen.config.schema import Config
from condgen.config.search import SearchOptions
from condgen.config.stored import cut_paths, portable
from condgen.errors import Unexportable
from condgen.folder import GRAPH, ExportManifest, ModelFolder, featurizer_files, sums
from condgen.inference.model import Model
from condgen.interfaces.featurizer import Featurizer, pad_arrays
from condgen.model.task import Task
from condgen.registry import registry

logger = logging.getLogger("condgen")
_REQUIRED = "lazy_loader lxml numpy onnxruntime pluggy polib pydantic pyyaml rapidfuzz regex sentencepiece sentencex"
_REQUIRED_TO_EVALUATE = "filelock nltk rouge-score sacrebleu"
_REQUIRED_TO_SERVE = "fastapi uvicorn"


def write_contents(
    out: ModelFolder, model: Model, task: Task, graph: bytes, search: SearchOptions, precision: Literal["fp32", "int8"]
) -> None:
    config = portable(_only(model.config, task.name).model_copy(update={"search": search}))
    files, choices, origins, packages = {GRAPH: graph}, {}, {}, []
    for kind, name, module in config.modules():
        part = f"{kind}.{name}"
        featurizer = model.network.featurizers[part]
        saved = featurizer_files({part: featurizer})
        files |= {name: data for name, data in saved.items() if not name.startswith(f"{part}.training.")}
        packages += [*featurizer.requirements, *getattr(featurizer.tokenizer, "requirements", ())]
        choice = choices[part] = _registered(featurizer)
        entry = registry.find("featurizer", choice.type) if choice else registry.find(kind, module.type)
        origins[part] = Path(entry.origin).name
        if choice is None:
            logger.warning(
                f"The featurizer or tokenizer of '{module.type}' is not registered, so the exported model will need "
                f"{origins[part]}, and torch with it. To do without, register it from a file that imports no torch."
            )
    first, second = map(task.codec.max_target_length, (1, 2))
    manifest = ExportManifest(
        config=config,
        precision=precision,
        featurizers=choices,
        origins=origins,
        files=sums(files),
        data=model.facts[task.name],
        start=task.codec.start,
        vocabulary_size=task.codec.size,
        copies=task.codec.copies,
        target_positions=None if first is None or second is None else (first, first - second),
    )
    out.create_exported(manifest, files | {"requirements.txt": _requirements(packages).encode()})


def _registered(featurizer: Featurizer) -> Choice | None:
    """The name and options that rebuild the featurizer without its module, and so without torch; or None."""
    entry = registry.entry_of(type(featurizer))
    if entry is None:
        return None
    known = set(featurizer.Options.model_fields)
    options: dict[str, Any] = featurizer.options.model_dump(mode="json", by_alias=True, include=known - {"tokenizer"})
    if "tokenizer" in known and (tokenizer := featurizer.tokenizer) is not None:
        if (tokenizer_entry := registry.entry_of(type(tokenizer))) is None:
            return None
        options["tokenizer"] = tokenizer.options.model_dump(mode="json", by_alias=True, serialize_as_any=True) | {
            "type": tokenizer_entry.offer.name
        }
    cut_paths(options)
    return Choice(type=entry.offer.name, **options)


def check_featurizer(featurizer: Featurizer, values: Sequence[Any]) -> None:
    """Refuses a featurizer that would give other arrays for `values` once exported."""
    arrays = list(map(featurizer.featurize, values))
    collated, plain = featurizer.collate(arrays), pad_arrays(arrays)
    if collated.tensors.keys() != plain.tensors.keys() or not all(
        torch.equal(collated[name][collated.masks[name]], plain[name][plain.masks[name]]) for name in plain.tensors
    ):
        raise Unexportable(featurizer, "its 'collate' does more than pad. Move the rest to 'featurize' or the encoder.")
    if choice := _registered(featurizer):
        component, options = choice.load("featurizer")
        advice = "Declare in its own Options every option that it reads, and save all that 'fit' learns."
        try:
            rebuilt = component(options)
            rebuilt.load(featurizer.save())
            again = list(map(rebuilt.featurize, values))
        except (AttributeError, LookupError) as error:
            raise Unexportable(featurizer, f"it fails without its encoder ({error}). {advice}") from error
        if not all(np.array_equal(a[name], b[name]) for a, b in zip(arrays, again, strict=True) for name in a):
            raise Unexportable(featurizer, f"it gives other arrays without its encoder. {advice}")


def _only(config: Config, name: str) -> Config:
    """`config` with one task, and the modules of that."""
    task = config.tasks[name].model_copy(update={"selects": True})
    encoders = {encoder: config.encoders[encoder] for encoder in task.encoders.values()}
    decoders = {task.decoder: config.decoders[task.decoder]}
    return config.model_copy(update={"tasks": {name: task}, "encoders": encoders, "decoders": decoders})


def _requirements(packages: list[str]) -> str:
    """The text of requirements.txt, with the versions that condgen itself asks for."""
    versions = {re.split("[<>=]", line)[0]: line.partition(";")[0] for line in metadata.requires("condgen") or ()}
    groups = {
        "To generate. Then install condgen itself with --no-deps.": sorted({*_REQUIRED.split(), *packages}),
        "To evaluate and calibrate.": _REQUIRED_TO_EVALUATE.split(),
        "To serve.": _REQUIRED_TO_SERVE.split(),
    }
    return "".join(
        f"# {use}\n" + "".join(f"{versions.get(name, name)}\n" for name in names) for use, names in groups.items()
    )
