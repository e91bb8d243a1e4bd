"""What is particular to Whisper: its encoder on clips of any length, and its decoder's first tokens."""

from typing import Any

from torch import Tensor, nn

import condgen
from condgen_pretrained import attention
from condgen_pretrained.tokenizer import ModelTokenizer

_MULTILINGUAL = 51_865  # the least vocabulary of a model that takes a language and a task


def encode(model: Any, mel: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """The states [B, S, D] and their mask, for `mel` [B, frames, bands]. transformers' own pass takes only 30 s."""
    x = nn.functional.gelu(model.conv1(mel.to(model.conv1.weight.dtype).transpose(1, 2))) * mask[:, None]
    x, mask = nn.functional.gelu(model.conv2(x)).transpose(1, 2), mask[:, ::2]
    x = x + model.embed_positions.weight[: x.size(1)]
    for layer in model.layers:
        x = layer(x, attention.additive(mask[:, None, None]))
    return model.layer_norm(x), mask


def start_ids(tokenizer: ModelTokenizer, language: str | None) -> list[int]:
    """The tokens that ask for a transcript in `language`, without timestamps."""
    name = tokenizer.architecture.name
    if len(tokenizer) < _MULTILINGUAL and language not in (None, "en"):
        raise condgen.CondgenError(f"{name} knows only English. Leave 'language' out, or choose another model.")
    task = [language or "en", "transcribe"] if len(tokenizer) >= _MULTILINGUAL else []
    tokens = [f"<|{token}|>" for token in ("startoftranscript", *task, "notimestamps")]
    if len(language or "") > 3 or not set(tokens) <= set(tokenizer.tokens):
        raise condgen.CondgenError(f"{name} has no language '{language}'. Give a code such as en or de.")
    return list(map(tokenizer.tokens.index, tokens))
