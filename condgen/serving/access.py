"""Who may use the server, and how a refusal is written."""

import hmac
import json
import re
from collections.abc import Collection, Mapping

from fastapi import Request, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from condgen.serving import completions, page

_CODES = {401: "invalid_api_key"}


def is_openai(scope: Scope) -> bool:
    return bool(scope["path"].startswith("/v1/"))


def refusal(scope: Scope, status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    """An error in OpenAI's shape under /v1, and else as {"detail": message}."""
    message = message[:2000]
    body = completions.error(status, message, _CODES.get(status)) if is_openai(scope) else {"detail": message}
    return Response(json.dumps(body), status, headers, "application/json")


class HostCheck:
    """Refuses a request that calls the server by another name than one of `hosts`. That stops DNS rebinding."""

    def __init__(self, app: ASGIApp, hosts: Collection[str]) -> None:
        self.app, self.hosts = app, hosts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        respond = self.app
        if scope["type"] == "http":
            host = re.sub(r":\d+$", "", Request(scope).headers.get("host", "")).lower()
            if host not in self.hosts:
                respond = refusal(scope, 400, f"The Host must be one of {', '.join(sorted(self.hosts))}.")
        await respond(scope, receive, send)


class KeyCheck:
    """Refuses a request that lacks the key, unless it is for the page, which then asks for it."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self.app, self.key = app, key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        respond = self.app
        if scope["type"] == "http" and scope["path"] not in page.PATHS:
            scheme, _, key = Request(scope).headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(key.strip().encode("latin-1"), self.key):
                message = "The API key is missing or wrong. Send this server's, as 'Authorization: Bearer KEY'."
                respond = refusal(scope, 401, message, {"WWW-Authenticate": "Bearer"})
        await respond(scope, receive, send)
