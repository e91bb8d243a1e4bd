"""Runs an encoder's frozen first stage, and keeps what it gives in a cache on disk."""

import hashlib
import io
import zipfile
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from condgen.atomic import writing
from condgen.data.cache import cache_folder
from condgen.interfaces.encoder import Encoder
from condgen.interfaces.featurizer import Arrays, Featurizer
from condgen.interfaces.language_model import map_tensors


class FrozenStage:
    """A cached stage. The key is a hash of its layers, its weights and its input, so no entry is ever stale."""

    def __init__(self, encoder: Encoder, featurizer: Featurizer) -> None:
        assert encoder.frozen is not None
        self.encoder, self.module, self.featurizer = encoder, encoder.frozen.requires_grad_(False), featurizer

    def __call__(self, batch: Sequence[Arrays], keep: bool) -> list[Arrays]:
        """The stage's arrays for each value. With `keep`, new ones are added to the cache."""
        paths = [self._folder / _digest(arrays) for arrays in batch]
        results = {path: cached for path in paths if (cached := _read(path))}
        missing = {path: arrays for path, arrays in zip(paths, batch, strict=True) if path not in results}
        for path, arrays in zip(missing, self._run(list(missing.values())) if missing else [], strict=True):
            results[path] = arrays
            if keep:
                _write(path, arrays)
        return [results[path] for path in paths]

    def perturb(self, arrays: Arrays, rng: np.random.Generator) -> Arrays:
        return self.encoder.perturb_frozen(arrays, rng)

    def _run(self, batch: Sequence[Arrays]) -> list[Arrays]:
        device = next((tensor.device for tensor in self.module.state_dict().values()), None)
        with torch.no_grad():
            output = self.module.eval()(map_tensors(lambda tensor: tensor.to(device), self.featurizer.collate(batch)))
        return [
            {name: tensor[row][output.masks[name][row]].numpy(force=True) for name, tensor in output.tensors.items()}
            for row in range(len(batch))
        ]

    @cached_property
    def _folder(self) -> Path:
        weights = {name: tensor.float().numpy(force=True) for name, tensor in self.module.state_dict().items()}
        return cache_folder() / "features" / _digest(weights, repr(self.module))


def _digest(arrays: Arrays, salt: str = "") -> str:
    digest = hashlib.sha256(salt.encode())
    for name, array in arrays.items():
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()[:32]


def _read(path: Path) -> Arrays | None:
    """None for an entry that is absent or damaged, and so is computed again."""
    try:
        with np.load(io.BytesIO(path.read_bytes())) as stored:
            return dict(stored)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):
        return None


def _write(path: Path, arrays: Arrays) -> None:
    """An entry is a zip file, with checksums. So it needs no temporary file, though runs share the cache."""
    with writing(path.parent, "Set CONDGEN_CACHE to another folder."):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            np.savez(file, **arrays)  # type: ignore[arg-type]
