"""A model's folder, trained or exported: its manifest, its files, and how they are checked, locked and replaced.

It imports neither torch, safetensors nor filelock until it needs them, since an exported model runs without them.
"""

import hashlib
import json
import os
import re
import shutil
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from condgen.atomic import STAGED, Contents, remove_partial, write_all_atomically, write_atomically, writing
from condgen.config.calibration import Calibration
from condgen.config.choice import Choice
from condgen.config.facts import DataFacts
from condgen.config.schema import Config
from condgen.errors import CondgenError, at
from condgen.interfaces.featurizer import Featurizer
from condgen.options import Options, validate
from condgen.registry import registry

if TYPE_CHECKING:
    from torch import Tensor

    from condgen.model.network import Network

FORMAT = 3
EXPORT_FORMAT = 2
GRAPH = "model.onnx"
_MANIFEST = "condgen.json"
_EXPORT_MANIFEST = "exported.json"
_CALIBRATION = "calibration.json"
_FIXED_NAMES = "checkpoint.safetensors", "weights.safetensors", "frozen.safetensors", "log.jsonl", "report.html"
_FEATURIZER_FILE = re.compile(r"(encoder|decoder)\.[\w-]+\.[\w.-]+")
_COMMITTED = ".committed"  # what a staged model is renamed to once it is whole
_CHECKSUM = "crc32"  # a key in a tensor file's metadata
# Up to format 2, every tokenizer had all of these options. With each, the tokenizers that it belongs to.
_TOKENIZER_OPTIONS = {
    "dropout": ["subwords"],
    "min_count": ["words", "chars"],
    "hide_rare": ["words", "chars"],
    "separator": ["words"],
    "split_punctuation": ["words"],
}
_DISK_BLOCK = 4096  # bytes


class Manifest(Options):
    """A trained model's `condgen.json`."""

    format: int = FORMAT
    config: Config
    origins: dict[str, str]
    """Where each module's component came from. It is compared and shown, never imported."""
    files: dict[str, str]
    """The featurizers' files, with their SHA-256 sums."""
    data: dict[str, DataFacts]
    """By task."""
    tied: dict[str, str] = {}
    """Each weight that a module shares with another, with the name that it is stored by."""
    frozen: bool = False
    """Whether the weights that are not trained stand in a file of their own."""


class ExportManifest(Options):
    """An exported model's `exported.json`."""

    format: int = EXPORT_FORMAT
    config: Config
    """With one task, and its modules."""
    precision: Literal["fp32", "int8"]
    featurizers: dict[str, Choice | None]
    """Each module's registered featurizer, with its options; or None if only the module's own plugin can build it."""
    origins: dict[str, str]
    """Where each of those came from. It is compared and shown, never imported."""
    files: dict[str, str]
    """The graph and the featurizers' files, with their SHA-256 sums."""
    data: DataFacts
    start: int
    vocabulary_size: int
    copies: bool
    target_positions: tuple[int, int] | None
    """The decoder's positions beside a source of length 1, and how many each further one takes; None for any."""


class _Calibrations(Options):
    """A `calibration.json`, in a trained or an exported folder."""

    format: Literal[1] = 1
    tasks: dict[str, Calibration]


class ModelFolder:
    """The folder at `path`, which need not exist yet. Opening it finishes any replacement that a kill cut short.

    A new model is written to a staged folder inside it. One rename declares that whole, and its files then move up.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._point_at(Path(path))

    def _point_at(self, path: Path) -> None:
        self.path = path
        self.manifest_path, self.calibration_path = path / _MANIFEST, path / _CALIBRATION
        self.checkpoint_path, self.weights_path, self.frozen_path, self.log_path, self.report_path = (
            path / name for name in _FIXED_NAMES
        )
        for link in (path / name for name in (STAGED, _COMMITTED) if os.path.islink(path / name)):  # noqa: PTH114
            raise CondgenError(f"{link} is a link, which condgen never makes and will not follow. Delete it.")
        self._finish_swap()

    # Reading

    @property
    def is_exported(self) -> bool:
        return (self.path / _EXPORT_MANIFEST).is_file() and not self.manifest_path.exists()

    @property
    def holds_model(self) -> bool:
        """Whether there are weights to lose here."""
        return self.weights_path.exists() or self.checkpoint_path.exists()

    def read_manifest(self) -> Manifest:
        """The manifest of a trained model, migrated from any older format."""
        if self.is_exported:
            raise CondgenError(
                f"{self.path} is an exported model, which cannot serve here. Give the one that it came from."
            )
        if not self.manifest_path.is_file():
            raise CondgenError(
                f"{self.path} is not a model: it holds no {_MANIFEST}. "
                "Give the folder that 'condgen train --out' wrote."
            )
        raw = _read_versioned(self.manifest_path, FORMAT)
        with at(f"{self.manifest_path} is damaged"):
            manifest = validate(Manifest, raw)
            modules = {f"{kind}.{name}" for kind, name, _ in manifest.config.modules()}
            if modules != manifest.origins.keys() or manifest.data.keys() != manifest.config.tasks.keys():
                raise CondgenError("its parts disagree about the modules or the tasks.")
            if not all(map(_FEATURIZER_FILE.fullmatch, manifest.files)):
                raise CondgenError("it lists a file that is not a featurizer's.")
        return manifest

    def read_export_manifest(self) -> ExportManifest:
        raw = _read_versioned(self.path / _EXPORT_MANIFEST, EXPORT_FORMAT)
        with at(f"{self.path / _EXPORT_MANIFEST} is damaged"):
            manifest = validate(ExportManifest, raw)
            modules = {f"{kind}.{name}" for kind, name, _ in manifest.config.modules()}
            if not modules == manifest.featurizers.keys() == manifest.origins.keys() or len(manifest.config.tasks) > 1:
                raise CondgenError("its parts disagree about the modules or the task.")
            if [name for name in manifest.files if not _FEATURIZER_FILE.fullmatch(name)] != [GRAPH]:
                raise CondgenError(f"it must list {GRAPH} and the featurizers' files, and no other.")
        return manifest

    def files(self) -> list[Path]:
        """All that condgen writes into the folder, with the manifest last."""
        if self.is_exported:
            return [self.path / name for name in (*self.read_export_manifest().files, _CALIBRATION, _EXPORT_MANIFEST)]
        return [self.path / name for name in (*_FIXED_NAMES, *self.read_manifest().files, _CALIBRATION, _MANIFEST)]

    def read_file(self, manifest: Manifest | ExportManifest, name: str) -> bytes:
        """A file that the manifest lists, checked against its sum."""
        try:
            data = (self.path / name).read_bytes()
        except OSError as error:
            raise damaged(self.path / name, error.strerror) from None
        if hashlib.sha256(data).hexdigest() != manifest.files[name]:
            raise damaged(self.path / name, "it has changed since it was saved")
        return data

    def read_calibrations(self) -> dict[str, Calibration]:
        """By task. Each names the weights that it holds for, which need not be the folder's any more."""
        try:
            return dict(validate(_Calibrations, json.loads(self.calibration_path.read_bytes())).tasks)
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, RecursionError, CondgenError) as error:
            raise CondgenError(
                f"{self.calibration_path} is damaged ({error!s:.200}). Delete it, and run 'condgen calibrate' again."
            ) from None

    def read_validations(self) -> list[bool]:
        """For each validation in the training log, whether its weights were the best so far."""
        events = []
        with suppress(OSError, ValueError, KeyError, TypeError):  # no log, or a line that a crash cut short
            for event in map(json.loads, self.log_path.read_bytes().splitlines()):
                events += [bool(event["best"])] if event["event"] == "validation" else []
        return events

    def load_featurizer(self, manifest: Manifest | ExportManifest, part: str, featurizer: Featurizer) -> None:
        """Gives `featurizer` the files of the module `part`, as in "encoder.main"."""
        names = [name for name in manifest.files if name.startswith(f"{part}.")]
        try:
            featurizer.load({name.removeprefix(f"{part}."): self.read_file(manifest, name) for name in names})
        except KeyError as error:
            path = self.path / (_MANIFEST if isinstance(manifest, Manifest) else _EXPORT_MANIFEST)
            raise damaged(path, f"it does not list the file {error} of {part}") from None

    def read_weights(self) -> dict[str, "Tensor"]:
        if not self.weights_path.exists():
            raise CondgenError(f"{self.path} has no weights yet. Let training reach a validation, or --resume it.")
        return self.read_frozen() | read_tensors(self.weights_path)[0]

    def weight_files(self) -> list[Path]:
        return [self.weights_path, *([self.frozen_path] if self.frozen_path.exists() else [])]

    def read_frozen(self) -> dict[str, "Tensor"]:
        return read_tensors(self.frozen_path)[0] if self.read_manifest().frozen else {}

    def unsaved(self, weights: Mapping[str, "Tensor"]) -> dict[str, "Tensor"]:
        """`weights` without the frozen ones. They are compared, since a module may update one without a gradient."""
        frozen = _map_tensors(self.frozen_path)[0] if self.read_manifest().frozen else {}
        return {name: w for name, w in weights.items() if name not in frozen or not frozen[name].equal(w.cpu())}

    # Writing

    def create(self, network: "Network", facts: Mapping[str, DataFacts]) -> None:
        """Writes all that training does not change, the frozen weights included."""
        config, frozen = network.config, network.frozen_weights()
        files = featurizer_files(network.featurizers)
        origins = {
            f"{kind}.{name}": Path(registry.find(kind, choice.type).origin).name
            for kind, name, choice in config.modules()
        }
        # A module ties its own weights again when it is built; one that is taken by `from` may come without the other.
        tied = {name: to for name, to in network.tied_weights().items() if name.split("/")[0] != to.split("/")[0]}
        self.write_manifest(
            Manifest(
                config=config, origins=origins, files=sums(files), data=dict(facts), tied=tied, frozen=bool(frozen)
            )
        )
        if frozen:
            write_atomically(self.frozen_path, tensor_file(frozen))
        for name, data in files.items():
            write_atomically(self.path / name, data)

    def create_exported(self, manifest: ExportManifest, files: Mapping[str, bytes]) -> None:
        files = {**files, _EXPORT_MANIFEST: _dump(manifest)}
        write_all_atomically({self.path / name: data for name, data in files.items()})

    def write_manifest(self, manifest: Manifest) -> None:
        write_atomically(self.manifest_path, _dump(manifest.model_copy(update={"format": FORMAT})))

    def write_calibrations(self, calibrations: Mapping[str, Calibration]) -> None:
        """Replaces those of all tasks."""
        if calibrations or self.is_exported:  # JavaScript tells a model without one from a missing file
            write_atomically(self.calibration_path, _Calibrations(tasks=dict(calibrations)).model_dump_json().encode())
        else:
            with writing(self.calibration_path):
                self.calibration_path.unlink(missing_ok=True)

    def copy_to(self, out: "ModelFolder", config: Config) -> None:
        """Copies the model, under another `config`, without its training state and with its weights in one file."""
        manifest, weights = self.read_manifest(), self.read_weights()
        with out.replacing(overwrite=False) as copy:
            copy.write_manifest(manifest.model_copy(update={"config": config, "frozen": False}))
            for name in manifest.files:
                write_atomically(copy.path / name, self.read_file(manifest, name))
            write_atomically(copy.weights_path, tensor_file(weights))
            calibrations = self.read_calibrations().items()
            copy.write_calibrations({task: found.model_copy(update={"path": None}) for task, found in calibrations})

    # Locking and replacing

    def check_replaceable(self) -> None:
        """Refuses a folder whose files have a model's names, but are not known to be condgen's."""
        taken = [path for path in (self.checkpoint_path, self.weights_path, self.log_path) if path.exists()]
        if self.is_exported:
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
            for path in (folder.manifest_path, folder.checkpoint_path, folder.weights_path, folder.calibration_path):
                remove_partial(path)

    def _finish_swap(self) -> None:
        """Moves a committed model into place. Each manifest goes last, so this can go on after a kill at any point."""
        new = self.path / _COMMITTED
        if not os.path.lexists(new):
            return
        with writing(self.path), _lock(self.path / ".swap.lock", wait=True):  # a reader may come in the middle
            if not new.exists():
                return
            if (new / _MANIFEST).exists() and self.manifest_path.exists():
                for path in self.files():
                    remove_partial(path)
                    path.unlink(missing_ok=True)
            for path in sorted(new.iterdir(), key=lambda path: path.name in (_MANIFEST, _EXPORT_MANIFEST)):
                path.replace(self.path / path.name)
            new.rmdir()


def featurizer_files(featurizers: Mapping[str, Featurizer]) -> dict[str, bytes]:
    """What each module's featurizer saves, by the names that a folder holds it under."""
    files = {
        f"{part}.{name}": data for part, featurizer in featurizers.items() for name, data in featurizer.save().items()
    }
    for name in files:
        if not _FEATURIZER_FILE.fullmatch(name):
            raise CondgenError(f"A featurizer saved a file as '{name}'. Use letters, digits, dots and dashes.")
    return files


def sums(files: Mapping[str, bytes]) -> dict[str, str]:
    """A manifest's list of `files`."""
    return {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}


def damaged(path: Path, cause: object) -> CondgenError:
    return CondgenError(f"{path} is damaged or missing ({cause}). Copy the model again, whole.")


def _read_versioned(path: Path, newest: int) -> Any:
    """The JSON of a manifest, in the `newest` format."""
    try:
        raw = json.loads(path.read_bytes())
        if (version := int(raw["format"])) < newest:
            is_export = path.name == _EXPORT_MANIFEST
            _migrate(raw, dict.fromkeys(raw["config"]["tasks"], raw["data"]) if is_export else raw["data"])
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError) as error:
        raise damaged(path, error) from None
    if version > newest:
        raise CondgenError(f"{path.parent} has format {version}, and this condgen reads up to {newest}. Upgrade it.")
    return raw


def _migrate(raw: Any, task_facts: Mapping[str, Any]) -> None:
    """Brings the JSON of a trained folder of format 1 or 2, or of an exported one of format 1, up to date."""
    config, origins = raw["config"], raw["origins"]
    for name, task in config["tasks"].items():
        task["data"].setdefault("drop_overlap", False)
        has_one_source = isinstance(task["encoder"], str) and task["encoder"] != "none"
        metric, is_by_sentence = task["metrics"][0]["type"], task_facts[name].pop("single_sentences", False)
        is_translation = is_by_sentence and metric in ("bleu", "chrf")
        task_facts[name]["piecewise"] = has_one_source and (is_translation or metric in ("wer", "cer"))
    for module in (*config["encoders"].values(), *config["decoders"].values(), *raw.get("featurizers", {}).values()):
        if module and isinstance(tokenizer := module.get("tokenizer"), dict):
            for key, types in _TOKENIZER_OPTIONS.items():
                if tokenizer["type"] not in types:
                    tokenizer.pop(key, None)
    origins |= {part: "condgen_transformer" for part in origins if origins[part] == "condgen_attention"}


def _dump(manifest: Manifest | ExportManifest) -> bytes:
    return manifest.model_dump_json(indent=2).encode() + b"\n"


@contextmanager
def _lock(path: Path, *, wait: bool) -> Iterator[None]:
    """A lock between processes, which ends when its holder does."""
    import filelock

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


def tensor_file(tensors: Mapping[str, "Tensor"], metadata: Mapping[str, str] | None = None) -> Contents:
    """The contents of a safetensors file, to be written straight from the tensors' memory.

    The file holds its own checksum, so that one rename replaces both while others read.
    """
    import safetensors.torch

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


def read_tensors(path: Path) -> tuple[dict[str, "Tensor"], dict[str, str]]:
    """The checked tensors, mapped from the file and so only to be copied from; and the metadata."""
    tensors, metadata = _map_tensors(path)
    if _CHECKSUM not in metadata:
        if _has_zeroed_end(list(tensors.values())):
            raise damaged(path, "its end has been overwritten with zeros")
    elif metadata[_CHECKSUM] != _checksum(tensors):
        raise damaged(path, "it has changed since it was saved")
    return tensors, metadata


def _map_tensors(path: Path) -> tuple[dict[str, "Tensor"], dict[str, str]]:
    """A file's tensors, in the order that they stand in, and its metadata."""
    import safetensors

    try:
        with safetensors.safe_open(path, framework="pt") as file:
            return {name: file.get_tensor(name) for name in file.offset_keys()}, file.metadata() or {}
    except (OSError, safetensors.SafetensorError) as error:
        raise damaged(path, error) from None


def digest(tensors: Iterable["Tensor"]) -> str:
    """Tells one model's weights from another's, whatever their names, their order and their device."""
    checksums = sorted(_checksum({"": tensor.detach().cpu().contiguous()}) for tensor in tensors)
    return hashlib.sha256("".join(checksums).encode()).hexdigest()[:16]


def _checksum(tensors: Mapping[str, "Tensor"]) -> str:
    """CRC-32, which finds accidents as well as a cryptographic hash does, in a fraction of the time."""
    import torch

    checksum = 0
    for name in sorted(tensors):
        if tensors[name].numel():
            checksum = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"


def _has_zeroed_end(tensors: list["Tensor"]) -> bool:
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
