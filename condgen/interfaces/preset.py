"""A preset changes defaults, and nothing else: what the user writes always wins."""

from collections.abc import Mapping
from typing import Any, ClassVar

from condgen import options


class Preset:
    """Named defaults for a whole model, chosen with `preset: NAME`."""

    kind: ClassVar = "preset"

    class Options(options.Options):
        pass

    train: ClassVar[Mapping[str, Any]] = {}
    search: ClassVar[Mapping[str, Any]] = {}

    def decoder(self, name: str) -> Mapping[str, Any]:
        """Default options for the decoder type `name`."""
        return {}

    def encoder(self, name: str, decoder: Mapping[str, Any]) -> Mapping[str, Any]:
        """Default options for the encoder type `name`, given the type and options of the decoder it feeds."""
        return {}
