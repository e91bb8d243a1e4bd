"""The encoder-decoder as textbooks first present it."""

from collections.abc import Mapping
from typing import Any

import condgen
from condgen_rnn import DECODERS


class Textbook(condgen.Preset):
    """A left-to-right encoder hands its last state to a decoder of the same shape. Nothing else joins them."""

    train = {"label_smoothing": 0.0}
    search = {"length_penalty": 0.0}

    def decoder(self, name: str) -> Mapping[str, Any]:
        if name not in DECODERS:
            return {}
        return {"attention": "none", "bias": False, "layer_norm": False, "tie_embeddings": False}

    def encoder(self, name: str, decoder: Mapping[str, Any]) -> Mapping[str, Any]:
        if name != "text":
            return {}
        plain = {"bidirectional": False, "bias": False, "layer_norm": False}
        if decoder["type"] not in DECODERS:
            return plain
        return {**plain, "cell": decoder["type"], "hidden": decoder["hidden"], "layers": decoder["layers"]}
