"""Where results that are costly to compute again are kept."""

import os
from pathlib import Path

CACHE_REMEDY = "Free some space, or set CONDGEN_CACHE to another folder."


def cache_folder() -> Path:
    general = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("CONDGEN_CACHE") or general / "condgen")
