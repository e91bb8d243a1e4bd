"""Runs the HTTP server. Imports the `serve` extra only when it is called."""

import ipaddress
import os
import socket
import sys
from typing import TYPE_CHECKING, Any

from condgen.errors import CondgenError
from condgen.extras import import_extra

if TYPE_CHECKING:
    from condgen.inference.endpoint import Endpoint
    from condgen.inference.model import Model

_KEY = "CONDGEN_API_KEY"
_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "[::1]")
_MAX_CONNECTIONS = 512
_SECONDS_TO_STOP = 3  # for the requests in hand


def serve(
    model: "Model",
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    example: Any = None,
    fallback: "Model | Endpoint | str | os.PathLike[str] | None" = None,
    log: str | os.PathLike[str] | None = None,
    prompt: str | None = None,
) -> None:
    """Serves `model` over HTTP, and blocks until it is stopped. Needs the `serve` extra.

    The routes are POST /generate and /score, GET /model and /health, and OpenAI's POST /v1/chat/completions and
    GET /v1/models, with a page at /. Port 0 takes a free one. `example` is an input, as `generate` takes it, that the
    page offers and every client can read. For a model with several tasks, it is a dict of inputs by task. `fallback`
    is as for `Model.generate`, and `log` a file that its answers are appended to, in `format: chat`. `prompt` is
    the system prompt with which clients ask for the model's job, if the model does not remember it.

    If CONDGEN_API_KEY is set, clients must send that key. With a fallback, any `host` but a loopback one needs it.
    """
    uvicorn, routes, access = (
        import_extra(name, "serve") for name in ("uvicorn", "condgen.serving.app", "condgen.serving.access")
    )
    for task in model.config.tasks:
        model.generate([], task=task)  # refuses settings that no request could use
    app = routes.make_app(model, example, fallback, log, prompt)
    if key := os.environ.get(_KEY, "").strip():
        app.add_middleware(access.KeyCheck, key=key)
    with _listen(host.strip("[]"), port) as listener:
        address, port = listener.getsockname()[:2]
        if ipaddress.ip_address(address).is_loopback:
            app.add_middleware(access.HostCheck, hosts={*_LOOPBACK_NAMES, _in_url(host.lower()), _in_url(address)})
        elif fallback is not None and not key:
            raise CondgenError(
                f"At {address}, other machines could use the fallback at your cost. "
                f"Set {_KEY} to a secret that clients must send, or leave out --host."
            )
        print(f"Serving on http://{_in_url(host)}:{port}/ until Ctrl-C.", file=sys.stderr, flush=True)
        limits = {"limit_concurrency": _MAX_CONNECTIONS, "timeout_graceful_shutdown": _SECONDS_TO_STOP}
        # uvicorn's own log configuration would close every log file of the calling program.
        uvicorn.Server(uvicorn.Config(app, log_config=None, log_level="warning", **limits)).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise CondgenError(
            f"Port {port} of {host} cannot be used ({error}). Choose another --port or --host."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _in_url(host: str) -> str:
    return f"[{host.strip('[]')}]" if ":" in host else host
