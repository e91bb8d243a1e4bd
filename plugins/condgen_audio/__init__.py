"""The encoder for speech and other sound, and a reader for CMU Sphinx's corpora. They need the `audio` extra."""

import condgen

_OFFERS: list[tuple[condgen.Kind, str, str, str]] = [
    ("encoder", "audio", "encoder:AudioEncoder", "Speech or other sound, trained from scratch."),
    ("featurizer", "audio", "features:AudioFeaturizer", "A sound file to log-mel features."),
    ("reader", "sphinx", "sphinx:SphinxReader", "A CMU Sphinx .transcription file, as AN4 has."),
]


@condgen.hookimpl
def condgen_components() -> list[condgen.Offer]:
    return [condgen.Offer(kind, name, f"{__name__}.{place}", summary) for kind, name, place, summary in _OFFERS]
