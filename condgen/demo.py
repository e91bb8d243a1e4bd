"""The demo's six synthetic tasks. Each is a YAML file with its data, trains in seconds and needs no network.

The data varies as a visitor's first inputs do: in their names, numbers, letter case, word order and wording.
"""

import csv
import io
import json
import re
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
_SPLIT_SIZES = {"test": 100, "dev": 200, "train": 2000}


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
encoder: {type: text, hidden: 96}
decoder: {type: lstm, hidden: 96}
metrics: [exact_match, bleu]
train: {epochs: 3, batch_tokens: 600, dropout: 0.1, precision: fp32}   # bf16 only speeds up larger models
"""


def _translate(rng: Random) -> Files:
    """Korean to English, from a small grammar in which the two languages order their words differently."""
    yield "task.yaml", _TRANSLATE
    pairs = list(dict.fromkeys([_HELD_OUT, *(_sentence(rng) for _ in range(4000))]))
    for split, rows in {"test": pairs[:100], "dev": pairs[100:300], "train": pairs[300:]}.items():
        for side, language in enumerate(["ko", "en"]):
            yield f"{split}.{language}", "".join(row[side] + "\n" for row in rows)


def _sentence(rng: Random) -> Pair:
    transitive = rng.random() < 0.5
    subject = _noun_phrase(rng, *rng.choice(["이가", "은는"]))
    thing = _noun_phrase(rng, "을", "를") if transitive else ("", "")
    verb = _pick(rng, _TRANSITIVE if transitive else _INTRANSITIVE)
    place, time = _pick(rng, _PLACES, 0.4), _pick(rng, _TIMES, 0.3)
    korean = [part[0] for part in (time, subject, place, thing)]
    if rng.random() < 0.4:  # particles tell the roles, so only the verb's place is fixed
        rng.shuffle(korean)
    korean.append(verb[0].removesuffix("다") + rng.choice(["다", "다", "어요", "습니다"]))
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


_DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
_OPENINGS = ["", "", "", "In a statement, ", "On {day}, ", "After weeks of talks, ", "To the surprise of analysts, "]
_SAYS = [
    "",
    "",
    "said it",
    "said that it",
    "said on {day} that it",
    "announced on {day} it",
    "announced that it",
    "says it",
]
_WILL = ["will", "plans to", "is to", "is going to", "has agreed to", "wants to", "would"]
_VERBS = {  # by the headline's own verb, the forms of those that a story may use
    "to buy": ["buy/buys/bought/buying", "acquire/acquires/acquired/acquiring"],
    "cuts": ["cut/cuts/cut/cutting", "dismiss/dismisses/dismissed/dismissing", "lay off/lays off/laid off/laying off"],
    "opens": ["open/opens/opened/opening"],
    "sues": ["sue/sues/sued/suing", "file suit against/files suit against/filed a suit against/filing a suit against"],
}
_ENDINGS = ["", "", "", " next year", " this year", " on {day}", " by the end of the month"]
_CLOSINGS = ["", "", "", " It gave no details.", " Its shares did not move.", " A spokesman declined to say more."]
_SUMMARIZE = """\
# A headline for each synthetic story. The names and numbers are new, so the decoder must copy them.
data:
  source: story
  target: headline
  train: train.jsonl
  dev: dev.jsonl
  test: test.jsonl
encoder: {type: text, hidden: 64, tokenizer: words}
decoder: {type: lstm, hidden: 64, copy: true, tokenizer: words}
metrics: [rouge1, exact_match]
train: {epochs: 4, batch_tokens: 300, dropout: 0.1, precision: fp32}   # bf16 only speeds up larger models
"""


def _summarize(rng: Random) -> Files:
    yield "task.yaml", _SUMMARIZE
    for split, count in _SPLIT_SIZES.items():
        yield f"{split}.jsonl", "".join(json.dumps(_story(rng)) + "\n" for _ in range(count))


def _story(rng: Random) -> dict[str, str]:
    firm, other = _invent_name(rng), _invent_name(rng)
    count = rng.randint(2, 10 ** rng.randint(1, 5))
    number = rng.choice([str(count), f"{count:,}"])
    price = rng.choice([f"{number} million dollars", f"${count % 100}.{count % 7} billion", f"{number} million euros"])
    staff, stores = rng.choice(["workers", "jobs", "employees"]), rng.choice(["new stores", "stores", "shops"])
    place = f"{rng.choice(['in', 'in', 'across', 'at its plant in'])} {other}"
    verb, subject, thing, detail = rng.choice(
        [
            ("to buy", other, _company(rng, other), f"for {price}"),
            ("cuts", f"{number} jobs", f"{number} {staff}", place),
            ("opens", f"{number} stores", f"{number} {stores}", place),
            ("sues", other, _company(rng, other), f"over {number} patents"),
        ]
    )
    do, does, done, doing = rng.choice(_VERBS[verb]).split("/")
    action = rng.choice([*[f"{rng.choice(_WILL)} {do}"] * 3, does, done, f"has {done}", f"is {doing}"])
    news = _join(_company(rng, firm), rng.choice(_SAYS), action, thing, rng.choice([detail, detail, ""]))
    story = f"{rng.choice(_OPENINGS)}{news}{rng.choice(_ENDINGS)}".rstrip(".") + f".{rng.choice(_CLOSINGS)}"
    story, headline = _as_typed(rng, story.format(day=rng.choice(_DAYS)), f"{firm} {verb} {subject}")
    return {"story": story, "headline": headline}


def _company(rng: Random, name: str) -> str:
    return _join(name, rng.choice(["", "", "", "Corp", "Inc", "Inc.", "Ltd"]))


def _as_typed(rng: Random, sentence: str, copied: str) -> Pair:
    """Now and then without the final stop; and in small letters, as is then what is `copied` from it."""
    sentence = sentence.removesuffix(".") if rng.random() < 0.3 else sentence
    return (sentence.lower(), copied.lower()) if rng.random() < 0.2 else (sentence, copied)


_ONSETS = [*"bcdfghjklmnprstvwyz", "", "ch", "sh", "th", "br", "st", "fr", "sm", "qu"]
_VOWELS = [*"aeiou" * 3, "y", "ee", "ia", "ou", "é", "ü"]
_CODAS = ["", "", "", *"nrxlsdtkm", "ng", "th", "ll", "rt"]


def _invent_name(rng: Random) -> str:
    """A made-up name of up to three words, which a model can only get right by copying."""
    words = [_invent_word(rng) for _ in range(rng.choice([1, 1, 1, 2, 2, 2, 3]))]
    return rng.choice([" "] * 12 + ["-", " of ", " & "]).join(words[:2]) + "".join(f" {word}" for word in words[2:])


def _invent_word(rng: Random) -> str:
    syllables = (rng.choice(_ONSETS) + rng.choice(_VOWELS) for _ in range(rng.choice([1, 2, 2, 2, 3])))
    word = "".join(syllables) + rng.choice(_CODAS)
    return rng.choice([word.capitalize()] * 37 + [word[:3].upper()] * 2 + [f"O'{word.capitalize()}"])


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
train: {epochs: 5, batch_tokens: 600, dropout: 0.1, precision: fp32}   # bf16 only speeds up larger models
"""


def _describe(rng: Random) -> Files:
    yield "task.yaml", _DESCRIBE
    for split, count in _SPLIT_SIZES.items():
        table, header = io.StringIO(), ["home", "home score", "away", "away score", "report"]
        csv.writer(table, lineterminator="\n").writerows([header, *(_match(rng) for _ in range(count))])
        yield f"{split}.csv", table.getvalue()


def _match(rng: Random) -> list[object]:
    home, away = _invent_name(rng), _invent_name(rng)
    if rng.random() < 0.1:  # two clubs of one town
        away = f"{home.split()[0]} {_invent_word(rng)}"
    if rng.random() < 0.15:  # a number or a full stop in a name
        home, away = rng.sample([rng.choice(["{} 04", "{} 96", "1. {}", "St. {}"]).format(home), away], 2)
    most = rng.choice([5, 30, 150])
    ours = rng.randint(0, most)
    theirs = rng.choice([rng.randint(0, most)] * 4 + [ours, ours + 1, abs(ours - 1)])
    if ours == theirs:
        return [home, ours, away, theirs, f"{home} drew with {away}, {ours} to {theirs}."]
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
train: {epochs: 4, batch_tokens: 450, dropout: 0.1, precision: fp32}   # bf16 only speeds up larger models
"""
_GREETINGS = [*[""] * 8, "Hi,", "Hello!", "Hey", "Good evening.", "Sorry,"]
_WISHES = ["", "", "", "please", "I want to", "I'd like to", "we would like to", "I need to", "can I", "could you"]
_ACTIONS = {  # the ways to ask for each, in which {} is a wish
    "book": ["{} book a", "{} reserve a", "{} make a", "{} get a", "I need a", "we want a", "do you have a", "a", ""],
    "cancel": ["{} cancel the", "{} cancel my", "{} cancel our", "{} cancel", "{} drop the", "I no longer need a"],
}
_NAMED = ["under the name {}", "under {}", "for {}", "in the name of {}", "- name {}"]
_INTRODUCED = ["my name is {}", "the name is {}", "this is {}", "I'm {}", "I am {}"]
_SEATED = {True: ["on the terrace", "outside", "outdoors", "in the garden"], False: ["indoors", "inside"]}
_EXTRAS = {"cake": ["a cake", "cake"], "flowers": ["some roses", "flowers"], "parking": ["room for a car", "parking"]}
_DATES = ["please", "today", "tonight", "for tonight", "tomorrow", "for tomorrow", "on {}", "for {}", "next {}"]
_HOURS = ["at {}", "at {}pm", "at {} pm", "at {}:30", "at {} o'clock"]
_BOOKING = {
    "type": "object",
    "properties": {
        "action": {"enum": list(_ACTIONS)},
        "name": {"type": "string"},
        "guests": {"type": "integer", "minimum": 1, "maximum": 20},
        "outside": {"type": "boolean"},
        "extras": {"type": "array", "items": {"enum": list(_EXTRAS)}, "uniqueItems": True},
    },
    "required": ["action"],
    "additionalProperties": False,
}
_COUNTS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"]


def _extract(rng: Random) -> Files:
    yield "task.yaml", _EXTRACT
    yield "booking.schema.json", json.dumps(_BOOKING, indent=2) + "\n"
    for split, count in _SPLIT_SIZES.items():
        yield f"{split}.jsonl", "".join(json.dumps(_booking(rng)) + "\n" for _ in range(count))


def _booking(rng: Random) -> dict[str, object]:
    action, guests = rng.choice(list(_ACTIONS)), rng.randint(1, 20)
    name = _invent_name(rng) if rng.random() < 0.7 else ""
    booking: dict[str, object] = {"action": action}
    details = [rng.choice(_DATES).format(rng.choice(_DAYS))] if rng.random() < 0.4 else []
    if rng.random() < 0.4:
        details.append(rng.choice(_HOURS).format(rng.randint(1, 12)))
    if rng.random() < 0.2:  # so that not every unknown word is taken for a name
        details.append(f"{rng.choice(['by the', 'near the', 'for a', 'for our', 'this'])} {_invent_word(rng).lower()}")
    if rng.random() < 0.8:
        booking["guests"] = guests
        count = rng.choice([guests, *_COUNTS[guests - 1 : guests]])
        details.append(f"for {count}{rng.choice(['', '', '', ' people', ' people', ' guests', ' persons'])}")
    if (outside := rng.choice([True, False, None, None])) is not None:
        booking["outside"] = outside
        details.append(rng.choice(_SEATED[outside]))
    if extras := [extra for extra in _EXTRAS if rng.random() < 0.2]:
        booking["extras"] = extras
        details.append("with " + " and ".join(rng.choice(_EXTRAS[extra]) for extra in rng.sample(extras, len(extras))))
    request, name = _as_typed(rng, _request(rng, action, name, details), name)
    return {"request": request, "booking": booking | ({"name": name} if name else {})}


def _request(rng: Random, action: str, name: str, details: list[str]) -> str:
    """The details come in any order. The name, if there is one, is among them or has a sentence of its own."""
    is_introduced = bool(name) and rng.random() < 0.35
    if name and not is_introduced:
        details = [*details, rng.choice(_NAMED).format(name)]
    asking = rng.choice(_ACTIONS[action]).format(rng.choice(_WISHES)).strip()
    thing = rng.choice(["table", "table", "reservation", "booking"])
    sentences = [_join(asking, thing, *rng.sample(details, len(details))).replace(" - ", ", ")]
    if is_introduced:
        sentences.insert(rng.choice([0, 1, 1]), rng.choice(_INTRODUCED).format(name))
    text = _join(rng.choice(_GREETINGS), rng.choice([", ", ". ", ". ", "? "]).join(sentences) + rng.choice("...?!"))
    text = re.sub(r"(^|[.?!] )\w", lambda start: start[0].upper(), text)
    return _join(text, rng.choice([*[""] * 10, "Thanks!", "Thank you."]))


_SIDE = 32
_COLOURS = {  # the shades that paint programs offer
    "red": ["#ff0000", "#ed1c24", "#b01010"],
    "green": ["#008000", "#00ff00", "#22b14c"],
    "blue": ["#0000ff", "#3f48cc", "#00a2e8"],
    "orange": ["#ffa500", "#ff7f27"],
    "yellow": ["#ffff00", "#fff200"],
}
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
train: {epochs: 8, batch_tokens: 200, dropout: 0, precision: fp32}   # bf16 only speeds up larger models
"""


def _caption(rng: Random) -> Files:
    yield "task.yaml", _CAPTION
    # BMP is uncompressed, so that its bytes are the same everywhere.
    yield from _files_with_texts("picture,caption", "pictures/{}.bmp", 1200, lambda: _draw(rng))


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
    colour, ground = rng.choice(list(_COLOURS)), rng.choice(["black", "white"])
    shape, width = rng.choice(["triangle", "square", "circle"]), rng.randint(13, 26)
    height = min(max(width + rng.randint(-6, 6), 13), 28)  # a picture that is not square gets stretched
    left, top = rng.randint(1, _SIDE - 2 - width), rng.randint(1, _SIDE - 2 - height)
    right, bottom = left + width, top + height
    picture, file = Image.new("RGB", (_SIDE, _SIDE), ground), io.BytesIO()
    pen, shade = ImageDraw.Draw(picture), rng.choice(_COLOURS[colour])
    if shape == "triangle":
        pen.polygon([(left, bottom), (right, bottom), (left + width // 2, top)], shade)
    else:
        (pen.rectangle if shape == "square" else pen.ellipse)((left, top, right, bottom), shade)
    picture.save(file, "BMP")
    return file.getvalue(), f"one {colour} {shape} on a {ground} ground"


_RATE = 8000
_SINE = (2000 * np.sin(2 * np.pi * np.arange(_RATE) / _RATE)).round().astype(int)  # integers give equal bytes anywhere
_NOTES = {"do": 523, "re": 587, "mi": 659, "fa": 698, "sol": 784}  # in hertz, from the C above middle C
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
train: {epochs: 6, batch_tokens: 70, dropout: 0.1, precision: fp32}   # bf16 only speeds up larger models
"""


def _transcribe(rng: Random) -> Files:
    yield "task.yaml", _TRANSCRIBE
    yield from _files_with_texts("sound,notes", "sounds/{}.wav", 400, lambda: _play(rng))


def _play(rng: Random) -> tuple[bytes, str]:
    """A tune and its notes, at some tempo, with some overtones, fading and hiss."""
    notes = rng.sample(list(_NOTES), rng.randint(2, 5))
    beat = rng.randint(640, rng.choice([1000] * 6 + [1600, 4000]))  # few are slow, since those take long to train on
    overtones, fading, tones = [rng.choice([0, 0, 1, 3]) for _ in range(2)], rng.randint(0, 3), []
    for note in notes:
        time = np.arange(beat + rng.randint(-100, 100))
        tone = sum(level * _SINE[n * time * _NOTES[note] % _RATE] for n, level in enumerate([8, *overtones], 1))
        tones.append(tone * (4 * len(time) - fading * time) // (4 * len(time)))
    samples = np.concatenate(tones)
    samples += np.frombuffer(rng.randbytes(len(samples)), np.int8).astype(int) * rng.choice([0, 0, 1, 3])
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
