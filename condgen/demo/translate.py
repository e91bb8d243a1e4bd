"""Synthetic Korean→English: a small grammar in which the two languages order their words differently."""

import random

_NOUNS = {
    "개": "dog", "고양이": "cat", "새": "bird", "말": "horse", "여우": "fox", "토끼": "rabbit",
    "곰": "bear", "늑대": "wolf", "학생": "student", "의사": "doctor", "아이": "child", "농부": "farmer",
}  # fmt: skip
_ADJECTIVES = {"작은": "small", "큰": "big", "늙은": "old", "배고픈": "hungry", "행복한": "happy"}
_INTRANSITIVE = {
    "짖었다": "barked", "잤다": "slept", "달렸다": "ran", "웃었다": "laughed", "울었다": "cried", "걸었다": "walked",
}  # fmt: skip
_TRANSITIVE = {
    "보았다": "saw",
    "쫓았다": "chased",
    "찾았다": "found",
    "도왔다": "helped",
    "좋아했다": "liked",
}
_PLACES = {"공원에서": "in the park", "집에서": "at home", "숲에서": "in the forest", "학교에서": "at school"}
_TIMES = {"어제": "yesterday", "오늘": "today"}
_HELD_OUT = ("개가 짖었다", "the dog barked")

_CONFIG = """\
# Korean to English, on synthetic sentences. Line N of a source file goes with line N of its target.
data:
  train: {source: train.ko, target: train.en}
  dev:   {source: dev.ko,   target: dev.en}
  test:  {source: test.ko,  target: test.en}
encoder: {type: text, hidden: 128}
decoder: {type: lstm, hidden: 128}
metrics: [bleu, exact_match]
train: {epochs: 6}
"""

Pair = tuple[str, str]


def files() -> dict[str, bytes]:
    rng = random.Random(0)
    pairs = list(dict.fromkeys([_HELD_OUT, *(_sentence(rng) for _ in range(4000))]))
    texts = {"task.yaml": _CONFIG}
    for split, rows in {"test": pairs[:100], "dev": pairs[100:200], "train": pairs[200:]}.items():
        for side, language in enumerate(["ko", "en"]):
            texts[f"{split}.{language}"] = "".join(row[side] + "\n" for row in rows)
    return {name: text.encode() for name, text in texts.items()}


def _sentence(rng: random.Random) -> Pair:
    transitive = rng.random() < 0.5
    subject = _noun_phrase(rng, "이", "가")
    thing = _noun_phrase(rng, "을", "를") if transitive else ("", "")
    verb = _pick(rng, _TRANSITIVE if transitive else _INTRANSITIVE)
    place, time = _pick(rng, _PLACES, 0.4), _pick(rng, _TIMES, 0.3)
    korean = [part[0] for part in (time, subject, place, thing, verb)]
    english = [part[1] for part in (subject, verb, thing, place, time)]
    return _join(*korean), _join(*english)


def _noun_phrase(rng: random.Random, after_consonant: str, after_vowel: str) -> Pair:
    adjective, noun = _pick(rng, _ADJECTIVES, 0.4), _pick(rng, _NOUNS)
    closed = (ord(noun[0][-1]) - ord("가")) % 28  # each syllable comes with 28 endings, and the first is none
    particle = after_consonant if closed else after_vowel
    return _join(adjective[0], noun[0] + particle), _join("the", adjective[1], noun[1])


def _pick(rng: random.Random, words: dict[str, str], chance: float = 1.0) -> Pair:
    return rng.choice(list(words.items())) if rng.random() < chance else ("", "")


def _join(*words: str) -> str:
    return " ".join(filter(None, words))
