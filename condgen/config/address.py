"""The address of a server that speaks OpenAI's chat completions."""

import re
from urllib.parse import urlsplit

from condgen.errors import CondgenError


def is_address(name: object) -> bool:
    """Whether a teacher or a fallback is named by a URL, and not by a folder."""
    return isinstance(name, str) and bool(re.match(r"\s*https?://", name, re.IGNORECASE))


def base_url(address: str) -> str:
    """The address without the route of chat completions. One that may hold a key is refused, and not repeated."""
    if re.search(r"[@?#]", str(address)):
        raise CondgenError(
            "The address holds a user, a password or a query, which logs would show. "
            "Leave those out, and set the key in the environment, as OPENAI_API_KEY."
        )
    try:
        parts = urlsplit(url := str(address).strip())
        is_valid = is_address(address) and parts.hostname and parts.port != 0 and url.isprintable() and " " not in url
    except ValueError:
        is_valid = False
    if not is_valid:
        raise CondgenError(f"{address!r:.80} is no address. Write it as in http://127.0.0.1:8080/v1.")
    return parts.geturl().rstrip("/").removesuffix("/chat/completions")
