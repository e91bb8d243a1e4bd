"""The hardware: the device, the precision, its random state and its memory."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path, PurePosixPath
from weakref import WeakValueDictionary

import psutil
import torch

from condgen.errors import CondgenError

_OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_MEMORY_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # by controller: cgroups v2 and v1


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        probe = torch.zeros(1, device=name)
        probe.item()
    except (RuntimeError, AssertionError, ImportError):
        raise CondgenError(f"The device '{name}' is not available here. Use auto, cpu, cuda or mps.") from None
    return probe.device


@cache
def has_bf16(device: torch.device) -> bool:
    """Whether the hardware multiplies in bf16. Emulating it is far slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA", "ALL").upper()
    allowed = any(isa in limit for isa in ("ALL", "DEFAULT", "BF16", "FP16", "AMX", "AVX10"))
    native = torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()
    return device.type == "cpu" and allowed and native


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    return torch.bfloat16 if precision == "bf16" or (precision == "auto" and has_bf16(device)) else torch.float32


def autocast(precision: str, device: torch.device) -> AbstractContextManager[object]:
    dtype = compute_dtype(precision, device)
    return nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)


@contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """Inside, gradients are on whatever the caller's mode, and seeding leaves the caller's random state alone."""
    accelerators = [] if device.type == "cpu" else [device]
    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(accelerators, device_type=device.type):
        yield


def seed(device: torch.device, value: int) -> None:
    """Unlike `torch.manual_seed`, this touches no accelerator that the model is not on."""
    (torch.default_generator if device.type == "cpu" else torch).manual_seed(value)


@contextmanager
def out_of_memory(remedy: str) -> Iterator[None]:
    """Turns a failed allocation, on any device, into a message."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        signs = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc", "calculation overflowed")
        if isinstance(error, RuntimeError) and not any(sign in str(error) for sign in signs):
            raise
        raise CondgenError(f"There is not enough memory. {remedy}") from None


def total_memory() -> int:
    """The machine's memory in bytes, or less if a cgroup limits this process, as in a container or a cluster job."""
    limits = [psutil.virtual_memory().total]
    for line in _OWN_CGROUPS.read_text(errors="surrogateescape").splitlines() if _OWN_CGROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        if name := _MEMORY_LIMIT_FILES.get(controller):
            group = PurePosixPath(path.lstrip("/"))
            for folder in (group, *group.parents):
                with suppress(OSError, ValueError):  # a container hides the groups above it, and "max" is no limit
                    limits.append(int((_CGROUP_ROOT / controller / folder / name).read_text()))
    return min(limits)


@contextmanager
def weights_must_fit() -> Iterator[None]:
    """Raises MemoryError once new parameters pass half of the memory, which leaves none for their gradients.

    The system grants such allocations, and then kills the process while they are initialized.
    """
    alive: WeakValueDictionary[int, torch.Tensor] = WeakValueDictionary()

    def count(module: torch.nn.Module, name: str, parameter: torch.Tensor | None) -> None:
        if parameter is not None and not torch.nn.parameter.is_lazy(parameter):
            alive[id(parameter)] = parameter
        if sum(weight.nbytes for weight in alive.values()) > limit:
            raise MemoryError

    limit = total_memory() // 2
    with torch.nn.modules.module.register_module_parameter_registration_hook(count):
        yield
