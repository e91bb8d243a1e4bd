"""The Transformer, trained from scratch."""

import condgen

_OFFERS: list[tuple[condgen.Kind, str, str]] = [
    ("encoder", "TransformerEncoder", "A Transformer encoder over subwords, words or characters."),
    ("decoder", "TransformerDecoder", "A Transformer decoder, with a key-value cache."),
]


@condgen.hookimpl
def condgen_components() -> list[condgen.Offer]:
    return [condgen.Offer(kind, "transformer", f"{__name__}.transformer:{at}", about) for kind, at, about in _OFFERS]
