"""Puts a model on a port."""

import socket
import sys

from condgen.errors import CondgenError
from condgen.extras import import_extra
from condgen.inference.model import Model

_LOOPBACK = ["127.0.0.1", "localhost"]
_MAX_CONNECTIONS = 512


def serve(model: Model, *, host: str = "127.0.0.1", port: int = 8000) -> None:
    """Serves until it is stopped. Port 0 takes a free one. Needs the `serve` extra."""
    uvicorn, app = import_extra("uvicorn", "serve"), import_extra("condgen.serving.app", "serve").make_app(model)
    for task in model.config.tasks:
        model.generate([], task=task)  # refuses search settings that no request could use
    if host in _LOOPBACK:  # so that no web page can reach it under a name of its own
        app.add_middleware(
            import_extra("starlette.middleware.trustedhost", "serve").TrustedHostMiddleware, allowed_hosts=_LOOPBACK
        )
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise CondgenError(
            f"Port {port} of {host} cannot be used ({error}). Choose another --port or --host."
        ) from None
    with listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        print(f"Serving on http://{host}:{listener.getsockname()[1]}/ until Ctrl-C.", file=sys.stderr, flush=True)
        uvicorn.Server(uvicorn.Config(app, log_level="warning", limit_concurrency=_MAX_CONNECTIONS)).run([listener])
