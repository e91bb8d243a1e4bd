"""Whether an encoder or a decoder can be exported to ONNX."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from condgen.data.codec import Codec, located
from condgen.data.examples import Example
from condgen.data.featurizers import make_tokenizer
from condgen.exporting.assembly import trace_decoder, trace_encoder
from condgen.exporting.contents import check_featurizer
from condgen.interfaces.encoder import Memory, Slots
from condgen.interfaces.tokens import PAD, TokenizerOptions, Vocabulary
from condgen.model.network import make_vocabulary
from condgen.model.task import Task
from condgen.testing.tokenizers import TEXTS

_TOKENS = 11


@torch.no_grad()
def export_encoder(component: Any, options: Any, samples: Sequence[Any]) -> None:
    featurizer = component.featurizer(options)
    featurizer.fit([located(sample, Example(sample), featurizer) for sample in samples])
    values = [located(sample, Example(sample), featurizer) for sample in samples]  # `fit` may set its extensions
    check_featurizer(featurizer, values)
    arrays = list(map(featurizer.featurize, values))
    trace_encoder(component(options, featurizer).eval(), sorted(arrays, key=featurizer.size))


@torch.no_grad()
def export_decoder(component: Any, options: Any) -> None:
    vocabulary = Vocabulary(_TOKENS + 1, (PAD, _TOKENS))
    if (tokenizer := component.make_tokenizer(options)) is not None:
        tokenizer.fit(TEXTS)
        vocabulary = make_vocabulary(tokenizer, tasks=1)
    decoder, start = component(options, vocabulary).eval(), vocabulary.size - 1
    tokenizer = make_tokenizer(TokenizerOptions()) if tokenizer is None else tokenizer  # only its grammar is read
    codec = Codec({}, tokenizer, start, start, vocabulary.size, decoder.copies, decoder.max_target_length)
    task = Task("", codec, [], [nn.Identity()], decoder, None)  # type: ignore[list-item]
    masks = [torch.arange(max(lengths)) < torch.tensor(lengths)[:, None] for lengths in ([2, 4, 1, 3, 4], [5, 2])]
    memories = [Memory(torch.randn(*mask.shape, decoder.memory_width), mask) for mask in masks]
    slots = [Slots(torch.randint(3, _TOKENS, mask.shape) * mask, (mask.cumsum(1) - 1) * mask) for mask in masks]
    trace_decoder(task, [memories], [slots] * decoder.copies)
