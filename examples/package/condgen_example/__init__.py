"""A tokenizer and an optimizer. Offered by name, they are imported only when they are used."""

import condgen


@condgen.hookimpl
def condgen_components() -> list[condgen.Offer]:
    return [
        condgen.Offer("tokenizer", "bytes", f"{__name__}.utf8:ByteTokenizer", "A token for each byte of UTF-8."),
        condgen.Offer("optimizer", "lion", f"{__name__}.lion:Lion", "The sign of the momentum."),
    ]
