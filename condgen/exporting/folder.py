"""Writes an exported folder: the graph, the featurizers' files, a manifest and the requirements."""

import hashlib
import logging
import re
from importlib import metadata
from pathlib import Path
from typing import Literal

from condgen.atomic import write_all_atomically
from condgen.config.manifest import EXPORT_MANIFEST, GRAPH, ExportManifest
from condgen.config.schema import Config
from condgen.config.search import SearchOptions
from condgen.exporting.copying import portable
from condgen.exporting.featurizers import registered
from condgen.inference.model import Model
from condgen.model.task import Task
from condgen.registry import registry

logger = logging.getLogger("condgen")
_REQUIRED = "lazy_loader lxml numpy onnxruntime pluggy polib pydantic pyyaml rapidfuzz regex sentencepiece sentencex"
_REQUIRED_TO_EVALUATE = "nltk rouge-score sacrebleu"
_REQUIRED_TO_SERVE = "fastapi uvicorn"


def write_folder(
    out: Path, model: Model, task: Task, graph: bytes, search: SearchOptions, precision: Literal["fp32", "int8"]
) -> None:
    config = portable(_only(model.config, task.name).model_copy(update={"search": search}))
    files, choices, origins, packages = {GRAPH: graph}, {}, {}, []
    for kind, name, module in config.modules():
        part = f"{kind}.{name}"
        featurizer = model.network.featurizers[part]
        files |= {f"{part}.{file}": data for file, data in featurizer.save().items()}
        packages += [*featurizer.requirements, *getattr(featurizer.tokenizer, "requirements", ())]
        choice = choices[part] = registered(featurizer)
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
        files={name: hashlib.sha256(data).hexdigest() for name, data in files.items()},
        data=model.facts[task.name],
        start=task.codec.start,
        vocabulary_size=task.codec.size,
        copies=task.codec.copies,
        target_positions=None if first is None or second is None else (first, first - second),
    )
    files["requirements.txt"] = _requirements(packages).encode()
    files[EXPORT_MANIFEST] = manifest.model_dump_json(indent=2).encode() + b"\n"
    write_all_atomically({out / name: data for name, data in files.items()})


def _only(config: Config, name: str) -> Config:
    """`config` with one task, and the modules of that."""
    task = config.tasks[name].model_copy(update={"selects": True})
    encoders = {encoder: config.encoders[encoder] for encoder in task.encoders.values()}
    decoders = {task.decoder: config.decoders[task.decoder]}
    return config.model_copy(update={"tasks": {name: task}, "encoders": encoders, "decoders": decoders})


def _requirements(packages: list[str]) -> str:
    """With the versions that condgen itself asks for."""
    versions = {re.split("[<>=]", each)[0]: each.partition(";")[0] for each in metadata.requires("condgen") or ()}
    groups = {
        "To generate. Then install condgen itself with --no-deps.": sorted({*_REQUIRED.split(), *packages}),
        "To evaluate.": _REQUIRED_TO_EVALUATE.split(),
        "To serve.": _REQUIRED_TO_SERVE.split(),
    }
    return "".join(
        f"# {use}\n" + "".join(f"{versions.get(name, name)}\n" for name in names) for use, names in groups.items()
    )
