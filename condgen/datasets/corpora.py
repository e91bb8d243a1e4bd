"""Fetches public corpora from their makers, and lays them out as the recipes expect."""

import gzip
import hashlib
import logging
import os
import shutil
import tempfile
import tomllib
import zipfile
import zlib
from importlib import resources
from pathlib import Path

from pydantic import Field

from condgen.atomic import partial_path, write_atomically
from condgen.errors import CondgenError, suggest
from condgen.options import Options

logger = logging.getLogger("condgen")


class _File(Options):
    place: str = Field(default="", alias="from")
    member: str | None = None
    sha256: str | None = None


class PublicCorpus(Options):
    """A corpus that there are recipes for. Without a `url`, its `note` says how to get it."""

    about: str
    credit: str
    licence: str
    recipes: list[str]
    files: dict[str, _File]
    url: str | None = None
    note: str = ""


def list_corpora() -> dict[str, PublicCorpus]:
    """Those that `get_corpus` knows, by name."""
    listed = tomllib.loads(resources.files(__package__).joinpath("corpora.toml").read_text(encoding="utf-8"))
    return {name: PublicCorpus.model_validate(values) for name, values in listed.items()}


def get_corpus(
    name: str, out: str | os.PathLike[str] = "data", *, mirror: str | os.PathLike[str] | None = None
) -> list[Path]:
    """Puts the corpus in `out`/`name`, and returns its recipes, which it writes to `out`. No file is replaced.

    `mirror` is a local folder or an address to take the files from in place of their makers.
    """
    corpora = list_corpora()
    if name not in corpora:
        raise CondgenError(f"There is no corpus '{name}'. {suggest(name, corpora)}")
    corpus, folder = corpora[name], Path(out) / name
    origin = os.fspath(mirror or corpus.url or "")
    for stored, file in corpus.files.items():
        target = folder / stored
        if target.exists():
            if file.sha256:
                _contents(target, file)
        elif origin.startswith(("http://", "https://")) and file.place:
            with tempfile.TemporaryDirectory() as scratch:
                _put(_download(f"{origin.rstrip('/')}/{file.place}", Path(scratch)), file, target)
        elif mirror is None or "://" in origin:
            raise CondgenError(
                f"{name} cannot be fetched as it is. {corpus.note} Put that in {folder}, or pass its folder as --from."
            )
        else:
            _put(_find(Path(origin), name, stored, file), file, target)
    return [_write_recipe(recipe, Path(out)) for recipe in corpus.recipes]


def _download(url: str, scratch: Path) -> Path:
    import pooch

    log = pooch.get_logger()
    level = log.level
    log.setLevel(logging.WARNING)
    try:
        return Path(pooch.retrieve(url, None, url.rpartition("/")[2], scratch))  # checked once it is uncompressed
    except OSError as error:
        raise CondgenError(
            f"{url} could not be fetched ({error!s:.200}). Download it yourself, and pass its folder as --from."
        ) from None
    finally:
        log.setLevel(level)


def _find(folder: Path, corpus: str, stored: str, file: _File) -> Path:
    for name in filter(None, (stored, file.place, file.member, stored.removesuffix(".gz"))):
        for path in (folder / corpus / name, folder / name):
            if path.exists():
                return path
    raise CondgenError(f"{folder} holds no {' or '.join(dict.fromkeys(filter(None, (stored, file.place))))}. Add it.")


def _put(path: Path, file: _File, target: Path) -> None:
    if path.is_dir():
        Path(shutil.copytree(path, partial_path(target), dirs_exist_ok=True)).rename(target)
    else:
        data = _contents(path, file)
        write_atomically(target, gzip.compress(data, 6, mtime=0) if target.suffix == ".gz" else data)


def _contents(path: Path, file: _File) -> bytes:
    try:
        if path.suffix == ".zip":
            with zipfile.ZipFile(path) as archive:
                data = archive.read(file.member or "")
        else:
            data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    except (OSError, EOFError, KeyError, zlib.error, zipfile.BadZipFile) as error:
        raise CondgenError(f"{path.name} is damaged ({error}). Get it again.") from None
    if file.sha256 not in (None, hashlib.sha256(data).hexdigest()):
        raise CondgenError(f"{path.name} is not the published file: its checksum differs. Remove it, and get it again.")
    return data


def _write_recipe(name: str, folder: Path) -> Path:
    path = folder / f"{name}.yaml"
    recipe = resources.files("condgen_recipes").joinpath(path.name).read_bytes().replace(b"${CONDGEN_DATA}/", b"")
    if not path.exists():
        write_atomically(path, recipe)
    elif path.read_bytes() != recipe:
        logger.warning(f"{path} differs from the recipe, and is kept as it is.")
    return path
