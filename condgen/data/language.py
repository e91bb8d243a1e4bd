"""What running text is like: whether it has spaces between its words, and where its sentences end."""

from collections.abc import Iterable
from itertools import islice

import regex
import sentencex

from condgen.errors import CondgenError
from condgen.interfaces.tokens import UNSPACED

SAMPLE = 1000  # texts that tell what a corpus is like
_UNSPACED = regex.compile(UNSPACED)
_SURROGATE = regex.compile(r"[\ud800-\udfff]")
_ORDINAL = regex.compile(r"\b\d\d?\. $")
_SENTENCE_START = regex.compile(r"(?<=[.!?] )\p{Ll}")
_SYLLABIC = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]")
_ENDS_UNSPACED = regex.compile(rf"(?:{_SYLLABIC.pattern}\p{{P}}*|[。！？」])$")


def lacks_spaces(texts: Iterable[str]) -> bool:
    """Whether the first texts are in a script such as Chinese or Thai, and have not been split into words.

    A metric that counts words should then count characters.
    """
    sample = list(islice(filter(str.strip, texts), SAMPLE))
    words = " ".join(sample).split()
    letters = "".join(words)
    unspaced = len(_UNSPACED.findall(letters))
    has_long_words = unspaced + len(_SYLLABIC.findall(letters)) > 7 * len(words)  # a syllable counts twice
    return unspaced > 0.3 * len(letters) and (has_long_words or len(words) < 1.5 * len(sample))


def split_sentences(text: str, language: str | None = None) -> list[str]:
    """Each with the white space after it. `language` is a code, which chooses the abbreviations that are known.

    Without one they are English, and "3." is taken for the ordinal that it is in many languages.
    """
    sentences: list[str] = []
    if not (code := regex.fullmatch(r"([a-z]{2,3})([-_].*)?", (language or "en").lower())):
        raise CondgenError(f"'{language:.40}' is no language's code. Give one such as de or pt-BR.")
    # A sentence is found by its capital, so a text that has none is given them.
    cased = _SENTENCE_START.sub(lambda letter: letter[0].upper()[0], text) if text.islower() else text
    end = 0
    for found in [] if _SURROGATE.search(text) else sentencex.segment(code[1], cased):  # those are refused later
        part, end = text[end : end + len(found)], end + len(found)
        follows_ordinal = sentences and not language and _ORDINAL.search(sentences[-1][-8:])
        if follows_ordinal or (sentences and not (part.strip() and sentences[-1].strip())):
            sentences[-1] += part
        else:
            sentences.append(part)
    return sentences or [text]


def separator(output: str, source: str) -> str:
    """What follows the output for a piece: the piece's line breaks, or else a space where the script has any."""
    breaks = "\n" * source[len(source.rstrip()) :].count("\n")
    return breaks or " " * bool(output and not _ENDS_UNSPACED.search(output[-10:]))
