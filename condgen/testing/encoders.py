"""The contract of an encoder and its featurizer."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from condgen.data.codec import located
from condgen.data.examples import Example
from condgen.interfaces.encoder import Memory
from condgen.interfaces.featurizer import Arrays, Features, Featurizer
from condgen.interfaces.language_model import map_tensors
from condgen.testing.expectations import RANDOM_IN_EVAL, UNSAVED, copy_weights, expect, expect_gradients, expect_same

logger = logging.getLogger("condgen")


def check_encoder(component: Any, options: Any, samples: Sequence[Any]) -> None:
    expect(
        hasattr(component, "featurizer"), "The encoder has no 'featurizer'. Set one, such as condgen.TextFeaturizer."
    )
    featurizer = component.featurizer(options)
    featurizer.fit([located(sample, Example(sample), featurizer) for sample in samples])
    values = [located(sample, Example(sample), featurizer) for sample in samples]  # `fit` may set its extensions
    arrays = _featurize(featurizer, values)
    encoder = component(options, featurizer).eval()
    batch = featurizer.collate(arrays)
    if batch.mask.all():
        logger.warning("The samples are all of one size, so padding goes unchecked. If sizes can differ, vary them.")
    memory = _encode(encoder, batch)
    _check_shapes(memory, len(values), encoder.width)
    expect_same([memory.states[memory.mask]], [_encode(encoder, batch).states[memory.mask]], RANDOM_IN_EVAL)
    for row, sample in enumerate(arrays):
        alone = _visible(_encode(encoder, featurizer.collate([sample])), 0)
        if all(len(tensor) == len(arrays) for tensor in batch.tensors.values()):
            padded = _encode(encoder, map_tensors(lambda tensor: tensor[row : row + 1], batch))  # noqa: B023
            expect_same(
                alone,
                _visible(padded, 0),
                f"Padding changes the memory of sample {row + 1}. Pass batch.mask on as the memory's mask, and "
                "keep padded positions out of attention, pooling, convolutions and backward recurrences.",
            )
        expect_same(
            alone,
            _visible(memory, row),
            f"Batch mates change the memory of sample {row + 1}. Mix nothing along dimension 0; check batch_first.",
        )
        texts = featurizer.texts(values[row])
        expect(
            len(texts) in (0, len(alone[0])),
            "The featurizer's 'texts' must give one text for each position of the memory.",
        )
    _check_loading(component, options, featurizer, encoder, values)
    trained = _encode(encoder.train(), batch)
    outputs = [*(tensor for row in range(len(values)) for tensor in _visible(trained, row)), *trained.losses.values()]
    expect_gradients(encoder, torch.stack([(output * torch.rand_like(output)).sum() for output in outputs]).sum())


def _featurize(featurizer: Featurizer, values: Sequence[Any]) -> list[Arrays]:
    arrays = list(map(featurizer.featurize, values))
    for sample in arrays:
        expect(
            isinstance(sample, dict) and sample and all(isinstance(a, np.ndarray) and a.ndim for a in sample.values()),
            "'featurize' must return a dict of NumPy arrays, each with at least one dimension.",
        )
        expect(
            [(name, a.shape[1:]) for name, a in sample.items()]
            == [(name, a.shape[1:]) for name, a in arrays[0].items()],
            "'featurize' must give every value the same names, and shapes that differ only in the first dimension.",
        )
    return arrays


def _encode(encoder: Any, batch: Features) -> Memory:
    memory = encoder(batch if encoder.frozen is None else encoder.frozen.requires_grad_(False).eval()(batch))
    expect(isinstance(memory, Memory), "'forward' must return a condgen.Memory.")
    return memory


def _check_shapes(memory: Memory, rows: int, width: int) -> None:
    shape = tuple(memory.states.shape)
    expect(
        len(shape) == 3 and shape[::2] == (rows, width),
        f"The states are {shape}, but must be [B, S, width] = [{rows}, S, {width}]. Mend them, or the declared width.",
    )
    expect(
        memory.mask.shape == shape[:2] and memory.mask.dtype == torch.bool,
        f"The mask must be booleans of shape {shape[:2]}.",
    )
    expect(memory.mask.any(1).all(), "An input has no real position. The mask is true at real ones, not at padding.")
    summaries = [memory.summary, *(part for layer in memory.final for part in layer)]
    expect(
        all(part.shape == (rows, width) for part in summaries), "The summary and the final states must be [B, width]."
    )
    expect(all(loss.ndim == 0 for loss in memory.losses.values()), "An auxiliary loss must be one number. Sum it.")
    expect(
        all(part.isfinite().all() for part in (memory.states, *summaries)),
        "The memory holds NaN or infinity, which spreads even from padding. Fill it with zeros there.",
    )


def _visible(memory: Memory, row: int) -> list[Tensor]:
    """The tensors that a decoder reads for one input: unpadded states, summary and final states."""
    final = [part[row] for layer in memory.final for part in layer]
    return [memory.states[row][memory.mask[row]], memory.summary[row], *final]


def _check_loading(component: Any, options: Any, featurizer: Featurizer, encoder: Any, values: Sequence[Any]) -> None:
    advice = (
        "A featurizer that is loaded from what 'save' returned gives other arrays. Save and load all that 'fit' learns."
    )
    files, loaded = featurizer.save(), component.featurizer(options)
    expect(
        all(isinstance(data, bytes) for data in files.values()), "The featurizer's 'save' must return bytes by name."
    )
    before = featurizer.collate(_featurize(featurizer, values))
    try:
        loaded.load(files)
        after = loaded.collate(_featurize(loaded, values))
    except (AttributeError, LookupError) as error:
        expect(False, f"{advice} ({error!r})")
    expect_same(list(before.tensors.values()), list(after.tensors.values()), advice)
    rebuilt = component(options, loaded).eval()
    copy_weights(encoder, rebuilt)
    expect_same(_visible(_encode(encoder, before), 0), _visible(_encode(rebuilt, after), 0), UNSAVED)
