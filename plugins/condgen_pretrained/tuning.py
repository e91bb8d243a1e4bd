"""A part of a transformers model as condgen trains it: whole or through LoRA, and with the characters that it gains."""

import hashlib
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import condgen
from condgen.nn import Dropout, Linear, cached_in_search
from condgen_pretrained import attention
from condgen_pretrained.hub import require
from condgen_pretrained.tokenizer import ModelTokenizer

MAX_DEFAULT_EPOCHS = 4
# T5's weights are ten times BERT's, and so is the learning rate that suits it. So the default follows their size.
_LR_PER_RMS = 2e-3
_LORA_LR = 1e-3
NEW_ROW_GAIN = 20  # a new embedding moves this much faster than pretrained weights, to be learnt in a few dozen steps
_SIMILAR = 4  # the most tokens that an added character is likened to
_DONORS, _DONOR_WEIGHT = 16, 0.2  # together 0.8 of a token's length


class Tunable(nn.Module):
    """Wraps the part as `model`. Until `load`, its weights are placeholders.

    `stored_names` has the names that its weights are stored by, where transformers has changed them since.
    """

    weight_rms: Tensor  # of the median matrix, as it was pretrained

    def __init__(self, model: nn.Module, lora: int | None, stored_names: Mapping[str, str]) -> None:
        super().__init__()
        self.stored_names = stored_names
        self.model: Any = model
        self.lora: int | None = None
        for weight in _use_fast_layers(model).parameters():
            nn.init.uniform_(weight, -0.05, 0.05)
        self.register_buffer("weight_rms", torch.tensor(0.03))
        if lora:
            self.add_adapters(lora)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        attention.implementation()  # the process that unpickles it may not have registered that yet

    def state_dict(self, *arguments: Any, prefix: str = "", **options: Any) -> Any:
        weights, inner = super().state_dict(*arguments, prefix=prefix, **options), f"{prefix}model."
        if self.stored_names:
            names = [name.removeprefix(inner) for name in weights if name.startswith(inner)]
            weights.update({inner + self._stored_name(name): weights.pop(inner + name) for name in names})
        return weights

    def _stored_name(self, name: str) -> str:
        if adapted := re.fullmatch(r"(.+?)(\.(?:base_layer|lora_).+)", name):
            return self.stored_names[f"{adapted[1]}.weight"].removesuffix(".weight") + adapted[2]
        return self.stored_names.get(name, name)

    def add_adapters(self, rank: int) -> None:
        """Freezes the model, and puts a LoRA adapter on each of its linear layers."""
        self.lora, names = rank, [name for name, layer in self.model.named_modules() if isinstance(layer, nn.Linear)]
        self.model.requires_grad_(False)
        if names:
            peft = require("peft")
            with warnings.catch_warnings(action="ignore"):  # of GPT-2's transposed layers, which are gone by now
                peft.inject_adapter_in_model(
                    peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=names), self.model
                )
            for layer in _use_fast_layers(self.model).modules():
                if hasattr(layer, "cast_input_dtype_enabled"):
                    vars(layer)["cast_input_dtype_enabled"] = False  # it would undo bf16, at two copies a layer

    @torch.no_grad()
    def load(self, pretrained: nn.Module) -> None:
        """Takes the weights of the same part of the downloaded model, whose layers it replaces."""
        weights = _use_fast_layers(pretrained, with_weights=True).state_dict()
        for name, tensor in self.model.state_dict().items():
            if "lora_" not in name:
                tensor.copy_(weights[name.replace(".base_layer", "")])
        sizes = [layer.weight.square().mean().sqrt() for layer in pretrained.modules() if isinstance(layer, nn.Linear)]
        if sizes:
            self.weight_rms.copy_(torch.stack(sizes).median())

    def group(self, others: Iterable[nn.Parameter] = ()) -> condgen.ParameterGroup:
        """Its parameters and `others`, for AdamW at a rate that suits them, without weight decay."""
        learning_rate = _LORA_LR if self.lora else _LR_PER_RMS * self.weight_rms.item()
        return condgen.ParameterGroup([*self.parameters(), *others], learning_rate=learning_rate, weight_decay=0.0)


class AddedRows(nn.Module):
    """The rows of an embedding table for the characters that its tokenizer has gained. They are trained under LoRA too.

    A row is the mean of similar tokens' rows, so that Ł is first used like L; plus a mixture of other tokens' rows, by
    which the model tells the two apart; plus a learnt offset. The mixture depends only on the character, so that it
    is the same in the encoder and the decoder, and the model carries it over as it does any token.
    """

    ids: Tensor  # [characters, _SIMILAR + _DONORS]
    shares: Tensor  # the weight of each of those

    def __init__(self, tokenizer: ModelTokenizer, width: int, further: Sequence[str] = ()) -> None:
        """`further` has the words that each token after the tokenizer's stands for, such as the name of a field."""
        super().__init__()
        groups = [list(group.items()) for group in tokenizer.added or []]
        groups += [[(words, tokenizer.encode(words)[-_SIMILAR:]) for words in further]] * bool(further)
        self.first_id, ordinary = tokenizer.model_size, np.array(tokenizer.ordinary_ids if groups else ())
        self.offsets = nn.ParameterList(torch.zeros(len(group), width) for group in groups)
        ids = []
        for character, similar in (item for group in groups for item in group):
            draws = np.frombuffer(hashlib.shake_128(character.encode()).digest(4 * _DONORS), "<u4")
            ids.append([*np.resize(similar, _SIMILAR), *ordinary[draws % len(ordinary)]])
        shares = [1 / _SIMILAR] * _SIMILAR + [_DONOR_WEIGHT, -_DONOR_WEIGHT] * (_DONORS // 2)
        self.register_buffer("ids", torch.tensor(ids, dtype=torch.long), persistent=False)
        self.register_buffer("shares", torch.tensor(shares)[:, None], persistent=False)

    def forward(self, table: Callable[[Tensor], Tensor]) -> Tensor:
        """The rows [characters, D] that belong after those of `table`."""
        start = (table(self.ids).detach() * self.shares).sum(1)
        return start + NEW_ROW_GAIN * start.std(-1, keepdim=True) * torch.cat(list(self.offsets))

    def embed(self, table: nn.Embedding, tokens: Tensor) -> Tensor:
        """`table(tokens)`, where a token may be an added one."""
        if not self.offsets:
            return table(tokens)
        rows, is_added = cached_in_search(self, lambda: self(table)), tokens >= self.first_id
        added = nn.functional.embedding((tokens - self.first_id).clamp(min=0), self(table) if rows is None else rows)
        return torch.where(is_added.unsqueeze(-1), added, table(tokens.masked_fill(is_added, 0)))


class _Dropout(Dropout):
    @property
    def p(self) -> float:
        """torch's name for the rate, which some models read."""
        return self.rate


def _use_fast_layers(model: nn.Module, *, with_weights: bool = False) -> nn.Module:
    """Puts condgen's Linear and Dropout in place of torch's, and of GPT-2's transposed Conv1D."""
    transposed = require("transformers.pytorch_utils").Conv1D
    for name, layer in list(model.named_modules()):
        if type(layer) is nn.Linear:
            layer.__class__ = Linear
        elif type(layer) is nn.Dropout:
            model.set_submodule(name, _Dropout(layer.p))
        elif isinstance(layer, transposed):
            linear = Linear(layer.nx, layer.nf, device="meta")
            weight = layer.weight.detach().T if with_weights else layer.weight.new_empty(layer.nf, layer.nx)
            linear.weight, linear.bias = nn.Parameter(weight), layer.bias
            model.set_submodule(name, linear)
    return model
