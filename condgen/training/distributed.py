"""The processes that torchrun starts. A lone process is a group of one, for which all of this does nothing."""

import atexit
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from condgen.errors import CondgenError
from condgen.folder import ModelFolder
from condgen.model.device import choose_device

T = TypeVar("T")


class Distributed:
    """The group of processes. The main one, of rank 0, alone validates, writes the folder and reads the clock."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.rank, self.world_size = (dist.get_rank(), dist.get_world_size()) if _is_initialized() else (0, 1)
        self.is_main = self.rank == 0

    def all_reduce(self, values: Tensor) -> Tensor:
        """The sum over all processes."""
        if self.world_size > 1:
            dist.all_reduce(values := values.to(self.device))
        return values

    def broadcast(self, value: T) -> T:
        box = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(box)
        return box[0]

    def require_same(self, value: object, what: str) -> None:
        if self.all_reduce(torch.tensor(float(self.broadcast(value) != value))):
            raise CondgenError(f"The processes differ in {what}. Make them the same on every host.")

    @contextmanager
    def folder(self, path: str | os.PathLike[str]) -> Iterator[ModelFolder]:
        """The real folder for the main process, and a scratch one for each other: hosts need share no disk."""
        if self.is_main:
            yield ModelFolder(path)
        else:
            with tempfile.TemporaryDirectory() as scratch:
                yield ModelFolder(scratch)

    def broadcast_folder(self, folder: ModelFolder) -> None:
        """Copies the main process's folder into the others'."""
        paths = [path for path in folder.files() if path.exists()] if self.is_main and self.world_size > 1 else []
        for name, data in self.broadcast({path.name: path.read_bytes() for path in paths}).items():
            if not self.is_main:
                (folder.path / name).write_bytes(data)


@contextmanager
def init_distributed(device_name: str) -> Iterator[Distributed]:
    """Joins the processes that torchrun started, if it did, and chooses this one's device."""
    launched = int(os.environ.get("WORLD_SIZE", 1)) > 1 and "MASTER_ADDR" in os.environ
    device_name, backend = _placement(device_name) if launched else (device_name, "")
    device = choose_device(device_name)
    try:
        if launched and device.type == "cuda":
            torch.cuda.set_device(device)
        if launched and not _is_initialized():
            dist.init_process_group(backend)
            atexit.register(dist.destroy_process_group)
        yield Distributed(device)
    except RuntimeError as error:
        if not (isinstance(error, dist.DistError) or "gloo" in str(error)):
            raise
        raise CondgenError(
            f"Another process has stopped or cannot be reached ({str(error).splitlines()[0]:.200}). "
            "Start all of them again with --resume."
        ) from None


def _placement(device_name: str) -> tuple[str, str]:
    """The device and the backend of one of several processes. NCCL needs a GPU for each, and gloo knows no MPS."""
    if device_name.startswith("mps"):
        raise CondgenError("Several processes cannot train on MPS. Set train.device to cpu, or run one process.")
    gpus = 0 if device_name == "cpu" else torch.cuda.device_count()
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if not gpus:
        return device_name.replace("auto", "cpu"), "gloo"
    if device_name in ("auto", "cuda"):
        device_name, has_gpu_to_itself = f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % gpus}", processes <= gpus
    else:
        has_gpu_to_itself = processes == 1
    return device_name, "nccl" if has_gpu_to_itself and dist.is_nccl_available() else "gloo"


def _is_initialized() -> bool:
    return dist.is_available() and dist.is_initialized()
