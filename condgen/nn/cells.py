"""Recurrent cells. Each takes one step, or a whole padded sequence on the fastest kernel that there is."""

from typing import ClassVar, Literal

import torch
from torch import Tensor, nn

from condgen.nn._cpu.peephole import PeepholeSequence
from condgen.nn._cpu.products import Linear, steady_weights

CellName = Literal["simple", "stacked", "lstm", "peephole_lstm", "gru"]
CellState = tuple[Tensor, ...]  # (h,) or (h, c), each [..., H]


class Cell(nn.Module):
    """`input` holds U and `recurrent` holds V, with the gates one above another."""

    gates: ClassVar[int]
    parts: ClassVar[int]  # tensors in the state

    def __init__(self, inputs: int, hidden: int, bias: bool) -> None:
        super().__init__()
        self.hidden = hidden
        self.input = Linear(inputs, self.gates * hidden, bias)
        self.recurrent = Linear(hidden, self.gates * hidden, bias)

    def step(self, projected: Tensor, state: CellState) -> CellState:
        """The state after reading an x whose `input(x)` is given."""
        raise NotImplementedError

    def forward(
        self, x: Tensor, state: CellState | None = None, mask: Tensor | None = None
    ) -> tuple[Tensor, CellState]:
        """Reads `x` [B, T, I]. Returns every h [B, T, H], and the state after each row's last real position."""
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        state = state or (x.new_zeros(len(x), self.hidden),) * self.parts
        return self._run(x, tuple(part.to(x.dtype) for part in state), mask)

    def _run(self, x: Tensor, state: CellState, mask: Tensor | None) -> tuple[Tensor, CellState]:
        history = []
        inputs = nn.functional.linear(x.transpose(0, 1), self.input.weight, self.input.bias)
        with steady_weights():
            for projected in inputs:
                state = self.step(projected, state)
                history.append(state)
        sequences = [torch.stack(part, dim=1) for part in zip(*history, strict=True)]
        return sequences[0], tuple(_last(sequence, mask) for sequence in sequences)


class SimpleCell(Cell):
    """h = tanh(U x + V h₋)"""

    gates, parts = 1, 1

    def step(self, projected: Tensor, state: CellState) -> CellState:
        return (torch.tanh(projected + self.recurrent(state[0])),)


class GruCell(Cell):
    """The standard GRU, with its gates in torch's order: reset, update, candidate."""

    gates, parts = 3, 1

    def step(self, projected: Tensor, state: CellState) -> CellState:
        (h,) = state
        reset_x, update_x, new_x = projected.chunk(3, -1)
        reset_h, update_h, new_h = self.recurrent(h).chunk(3, -1)
        candidate = torch.tanh(new_x + torch.sigmoid(reset_x + reset_h) * new_h)
        return (candidate + torch.sigmoid(update_x + update_h) * (h - candidate),)

    def _run(self, x: Tensor, state: CellState, mask: Tensor | None) -> tuple[Tensor, CellState]:
        outputs, _ = torch.gru(x, state[0][None].contiguous(), *_kernel_arguments(self, self.input.weight))
        return outputs, (_last(outputs, mask),)


class LstmCell(Cell):
    """The standard LSTM, with its gates in torch's order: input, forget, candidate, output."""

    gates, parts = 4, 2
    hold: Tensor

    def __init__(self, inputs: int, hidden: int, bias: bool) -> None:
        super().__init__(inputs, hidden, bias)
        self.register_buffer(
            "hold", torch.tensor([-1e4, 1e4, 0, 0]).repeat_interleave(hidden)[:, None], persistent=False
        )

    def step(self, projected: Tensor, state: CellState) -> CellState:
        h, c = state
        gates = projected + self.recurrent(h)
        write, keep, _, show = gates.sigmoid().chunk(4, -1)
        c = torch.addcmul(keep * c, write, _tanh(gates[..., 2 * self.hidden : 3 * self.hidden]))
        return show * _tanh(c), c

    def _run(self, x: Tensor, state: CellState, mask: Tensor | None) -> tuple[Tensor, CellState]:
        weight = self.input.weight
        if mask is not None:
            # Packed sequences leave the fast kernel, and padded ones yield c only at their very end. So one
            # more input, 1 at padding, shuts the input gate and opens the forget gate: c passes unchanged.
            weight = torch.cat([weight, self.hold], dim=1)
            x = torch.cat([x, (~mask).unsqueeze(-1).to(x.dtype)], dim=-1)
        first = [part[None].contiguous() for part in state]
        outputs, _, c = torch.lstm(x, first, *_kernel_arguments(self, weight))
        return outputs, (_last(outputs, mask), c[0])


class PeepholeCell(Cell):
    """An LSTM with coupled gates that look at the cell through full matrices.

    q = σ(Uq x + Vq h₋ + Wq c₋);  c = (1 − q) ⊙ c₋ + q ⊙ tanh(Uc x + Vc h₋)
    o = σ(Uo x + Vo h₋ + Wo c);   h = o ⊙ tanh(c)
    """

    gates, parts = 3, 2

    def __init__(self, inputs: int, hidden: int, bias: bool) -> None:
        super().__init__(inputs, hidden, bias)
        self.write_peephole = Linear(hidden, hidden, bias=False)
        self.show_peephole = Linear(hidden, hidden, bias=False)

    def step(self, projected: Tensor, state: CellState) -> CellState:
        h, c = state
        write, candidate, show = (projected + self.recurrent(h)).chunk(3, -1)
        c = c.to(write.dtype).lerp(candidate.tanh(), torch.sigmoid(write + self.write_peephole(c)))
        return torch.sigmoid(show + self.show_peephole(c)) * c.tanh(), c

    def _run(self, x: Tensor, state: CellState, mask: Tensor | None) -> tuple[Tensor, CellState]:
        bias = None if self.input.bias is None else self.input.bias + self.recurrent.bias
        inputs = nn.functional.linear(x.transpose(0, 1), self.input.weight, bias)
        peepholes = torch.cat([self.write_peephole.weight, self.show_peephole.weight])
        hs, cs = (
            part.transpose(0, 1) for part in PeepholeSequence.apply(inputs, *state, self.recurrent.weight, peepholes)
        )
        return hs, (_last(hs, mask), _last(cs, mask))


def make_cell(name: CellName, inputs: int, hidden: int, *, bias: bool = True) -> Cell:
    """One layer of the named cell."""
    cells = {
        "simple": SimpleCell,
        "stacked": SimpleCell,
        "gru": GruCell,
        "lstm": LstmCell,
        "peephole_lstm": PeepholeCell,
    }
    return cells[name](inputs, hidden, bias)


def _kernel_arguments(cell: Cell, input_weight: Tensor) -> tuple[list[Tensor], bool, int, float, bool, bool, bool]:
    """Weights, has biases, layers, dropout, keep what backward needs, bidirectional, batch first."""
    biases = [bias for bias in (cell.input.bias, cell.recurrent.bias) if bias is not None]
    return (
        [input_weight, cell.recurrent.weight, *biases],
        bool(biases),
        1,
        0.0,
        torch.is_grad_enabled(),
        False,
        True,
    )


def _tanh(x: Tensor) -> Tensor:
    """In fp32, torch's own is several times slower on AMD processors."""
    return (2 * x).sigmoid_() * 2 - 1 if x.is_cpu and x.dtype == torch.float32 else x.tanh()


def _last(sequence: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return sequence[:, -1]
    return sequence[torch.arange(len(mask), device=mask.device), mask.sum(1) - 1]
