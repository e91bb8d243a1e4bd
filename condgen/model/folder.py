"""The model folder: a JSON manifest, safetensors weights and the featurizers' files. Every write is atomic."""

import hashlib
import os
import shutil
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from condgen.atomic import STAGED, Contents, remove_partial, write_atomically, writing
from condgen.config.manifest import (
    EXPORT_MANIFEST,
    FILE_NAME,
    FIXED_NAMES,
    FORMAT,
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
_CHECKSUM = "crc32"  # a key in a tensor file's metadata
_DISK_BLOCK = 4096  # bytes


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
        self._finish_swap()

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
        manifest = manifest.model_copy(update={"format": FORMAT})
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
        frozen = _map_tensors(self.frozen_path)[0] if self.read_manifest().frozen else {}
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
    def locked(self) -> Iterator[None]:
        """Holds the folder against other writers, and clears away what a killed one left.

        The folder is made if need be, and then removed again if nothing comes to be in it.
        """
        real = Path(os.path.realpath(self.path))  # a link may lead to a folder that is yet to be made
        is_new = not os.path.lexists(real)
        try:
            with ExitStack() as stack:
                with writing(self.path, "Choose another --out."):
                    real.mkdir(parents=True, exist_ok=True)
                    stack.enter_context(_lock(self.path / ".lock", wait=False))
                self._finish_swap()
                self._remove_leftovers()
                yield
        finally:
            if is_new:
                with suppress(OSError):
                    real.rmdir()

    @contextmanager
    def replacing(self, *, overwrite: bool) -> Iterator["ModelFolder"]:
        """Locks the folder, and yields a staged one to write a model to. Only `overwrite` replaces an older model."""
        with self.locked():
            self.check_replaceable()
            if self.holds_model and not overwrite:
                raise CondgenError(f"{self.path} holds a model. Choose a new folder.")
            yield from self._stage()

    @contextmanager
    def filling(self) -> Iterator["ModelFolder"]:
        """As `replacing`, for a folder that must be empty. It may have hidden files, and a disk's `lost+found`."""
        with self.locked():
            if any(not name.startswith(".") and name != "lost+found" for name in os.listdir(self.path)):  # noqa: PTH208
                raise CondgenError(f"{self.path} exists, and is no empty folder. Choose a new one.")
            yield from self._stage()

    def _stage(self) -> Iterator["ModelFolder"]:
        """Yields a staged folder. It is committed at the end, and discarded if anything fails."""
        staged = self.staged()
        try:
            staged.discard()
            yield staged
            staged.commit()
        finally:
            staged.discard()

    def _remove_leftovers(self) -> None:
        staged = self.staged()
        if not staged.checkpoint_path.exists():  # with one, it is a run that can be resumed
            staged.discard()
        for folder in (self, staged):
            for path in (folder.manifest_path, folder.checkpoint_path, folder.weights_path):
                remove_partial(path)

    def _finish_swap(self) -> None:
        """Moves a committed model into place. Each manifest goes last, so this can go on after a kill at any point."""
        new = self.path / _COMMITTED
        if not os.path.lexists(new):
            return
        with writing(self.path), _lock(self.path / ".swap.lock", wait=True):  # a reader may come in the middle
            if not new.exists():
                return
            if (new / MANIFEST).exists() and self.manifest_path.exists():
                for path in model_files(self.path):
                    remove_partial(path)
                    path.unlink(missing_ok=True)
            for path in sorted(new.iterdir(), key=lambda path: path.name in (MANIFEST, EXPORT_MANIFEST)):
                path.replace(self.path / path.name)
            new.rmdir()


@contextmanager
def _lock(path: Path, *, wait: bool) -> Iterator[None]:
    """A lock between processes, which ends when its holder does."""
    try:
        held = filelock.FileLock(path).acquire(blocking=wait)
    except filelock.Timeout:
        raise CondgenError(
            f"Another run is training or saving in {path.parent}. Wait, or choose another --out."
        ) from None
    with held:
        try:
            yield
        finally:
            with suppress(OSError):  # Windows keeps a file that is open
                path.unlink()  # while it is held, or it could be the next holder's


def tensor_file(tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None) -> Contents:
    """The contents of a safetensors file, to be written straight from the tensors' memory.

    The file holds its own checksum, so that one rename replaces both while others read.
    """

    def write(path: Path) -> None:
        path.touch()
        mode, plain, seen = path.stat().st_mode, {}, set()
        for name, tensor in tensors.items():
            tensor = tensor.detach().cpu().contiguous()
            storage = tensor.untyped_storage()  # safetensors refuses views, and tensors that share one
            plain[name] = tensor.clone() if storage.nbytes() != tensor.nbytes or storage.data_ptr() in seen else tensor
            seen.add(storage.data_ptr())
        try:
            safetensors.torch.save_file(plain, path, {**(metadata or {}), _CHECKSUM: _checksum(plain)})
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from None
        path.chmod(mode)  # safetensors makes its files private

    return write


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The checked tensors, mapped from the file and so only to be copied from; and the metadata."""
    tensors, metadata = _map_tensors(path)
    if _CHECKSUM not in metadata:
        if _has_zeroed_end(list(tensors.values())):
            raise damaged(path, "its end has been overwritten with zeros")
    elif metadata[_CHECKSUM] != _checksum(tensors):
        raise damaged(path, "it has changed since it was saved")
    return tensors, metadata


def _map_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A file's tensors, in the order that they stand in, and its metadata."""
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            return {name: file.get_tensor(name) for name in file.offset_keys()}, file.metadata() or {}
    except (OSError, safetensors.SafetensorError) as error:
        raise damaged(path, error) from None


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    """CRC-32, which finds accidents as well as a cryptographic hash does, in a fraction of the time."""
    checksum = 0
    for name in sorted(tensors):
        if tensors[name].numel():
            checksum = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"


def _has_zeroed_end(tensors: list[Tensor]) -> bool:
    """Whether a file without a checksum ends in zeros that no model has, as a download that stopped leaves them.

    A whole tensor or a whole row may rightly be zero. These zeros break into learnt numbers in the middle of a row,
    or break into them anywhere and go on through two more matrices.
    """
    wiped = []
    while tensors and not tensors[-1].count_nonzero():
        wiped.append(tensors.pop())
    if not tensors or not tensors[-1].is_floating_point():
        return False
    last, values = tensors[-1], tensors[-1].reshape(-1)
    zeros = int((values != 0).numpy()[::-1].argmax())  # at its end
    if not zeros or zeros * last.itemsize + sum(tensor.nbytes for tensor in wiped) < _DISK_BLOCK:
        return False
    is_learnt = len(set(values[:-zeros][-16:].tolist())) >= 8  # unlike a mask or a sparse table
    is_mid_row = last.ndim > 1 and zeros % last[0].numel() > 0
    return is_learnt and (is_mid_row or sum(tensor.ndim > 1 for tensor in wiped) >= 2)
