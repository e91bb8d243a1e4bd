"""A Transformer encoder and decoder. Offered by name, they are imported only when they are used."""

import condgen


@condgen.hookimpl
def condgen_components() -> list[condgen.Offer]:
    return [
        condgen.Offer("encoder", "transformer", f"{__name__}.modules:TransformerEncoder", "Self-attention over text."),
        condgen.Offer("decoder", "transformer", f"{__name__}.modules:TransformerDecoder", "Causal self-attention."),
    ]
