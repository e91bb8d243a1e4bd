"""Turns a picture, in a file or in memory, into the square of RGB bytes that a viewer would show."""

from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from pydantic import Field

import condgen

MAX_PIXELS = 80_000_000
_REPORT_WIDTH, _REPORT_HEIGHT = 480, 224  # at most
_FORMATS = ["JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF"]  # not EPS, for which Pillow runs a program
_HEIC = ".heic", ".heif"


class PictureFeaturizer(condgen.Featurizer):
    """A path, a PIL image or an array of bytes to `pixels` [size, size, 3]. The picture is resized, never cropped."""

    class Options(condgen.Options):
        backbone: Literal["cnn", "resnet18", "resnet34", "resnet50", "resnet101"] = "resnet18"
        """cnn is small and trained from scratch. The ResNets are pretrained on ImageNet."""
        size: int | None = Field(default=None, ge=16, le=1024)
        """The side that pictures are scaled to. By default 224, or 64 for cnn."""

        @property
        def side(self) -> int:
            return self.size or (64 if self.backbone == "cnn" else 224)

        @property
        def grid(self) -> int:
            """Positions along each side, by the backbone's stride."""
            return -(-self.side // (16 if self.backbone == "cnn" else 32))

    requirements = ("pillow",)
    extensions = (
        ".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".avif", *_HEIC,
    )  # fmt: skip

    def readable_extensions(self) -> list[str]:
        return [extension for extension in self.extensions if extension not in _HEIC or "HEIF" in _formats()]

    def featurize(self, value: Any) -> condgen.Arrays:
        return {"pixels": _resized(self._read(value, self.options.side), self.options.side, self.options.side)}

    def picture(self, value: Any) -> np.ndarray[Any, Any]:
        image = self._read(value, _REPORT_HEIGHT)
        scale = min(_REPORT_WIDTH / image.width, _REPORT_HEIGHT / image.height)
        return _resized(image, *(max(round(scale * side), 1) for side in image.size))

    def labels(self, value: Any) -> list[condgen.Label]:
        count = self.options.grid
        places = [(column / count, row / count) for row in range(count) for column in range(count)]
        return [condgen.Label(box=(left, top, left + 1 / count, top + 1 / count)) for left, top in places]

    def _read(self, value: Any, side: int) -> Image.Image:
        """In RGB. A large one may come smaller, though not under `side`."""
        name = value if isinstance(value, Path) else "the picture"
        try:
            if not isinstance(value, Path):
                return _to_rgb(_in_memory(value))
            with Image.open(value, formats=_formats()) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise Image.DecompressionBombError
                image.draft("RGB", (side, side))  # a large JPEG decodes many times faster at a fraction of its size
                return _to_rgb(image)
        except FileNotFoundError:
            raise condgen.CondgenError(f"{name} does not exist. Check the name, and the data's 'root'.") from None
        except Image.DecompressionBombError:
            raise condgen.CondgenError(f"{name} is over the limit of {MAX_PIXELS:,} pixels. Shrink it.") from None
        except UnidentifiedImageError:
            cause = "it is of another kind, or damaged. Replace it"
            if Path(name).suffix.lower() in _HEIC and "HEIF" not in _formats():
                cause = 'HEIC needs an extra. In a clone of condgen, run: pip install ".[heic]"'
            raise condgen.CondgenError(f"{name} cannot be read as a picture: {cause}.") from None
        except (OSError, EOFError, SyntaxError, ValueError, TypeError, RuntimeError) as error:
            raise condgen.CondgenError(f"{name} cannot be read as a picture ({error}). Replace it.") from None

    def size(self, arrays: condgen.Arrays) -> int:
        """More than the grid's positions, since training a backbone takes far more memory than they suggest."""
        return self.options.side * (1 if self.options.backbone == "cnn" else 4) // 4


@cache
def _formats() -> list[str]:
    try:
        import pi_heif
    except ImportError:
        return _FORMATS
    pi_heif.register_heif_opener()
    return [*_FORMATS, "HEIF"]


def _in_memory(value: Any) -> Image.Image:
    if isinstance(value, Image.Image):
        return value
    if isinstance(value, np.ndarray) and value.dtype == np.uint8:
        return Image.fromarray(value)
    raise condgen.CondgenError(f"expected a file's name, a PIL image or an array of bytes, not {value!r:.60}.")


def _to_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # 16-bit, 32-bit or float pixels, which `convert` would clip
        values = np.nan_to_num(np.asarray(image, np.float32))
        ranges = [65535] if image.mode.startswith("I;16") else [1, 255, 65535]
        white = next((top for top in ranges if values.max() <= top), values.max())
        image = Image.fromarray((values.clip(0) / white * 255).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _resized(image: Image.Image, width: int, height: int) -> np.ndarray[Any, Any]:
    return np.asarray(image.resize((width, height), Image.Resampling.BICUBIC))
