"""Matrix products on a CPU where one weight meets many small inputs, as in a search or an unrolled cell.

Inside `steady_weights`, each weight is laid out once as the kernel wants it. In training, its gradient is
then one large product at the end, and not a small one at every step.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")
ROW_STEP = 32  # a CPU compiles and keeps a kernel for each shape, so rows come in few numbers


@dataclass
class Prepared:
    """What has been computed from weights that do not change for as long as this is used."""

    int8: bool = False
    kept: dict[Any, Any] = field(default_factory=dict)

    @classmethod
    def like_present(cls) -> "Prepared":
        """An empty one of the precision in force, for weights that live less long than a model's."""
        return cls(int8=(_PREPARED.get() or cls()).int8)


_PREPARED: ContextVar[Prepared | None] = ContextVar("prepared", default=None)


@contextmanager
def steady_weights(prepared: Prepared | None = None) -> Iterator[None]:
    """Wrap a loop over time in this. No weight may change inside it."""
    token = _PREPARED.set(prepared or _PREPARED.get() or Prepared())
    try:
        yield
    finally:
        _PREPARED.reset(token)


def while_searching(key: object, make: Callable[[], T]) -> T | None:
    """`make()`, computed once for all steps under steady weights. None elsewhere, and in training."""
    prepared = _PREPARED.get()
    if prepared is None or torch.is_grad_enabled():
        return None
    if key not in prepared.kept:
        prepared.kept[key] = make()
    return prepared.kept[key]


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    prepared = _PREPARED.get()
    if not x.is_cpu or (prepared is None and not torch.is_autocast_enabled("cpu")):
        return nn.functional.linear(x, weight, bias)
    if prepared is None:
        rows = x.reshape(-1, x.size(-1)).to(torch.get_autocast_dtype("cpu"))
        step = max(ROW_STEP, 2 ** (len(rows).bit_length() - 4))  # at most an eighth more
        return nn.functional.linear(_padded(rows, step), weight, bias)[: len(rows)].view(*x.shape[:-1], len(weight))
    if weight not in prepared.kept:  # a tensor hashes by its identity
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else weight.dtype
        if torch.is_grad_enabled():
            prepared.kept[weight] = _Unrolled(weight, bias, dtype)
        else:
            prepared.kept[weight] = (
                _Quantized(weight) if prepared.int8 and has_int8() else Packed(weight, dtype, ROW_STEP)
            )
    return prepared.kept[weight](x.reshape(-1, x.size(-1)), bias).view(*x.shape[:-1], len(weight))


class Linear(nn.Linear):
    """An nn.Linear that needs few kernels in bf16, and is faster inside `steady_weights`, as in every search."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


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
        return torch.ops.mkldnn._linear_pointwise(_padded(x, self.row_step), self.weight, bias, "none", [], "")[:rows]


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


class _Quantized:
    """Each row of the input has its own scale, so that no row's result depends on another."""

    def __init__(self, weight: Tensor) -> None:
        whole, scales = _to_int8(weight.detach().float())
        self.weight = torch.ops.onednn.qlinear_prepack(whole.to(torch.int8), None)
        self.scales, self.zeros = scales.squeeze(1), torch.zeros(len(weight), dtype=torch.long)

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        whole, scales = _to_int8(x)
        shifted = _padded(whole.add_(128).to(torch.uint8), ROW_STEP)
        sums = torch.ops.onednn.qlinear_pointwise(
            shifted, 1.0, 128, self.weight, self.scales, self.zeros, None, 1.0, 0, torch.float32, "none", [], ""
        )[: len(x)]
        return sums.mul_(scales) if bias is None else torch.addcmul(bias, sums, scales, out=sums)


def _padded(x: Tensor, row_step: int) -> Tensor:
    spare = -len(x) % row_step if len(x) > 8 else 0
    return nn.functional.pad(x, (0, 0, 0, spare)) if spare else x


def _to_int8(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = rows.abs().amax(1, keepdim=True).clamp_(min=1e-30).div_(127)
    return (rows / scales).round_(), scales


class _Unrolled:
    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self.kernels = (
            Packed(weight, dtype),
            Packed(weight.T, dtype),
            None if bias is None else bias.detach().to(dtype),
        )
        self.steps: list[tuple[Tensor, Tensor]] = []  # each step's input and its output's gradient
        self.anchor = _WeightGradient.apply(self.steps, weight, bias)

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return _StepProduct.apply(x.to(self.kernels[0].dtype), self.anchor, self.kernels, self.steps)


class _StepProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor, kernels: Any, steps: list[tuple[Tensor, Tensor]]) -> Tensor:
        forward, ctx.transposed, bias = kernels
        ctx.steps = steps
        ctx.save_for_backward(x)
        return forward(x, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ctx.steps.append((ctx.saved_tensors[0], gradient))
        return ctx.transposed(gradient, None) if ctx.needs_input_grad[0] else None, None, None, None


class _WeightGradient(torch.autograd.Function):
    """Every step depends on its output, so autograd comes to it after all of them."""

    @staticmethod
    def forward(ctx: Any, steps: list[tuple[Tensor, Tensor]], weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.steps, ctx.dtype = steps, weight.dtype
        return weight.new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        inputs, gradients = map(torch.cat, zip(*ctx.steps, strict=True))
        ctx.steps.clear()
        return (
            None,
            (gradients.T @ inputs).to(ctx.dtype),
            gradients.sum(0, dtype=ctx.dtype) if ctx.needs_input_grad[2] else None,
        )
