"""Recurrent cells. Each runs one step at a time, or a whole padded sequence on the fastest kernel available."""

from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from condgen.nn._cpu.peephole import PeepholeSequence, peephole_loop
from condgen.nn._cpu.products import Linear, steady_weights

CellName = Literal["simple", "stacked", "lstm", "peephole_lstm", "gru"]
CellState = tuple[Tensor, ...]  # (h,) or (h, c), each [..., H]
PADDING_WEIGHT = 1e4  # of the input that holds an LSTM's state over padding


class Cell(nn.Module):
    """One recurrent layer. `input` holds U [gates · H, I] and `recurrent` V [gates · H, H], stacked by gate."""

    gates: ClassVar[int]
    parts: ClassVar[int]  # tensors in the state

    def __init__(self, inputs: int, hidden: int, bias: bool) -> None:
        super().__init__()
        self.hidden = hidden
        self.input = Linear(inputs, self.gates * hidden, bias)
        self.recurrent = Linear(hidden, self.gates * hidden, bias)

    def step(self, projected: Tensor, state: CellState) -> CellState:
        """The next state, given `projected` = `input(x)` [..., gates · H]."""
        raise NotImplementedError

    def forward(
        self, x: Tensor, state: CellState | None = None, mask: Tensor | None = None
    ) -> tuple[Tensor, CellState]:
        """Maps `x` [B, T, I] to every h [B, T, H], and the state at each row's last position in `mask` [B, T]."""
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

    def _run_fused(self, kernel: Any, x: Tensor, state: Tensor | list[Tensor], input_weight: Tensor) -> Any:
        """Calls a kernel such as `torch.lstm` for one layer and one direction, without dropout, batch first."""
        biases = [bias for bias in (self.input.bias, self.recurrent.bias) if bias is not None]
        weights = [input_weight, self.recurrent.weight, *biases]
        settings = bool(biases), 1, 0.0, torch.is_grad_enabled(), False, True
        if not x.is_cuda:
            return kernel(x, state, weights, *settings)
        # Autocast casts cuDNN's RNNs to fp16 even when asked for bf16, and fp16 gradients underflow without scaling.
        with torch.autocast(x.device.type, enabled=False):
            return kernel(x, state, _flatten_for_cudnn(weights, x.dtype), *settings)


class SimpleCell(Cell):
    """The Elman cell: h = tanh(U x + V h₋)."""

    gates, parts = 1, 1

    def step(self, projected: Tensor, state: CellState) -> CellState:
        return (torch.tanh(projected + self.recurrent(state[0])),)

    def _run(self, x: Tensor, state: CellState, mask: Tensor | None) -> tuple[Tensor, CellState]:
        if not torch.jit.is_tracing():  # the loop trains faster, but a trace would fix its length
            return super()._run(x, state, mask)
        outputs, _ = self._run_fused(torch.rnn_tanh, x, state[0][None], self.input.weight)
        return outputs, (_last(outputs, mask),)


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
        outputs, _ = self._run_fused(torch.gru, x, state[0][None].contiguous(), self.input.weight)
        return outputs, (_last(outputs, mask),)


class LstmCell(Cell):
    """The standard LSTM, with its gates in torch's order: input, forget, candidate, output."""

    gates, parts = 4, 2
    padding_weight: Tensor

    def __init__(self, inputs: int, hidden: int, bias: bool) -> None:
        super().__init__(inputs, hidden, bias)
        column = torch.tensor([-PADDING_WEIGHT, PADDING_WEIGHT, 0, 0]).repeat_interleave(hidden)[:, None]  # see _run
        self.register_buffer("padding_weight", column, persistent=False)

    def step(self, projected: Tensor, state: CellState) -> CellState:
        h, c = state
        gates = projected + self.recurrent(h)
        input_gate, forget_gate, _, output_gate = gates.sigmoid().split(self.hidden, -1)
        c = torch.addcmul(forget_gate * c, input_gate, _tanh(gates[..., 2 * self.hidden : 3 * self.hidden]))
        return output_gate * _tanh(c), c

    def _run(self, x: Tensor, state: CellState, mask: Tensor | None) -> tuple[Tensor, CellState]:
        weight = self.input.weight
        if mask is not None:
            # Packed sequences leave the fast kernel, and padded ones yield c only at their very end. So one
            # more input, 1 at padding, shuts the input gate and opens the forget gate: c passes unchanged.
            weight = torch.cat([weight, self.padding_weight], dim=1)
            x = torch.cat([x, (~mask).unsqueeze(-1).to(x.dtype)], dim=-1)
        outputs, _, c = self._run_fused(torch.lstm, x, [part[None].contiguous() for part in state], weight)
        return outputs, (_last(outputs, mask), c[0])


class PeepholeCell(Cell):
    """An LSTM with coupled input and forget gates, and peephole connections through full matrices.

    i = σ(Ui x + Vi h₋ + Wi c₋);  c = (1 − i) ⊙ c₋ + i ⊙ tanh(Uc x + Vc h₋)
    o = σ(Uo x + Vo h₋ + Wo c);   h = o ⊙ tanh(c)
    """

    gates, parts = 3, 2

    def __init__(self, inputs: int, hidden: int, bias: bool) -> None:
        super().__init__(inputs, hidden, bias)
        self.write_peephole = Linear(hidden, hidden, bias=False)  # Wi
        self.show_peephole = Linear(hidden, hidden, bias=False)  # Wo

    def step(self, projected: Tensor, state: CellState) -> CellState:
        h, c = state
        input_gate, candidate, output_gate = (projected + self.recurrent(h)).chunk(3, -1)
        c = c.to(input_gate.dtype).lerp(candidate.tanh(), torch.sigmoid(input_gate + self.write_peephole(c)))
        return torch.sigmoid(output_gate + self.show_peephole(c)) * c.tanh(), c

    def _run(self, x: Tensor, state: CellState, mask: Tensor | None) -> tuple[Tensor, CellState]:
        bias = None if self.input.bias is None else self.input.bias + self.recurrent.bias
        inputs = nn.functional.linear(x.transpose(0, 1), self.input.weight, bias)
        peepholes = torch.cat([self.write_peephole.weight, self.show_peephole.weight])
        run = torch.jit.script(peephole_loop) if torch.jit.is_tracing() else PeepholeSequence.apply
        sequences = run(inputs, *state, self.recurrent.weight, peepholes)
        hs, cs = (part.transpose(0, 1) for part in sequences)
        return hs, (_last(hs, mask), _last(cs, mask))


def make_cell(name: CellName, inputs: int, hidden: int, *, bias: bool = True) -> Cell:
    """Builds one recurrent layer, from width I = `inputs` to H = `hidden`.

    `cell(x, state, mask)` maps `x` [B, T, I] to outputs [B, T, H] and the last state, (h,) or (h, c), each [B, H].
    `cell.step(cell.input(x), state)` returns the state after a single `x` [..., I].
    """
    gated = {"gru": GruCell, "lstm": LstmCell, "peephole_lstm": PeepholeCell}
    return (SimpleCell if name in ("simple", "stacked") else gated[name])(inputs, hidden, bias)


def _flatten_for_cudnn(weights: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """U, V and the biases as consecutive views of one buffer. cuDNN reads both biases from it, so absent ones are 0."""
    zeros = weights[0].new_zeros((4 - len(weights)) * len(weights[0]))
    parts = [*(weight.flatten() for weight in weights), zeros]
    views = torch.cat(parts).to(dtype).split([len(part) for part in parts])
    return [view.view_as(weight) for view, weight in zip(views, weights, strict=False)]


def _tanh(x: Tensor) -> Tensor:
    """tanh by way of the sigmoid, since torch's own is several times slower in fp32 on AMD processors."""
    is_slow = x.is_cpu and x.dtype == torch.float32 and not torch.jit.is_tracing()
    return (2 * x).sigmoid_() * 2 - 1 if is_slow else x.tanh()


def _last(sequence: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return sequence[:, -1]
    return sequence[torch.arange(len(mask), device=mask.device), mask.sum(1) - 1]
