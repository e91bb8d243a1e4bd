"""What a folder says of itself: a trained model's `condgen.json`, or an exported one's `exported.json`."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from condgen.config.choice import Choice
from condgen.config.facts import DataFacts
from condgen.config.schema import Config
from condgen.errors import CondgenError, at
from condgen.interfaces.featurizer import Featurizer
from condgen.options import Options, validate

FORMAT = 3
MANIFEST = "condgen.json"
FIXED_NAMES = "checkpoint.safetensors", "weights.safetensors", "frozen.safetensors", "log.jsonl", "report.html"
EXPORT_FORMAT = 2
EXPORT_MANIFEST = "exported.json"
GRAPH = "model.onnx"
FILE_NAME = re.compile(r"(encoder|decoder)\.[\w-]+\.[\w.-]+")


class Manifest(Options):
    format: int = FORMAT
    config: Config
    origins: dict[str, str]
    """Where each module's component came from. Only ever shown, never imported."""
    files: dict[str, str]
    """The featurizers' files, with their SHA-256 sums."""
    data: dict[str, DataFacts]
    """By task."""
    tied: dict[str, str] = {}
    """Each weight that a module shares with another, with the name that it is stored by."""
    frozen: bool = False
    """Whether the weights that are not trained stand in a file of their own."""


class ExportManifest(Options):
    format: int = EXPORT_FORMAT
    config: Config
    """With one task, and its modules."""
    precision: Literal["fp32", "int8"]
    featurizers: dict[str, Choice | None]
    """Each module's registered featurizer, with its options; or None if only the module's own plugin can build it."""
    origins: dict[str, str]
    """Where each of those came from. Only ever shown, never imported."""
    files: dict[str, str]
    """The graph and the featurizers' files, with their SHA-256 sums."""
    data: DataFacts
    start: int
    vocabulary_size: int
    copies: bool
    target_positions: tuple[int, int] | None
    """The decoder's positions beside a source of length 1, and how many each further one takes; None for any."""


def is_exported(folder: Path) -> bool:
    return (folder / EXPORT_MANIFEST).is_file() and not (folder / MANIFEST).exists()


def read_export_manifest(folder: Path) -> ExportManifest:
    path = folder / EXPORT_MANIFEST
    raw = _read_versioned(path, EXPORT_FORMAT)
    with at(f"{path} is damaged"):
        manifest = validate(ExportManifest, raw)
        modules = {f"{kind}.{name}" for kind, name, _ in manifest.config.modules()}
        if not modules == manifest.featurizers.keys() == manifest.origins.keys() or len(manifest.config.tasks) > 1:
            raise CondgenError("its parts disagree about the modules or the task.")
        if [name for name in manifest.files if not FILE_NAME.fullmatch(name)] != [GRAPH]:
            raise CondgenError(f"it must list {GRAPH} and the featurizers' files, and no other.")
    return manifest


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if is_exported(folder):
        raise CondgenError(f"{folder} is an exported model, which cannot serve here. Give the one that it came from.")
    if not path.is_file():
        raise CondgenError(
            f"{folder} is not a model: it holds no {MANIFEST}. Give the folder that 'condgen train --out' wrote."
        )
    raw = _read_versioned(path, FORMAT)
    with at(f"{path} is damaged"):
        manifest = validate(Manifest, raw)
        manifest = _migrated(manifest)
        modules = {f"{kind}.{name}" for kind, name, _ in manifest.config.modules()}
        if modules != manifest.origins.keys() or manifest.data.keys() != manifest.config.tasks.keys():
            raise CondgenError("its parts disagree about the modules or the tasks.")
        if not all(map(FILE_NAME.fullmatch, manifest.files)):
            raise CondgenError("it lists a file that is not a featurizer's.")
    return manifest


def _migrated(manifest: Manifest) -> Manifest:
    """States what an older format left to a default that has changed since."""
    tasks = dict(manifest.config.tasks)
    for name, task in tasks.items():
        if "drop_overlap" not in task.data.model_fields_set:
            tasks[name] = task.model_copy(update={"data": task.data.model_copy(update={"drop_overlap": False})})
    return manifest.model_copy(update={"config": manifest.config.model_copy(update={"tasks": tasks})})


def model_files(folder: Path) -> list[Path]:
    """All that condgen writes into a model's folder, with the manifest last."""
    if is_exported(folder):
        return [folder / name for name in (*read_export_manifest(folder).files, EXPORT_MANIFEST)]
    return [folder / name for name in (*FIXED_NAMES, *read_manifest(folder).files, MANIFEST)]


def read_listed(folder: Path, sums: Mapping[str, str], name: str) -> bytes:
    """A file that a manifest lists, checked against its sum."""
    try:
        data = (folder / name).read_bytes()
    except OSError as error:
        raise damaged(folder / name, error.strerror) from None
    if hashlib.sha256(data).hexdigest() != sums[name]:
        raise damaged(folder / name, "it has changed since it was saved")
    return data


def load_featurizer(manifest_path: Path, sums: Mapping[str, str], part: str, featurizer: Featurizer) -> None:
    names = [name for name in sums if name.startswith(f"{part}.")]
    try:
        featurizer.load(
            {name.removeprefix(f"{part}."): read_listed(manifest_path.parent, sums, name) for name in names}
        )
    except KeyError as error:
        raise damaged(manifest_path, f"it does not list the file {error} of {part}") from None


def _read_versioned(path: Path, newest: int) -> Any:
    try:
        raw = json.loads(path.read_bytes())
        version = int(raw["format"])
    except (OSError, ValueError, TypeError, KeyError, RecursionError, OverflowError) as error:
        raise damaged(path, error) from None
    if version > newest:
        raise CondgenError(f"{path.parent} has format {version}, and this condgen reads up to {newest}. Upgrade it.")
    return raw


def damaged(path: Path, cause: object) -> CondgenError:
    return CondgenError(f"{path} is damaged or missing ({cause}). Copy the model again, whole.")
