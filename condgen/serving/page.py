"""Serves the page for trying a model in a browser. Its files lie in `static`, and say nothing of the model."""

from importlib import resources
from pathlib import PurePath

from fastapi import APIRouter, HTTPException, Response

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}  # the system's table may be wrong
_FILES = {file.name: file for file in resources.files(__package__).joinpath("static").iterdir()}
# The page holds the server's key, so it may run only its own scripts, and reach no other host.
_POLICY = "default-src 'self'; img-src blob: data:; media-src blob: data:; base-uri 'none'"

PATHS = frozenset({"/", *(f"/static/{name}" for name in _FILES)})
router = APIRouter(include_in_schema=False)


@router.get("/")
def index() -> Response:
    return static_file("index.html")


@router.get("/static/{name}")
def static_file(name: str) -> Response:
    if name not in _FILES:
        raise HTTPException(404)
    headers = {"Content-Security-Policy": _POLICY, "Cache-Control": "no-cache"}
    return Response(_FILES[name].read_bytes(), headers=headers, media_type=_MEDIA_TYPES.get(PurePath(name).suffix))
