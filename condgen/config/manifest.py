"""What a model folder says of itself, in `condgen.json`."""

import json
import re
from pathlib import Path

from condgen.config.schema import Config
from condgen.errors import CondgenError, at
from condgen.options import Options, validate

FORMAT = 2
MANIFEST = "condgen.json"
FILE_NAME = re.compile(r"(encoder|decoder)\.[\w-]+\.[\w.-]+")


class DataFacts(Options):
    """What a model remembers of one task's training data."""

    longest_target: int
    """In tokens."""
    cut: str
    """A digest of the splits that were cut from it, to tell if they are still the same."""


class Manifest(Options):
    format: int = FORMAT
    config: Config
    origins: dict[str, str]
    """Where each module's component came from. Only ever shown, never imported."""
    files: dict[str, str]
    """The featurizers' files, with their SHA-256 sums."""
    data: dict[str, DataFacts]
    """By task."""
    tied: dict[str, str] = {}
    """Each weight that a module shares with another, with the name that it is stored by."""
    frozen: bool = False
    """Whether the weights that are not trained stand in a file of their own."""


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        raise CondgenError(
            f"{folder} is not a model: it holds no {MANIFEST}. Give the folder that 'condgen train --out' wrote."
        )
    try:
        raw = json.loads(path.read_bytes())
        version = int(raw["format"])
    except (OSError, ValueError, TypeError, KeyError, RecursionError, OverflowError) as error:
        raise damaged(path, error) from None
    if version > FORMAT:
        raise CondgenError(f"{folder} has format {version}, and this condgen reads up to {FORMAT}. Upgrade it.")
    with at(f"{path} is damaged"):
        manifest = validate(Manifest, raw)
        modules = {f"{kind}.{name}" for kind, name, _ in manifest.config.modules()}
        if modules != manifest.origins.keys() or manifest.data.keys() != manifest.config.tasks.keys():
            raise CondgenError("its parts disagree about the modules or the tasks.")
        if not all(map(FILE_NAME.fullmatch, manifest.files)):
            raise CondgenError("it lists a file that is not a featurizer's.")
    return manifest


def damaged(path: Path, cause: object) -> CondgenError:
    return CondgenError(f"{path} is damaged or missing ({cause}). Copy the model again, whole.")
