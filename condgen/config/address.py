"""The address of a server that speaks OpenAI's chat completions, and the file of its prompt."""

import hashlib
import re
from pathlib import Path
from urllib.parse import urlsplit

from condgen.errors import CondgenError
from condgen.textfile import read_text

MAX_PROMPT = 1_000_000  # bytes
MAX_PARALLEL = 256


class Address:
    """An address that the user has named. No JSON gives one, so a stored configuration has none to call."""

    def __init__(self, url: str) -> None:
        self.url = base_url(url)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Address) and self.url == other.url

    def __repr__(self) -> str:
        return f"Address({self.url!r})"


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


def server_digest(url: str) -> str:
    """What stands for an address in a cache's key, and in a stored configuration."""
    return hashlib.sha256(url.encode()).hexdigest()[:16]


def read_prompt_file(path: Path) -> str:
    text = read_text(path, "utf-8", limit=MAX_PROMPT, advice="Shorten the prompt.", remedy="Save it as UTF-8.").strip()
    if not text:
        raise CondgenError(f"{path} is empty. Write the system prompt into it, or leave it out.")
    return text
