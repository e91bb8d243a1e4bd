"""A weight, laid out once as a CPU's kernel wants it."""

import os

import torch
from torch import Tensor, nn

ROW_STEP = 32  # a CPU compiles and keeps a kernel for each shape, so rows come in few numbers


class Packed:
    """By oneDNN, which in fp32 is also twice as fast as torch's default on some processors."""

    def __init__(self, weight: Tensor, dtype: torch.dtype, row_step: int = 1) -> None:
        self.dtype, self.row_step, self.weight = dtype, row_step, weight.detach().to(dtype).contiguous()
        if weight.is_cpu and _has_kernel(dtype):
            self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight, 64)

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        x, rows, bias = x.to(self.dtype), len(x), None if bias is None else bias.to(self.dtype)
        if not self.weight.is_mkldnn:
            return nn.functional.linear(x, self.weight, bias)
        return torch.ops.mkldnn._linear_pointwise(padded(x, self.row_step), self.weight, bias, "none", [], "")[:rows]


def has_int8() -> bool:
    """Without VNNI, products of bytes overflow and are no faster."""
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA", "ALL").upper()
    return (
        torch.backends.mkldnn.is_available() and torch.cpu._is_vnni_supported() and limit not in ("AVX2", "AVX512_CORE")
    )


def _has_kernel(dtype: torch.dtype) -> bool:
    if not (torch.backends.mkldnn.is_available() and torch.cpu._is_avx2_supported()):
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


class Quantized:
    """Each row of the input has its own scale, so that no row's result depends on another."""

    def __init__(self, weight: Tensor) -> None:
        whole, scales = _to_int8(weight.detach().float())
        self.weight = torch.ops.onednn.qlinear_prepack(whole.to(torch.int8), None)
        self.scales, self.zeros = scales.squeeze(1), torch.zeros(len(weight), dtype=torch.long)

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        whole, scales = _to_int8(x)
        shifted = padded(whole.add_(128).to(torch.uint8), ROW_STEP)
        sums = torch.ops.onednn.qlinear_pointwise(
            shifted, 1.0, 128, self.weight, self.scales, self.zeros, None, 1.0, 0, torch.float32, "none", [], ""
        )[: len(x)]
        return sums.mul_(scales) if bias is None else torch.addcmul(bias, sums, scales, out=sums)


def padded(x: Tensor, row_step: int) -> Tensor:
    spare = -len(x) % row_step if len(x) > 8 else 0
    return nn.functional.pad(x, (0, 0, 0, spare)) if spare else x


def _to_int8(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = rows.abs().amax(1, keepdim=True).clamp_(min=1e-30).div_(127)
    return (rows / scales).round_(), scales
