"""Stacks of recurrent cells, in one direction or two."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from condgen.nn.cells import Cell, CellName, CellState, make_cell
from condgen.nn.layers import Dropout


class RecurrentLayers(nn.Module):
    """A multi-layer RNN from width I = `inputs` to H = `hidden`, with `dropout` between its layers.

    `layers` is by default 1, or 2 for "stacked". If `bidirectional`, each direction has half of H, and they are joined.
    """

    def __init__(
        self,
        cell: CellName,
        inputs: int,
        hidden: int,
        *,
        layers: int | None = None,
        bidirectional: bool = False,
        bias: bool = True,
        dropout: float | None = None,
    ) -> None:
        super().__init__()
        layers = layers or (2 if cell == "stacked" else 1)
        widths = [inputs] + [hidden] * (layers - 1)
        backward = hidden // 2 if bidirectional else 0  # the width of the right-to-left cells
        self.rightward: Sequence[Cell] = nn.ModuleList(  # type: ignore[assignment]
            make_cell(cell, width, hidden - backward, bias=bias) for width in widths
        )
        self.leftward = nn.ModuleList(make_cell(cell, width, backward, bias=bias) for width in widths if backward)
        self.dropout = Dropout(dropout)

    def forward(
        self, x: Tensor, first: Sequence[CellState] | None = None, mask: Tensor | None = None
    ) -> tuple[Tensor, tuple[CellState, ...]]:
        """Maps `x` [B, T, I] to the top layer's outputs [B, T, H] and each layer's final state, of tensors [B, H].

        `first` is each layer's initial state, by default zeros. `mask` [B, T] is False at padding, on the right.
        """
        final = []
        for layer, cell in enumerate(self.rightward):
            x = self.dropout(x) if layer else x
            outputs, state = cell(x, first[layer] if first else None, mask)
            if self.leftward:
                reversed_outputs, reversed_state = self.leftward[layer](_reverse(x, mask), None, mask)
                outputs = torch.cat([outputs, _reverse(reversed_outputs, mask)], dim=-1)
                state = tuple(torch.cat(pair, dim=-1) for pair in zip(state, reversed_state, strict=True))
            x = outputs
            final.append(state)
        return x, tuple(final)

    def project(self, x: Tensor) -> Tensor:
        """The first layer's input projection, [..., I] to [..., gates · H]. It needs no state, so it can be cached."""
        return self.rightward[0].input(x)

    def step(self, projected: Tensor, states: Sequence[CellState]) -> tuple[Tensor, tuple[CellState, ...]]:
        """One left-to-right step, from `projected` = `project(x)`, to the top output [..., H] and the new states."""
        new_states: list[CellState] = []
        for layer, (cell, state) in enumerate(zip(self.rightward, states, strict=True)):
            new_states.append(cell.step(cell.input(self.dropout(new_states[-1][0])) if layer else projected, state))
        return new_states[-1][0], tuple(new_states)


def _reverse(x: Tensor, mask: Tensor | None) -> Tensor:
    """Reverses each row within its own length, so that the padding stays on the right."""
    if mask is None:
        return x.flip(1)
    rows, length = mask.shape
    order = (mask.sum(1, keepdim=True) - 1 - torch.arange(length, device=x.device)) % length
    order = order + length * torch.arange(rows, device=x.device)[:, None]
    return x.flatten(0, 1).index_select(0, order.flatten()).view_as(x)
