"""The demo's six synthetic tasks. Each is a YAML file with its data, trains in seconds and needs no network."""

import csv
import io
import json
import wave
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random

import numpy as np
from PIL import Image, ImageDraw

from condgen.atomic import write_atomically
from condgen.errors import CondgenError

Files = Iterator[tuple[str, str | bytes]]  # names and contents
Pair = tuple[str, str]
_SPLIT_SIZES = {"test": 100, "dev": 50, "train": 2000}


def write_job(name: str, folder: Path) -> Path:
    """Writes the files of one of the `JOBS`, and returns the path of its YAML. Never replaces an edited file."""
    files = {folder / file: data.encode() if isinstance(data, str) else data for file, data in JOBS[name](Random(0))}
    for path, data in files.items():
        if path.exists() and path.read_bytes() != data:
            raise CondgenError(f"{path} is not as the demo writes it. Move it, or choose another --out.")
    with ThreadPoolExecutor(32) as pool:  # each write waits for the disk, and there are hundreds of pictures
        list(pool.map(write_atomically, files, files.values()))
    return folder / "task.yaml"


_NOUNS = {
    "개": "dog", "고양이": "cat", "새": "bird", "말": "horse", "여우": "fox", "토끼": "rabbit",
    "곰": "bear", "늑대": "wolf", "학생": "student", "의사": "doctor", "아이": "child", "농부": "farmer",
}  # fmt: skip
_ADJECTIVES = {"작은": "small", "큰": "big", "늙은": "old", "배고픈": "hungry", "행복한": "happy"}
_INTRANSITIVE = {
    "짖었다": "barked", "잤다": "slept", "달렸다": "ran", "웃었다": "laughed", "울었다": "cried", "걸었다": "walked",
}  # fmt: skip
_TRANSITIVE = {"보았다": "saw", "쫓았다": "chased", "찾았다": "found", "도왔다": "helped", "좋아했다": "liked"}
_PLACES = {"공원에서": "in the park", "집에서": "at home", "숲에서": "in the forest", "학교에서": "at school"}
_TIMES = {"어제": "yesterday", "오늘": "today"}
_HELD_OUT = ("개가 짖었다", "the dog barked")
_TRANSLATE = """\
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


def _translate(rng: Random) -> Files:
    """Korean to English, from a small grammar in which the two languages order their words differently."""
    yield "task.yaml", _TRANSLATE
    pairs = list(dict.fromkeys([_HELD_OUT, *(_sentence(rng) for _ in range(4000))]))
    for split, rows in {"test": pairs[:100], "dev": pairs[100:200], "train": pairs[200:]}.items():
        for side, language in enumerate(["ko", "en"]):
            yield f"{split}.{language}", "".join(row[side] + "\n" for row in rows)


def _sentence(rng: Random) -> Pair:
    transitive = rng.random() < 0.5
    subject = _noun_phrase(rng, "이", "가")
    thing = _noun_phrase(rng, "을", "를") if transitive else ("", "")
    verb = _pick(rng, _TRANSITIVE if transitive else _INTRANSITIVE)
    place, time = _pick(rng, _PLACES, 0.4), _pick(rng, _TIMES, 0.3)
    korean = [part[0] for part in (time, subject, place, thing, verb)]
    english = [part[1] for part in (subject, verb, thing, place, time)]
    return _join(*korean), _join(*english)


def _noun_phrase(rng: Random, after_consonant: str, after_vowel: str) -> Pair:
    adjective, noun = _pick(rng, _ADJECTIVES, 0.4), _pick(rng, _NOUNS)
    closed = (ord(noun[0][-1]) - ord("가")) % 28  # each syllable comes with 28 endings, and the first is none
    particle = after_consonant if closed else after_vowel
    return _join(adjective[0], noun[0] + particle), _join("the", adjective[1], noun[1])


def _pick(rng: Random, words: dict[str, str], prob: float = 1.0) -> Pair:
    return rng.choice(list(words.items())) if rng.random() < prob else ("", "")


def _join(*words: str) -> str:
    return " ".join(filter(None, words))


_OPENINGS = ["", "In a statement on Monday, ", "After weeks of talks, ", "To the surprise of analysts, "]
_CLOSINGS = ["", " It gave no details.", " Its shares did not move.", " A spokesman declined to say more."]
_SUMMARIZE = """\
# A headline for each synthetic story. The names and numbers are new, so the decoder must copy them.
data:
  source: story
  target: headline
  train: train.jsonl
  dev: dev.jsonl
  test: test.jsonl
encoder: {type: text, hidden: 64}
decoder: {type: lstm, hidden: 64, copy: true}
metrics: [rouge1, exact_match]
train: {epochs: 4}
"""


def _summarize(rng: Random) -> Files:
    yield "task.yaml", _SUMMARIZE
    for split, count in _SPLIT_SIZES.items():
        yield f"{split}.jsonl", "".join(json.dumps(_story(rng)) + "\n" for _ in range(count))


def _story(rng: Random) -> dict[str, str]:
    firm, other, number = _invent_name(rng), _invent_name(rng), rng.randint(2, 999)
    news, headline = rng.choice(
        [
            (f"has agreed to acquire {other} Ltd for {number} million dollars", f"to buy {other}"),
            (f"plans to dismiss {number} workers at its plant in {other}", f"cuts {number} jobs"),
            (f"will open {number} new stores with the help of {other} Bank", f"opens {number} stores"),
            (f"has filed a suit against {other} Inc over {number} patents", f"sues {other}"),
        ]
    )
    story = f"{rng.choice(_OPENINGS)}{firm} Corp said that it {news}.{rng.choice(_CLOSINGS)}"
    return {"story": story, "headline": f"{firm} {headline}"}


def _invent_name(rng: Random) -> str:
    """A made-up name, which a model can only get right by copying."""
    syllables = (rng.choice("bdfgklmnprstvz") + rng.choice("aeiou") for _ in range(rng.randint(2, 3)))
    return ("".join(syllables) + rng.choice(["", "n", "r", "x", "l"])).capitalize()


_DESCRIBE = """\
# A sentence for each row of a synthetic table. The model must compare the scores, and copy the names.
data:
  source: "*"
  target: report
  train: train.csv
  dev: dev.csv
  test: test.csv
encoder: {type: table, hidden: 64}
decoder: {type: lstm, hidden: 64, copy: true, tokenizer: words}
metrics: [exact_match, invented_numbers]
train: {epochs: 5}
"""


def _describe(rng: Random) -> Files:
    yield "task.yaml", _DESCRIBE
    for split, count in _SPLIT_SIZES.items():
        table, header = io.StringIO(), ["home", "home score", "away", "away score", "report"]
        csv.writer(table, lineterminator="\n").writerows([header, *(_match(rng) for _ in range(count))])
        yield f"{split}.csv", table.getvalue()


def _match(rng: Random) -> list[object]:
    home, away = _invent_name(rng), _invent_name(rng)
    ours, theirs = rng.sample(range(60, 130), 2)
    if ours > theirs:
        return [home, ours, away, theirs, f"{home} beat {away} at home, {ours} to {theirs}."]
    return [home, ours, away, theirs, f"{away} beat {home} on the road, {theirs} to {ours}."]


_EXTRACT = """\
# A record for each synthetic booking: a label, a name that is copied, a number, a boolean and a list.
data:
  source: request
  target: booking
  train: train.jsonl
  dev: dev.jsonl
  test: test.jsonl
encoder: {type: text, hidden: 64}
decoder: {type: lstm, hidden: 64, copy: true, tokenizer: {type: record, schema: booking.schema.json}}
metrics: [exact_match, field_f1]
train: {epochs: 3}
"""
_ACTIONS = {"book": ["Book", "Please reserve", "I need"], "cancel": ["Cancel", "Please drop", "I no longer need"]}
_EXTRAS = {"cake": "a cake", "flowers": "some roses", "parking": "room for a car"}
_BOOKING = {
    "type": "object",
    "properties": {
        "action": {"enum": list(_ACTIONS)},
        "name": {"type": "string"},
        "guests": {"type": "integer", "minimum": 1, "maximum": 8},
        "outside": {"type": "boolean"},
        "extras": {"type": "array", "items": {"enum": list(_EXTRAS)}, "uniqueItems": True},
    },
    "required": ["action", "name", "guests"],
    "additionalProperties": False,
}
_COUNTS = ["one", "two", "three", "four", "five", "six", "seven", "eight"]


def _extract(rng: Random) -> Files:
    yield "task.yaml", _EXTRACT
    yield "booking.schema.json", json.dumps(_BOOKING, indent=2) + "\n"
    for split, count in _SPLIT_SIZES.items():
        yield f"{split}.jsonl", "".join(json.dumps(_booking(rng)) + "\n" for _ in range(count))


def _booking(rng: Random) -> dict[str, object]:
    action, name, guests = rng.choice(list(_ACTIONS)), _invent_name(rng), rng.randint(1, len(_COUNTS))
    booking: dict[str, object] = {"action": action, "name": name, "guests": guests}
    details = [f"for {rng.choice([guests, _COUNTS[guests - 1]])}", f"under the name {name}"]
    if (outside := rng.choice([True, False, None])) is not None:
        booking["outside"] = outside
        details.append("on the terrace" if outside else "indoors")
    if extras := [extra for extra in _EXTRAS if rng.random() < 0.25]:
        booking["extras"] = extras
        details.append("with " + " and ".join(map(_EXTRAS.__getitem__, extras)))
    rng.shuffle(details)
    return {"request": f"{rng.choice(_ACTIONS[action])} a table {' '.join(details)}.", "booking": booking}


_SIDE = 32
_COLOURS = ["red", "green", "blue", "orange"]
_CORNERS = {"triangle": 3, "square": 4, "circle": 24}
_CAPTION = """\
# A caption for each synthetic picture, by a small network that is trained from scratch.
data:
  source: picture
  target: caption
  train: train.csv
  dev: dev.csv
  test: test.csv
encoder: {type: image, backbone: cnn, size: 32, hidden: 64}
decoder: {type: lstm, hidden: 64, tokenizer: words}
metrics: [bleu4, exact_match]
train: {epochs: 8}
"""


def _caption(rng: Random) -> Files:
    yield "task.yaml", _CAPTION
    # BMP is uncompressed, so that its bytes are the same everywhere.
    yield from _files_with_texts("picture,caption", "pictures/{}.bmp", 800, lambda: _draw(rng))


def _files_with_texts(header: str, name: str, train: int, make: Callable[[], tuple[bytes, str]]) -> Files:
    """For each split, files whose names follow the pattern `name`, and a CSV file that pairs each with its text."""
    for split, count in {"test": 50, "dev": 50, "train": train}.items():
        rows = [f"{header}\n"]
        for number in range(count):
            file, (data, text) = name.format(f"{split}-{number}"), make()
            rows.append(f"{file},{text}\n")
            yield file, data
        yield f"{split}.csv", "".join(rows)


def _draw(rng: Random) -> tuple[bytes, str]:
    colour, shape, ground = rng.choice(_COLOURS), rng.choice(list(_CORNERS)), rng.choice(["black", "white"])
    radius = rng.randint(10, 13)
    x, y = (rng.randint(radius, _SIDE - radius) for _ in range(2))
    picture, file = Image.new("RGB", (_SIDE, _SIDE), ground), io.BytesIO()
    ImageDraw.Draw(picture).regular_polygon((x, y, radius), _CORNERS[shape], fill=colour)
    picture.save(file, "BMP")
    return file.getvalue(), f"one {colour} {shape} on a {ground} ground"


_RATE = 8000
_NOTES = {"do": 523, "re": 659, "mi": 831, "fa": 1047, "sol": 1319}  # in hertz
_TRANSCRIBE = """\
# The notes of each synthetic tune. Recordings of speech, with their transcripts, are given in the same way.
data:
  source: sound
  target: notes
  train: train.csv
  dev: dev.csv
  test: test.csv
encoder: {type: audio, hidden: 64, layers: 1, augment: false}   # a masked note could not be guessed
decoder: {type: lstm, hidden: 64, tokenizer: words}
metrics: [wer, exact_match]
train: {epochs: 8}
"""


def _transcribe(rng: Random) -> Files:
    yield "task.yaml", _TRANSCRIBE
    yield from _files_with_texts("sound,notes", "sounds/{}.wav", 400, lambda: _play(rng))


def _play(rng: Random) -> tuple[bytes, str]:
    """A tune and its notes. Triangle waves in integers, so that the bytes are the same everywhere."""
    notes = rng.sample(list(_NOTES), rng.randint(2, 4))
    phases = [np.arange(rng.randint(800, 1400)) * _NOTES[note] % _RATE for note in notes]
    samples = (abs(np.concatenate(phases) - _RATE // 2) - _RATE // 4) * rng.randint(2, 8)
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, _RATE, 0, "NONE", ""))
        sound.writeframes(samples.astype(np.int16).tobytes())
    return file.getvalue(), " ".join(notes)


JOBS = {
    "translate": _translate,
    "summarize": _summarize,
    "describe": _describe,
    "extract": _extract,
    "caption": _caption,
    "transcribe": _transcribe,
}
NEEDS = {"transcribe": ("soundfile", "audio")}  # a module, and the extra that installs it
