"""Chooses the device and the precision."""

import os
from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch

from condgen.errors import CondgenError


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
