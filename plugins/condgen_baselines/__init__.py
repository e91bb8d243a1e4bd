"""The classical language models, as decoders."""

import condgen

_DECODERS = {
    "trigram": ("ngrams:Trigram", "Smoothed counts of three tokens. It needs no training, and reads no input."),
    "loglinear": ("ngrams:LogLinear", "A softmax over sparse n-gram features. It reads no input."),
    "feedforward": ("feedforward:Feedforward", "A network over a window of tokens, with optional attention."),
}


@condgen.hookimpl
def condgen_components() -> list[condgen.Offer]:
    return [condgen.Offer("decoder", name, f"condgen_baselines.{at}", about) for name, (at, about) in _DECODERS.items()]
