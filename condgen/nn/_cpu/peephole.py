"""The peephole LSTM over a whole sequence, with its backward pass written out. No library has a kernel for it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from condgen.nn._cpu.kernels import Packed


class PeepholeSequence(torch.autograd.Function):
    """From U x + b [T, B, 3H], the first h and c, V and [Wq; Wo], to every h and every c, [T, B, H].

    Each step has two products: Wq c, which the next step needs, is taken together with Wo c.
    """

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, h: Tensor, c: Tensor, recurrent: Tensor, peepholes: Tensor
    ) -> tuple[Tensor, Tensor]:
        with torch.autocast(inputs.device.type, enabled=False):
            from_h, from_c = _product(recurrent, inputs), _product(peepholes, inputs)
            gates = (
                inputs.unflatten(2, (3, -1)).transpose(1, 2).clone(memory_format=torch.contiguous_format)
            )  # [T, 3, B, H]
            hs, cs = (part.repeat(len(inputs) + 1, 1, 1) for part in (h, c))
            seen = from_c(c).chunk(2, 1)
            for own, h_next, c_next in zip(gates, hs[1:], cs[1:], strict=True):
                write, candidate, show = own.add_(from_h(h).unflatten(1, (3, -1)).transpose(0, 1))
                c = torch.lerp(c, candidate.tanh_(), write.add_(seen[0]).sigmoid_(), out=c_next)
                seen = from_c(c).chunk(2, 1)
                h = torch.mul(show.add_(seen[1]).sigmoid_(), c.tanh(), out=h_next)
        ctx.save_for_backward(gates, hs, cs, recurrent, peepholes)
        return hs[1:], cs[1:]

    @staticmethod
    def backward(ctx: Any, d_hs: Tensor, d_cs: Tensor) -> tuple[Tensor, ...]:
        gates, hs, cs, recurrent, peepholes = ctx.saved_tensors
        to_h, to_c = _product(recurrent.T, gates), _product(peepholes.T, gates)
        (write, candidate, show), squashed = gates.unbind(1), cs[1:].tanh()
        keep, c_by_h = 1 - write, show * (1 - squashed * squashed)
        slopes = [
            (candidate - cs[:-1]) * write * keep,
            write * (1 - candidate * candidate),
            squashed * show * (1 - show),
        ]
        d_inputs = torch.cat(slopes, dim=2)  # each step multiplies its rows by the gradient of c or of h
        d_h, d_c, d_write = (torch.zeros_like(hs[0]) for _ in range(3))
        for t in reversed(range(len(gates))):
            own = d_inputs[t].chunk(3, 1)
            d_h = d_h + d_hs[t]
            d_c = to_c(torch.cat([d_write, own[2].mul_(d_h)], 1)).add_(d_c).add_(d_cs[t]).addcmul_(d_h, c_by_h[t])
            d_write = own[0].mul_(d_c)
            own[1].mul_(d_c)
            d_h, d_c = to_h(d_inputs[t]), d_c.mul_(keep[t])
        d_c += to_c(torch.cat([d_write, torch.zeros_like(d_write)], 1))
        flat = d_inputs.flatten(0, 1)
        d_writes, _, d_shows = flat.chunk(3, 1)
        d_peepholes = torch.cat([d_writes.T @ cs[:-1].flatten(0, 1), d_shows.T @ cs[1:].flatten(0, 1)])
        return d_inputs, d_h, d_c, flat.T @ hs[:-1].flatten(0, 1), d_peepholes


def _product(weight: Tensor, like: Tensor) -> Callable[[Tensor], Tensor]:
    packed = Packed(weight, like.dtype)
    return lambda x: packed(x, None)
