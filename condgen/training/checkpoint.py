"""All that a run needs to go on exactly as it would have, in one file."""

from collections.abc import Mapping
from pathlib import Path

import pydantic
from torch import Tensor

from condgen.errors import CondgenError
from condgen.model.folder import read_tensors, write_tensors
from condgen.training.stream import Position


class RunState(pydantic.BaseModel):
    """No random state is kept: each step is seeded by its number."""

    model_config = pydantic.ConfigDict(ser_json_inf_nan="constants")

    step: int = 0
    seconds: float = 0.0
    tokens: int = 0
    batch_tokens: dict[str, int] = {}
    positions: dict[str, Position] = {}
    digests: dict[str, str] = {}
    best: tuple[float, float] | None = None
    """The rank of the saved model."""
    validated_at: int | None = None
    validation_seconds: float | None = None
    validations_since_best: int = 0
    bad_steps: int = 0
    """Steps in a row whose gradient was not finite."""


def write_checkpoint(path: Path, state: RunState, groups: Mapping[str, Mapping[str, Tensor]]) -> None:
    tensors = {f"{group}:{name}": tensor for group, members in groups.items() for name, tensor in members.items()}
    write_tensors(path, tensors, {"state": state.model_dump_json()})


def read_checkpoint(path: Path) -> tuple[RunState, dict[str, dict[str, Tensor]]]:
    tensors, metadata = read_tensors(path)
    try:
        state = RunState.model_validate_json(metadata.get("state", ""))
    except pydantic.ValidationError:
        raise CondgenError(f"{path} is not a checkpoint. Start again with --overwrite.") from None
    groups: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        group, _, name = key.partition(":")
        groups.setdefault(group, {})[name] = tensor
    return state, groups
