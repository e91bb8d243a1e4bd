"""Building blocks for encoders and decoders.

In shapes, B is the batch, S the memory's positions, T time, Q the queries (T in training, the hypotheses in a
search), C the slots to copy from, V the vocabulary, and I, H and E the input, hidden and embedding widths.
"""

from condgen.nn._cpu.products import Linear, cached_in_search, steady_weights
from condgen.nn.attention import Attention, AttentionName, Keys, make_attention
from condgen.nn.cells import CellName, CellState, make_cell
from condgen.nn.layers import Dropout, Embedding
from condgen.nn.output import OutputLayer, Shortlist
from condgen.nn.pointer import Copies, Pointer, SlotKeys
from condgen.nn.recurrent import RecurrentLayers

__all__ = [
    "Attention",
    "AttentionName",
    "CellName",
    "CellState",
    "Copies",
    "Dropout",
    "Embedding",
    "Keys",
    "Linear",
    "OutputLayer",
    "Pointer",
    "RecurrentLayers",
    "Shortlist",
    "SlotKeys",
    "cached_in_search",
    "make_attention",
    "make_cell",
    "steady_weights",
]
