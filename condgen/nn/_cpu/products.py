"""Matrix products on a CPU where one weight meets many small inputs, as in a search or an unrolled cell."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from condgen.nn._cpu.kernels import ROW_STEP, Packed, Quantized, has_int8, padded
from condgen.nn._cpu.unrolled import Unrolled

T = TypeVar("T")


@dataclass
class Prepared:
    """What has been computed from weights that do not change for as long as this is used."""

    int8: bool = False
    kept: dict[Any, Any] = field(default_factory=dict)

    @classmethod
    def like_present(cls) -> "Prepared":
        """An empty one of the precision in force, for weights that live less long than a model's."""
        return cls(int8=(_PREPARED.get() or cls()).int8)

    @contextmanager
    def in_force(self) -> Iterator[None]:
        token = _PREPARED.set(self)
        try:
            yield
        finally:
            _PREPARED.reset(token)


_PREPARED: ContextVar[Prepared | None] = ContextVar("prepared", default=None)


def steady_weights() -> AbstractContextManager[None]:
    """Wrap a loop over time in this, and each `Linear` prepares its weight once. No weight may change inside it."""
    return (_PREPARED.get() or Prepared()).in_force()


def cached_in_search(key: object, make: Callable[[], T]) -> T | None:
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
        return nn.functional.linear(padded(rows, step), weight, bias)[: len(rows)].view(*x.shape[:-1], len(weight))
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else weight.dtype
    learns = torch.is_grad_enabled()
    key = (weight, dtype, bias) if learns else (weight, dtype)  # a tensor hashes by its identity
    if key not in prepared.kept:
        if learns:
            prepared.kept[key] = Unrolled(weight, bias, dtype)
        else:
            prepared.kept[key] = Quantized(weight) if prepared.int8 and has_int8() else Packed(weight, dtype, ROW_STEP)
    return prepared.kept[key](x.reshape(-1, x.size(-1)), bias).view(*x.shape[:-1], len(weight))


class Linear(nn.Linear):
    """An nn.Linear that needs few kernels in bf16, and is faster inside `steady_weights`, as in every search."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)
