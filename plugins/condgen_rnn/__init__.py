"""Recurrent decoders, and the textbook preset."""

import condgen

DECODERS = {
    "simple": ("SimpleDecoder", "An Elman network: h = tanh(U x + V h₋)."),
    "stacked": ("StackedDecoder", "The simple cell in two or more layers."),
    "lstm": ("LstmDecoder", "The standard LSTM: the fastest, and the one to start with."),
    "peephole_lstm": ("PeepholeDecoder", "An LSTM with coupled gates and full peephole matrices."),
    "gru": ("GruDecoder", "The standard GRU."),
}


@condgen.hookimpl
def condgen_components() -> list[condgen.Offer]:
    summary = "The plain encoder-decoder, without attention."
    return [
        *(condgen.Offer("decoder", name, f"condgen_rnn.decoder:{cls}", text) for name, (cls, text) in DECODERS.items()),
        condgen.Offer("preset", "textbook", "condgen_rnn.textbook:Textbook", summary),
    ]
