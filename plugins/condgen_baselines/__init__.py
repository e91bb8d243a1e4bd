"""The classical language models, as decoders."""

import condgen

_DECODERS = [
    ("trigram", "Trigram", "Smoothed counts of three tokens. It needs no training, and reads no input."),
    ("loglinear", "LogLinear", "A softmax over sparse n-gram features. It reads no input."),
    ("feedforward", "Feedforward", "A network over a window of tokens, with optional attention."),
]


@condgen.hookimpl
def condgen_components() -> list[condgen.Offer]:
    return [condgen.Offer("decoder", name, f"{__name__}.decoders:{cls}", summary) for name, cls, summary in _DECODERS]
