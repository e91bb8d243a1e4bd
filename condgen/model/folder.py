"""The model folder: a JSON manifest, safetensors weights and the featurizers' files. Every write is atomic."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

import safetensors
import safetensors.torch
from torch import Tensor

from condgen.atomic import partial_path, write_atomically
from condgen.config.schema import Config
from condgen.errors import CondgenError, at
from condgen.interfaces.featurizer import Featurizer
from condgen.options import Options, validate
from condgen.registry import registry

FORMAT = 1
_FILE_NAME = re.compile(r"(encoder|decoder)\.[\w-]+\.[\w.-]+")


class DataFacts(Options):
    """What a model remembers of one task's training data."""

    longest_target: int
    """In tokens."""
    cut: str
    """A digest of the splits that were cut from it, to tell if they are still the same."""


class Manifest(Options):
    format: int = FORMAT
    config: Config
    origins: dict[str, str]
    """Where each module's component came from. Only ever shown, never imported."""
    files: dict[str, str]
    """The featurizers' files, with their SHA-256 sums."""
    data: dict[str, DataFacts]
    """By task."""


class ModelFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.manifest_path = self.path / "condgen.json"
        self.weights_path = self.path / "weights.safetensors"
        self.checkpoint_path = self.path / "checkpoint.safetensors"
        self.log_path = self.path / "log.jsonl"

    def create(self, config: Config, featurizers: Mapping[str, Featurizer], facts: Mapping[str, DataFacts]) -> None:
        """Writes all but the weights. The manifest goes first: it lists what `clear` may remove."""
        files = {f"{part}.{name}": data for part, f in featurizers.items() for name, data in f.save().items()}
        for name in files:
            if not _FILE_NAME.fullmatch(name):
                raise CondgenError(f"A featurizer saved a file as '{name}'. Use letters, digits, dots and dashes.")
        origins = {
            f"{kind}.{name}": Path(registry.find(kind, choice.type).origin).name
            for kind, name, choice in config.modules()
        }
        sums = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
        self.write_manifest(Manifest(config=config, origins=origins, files=sums, data=dict(facts)))
        for name, data in files.items():
            write_atomically(self.path / name, data)

    def write_manifest(self, manifest: Manifest) -> None:
        write_atomically(self.manifest_path, manifest.model_dump_json(indent=2).encode() + b"\n")

    def read_manifest(self) -> Manifest:
        if not self.manifest_path.is_file():
            raise CondgenError(
                f"{self.path} is not a model: it holds no {self.manifest_path.name}. "
                "Give the folder that 'condgen train --out' wrote."
            )
        try:
            raw = json.loads(self.manifest_path.read_bytes())
            version = int(raw["format"])
        except (OSError, ValueError, TypeError, KeyError, RecursionError) as error:
            raise _damaged(self.manifest_path, error) from None
        if version > FORMAT:
            raise CondgenError(f"{self.path} has format {version}, and this condgen reads up to {FORMAT}. Upgrade it.")
        with at(f"{self.manifest_path} is damaged"):
            manifest = validate(Manifest, raw)
            modules = {f"{kind}.{name}" for kind, name, _ in manifest.config.modules()}
            if modules != manifest.origins.keys() or manifest.data.keys() != manifest.config.tasks.keys():
                raise CondgenError("its parts disagree about the modules or the tasks.")
            if not all(map(_FILE_NAME.fullmatch, manifest.files)):
                raise CondgenError("it lists a file that is not a featurizer's.")
        return manifest

    def load_featurizer(self, manifest: Manifest, part: str, featurizer: Featurizer) -> None:
        files = {}
        for name, digest in manifest.files.items():
            if name.startswith(f"{part}."):
                try:
                    data = files[name.removeprefix(f"{part}.")] = (self.path / name).read_bytes()
                except OSError as error:
                    raise _damaged(self.path / name, error.strerror) from None
                if hashlib.sha256(data).hexdigest() != digest:
                    raise _damaged(self.path / name, "it has changed since it was saved")
        featurizer.load(files)

    def read_weights(self) -> dict[str, Tensor]:
        if not self.weights_path.exists():
            raise CondgenError(f"{self.path} has no weights yet. Let training reach a validation, or --resume it.")
        return read_tensors(self.weights_path)[0]

    def occupied(self) -> list[Path]:
        """The files here that a run would replace."""
        return [path for path in self._fixed_files() if path.exists()]

    def files(self) -> list[Path]:
        """All that condgen writes here, with the manifest last."""
        *others, manifest = self._fixed_files()
        return [*others, *(self.path / name for name in self.read_manifest().files), manifest]

    def clear(self) -> None:
        """Removes what condgen wrote, and nothing else."""
        for path in self.files():
            path.unlink(missing_ok=True)
            partial_path(path).unlink(missing_ok=True)

    def _fixed_files(self) -> list[Path]:
        return [self.checkpoint_path, self.weights_path, self.log_path, self.manifest_path]


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    # Clones, because safetensors refuses views of one buffer, which is how cuDNN keeps an RNN's weights.
    copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    write_atomically(path, safetensors.torch.save(copies, metadata))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            names = file.keys()
            return {name: file.get_tensor(name).clone() for name in names}, file.metadata() or {}
    except (OSError, safetensors.SafetensorError) as error:
        raise _damaged(path, error) from None


def _damaged(path: Path, cause: object) -> CondgenError:
    return CondgenError(f"{path} is damaged or missing ({cause}). Copy the model again, whole.")
