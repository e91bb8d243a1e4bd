"""Assertions that the encoder and decoder checks share."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class ContractError(AssertionError):
    """Raised by `check` for a component that would give wrong results. The message says what to fix."""


def expect(holds: object, advice: str) -> None:
    if not holds:
        raise ContractError(advice)


def expect_same(first: Sequence[Tensor], second: Sequence[Tensor], advice: str) -> None:
    pairs = zip(first, second, strict=False)
    same = all(a.shape == b.shape and torch.allclose(a.float(), b.float(), 1e-3, 2e-4) for a, b in pairs)
    expect(same and len(first) == len(second), advice)


def expect_gradients(module: nn.Module, value: Tensor) -> None:
    trained = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
    if trained and value.requires_grad:
        value.backward()
    for name, parameter in trained.items():
        expect(
            parameter.grad is not None,
            f"The parameter '{name}' gets no gradient. Use it, without detach() or no_grad(); or freeze or remove it.",
        )
        expect(
            parameter.grad is not None and parameter.grad.isfinite().all(),
            f"The gradient of '{name}' is not finite. Look for a log, a root or a division at zero, or at padding.",
        )


def copy_weights(source: nn.Module, target: nn.Module) -> None:
    """Copies the state dict, as saving and loading a model would."""
    saved, built = source.state_dict(), target.state_dict(keep_vars=True)
    for name in saved.keys() | built.keys():
        expect(
            name in saved and name in built and (saved[name].shape == built[name].shape or not built[name].numel()),
            f"'{name}' differs in shape or presence when the module is built again, so it could not be loaded. "
            "Make every tensor in __init__, from the options and from what the featurizer saves.",
        )
        built[name].data = saved[name].clone()


UNSAVED = (
    "The outputs change after saving and loading. Keep every tensor as a parameter or a buffer, and every "
    "layer as an attribute or in an nn.ModuleList."
)
RANDOM_IN_EVAL = (
    "Two calls in eval mode give different outputs. Keep no state on the module, and apply dropout or noise "
    "only if self.training."
)
