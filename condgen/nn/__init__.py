"""Building blocks for encoders and decoders."""

from condgen.nn._cpu.products import Linear, cached_in_search, steady_weights
from condgen.nn.attention import Attention, AttentionName, Keys, make_attention
from condgen.nn.cells import CellName, CellState, make_cell
from condgen.nn.layers import Dropout, Embedding
from condgen.nn.output import OutputLayer
from condgen.nn.pointer import Copies, Pointer, SlotKeys
from condgen.nn.recurrent import RecurrentLayers
from condgen.nn.shortlist import Shortlist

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
