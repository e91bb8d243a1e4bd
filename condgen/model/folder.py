"""The model folder: a JSON manifest, safetensors weights and the featurizers' files. Every write is atomic."""

import hashlib
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock
import safetensors
import safetensors.torch
from torch import Tensor

from condgen.atomic import STAGED, Contents, partial_path, write_atomically, writing
from condgen.config.manifest import (
    FILE_NAME,
    FIXED_NAMES,
    MANIFEST,
    DataFacts,
    Manifest,
    damaged,
    is_exported,
    load_featurizer,
    model_files,
    read_listed,
    read_manifest,
)
from condgen.errors import CondgenError
from condgen.interfaces.featurizer import Featurizer
from condgen.model.network import Network
from condgen.registry import registry

_COMMITTED = ".committed"  # what a staged model is renamed to once it is whole


class ModelFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._point_at(Path(path))

    def _point_at(self, path: Path) -> None:
        self.path = path
        self.manifest_path = path / MANIFEST
        self.checkpoint_path, self.weights_path, self.frozen_path, self.log_path, self.report_path = (
            path / name for name in FIXED_NAMES
        )
        for link in (path / name for name in (STAGED, _COMMITTED) if os.path.islink(path / name)):  # noqa: PTH114
            raise CondgenError(f"{link} is a link, which condgen never makes and will not follow. Delete it.")
        if os.access(path / _COMMITTED, os.F_OK):
            with writing(path), filelock.FileLock(path / ".swap.lock"):  # a reader may come in the middle of a swap
                self._swap_in(path / _COMMITTED)
            (path / ".swap.lock").unlink(missing_ok=True)

    def create(self, network: Network, facts: Mapping[str, DataFacts]) -> None:
        """Writes all that training does not change, the frozen weights included."""
        config, featurizers, frozen = network.config, network.featurizers, network.frozen_weights()
        files = {f"{part}.{name}": data for part, f in featurizers.items() for name, data in f.save().items()}
        for name in files:
            if not FILE_NAME.fullmatch(name):
                raise CondgenError(f"A featurizer saved a file as '{name}'. Use letters, digits, dots and dashes.")
        origins = {
            f"{kind}.{name}": Path(registry.find(kind, choice.type).origin).name
            for kind, name, choice in config.modules()
        }
        sums = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
        # A module ties its own weights again when it is built; one that starts `from` here may lack its partner.
        tied = {name: to for name, to in network.tied_weights().items() if name.split("/")[0] != to.split("/")[0]}
        self.write_manifest(
            Manifest(config=config, origins=origins, files=sums, data=dict(facts), tied=tied, frozen=bool(frozen))
        )
        if frozen:
            write_atomically(self.frozen_path, tensor_file(frozen))
        for name, data in files.items():
            write_atomically(self.path / name, data)

    def write_manifest(self, manifest: Manifest) -> None:
        write_atomically(self.manifest_path, manifest.model_dump_json(indent=2).encode() + b"\n")

    def read_manifest(self) -> Manifest:
        return read_manifest(self.path)

    def load_featurizer(self, manifest: Manifest, part: str, featurizer: Featurizer) -> None:
        load_featurizer(self.manifest_path, manifest.files, part, featurizer)

    def read_file(self, manifest: Manifest, name: str) -> bytes:
        """One of the featurizers' files."""
        return read_listed(self.path, manifest.files, name)

    def read_weights(self) -> dict[str, Tensor]:
        if not self.weights_path.exists():
            raise CondgenError(f"{self.path} has no weights yet. Let training reach a validation, or --resume it.")
        return self.read_frozen() | read_tensors(self.weights_path)[0]

    def weight_files(self) -> list[Path]:
        return [self.weights_path, *([self.frozen_path] if self.frozen_path.exists() else [])]

    def read_frozen(self) -> dict[str, Tensor]:
        return read_tensors(self.frozen_path)[0] if self.read_manifest().frozen else {}

    def unsaved(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """`weights` without the frozen ones. They are compared, since a module may update one without a gradient."""
        frozen = self.read_frozen()
        return {name: w for name, w in weights.items() if name not in frozen or not frozen[name].equal(w.cpu())}

    @property
    def holds_model(self) -> bool:
        """Whether there are weights to lose here."""
        return self.weights_path.exists() or self.checkpoint_path.exists()

    def check_replaceable(self) -> None:
        """Refuses a folder whose files have a model's names, but are not known to be condgen's."""
        taken = [path for path in (self.checkpoint_path, self.weights_path, self.log_path) if path.exists()]
        if is_exported(self.path):
            raise CondgenError(f"{self.path} holds an exported model. Choose another folder.")
        if taken and not self.manifest_path.exists():
            raise CondgenError(f"{taken[0]} exists, and condgen did not write it. Move it, or choose another folder.")
        try:
            if self.manifest_path.exists():
                self.read_manifest()
        except CondgenError as error:
            raise CondgenError(f"{error} To write here, delete the folder's files yourself first.") from None

    def staged(self) -> "ModelFolder":
        """A hidden folder inside this one, to write a new model to while the old one stays whole."""
        return ModelFolder(self.path / STAGED)

    def commit(self) -> None:
        """Makes a staged model replace the one around it, whose folder this then is. Others are left as they are."""
        if self.path.name == STAGED:
            with writing(self.path.parent):
                self.path.replace(self.path.with_name(_COMMITTED))
            self._point_at(self.path.parent)

    def discard(self) -> None:
        """Removes a staged model."""
        if self.path.name == STAGED:
            shutil.rmtree(self.path, ignore_errors=True)

    @contextmanager
    def replacing(self, *, overwrite: bool) -> Iterator["ModelFolder"]:
        """Yields a staged folder to write to. It is committed at the end, and discarded if anything fails."""
        self.check_replaceable()
        if self.holds_model and not overwrite:
            raise CondgenError(f"{self.path} holds a model. Choose a new folder.")
        staged, is_new = self.staged(), not self.path.exists()
        try:
            staged.discard()
            yield staged
            staged.commit()
        finally:
            staged.discard()
            with suppress(OSError):
                if is_new:
                    self.path.rmdir()  # only if it is empty

    def _swap_in(self, new: Path) -> None:
        """Each manifest goes last, so whoever next opens the folder can finish a swap that a kill cut short."""
        if not new.exists():
            return
        if (new / MANIFEST).exists() and self.manifest_path.exists():
            for path in model_files(self.path):
                partial_path(path).unlink(missing_ok=True)
                path.unlink(missing_ok=True)
        for path in sorted(new.iterdir(), key=lambda path: path.name == MANIFEST):
            path.replace(self.path / path.name)
        new.rmdir()


def tensor_file(tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> Contents:
    """The contents of a safetensors file, to be written straight from the tensors' memory."""

    def write(path: Path) -> None:
        path.touch()
        mode, own, seen = path.stat().st_mode, {}, set()
        for name, tensor in tensors.items():
            tensor = tensor.detach().cpu().contiguous()
            storage = tensor.untyped_storage()  # safetensors refuses views, and tensors that share one
            own[name] = tensor.clone() if storage.nbytes() != tensor.nbytes or storage.data_ptr() in seen else tensor
            seen.add(storage.data_ptr())
        try:
            safetensors.torch.save_file(own, path, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from None
        path.chmod(mode)  # safetensors makes its files private

    return write


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors, mapped from the file and so only to be copied from; and the metadata."""
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}, file.metadata() or {}
    except (OSError, safetensors.SafetensorError) as error:
        raise damaged(path, error) from None
