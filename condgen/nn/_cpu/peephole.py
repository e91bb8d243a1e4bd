"""The peephole LSTM over a whole sequence, with its backward pass written out. No library has a kernel for it."""

from typing import Any

import torch
from torch import Tensor

from condgen.nn._cpu.products import Packed


class PeepholeSequence(torch.autograd.Function):
    """Maps U x + b [T, B, 3H], the initial h and c, V and [Wi; Wo] to every h and every c, [T, B, H].

    A step takes only two matrix products: Wi c, which the next step needs, is computed together with Wo c.
    """

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, h: Tensor, c: Tensor, recurrent: Tensor, peepholes: Tensor) -> Any:
        with torch.autocast(inputs.device.type, enabled=False):
            from_h, from_c = Packed(recurrent, inputs.dtype), Packed(peepholes, inputs.dtype)
            gates = inputs.unflatten(2, (3, -1)).transpose(1, 2).clone(memory_format=torch.contiguous_format)
            hs, cs = (part.repeat(len(inputs) + 1, 1, 1) for part in (h, c))
            input_peep, output_peep = from_c(c).chunk(2, 1)
            for step, h_next, c_next in zip(gates, hs[1:], cs[1:], strict=True):  # step: [3, B, H]
                input_gate, candidate, output_gate = step.add_(from_h(h).unflatten(1, (3, -1)).transpose(0, 1))
                c = torch.lerp(c, candidate.tanh_(), input_gate.add_(input_peep).sigmoid_(), out=c_next)
                input_peep, output_peep = from_c(c).chunk(2, 1)
                h = torch.mul(output_gate.add_(output_peep).sigmoid_(), c.tanh(), out=h_next)
        ctx.save_for_backward(gates, hs, cs, recurrent, peepholes)
        return hs[1:], cs[1:]

    @staticmethod
    def backward(ctx: Any, d_hs: Tensor, d_cs: Tensor) -> tuple[Tensor, ...]:
        gates, hs, cs, recurrent, peepholes = ctx.saved_tensors
        to_h, to_c = Packed(recurrent.T, gates.dtype), Packed(peepholes.T, gates.dtype)
        (input_gate, candidate, output_gate), tanh_c = gates.unbind(1), cs[1:].tanh()
        forget_gate, dh_dc = 1 - input_gate, output_gate * (1 - tanh_c * tanh_c)
        dc_di, dc_dg = (candidate - cs[:-1]) * input_gate * forget_gate, input_gate * (1 - candidate * candidate)
        # Local derivatives by the pre-activations. The loop multiplies each, in place, by the gradient of c or of h.
        d_gates = torch.cat([dc_di, dc_dg, tanh_c * output_gate * (1 - output_gate)], dim=2)
        d_h, d_c, d_i = (torch.zeros_like(hs[0]) for _ in range(3))
        for t in reversed(range(len(gates))):
            i, g, o = d_gates[t].chunk(3, 1)
            d_h = d_h + d_hs[t]
            d_c = to_c(torch.cat([d_i, o.mul_(d_h)], 1)).add_(d_c).add_(d_cs[t]).addcmul_(d_h, dh_dc[t])
            d_i = i.mul_(d_c)
            g.mul_(d_c)
            d_h, d_c = to_h(d_gates[t]), d_c.mul_(forget_gate[t])
        d_c += to_c(torch.cat([d_i, torch.zeros_like(d_i)], 1))
        flat = d_gates.flatten(0, 1)
        d_is, _, d_os = flat.chunk(3, 1)
        d_peepholes = torch.cat([d_is.T @ cs[:-1].flatten(0, 1), d_os.T @ cs[1:].flatten(0, 1)])
        return d_gates, d_h, d_c, flat.T @ hs[:-1].flatten(0, 1), d_peepholes


def peephole_loop(inputs: Tensor, h: Tensor, c: Tensor, recurrent: Tensor, peepholes: Tensor) -> tuple[Tensor, Tensor]:
    """What `PeepholeSequence` computes, as a loop that TorchScript can compile, and so keep in a trace."""
    hs, cs = [], []
    write, show = peepholes.chunk(2)
    for time in range(inputs.size(0)):
        input_gate, candidate, output_gate = (inputs[time] + h @ recurrent.t()).chunk(3, -1)
        c = c + torch.sigmoid(input_gate + c @ write.t()) * (candidate.tanh() - c)
        h = torch.sigmoid(output_gate + c @ show.t()) * c.tanh()
        hs.append(h)
        cs.append(c)
    return torch.stack(hs), torch.stack(cs)
