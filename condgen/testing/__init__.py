"""Checks that a component keeps the contract that training and search rely on."""

from collections.abc import Sequence
from typing import Any

import torch

from condgen.config.choice import options_of
from condgen.errors import CondgenError, Unexportable
from condgen.extras import import_extra
from condgen.interfaces.decoder import Decoder
from condgen.interfaces.encoder import Encoder
from condgen.interfaces.optimizer import Optimizer
from condgen.interfaces.tokens import Tokenizer
from condgen.options import validate
from condgen.testing.decoders import check_decoder
from condgen.testing.encoders import check_encoder
from condgen.testing.expectations import ContractError
from condgen.testing.optimizers import check_optimizer
from condgen.testing.tokenizers import check_tokenizer

__all__ = ["ContractError", "check", "check_export"]


def check(component: type[Any], samples: Sequence[Any] = (), /, **options: Any) -> None:
    """Builds a component's class with `options`, and raises `ContractError` if it breaks the contract.

    For an encoder or a decoder it checks shapes, masking, independence within a batch, gradients, and saving
    and loading; for a decoder, also causality and that `step` and `loss` agree with `forward`.
    An encoder needs `samples`: a few raw inputs, of different sizes if sizes can differ.
    A tokenizer must round-trip its `samples`, or some default texts, and an optimizer must descend and resume.
    For one that writes records they are objects, or pairs of an input and an object, which its grammar must allow.
    """
    if not isinstance(component, type) or not issubclass(component, Encoder | Decoder | Tokenizer | Optimizer):
        raise CondgenError(
            f"Expected a subclass of condgen.Encoder, Decoder, Tokenizer or Optimizer, not {component!r:.60}."
        )
    checked = validate(options_of(component), options, owner=component.__name__)
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        torch.manual_seed(0)
        if issubclass(component, Decoder):
            check_decoder(component, checked)
        elif issubclass(component, Optimizer):
            check_optimizer(component(checked))
        elif issubclass(component, Tokenizer):
            check_tokenizer(component(checked), lambda: component(checked), samples)
        elif isinstance(samples, str) or len(samples) < 2:
            raise CondgenError("To check an encoder, give a list of at least two different inputs.")
        else:
            check_encoder(component, checked, samples)


def check_export(component: type[Any], samples: Sequence[Any] = (), /, **options: Any) -> None:
    """Raises `ContractError`, with the cause, unless an encoder or a decoder can be exported to ONNX.

    The arguments are those of `check`. It traces the component, and runs the trace on inputs of other sizes.
    """
    if not isinstance(component, type) or not issubclass(component, Encoder | Decoder):
        raise CondgenError(f"Expected a subclass of condgen.Encoder or Decoder, not {component!r:.60}.")
    if issubclass(component, Encoder) and (isinstance(samples, str) or len(samples) < 2):
        raise CondgenError("To check an encoder, give a list of at least two different inputs.")
    checked = validate(options_of(component), options, owner=component.__name__)
    exports = import_extra("condgen.testing.exports", "onnx")
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        torch.manual_seed(0)
        try:
            if issubclass(component, Decoder):
                exports.export_decoder(component, checked)
            else:
                exports.export_encoder(component, checked, samples)
        except Unexportable as error:
            raise ContractError(str(error)) from error.__cause__
