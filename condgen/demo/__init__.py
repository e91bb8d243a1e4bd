"""Small synthetic tasks, each a YAML file with its data, that train in seconds and need no network."""

import importlib
from pathlib import Path

from condgen.errors import CondgenError

JOBS = ("translate", "summarize", "describe", "caption")


def write_job(name: str, folder: Path) -> Path:
    """Writes a job's files and returns the path of its YAML. A file that someone has changed is never replaced."""
    files = {folder / file: data for file, data in importlib.import_module(f"{__name__}.{name}").files().items()}
    for path, data in files.items():
        if path.exists() and path.read_bytes() != data:
            raise CondgenError(f"{path} is not as the demo writes it. Move it, or choose another --out.")
    for path, data in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    return folder / "task.yaml"
