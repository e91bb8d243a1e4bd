"""How an exported folder will rebuild a featurizer, and whether that gives what training saw."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from condgen.config.choice import Choice
from condgen.errors import Unexportable
from condgen.exporting.copying import cut_paths
from condgen.interfaces.featurizer import Featurizer, pad_arrays
from condgen.registry import registry


def registered(featurizer: Featurizer) -> Choice | None:
    """What builds the featurizer without its module, whose file imports torch; or None if nothing does."""
    entry = registry.entry_of(type(featurizer))
    if entry is None:
        return None
    known = set(featurizer.Options.model_fields)
    options: dict[str, Any] = featurizer.options.model_dump(mode="json", by_alias=True, include=known - {"tokenizer"})
    if "tokenizer" in known and (tokenizer := featurizer.tokenizer) is not None:
        if (own := registry.entry_of(type(tokenizer))) is None:
            return None
        options["tokenizer"] = tokenizer.options.model_dump(mode="json") | {"type": own.offer.name}
    cut_paths(options)
    return Choice(type=entry.offer.name, **options)


def check_featurizer(featurizer: Featurizer, values: Sequence[Any]) -> None:
    arrays = list(map(featurizer.featurize, values))
    own, plain = featurizer.collate(arrays), pad_arrays(arrays)
    if own.tensors.keys() != plain.tensors.keys() or not all(
        torch.equal(own[name][own.masks[name]], plain[name][plain.masks[name]]) for name in plain.tensors
    ):
        raise Unexportable(featurizer, "its 'collate' does more than pad. Move the rest to 'featurize' or the encoder.")
    if choice := registered(featurizer):
        component, options = choice.load("featurizer")
        advice = "Declare in its own Options every option that it reads, and save all that 'fit' learns."
        try:
            rebuilt = component(options)
            rebuilt.load(featurizer.save())
            again = list(map(rebuilt.featurize, values))
        except (AttributeError, LookupError) as error:
            raise Unexportable(featurizer, f"it fails without its encoder ({error}). {advice}") from error
        if not all(np.array_equal(a[name], b[name]) for a, b in zip(arrays, again, strict=True) for name in a):
            raise Unexportable(featurizer, f"it gives other arrays without its encoder. {advice}")
