"""What running text is like: whether it has spaces between its words, and where its sentences end."""

from collections.abc import Iterable
from itertools import accumulate, islice, pairwise

import regex
import sentencex

from condgen.errors import CondgenError
from condgen.interfaces.tokens import UNSPACED

SAMPLE = 1000  # texts that tell what a corpus is like
_UNSPACED = regex.compile(UNSPACED)
_LANGUAGE = regex.compile(r"([a-z]{2,3})([-_].*)?")
_SURROGATE = regex.compile(r"[\ud800-\udfff]")
_ORDINAL = regex.compile(r"\b\d\d?\. $")
_OPENER = regex.compile(r"(?i)(?:he|she|it|they|we|you|i|the|this|that|there|then|but|and|my|his|her)\b")
_ABBREVIATION = regex.compile(r"(?:\b[b-df-hj-np-tv-xz]{2,4}|\b(?:etc|ca|usw|inkl|evtl)|\.\p{Ll})\. $")
_SENTENCE_START = regex.compile(r"(?<=[.!?] )\p{Ll}")
_QUOTED = regex.compile(r'(\s*)["“„«]([^"“”„«»]*)["”“»](\W*)')
_LINE_START = regex.compile(r"(?<=\S[^\S\n]{0,80}\n\s{0,80})(?=[^\s\p{Ll}])")  # a wrapped line goes on in lower case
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

    Without one they are English, "3." is taken for the ordinal that it is in many languages, and a word with no vowel
    for an abbreviation. A line also ends a sentence, unless the next begins in lower case.
    """
    if not (code := _LANGUAGE.fullmatch((language or "en").lower())):
        raise CondgenError(f"'{language:.40}' is no language's code. Give one such as de or pt-BR.")
    if _SURROGATE.search(text):  # it is refused later
        return [text]
    # The segmenter finds a sentence by its capital, and none inside quotes. It is given a text of the same length.
    shown = _SENTENCE_START.sub(lambda letter: letter[0].upper()[0], text) if text.islower() else text
    shown = "{} {} {}".format(*quoted.groups()) if (quoted := _QUOTED.fullmatch(shown)) else shown
    sentences: list[str] = []
    for start, end in pairwise(accumulate(map(len, sentencex.segment(code[1], shown)), initial=0)):
        part = text[start:end]
        if sentences and (
            not (part.strip() and sentences[-1].strip()) or (not language and _goes_on(sentences[-1], part))
        ):
            sentences[-1] += part
        else:
            sentences.append(part)
    lines = [line for sentence in sentences for line in _LINE_START.split(sentence)]
    return lines if "".join(lines).strip() == text.strip() and lines else [text]


def _goes_on(sentence: str, following: str) -> bool:
    """Whether the full stop that ends `sentence` is more likely that of an ordinal or an abbreviation."""
    return not _OPENER.match(following) and any(end.search(sentence[-12:]) for end in (_ORDINAL, _ABBREVIATION))


def separator(output: str, source: str) -> str:
    """What follows the output for a piece: the piece's line breaks, or else a space where the script has any."""
    breaks = "\n" * source[len(source.rstrip()) :].count("\n")
    return breaks or " " * bool(output and not _ENDS_UNSPACED.search(output[-10:]))
