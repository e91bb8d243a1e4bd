"""OpenAI's chat messages: what a request asks, and what an assistant's message answers."""

import json
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from condgen.errors import CondgenError

_SYSTEM_ROLES = "system", "developer"
_ROLES = *_SYSTEM_ROLES, "user", "assistant", "tool", "function"
_TEXT_PARTS = "text", "input_text", "output_text"
_REASONING_PARTS = "thinking", "redacted_thinking", "reasoning"
_THINKING_BEGINS = re.compile(r"\s*<think(ing)?>")
_THINKING_ENDS = re.compile(r"</think(ing)?>")
_FENCE = "```"
_LANGUAGE = re.compile(r"[\w+#.-]*[ \t]*\r?\n|json\b", re.IGNORECASE)  # as it follows an opening fence


@dataclass(frozen=True)
class Prompt:
    """A request of one turn. `system` is in NFC, with line feeds and no white space around it; empty if it has none."""

    system: str
    user: str


def read_prompt(messages: Any) -> Prompt:
    """The prompt of a request's `messages`. Raises for a conversation, and for content that is not text."""
    if not isinstance(messages, list) or not all(isinstance(message, Mapping) for message in messages):
        raise CondgenError("'messages' must be a list of objects, each with a 'role' and a 'content'.")
    if unknown := [message.get("role") for message in messages if message.get("role") not in _ROLES]:
        raise CondgenError(f"a message has the role {unknown[0]!r:.40}, which is none of: {', '.join(_ROLES)}.")
    turns = [message for message in messages if message.get("role") not in _SYSTEM_ROLES]
    if not any(message.get("role") == "user" for message in turns):
        raise CondgenError("no message has the role 'user', so there is no input.")
    if len(turns) > 1:
        roles = ", ".join(str(message.get("role")) for message in turns[:6])
        raise CondgenError(f"this is a conversation ({roles:.80}), and a model reads one message of the user.")
    system = "\n\n".join(_text(message).strip() for message in messages if message is not turns[0])
    return Prompt(as_system_prompt(system), _text(turns[0]))


def write_messages(
    system: str | None = None, user: str | None = None, assistant: str | None = None
) -> list[dict[str, str]]:
    """A message for each turn that has a text."""
    turns = {"system": system, "user": user, "assistant": assistant}
    return [{"role": role, "content": text} for role, text in turns.items() if text]


def as_system_prompt(text: str) -> str:
    """The form in which system prompts are stored and compared."""
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").strip())


def read_answer(message: Any) -> str:
    """An assistant's text, without reasoning and fences; or the arguments of its tool call, as JSON.

    Raises for a refusal, and for several calls.
    """
    if not isinstance(message, Mapping):
        raise CondgenError(f"expected a message with a 'role' and a 'content', not {message!r:.40}.")
    if message.get("refusal") or any(part.get("type") == "refusal" for part in _parts(message)):
        raise CondgenError("the assistant refused to answer.")
    if call := read_tool_call(message):
        arguments = call.get("arguments") or "{}"
        return arguments.strip() if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return _without_fence(_without_reasoning(_text(message)).strip())


def read_tool_call(message: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """The `name` and `arguments` of the function that an assistant's message calls, if it calls one."""
    calls = message.get("tool_calls") or [{"function": message.get("function_call")}]
    if not isinstance(calls, list) or len(calls) > 1:
        raise CondgenError("the assistant calls several tools, and a model writes one record.")
    function = calls[0].get("function") if isinstance(calls[0], Mapping) else None
    return function if isinstance(function, Mapping) else None


def _parts(message: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    content = message.get("content")
    parts = content if isinstance(content, list) else [] if content is None else [content]
    return [part if isinstance(part, Mapping) else {"type": "text", "text": part} for part in parts]


def _text(message: Mapping[str, Any]) -> str:
    parts = [part for part in _parts(message) if part.get("type") not in _REASONING_PARTS]
    for part in parts:
        if (kind := part.get("type", "text")) not in _TEXT_PARTS:
            raise CondgenError(f"a message has a part of the type {kind!r:.40}, and only text can be read.")
        if not isinstance(part.get("text"), str):
            raise CondgenError(f"a message's content must be text, not {message['content']!r:.40}.")
    return "\n".join(part["text"] for part in parts)


def _without_reasoning(text: str) -> str:
    """Some templates put the opening tag in the prompt. Reasoning that never ends leaves no answer."""
    begins, ends = _THINKING_BEGINS.match(text), _THINKING_ENDS.search(text)
    if ends and (begins or ("<think" not in text[: ends.start()] and text.startswith("\n", ends.end()))):
        return text[ends.end() :]
    return "" if begins else text


def _without_fence(text: str) -> str:
    """What the text's one fence holds, if that is all of the text, or a JSON object with remarks around it."""
    if text.count(_FENCE) != 2:
        return text
    before, inside, after = text.split(_FENCE)
    inside = inside[language.end() :] if (language := _LANGUAGE.match(inside)) else inside
    is_object = language and language[0].strip().lower() in ("json", "") and inside.lstrip().startswith("{")
    return inside.strip() if is_object or not (before or after) else text
