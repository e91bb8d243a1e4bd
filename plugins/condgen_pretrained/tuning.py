"""A part of a transformers model as condgen trains it: on the fast layers, whole or through LoRA adapters."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

import condgen
from condgen.nn import Dropout, Linear
from condgen_pretrained import attention
from condgen_pretrained.hub import require

MAX_DEFAULT_EPOCHS = 4
# T5's weights are ten times BERT's, and so is the learning rate that suits it. So the default follows their size.
_LR_PER_RMS = 2e-3
_LORA_LR = 1e-3


class Tunable(nn.Module):
    """Wraps the part as `model`. Until `load`, its weights are placeholders."""

    weight_rms: Tensor  # of the median matrix, as it was pretrained

    def __init__(self, model: nn.Module, lora: int | None) -> None:
        super().__init__()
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
