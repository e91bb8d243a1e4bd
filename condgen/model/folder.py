"""The model folder: a JSON manifest, safetensors weights and the featurizers' files. Every write is atomic."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

import safetensors
import safetensors.torch
from torch import Tensor

from condgen.atomic import partial_path, write_atomically
from condgen.config.manifest import FILE_NAME, MANIFEST, DataFacts, Manifest, damaged, read_manifest
from condgen.config.schema import Config
from condgen.errors import CondgenError
from condgen.interfaces.featurizer import Featurizer
from condgen.registry import registry


class ModelFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.manifest_path = self.path / MANIFEST
        self.weights_path = self.path / "weights.safetensors"
        self.checkpoint_path = self.path / "checkpoint.safetensors"
        self.log_path = self.path / "log.jsonl"
        self.report_path = self.path / "report.html"

    def create(self, config: Config, featurizers: Mapping[str, Featurizer], facts: Mapping[str, DataFacts]) -> None:
        """Writes all but the weights. The manifest goes first: it lists what `clear` may remove."""
        files = {f"{part}.{name}": data for part, f in featurizers.items() for name, data in f.save().items()}
        for name in files:
            if not FILE_NAME.fullmatch(name):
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
        return read_manifest(self.path)

    def load_featurizer(self, manifest: Manifest, part: str, featurizer: Featurizer) -> None:
        names = [name for name in manifest.files if name.startswith(f"{part}.")]
        try:
            featurizer.load({name.removeprefix(f"{part}."): self.read_file(manifest, name) for name in names})
        except KeyError as error:
            raise damaged(self.manifest_path, f"it does not list the file {error} of {part}") from None

    def read_file(self, manifest: Manifest, name: str) -> bytes:
        """One of the featurizers' files."""
        try:
            data = (self.path / name).read_bytes()
        except OSError as error:
            raise damaged(self.path / name, error.strerror) from None
        if hashlib.sha256(data).hexdigest() != manifest.files[name]:
            raise damaged(self.path / name, "it has changed since it was saved")
        return data

    def make_new(self) -> None:
        """Makes the folder, unless a model's files would be replaced in it."""
        if occupied := self.occupied():
            raise CondgenError(f"{occupied[0]} exists. Choose a new folder.")
        self.path.mkdir(parents=True, exist_ok=True)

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
        return [*others, self.report_path, *(self.path / name for name in self.read_manifest().files), manifest]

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
        raise damaged(path, error) from None
