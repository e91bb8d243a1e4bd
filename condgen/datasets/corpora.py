"""Fetches public corpora from their publishers, and lays them out as the recipes expect."""

import csv
import errno
import gzip
import hashlib
import json
import logging
import os
import re
import shutil
import tempfile
import tomllib
import zipfile
import zlib
from importlib import metadata, resources
from pathlib import Path

from pydantic import Field

from condgen.atomic import partial_path, write_atomically
from condgen.datasets.conversions import CONVERSIONS
from condgen.errors import CondgenError, suggest
from condgen.options import Options

logger = logging.getLogger("condgen")
_RETRIES = 2
_CORPUS = re.compile(r"\$\{CONDGEN_DATA\}/([\w-]+)")  # in a recipe
_PLUGIN = re.compile(r"\.\./examples/(\w+\.py)")


class _File(Options):
    url_path: str = Field(default="", alias="from")
    member: str | None = None
    sha256: str | None = None
    made_from: list[str] = []


class PublicCorpus(Options):
    """A public corpus that `get_corpus` can fetch, as `list_corpora` describes it.

    Attributes:
        about: What it holds.
        credit: Whom to cite.
        licence: Its terms of use.
        recipes: The names of the configurations that train on it.
        url: Where it is downloaded from, or None if you must fetch it yourself.
        note: How to get it, or what else to know.
    """

    about: str
    credit: str
    licence: str
    recipes: list[str]
    files: dict[str, _File]
    url: str | None = None
    note: str = ""


def list_corpora() -> dict[str, PublicCorpus]:
    """The public corpora that `get_corpus` knows, by name."""
    listed = tomllib.loads(resources.files(__package__).joinpath("corpora.toml").read_text(encoding="utf-8"))
    return {name: PublicCorpus.model_validate(values) for name, values in listed.items()}


def get_corpus(
    name: str, out: str | os.PathLike[str] = "data", *, mirror: str | os.PathLike[str] | None = None
) -> list[Path]:
    """Downloads a corpus to `out`/`name`, writes its recipes (YAML files) to `out`, and returns their paths.

    `mirror` is a local folder or a URL to use in place of the publisher's. No existing file is replaced. A recipe for
    several corpora is written with the last of them.
    """
    corpora = list_corpora()
    if name not in corpora:
        raise CondgenError(f"There is no corpus '{name}'. {suggest(name, corpora)}")
    corpus, folder = corpora[name], Path(out) / name
    origin = os.fspath(mirror or corpus.url or "")
    is_address = origin.startswith(("http://", "https://"))
    with tempfile.TemporaryDirectory() as scratch:  # for downloads, of which one may hold several files
        for stored, file in corpus.files.items():
            target = folder / stored
            if target.exists():
                if file.sha256:
                    _read_verified(target, file)
            elif is_address and file.made_from:
                _convert(name, [_download(origin, part, Path(scratch)) for part in file.made_from], target)
            elif is_address and file.url_path:
                _install(_download(origin, file.url_path, Path(scratch)), file, target)
            elif mirror is None or "://" in origin:
                raise CondgenError(
                    f"{name} cannot be fetched as it is. {corpus.note} Put that in {folder}, "
                    "or pass its folder as --from."
                )
            elif file.made_from and _find(Path(origin), name, file.made_from[0]):
                _convert(name, [_require(Path(origin), name, part) for part in file.made_from], target)
            else:
                names = stored, file.url_path, *file.made_from[:1], file.member, stored.removesuffix(".gz")
                _install(_require(Path(origin), name, *filter(None, names)), file, target)
    return [path for recipe in corpus.recipes if (path := _write_recipe(recipe, Path(out)))]


def _download(origin: str, place: str, scratch: Path) -> Path:
    import pooch

    url = f"{origin.rstrip('/')}/{place}"
    log = pooch.get_logger()
    level = log.level
    log.setLevel(logging.WARNING)
    try:
        name = place.removeprefix("../")
        registry = {name: None}  # it is checked once it is uncompressed
        files = pooch.create(scratch, "", registry=registry, urls={name: url}, retry_if_failed=_RETRIES)
        headers = {"User-Agent": f"condgen/{metadata.version('condgen')}"}  # some hosts refuse that of requests
        return Path(files.fetch(name, downloader=pooch.HTTPDownloader(progressbar=True, headers=headers)))
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise CondgenError(f"{url} could not be saved in {scratch}: {error.strerror}. Make room there.") from None
        raise CondgenError(
            f"{url} could not be fetched ({error!s:.200}). Download it yourself, and pass its folder as --from."
        ) from None
    finally:
        log.setLevel(level)


def _find(folder: Path, corpus: str, *names: str) -> Path | None:
    return next((path for name in names for path in (folder / corpus / name, folder / name) if path.exists()), None)


def _require(folder: Path, corpus: str, *names: str) -> Path:
    if path := _find(folder, corpus, *names):
        return path
    raise CondgenError(f"{folder} holds no {' or '.join(dict.fromkeys(names[:2]))}. Add it.")


def _convert(corpus: str, paths: list[Path], target: Path) -> None:
    try:
        rows = CONVERSIONS[corpus](*(path.read_text(encoding="utf-8-sig") for path in paths))
        if not (lines := [json.dumps(row, ensure_ascii=False) + "\n" for row in rows]):
            raise ValueError("no rows")
    except (ValueError, LookupError, csv.Error) as error:
        names = ", ".join(dict.fromkeys(path.name for path in paths))
        raise CondgenError(
            f"{target.name} cannot be made from {names}: not as published ({error!s:.100}). Get the corpus again."
        ) from None
    write_atomically(target, gzip.compress("".join(lines).encode(), 6, mtime=0))


def _install(path: Path, file: _File, target: Path) -> None:
    if path.suffix == ".zip" and (file.member or "").endswith("/"):
        with tempfile.TemporaryDirectory() as scratch:
            _install(_extract(path, file.member or "", Path(scratch)), file, target)
    elif path.is_dir():
        try:
            Path(shutil.copytree(path, partial_path(target), dirs_exist_ok=True)).rename(target)
        except OSError as error:
            shutil.rmtree(partial_path(target), ignore_errors=True)
            cause = error.args[0][0][2] if isinstance(error, shutil.Error) else error  # copytree lists every failure
            raise CondgenError(f"{target} could not be written: {cause}. Mend that, and try again.") from None
    else:
        data = _read_verified(path, file)
        write_atomically(target, gzip.compress(data, 6, mtime=0) if target.suffix == ".gz" else data)


def _extract(path: Path, folder: str, scratch: Path) -> Path:
    """One folder of an archive."""
    try:
        with zipfile.ZipFile(path) as archive:
            archive.extractall(scratch, [name for name in archive.namelist() if name.startswith(folder)])
    except (EOFError, zlib.error, zipfile.BadZipFile) as error:
        raise CondgenError(f"{path.name} is damaged ({error}). Get it again.") from None
    if not (scratch / folder).is_dir():
        raise CondgenError(f"{path.name} has no folder {folder}. Get it again.")
    return scratch / folder


def _read_verified(path: Path, file: _File) -> bytes:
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


def _write_recipe(name: str, folder: Path) -> Path | None:
    """Writes it with the plugins that it names, unless a corpus that it reads is not in the folder."""
    shipped, path = resources.files("condgen_recipes"), folder / f"{name}.yaml"
    recipe = shipped.joinpath(path.name).read_text(encoding="utf-8")
    if not all((folder / corpus).exists() for corpus in _CORPUS.findall(recipe)):
        return None
    for plugin in _PLUGIN.findall(recipe):
        _write_if_absent(folder / plugin, shipped.joinpath(plugin).read_bytes())
    _write_if_absent(path, _PLUGIN.sub(r"\1", _CORPUS.sub(r"\1", recipe)).encode())
    return path


def _write_if_absent(path: Path, data: bytes) -> None:
    if not path.exists():
        write_atomically(path, data)
    elif path.read_bytes() != data:
        logger.warning(f"{path} differs from the recipe, and is kept as it is.")
