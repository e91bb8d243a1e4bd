"""Synthetic pictures of one coloured shape, each with its caption."""

import io
import random

from PIL import Image, ImageDraw

_SIDE = 32
_COLOURS = ["red", "green", "blue", "orange"]
_CORNERS = {"triangle": 3, "square": 4, "circle": 24}
_CONFIG = """\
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


def files() -> dict[str, bytes]:
    rng = random.Random(0)
    written = {"task.yaml": _CONFIG.encode()}
    for split, count in {"test": 50, "dev": 50, "train": 800}.items():
        rows = ["picture,caption\n"]
        for number in range(count):
            name = f"pictures/{split}-{number}.bmp"  # uncompressed, so that its bytes are the same everywhere
            written[name], caption = _draw(rng)
            rows.append(f"{name},{caption}\n")
        written[f"{split}.csv"] = "".join(rows).encode()
    return written


def _draw(rng: random.Random) -> tuple[bytes, str]:
    colour, shape, ground = rng.choice(_COLOURS), rng.choice(list(_CORNERS)), rng.choice(["black", "white"])
    radius = rng.randint(10, 13)
    x, y = (rng.randint(radius, _SIDE - radius) for _ in range(2))
    picture, file = Image.new("RGB", (_SIDE, _SIDE), ground), io.BytesIO()
    ImageDraw.Draw(picture).regular_polygon((x, y, radius), _CORNERS[shape], fill=colour)
    picture.save(file, "BMP")
    return file.getvalue(), f"one {colour} {shape} on a {ground} ground"
