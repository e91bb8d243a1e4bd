"""Building blocks for encoders and decoders."""

from condgen.nn.attention import Attention, AttentionName, Keys, make_attention
from condgen.nn.cells import CellName, CellState, make_cell
from condgen.nn.layers import Dropout, Embedding
from condgen.nn.output import OutputLayer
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
    "OutputLayer",
    "Pointer",
    "RecurrentLayers",
    "SlotKeys",
    "make_attention",
    "make_cell",
]
