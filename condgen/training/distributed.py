"""The processes that train one model together under torchrun. A lone process is a team of one."""

import atexit
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from condgen.errors import CondgenError
from condgen.model.device import choose_device
from condgen.model.folder import ModelFolder

T = TypeVar("T")


class Team:
    """The first process leads: it alone validates, writes the folder, and reads the clock."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if _is_joined() else (0, 1)
        self.leads = self.rank == 0

    def total(self, values: Tensor) -> Tensor:
        """The sum over all processes."""
        if self.size > 1:
            dist.all_reduce(values := values.to(self.device))
        return values

    def from_leader(self, value: T) -> T:
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box)
        return box[0]

    def require_same(self, value: object, what: str) -> None:
        if self.total(torch.tensor(float(self.from_leader(value) != value))):
            raise CondgenError(f"The processes differ in {what}. Make them the same on every host.")

    def wrap(self, module: nn.Module) -> nn.Module:
        """`module` with its gradients averaged over the team. A task may leave other tasks' weights unused."""
        if self.size == 1:
            return module
        return nn.parallel.DistributedDataParallel(module, broadcast_buffers=False, find_unused_parameters=True)

    @contextmanager
    def folder(self, path: str | os.PathLike[str]) -> Iterator[ModelFolder]:
        """The real folder for the leader, and a scratch one for each other process: hosts need share no disk."""
        if self.leads:
            yield ModelFolder(path)
        else:
            with tempfile.TemporaryDirectory() as scratch:
                yield ModelFolder(scratch)

    def share(self, folder: ModelFolder) -> None:
        """Copies the leader's folder into the others'."""
        paths = [path for path in folder.files() if path.exists()] if self.leads and self.size > 1 else []
        for name, data in self.from_leader({path.name: path.read_bytes() for path in paths}).items():
            if not self.leads:
                (folder.path / name).write_bytes(data)


@contextmanager
def join_team(device_name: str) -> Iterator[Team]:
    if "LOCAL_RANK" in os.environ and device_name in ("auto", "cuda") and torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    device = choose_device(device_name)
    try:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and "MASTER_ADDR" in os.environ and not _is_joined():
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
            atexit.register(dist.destroy_process_group)
        yield Team(device)
    except RuntimeError as error:
        if not (isinstance(error, dist.DistError) or "gloo" in str(error)):
            raise
        raise CondgenError(
            f"Another process has stopped or cannot be reached ({str(error).splitlines()[0]:.200}). "
            "Start all of them again with --resume."
        ) from None


def _is_joined() -> bool:
    return dist.is_available() and dist.is_initialized()
