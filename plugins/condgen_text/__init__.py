"""The text encoder."""

import condgen


@condgen.hookimpl
def condgen_components() -> list[condgen.Offer]:
    summary = "A recurrent network over subwords, words or characters."
    return [condgen.Offer("encoder", "text", "condgen_text.encoder:TextEncoder", summary)]
