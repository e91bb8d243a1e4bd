"""Characters that a pretrained tokenizer lacks or misreads, and the plainer text that can stand in for each."""

import unicodedata
from collections.abc import Iterator

from condgen_pretrained.hub import require

_EQUIVALENTS = {"{": "(", "}": ")", "`": "'"}
_LOOKALIKES = _EQUIVALENTS | {"<": "(", ">": ")", "\\": "/", "^": "*", "~": "-", "\n": ";", "\t": "|", " ": "▁"}
_NUMBER_FORMS = ("<fraction>", "<super>", "<sub>", "<circle>")


def is_number_form(character: str) -> bool:
    """Whether NFKC would change its meaning, as it turns 10² into 102, and 2½ into 21⁄2."""
    is_form = unicodedata.decomposition(character).startswith(_NUMBER_FORMS)
    return is_form and not unicodedata.normalize("NFKC", character).isalpha()


def is_in_another_script(character: str) -> bool:
    """Whether it is a letter, and no Latin one."""
    return character.isalpha() and "LATIN" not in unicodedata.name(character, "")


def paraphrases(character: str) -> Iterator[str]:
    """Plain texts that say what the character does, best first: ř is r, ½ is 1/2, and ≤ is its name."""
    if character in _EQUIVALENTS:
        yield _EQUIVALENTS[character]
    elif unicodedata.decomposition(character).startswith("<fraction>"):
        yield f" {_transliterate(character)}"
    elif unicodedata.category(character)[0] in "LMNP" and not is_number_form(character):
        yield _transliterate(character)
    yield f" {unicodedata.name(character, f'U+{ord(character):04X}').lower()} "


def lookalike(character: str) -> str:
    """Common characters that are used much as this one is, whatever they mean."""
    plain = _transliterate(character) or character
    return "".join(_LOOKALIKES.get(part, part) for part in plain)


def _transliterate(character: str) -> str:
    return require("anyascii").anyascii(character)
