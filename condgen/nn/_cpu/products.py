"""Fast matrix products on a CPU, for a weight that is applied many times, as in a search or an unrolled RNN."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")
ROW_STEP = 32  # oneDNN compiles and caches a kernel for each shape, so rows are padded to a multiple of this


@dataclass
class WeightCache:
    """A cache of what is computed from weights, such as their packed forms. Valid while the weights are unchanged."""

    int8: bool = False
    kept: dict[Any, Any] = field(default_factory=dict)

    @classmethod
    def like_active(cls) -> "WeightCache":
        """An empty cache with the active one's precision, for temporary weights such as a shortlist's."""
        return cls(int8=(_ACTIVE_CACHE.get() or cls()).int8)

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _ACTIVE_CACHE.set(self)
        try:
            yield
        finally:
            _ACTIVE_CACHE.reset(token)


_ACTIVE_CACHE: ContextVar[WeightCache | None] = ContextVar("cache", default=None)


def steady_weights() -> AbstractContextManager[None]:
    """A context for a loop over time, in which each `Linear` packs its weight only once. No weight may change in it."""
    return (_ACTIVE_CACHE.get() or WeightCache()).active()


def cached_in_search(key: object, make: Callable[[], T]) -> T | None:
    """`make()`, cached under `key` within a search or `steady_weights`. None elsewhere, or if gradients are on."""
    if torch.jit.is_tracing():  # ONNX Runtime computes it once, as it loads the graph
        return make()
    cache = _ACTIVE_CACHE.get()
    if cache is None or torch.is_grad_enabled():
        return None
    if key not in cache.kept:
        cache.kept[key] = make()
    return cache.kept[key]


class Linear(nn.Linear):
    """A drop-in `torch.nn.Linear` that is faster on a CPU: in bf16, in a search, and inside `steady_weights`."""

    def forward(self, input: Tensor) -> Tensor:
        """Maps [..., in_features] to [..., out_features]."""
        return linear(input, self.weight, self.bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, on the fastest kernel that the context allows."""
    cache = _ACTIVE_CACHE.get()
    if not x.is_cpu or (cache is None and not torch.is_autocast_enabled("cpu")) or torch.jit.is_tracing():
        return nn.functional.linear(x, weight, bias)
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else weight.dtype
    if cache is None:
        return _PaddedProduct.apply(x, weight, bias, dtype)
    training = torch.is_grad_enabled()
    key = (weight, dtype, bias) if training else (weight, dtype)  # a tensor hashes by its identity
    if key not in cache.kept:
        if training:
            cache.kept[key] = Unrolled(weight, bias, dtype)
        else:
            cache.kept[key] = Quantized(weight) if cache.int8 and has_int8() else Packed(weight, dtype, ROW_STEP)
    return cache.kept[key](x.reshape(-1, x.size(-1)), bias).view(*x.shape[:-1], len(weight))


class _PaddedProduct(torch.autograd.Function):
    """A linear layer in `dtype`, with its rows padded to one of few numbers. Casting and padding are one copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        rows, weight = _cast_and_pad(x, dtype), weight.to(dtype)
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        output = nn.functional.linear(rows, weight, None if bias is None else bias.to(dtype))
        return output.resize_(*x.shape[:-1], len(weight))  # drops the padding, and is no view, so it may be changed

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), needed = ctx.saved_tensors, ctx.needs_input_grad
        padded = _cast_and_pad(gradient, weight.dtype)
        return (
            (padded @ weight).resize_(*gradient.shape[:-1], weight.size(1)) if needed[0] else None,
            padded.T @ rows if needed[1] else None,
            padded.sum(0) if needed[2] else None,
            None,
        )


def _cast_and_pad(x: Tensor, dtype: torch.dtype) -> Tensor:
    """[..., width] to [rows, width], with at most an eighth more rows of zeros."""
    count = x.shape[:-1].numel()
    padding = -count % max(ROW_STEP, 2 ** (count.bit_length() - 4)) if count > 8 else 0
    rows = x.new_empty(count + padding, x.size(-1), dtype=dtype)
    rows[:count].view(x.shape).copy_(x)
    rows[count:] = 0
    return rows


class Packed:
    """A weight prepacked for oneDNN, which even in fp32 is twice as fast as torch's default on some processors."""

    def __init__(self, weight: Tensor, dtype: torch.dtype, row_step: int = 1) -> None:
        self.dtype, self.row_step, self.weight = dtype, row_step, weight.detach().to(dtype).contiguous()
        if weight.is_cpu and _has_onednn(dtype):
            self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight, 64)

    def __call__(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        x, rows, bias = x.to(self.dtype), len(x), None if bias is None else bias.to(self.dtype)
        if not self.weight.is_mkldnn:
            return nn.functional.linear(x, self.weight, bias)
        return torch.ops.mkldnn._linear_pointwise(_pad_rows(x, self.row_step), self.weight, bias, "none", [], "")[:rows]


class Quantized:
    """An int8 weight. Inputs are quantized dynamically, row by row, so that no row's result depends on another."""

    def __init__(self, weight: Tensor) -> None:
        integers, scales = _quantize(weight.detach().float())
        self.weight = torch.ops.onednn.qlinear_prepack(integers.to(torch.int8), None)
        self.scales, self.zero_points = scales.squeeze(1), torch.zeros(len(weight), dtype=torch.long)

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        integers, scales = _quantize(x)
        unsigned = _pad_rows(integers.add_(128).to(torch.uint8), ROW_STEP)
        sums = torch.ops.onednn.qlinear_pointwise(
            unsigned, 1.0, 128, self.weight, self.scales, self.zero_points, None, 1.0, 0, torch.float32, "none", [], ""
        )[: len(x)]
        return sums.mul_(scales) if bias is None else torch.addcmul(bias, sums, scales, out=sums)


class Unrolled:
    """A weight trained in a loop over time. Its gradient is one large product at the end, not a small one each step."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self.kernels = Packed(weight, dtype), Packed(weight.T, dtype)
        self.bias = None if bias is None else bias.detach().to(dtype)
        self.steps: list[tuple[Tensor, Tensor]] = []  # each step's input and its output's gradient
        self.anchor = _WeightGradient.apply(self.steps, weight, bias)

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return _StepProduct.apply(x.to(self.kernels[0].dtype), self.anchor, self)


class _StepProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor, weight: Unrolled) -> Tensor:
        (product, ctx.transposed), ctx.steps = weight.kernels, weight.steps
        ctx.save_for_backward(x)
        return product(x, weight.bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ctx.steps.append((ctx.saved_tensors[0], gradient))
        return ctx.transposed(gradient) if ctx.needs_input_grad[0] else None, None, None


class _WeightGradient(torch.autograd.Function):
    """Every step takes its output, the anchor, as an input. So autograd runs its backward after all of theirs."""

    @staticmethod
    def forward(ctx: Any, steps: list[tuple[Tensor, Tensor]], weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.steps, ctx.dtype = steps, weight.dtype
        return weight.new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        inputs, gradients = map(torch.cat, zip(*ctx.steps, strict=True))
        ctx.steps.clear()
        grad_bias = gradients.sum(0, dtype=ctx.dtype) if ctx.needs_input_grad[2] else None
        return None, (gradients.T @ inputs).to(ctx.dtype), grad_bias


def has_int8() -> bool:
    """Whether oneDNN may use VNNI instructions. Without them, int8 products overflow and are no faster."""
    capped = os.environ.get("ONEDNN_MAX_CPU_ISA", "ALL").upper() in ("AVX2", "AVX512_CORE")
    return torch.backends.mkldnn.is_available() and torch.cpu._is_vnni_supported() and not capped


def _has_onednn(dtype: torch.dtype) -> bool:
    if not (torch.backends.mkldnn.is_available() and torch.cpu._is_avx2_supported()):
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _pad_rows(x: Tensor, multiple: int) -> Tensor:
    padding = -len(x) % multiple if len(x) > 8 else 0
    return nn.functional.pad(x, (0, 0, 0, padding)) if padding else x


def _quantize(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = rows.abs().amax(1, keepdim=True).clamp_(min=1e-30).div_(127)
    return (rows / scales).round_(), scales
