"""The table encoder, readers for RotoWire and WebNLG, and faithfulness metrics."""

import condgen

_OFFERS: list[tuple[condgen.Kind, str, str, str]] = [
    ("encoder", "table", "encoder:TableEncoder", "Columns, nested JSON, lists of records, or E2E's strings."),
    ("featurizer", "table", "featurizer:TableFeaturizer", "A table to a position for each token of each value."),
    ("reader", "rotowire", "rotowire:RotowireReader", "RotoWire's games, in JSON or JSON Lines."),
    ("metric", "stated_values", "metrics:StatedValues", "The share of the table's values that the text states."),
    ("metric", "invented_numbers", "metrics:InventedNumbers", "The share of stated numbers that the table lacks."),
]


@condgen.hookimpl
def condgen_components() -> list[condgen.Offer]:
    about = "WebNLG's triples and texts, in XML."
    webnlg = condgen.Offer("reader", "webnlg", "condgen_table.webnlg:WebNlgReader", about)
    return [webnlg, *(condgen.Offer(kind, name, f"condgen_table.{at}", about) for kind, name, at, about in _OFFERS)]
