"""Fetches public corpora from their publishers, and lays them out as the recipes expect."""

import errno
import gzip
import hashlib
import logging
import os
import shutil
import tempfile
import tomllib
import zipfile
import zlib
from importlib import metadata, resources
from pathlib import Path

from pydantic import Field

from condgen.atomic import partial_path, write_atomically
from condgen.errors import CondgenError, suggest
from condgen.options import Options

logger = logging.getLogger("condgen")
_RETRIES = 2


class _File(Options):
    url_path: str = Field(default="", alias="from")
    member: str | None = None
    sha256: str | None = None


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

    `mirror` is a local folder or a URL to use in place of the publisher's. No existing file is replaced.
    """
    corpora = list_corpora()
    if name not in corpora:
        raise CondgenError(f"There is no corpus '{name}'. {suggest(name, corpora)}")
    corpus, folder = corpora[name], Path(out) / name
    origin = os.fspath(mirror or corpus.url or "")
    with tempfile.TemporaryDirectory() as scratch:  # for downloads, of which one may hold several files
        for stored, file in corpus.files.items():
            target = folder / stored
            if target.exists():
                if file.sha256:
                    _read_verified(target, file)
            elif origin.startswith(("http://", "https://")) and file.url_path:
                _install(_download(f"{origin.rstrip('/')}/{file.url_path}", Path(scratch)), file, target)
            elif mirror is None or "://" in origin:
                raise CondgenError(
                    f"{name} cannot be fetched as it is. {corpus.note} Put that in {folder}, "
                    "or pass its folder as --from."
                )
            else:
                _install(_find(Path(origin), name, stored, file), file, target)
    return [_write_recipe(recipe, Path(out)) for recipe in corpus.recipes]


def _download(url: str, scratch: Path) -> Path:
    import pooch

    log = pooch.get_logger()
    level = log.level
    log.setLevel(logging.WARNING)
    try:
        name = url.rpartition("/")[2]  # it is checked once it is uncompressed
        files = pooch.create(scratch, "", registry={name: None}, urls={name: url}, retry_if_failed=_RETRIES)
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


def _find(folder: Path, corpus: str, stored: str, file: _File) -> Path:
    for name in filter(None, (stored, file.url_path, file.member, stored.removesuffix(".gz"))):
        for path in (folder / corpus / name, folder / name):
            if path.exists():
                return path
    raise CondgenError(
        f"{folder} holds no {' or '.join(dict.fromkeys(filter(None, (stored, file.url_path))))}. Add it."
    )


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


def _write_recipe(name: str, folder: Path) -> Path:
    path = folder / f"{name}.yaml"
    recipe = resources.files("condgen_recipes").joinpath(path.name).read_bytes().replace(b"${CONDGEN_DATA}/", b"")
    if not path.exists():
        write_atomically(path, recipe)
    elif path.read_bytes() != recipe:
        logger.warning(f"{path} differs from the recipe, and is kept as it is.")
    return path
