"""Readers for caption corpora. All give the fields `image` and `caption`."""

import logging
import re
from collections.abc import Iterator, Sequence
from itertools import islice, zip_longest
from pathlib import Path, PurePosixPath

import condgen

logger = logging.getLogger("condgen")
_SAMPLE = 50  # lines
_TOKEN_LINE = re.compile(r"(.+?)#\d+\s(.*)", re.DOTALL)


class _CaptionReader(condgen.Reader):
    source, target = "image", "caption"


class CocoReader(_CaptionReader):
    """A row for each annotation, which also has `image_id`."""

    def read(self, path: Path, wanted: Sequence[str]) -> Iterator[condgen.Record]:
        whole = condgen.read_json(path, self.options.encoding)
        try:
            names = {str(image["id"]): image["file_name"] for image in whole["images"]}
            rows = [(row["image_id"], row.get("caption")) for row in whole["annotations"]]
            if rows and all(caption is None for _, caption in rows):
                raise KeyError
        except (KeyError, TypeError, AttributeError):
            raise condgen.CondgenError(
                f"{path} is not a COCO captions file, which has 'images' with id and file_name, and "
                "'annotations' with image_id and caption. For other JSON, use 'format: json'."
            ) from None
        if repeated := [image["id"] for image in whole["images"] if names[str(image["id"])] != image["file_name"]]:
            raise condgen.CondgenError(f"{path}: two images have the id {repeated[0]}. Give each its own.")
        for number, (id, caption) in enumerate(rows, 1):
            if str(id) not in names:
                raise condgen.CondgenError(
                    f"{path}: annotation {number} is for image {id}, which 'images' lacks. Add it."
                )
            text = " ".join(caption.split()) if isinstance(caption, str) else caption
            yield condgen.Record({"image": names[str(id)], "image_id": id, "caption": text}, number)


class FlickrReader(_CaptionReader):
    """Lines of the form name.jpg#0, a tab and a caption; or else a CSV file with a header."""

    def __init__(self, options: condgen.Reader.Options) -> None:
        super().__init__(options)
        self._reported: set[Path] = set()

    def read(self, path: Path, wanted: Sequence[str]) -> Iterator[condgen.Record]:
        encoding = self.options.encoding
        first = list(islice(filter(str.strip, condgen.read_lines(path, encoding)), _SAMPLE))
        if not (first and _TOKEN_LINE.fullmatch(first[0])):
            yield from condgen.read_records(path, "csv", wanted, encoding=encoding)
            return
        column = self._caption_column(path, [match[2] for match in map(_TOKEN_LINE.fullmatch, first) if match])
        for number, line in enumerate(condgen.read_lines(path, encoding), 1):
            if match := _TOKEN_LINE.fullmatch(line):
                caption = match[2] if column is None else "".join(match[2].split("\t")[column : column + 1])
                yield condgen.Record({"image": match[1].strip(), "caption": caption}, number)
            elif line.strip():
                raise condgen.CondgenError(f"{path}:{number}: expected name.jpg#0, a tab and a caption. Mend the line.")

    def _caption_column(self, path: Path, rests: list[str]) -> int | None:
        """If most lines have further columns, that with the most words. Else a tab is part of the caption."""
        rows = [rest.rstrip().split("\t") for rest in rests]
        if sum(sum(bool(cell.strip()) for cell in cells) > 1 for cells in rows) <= len(rows) / 2:
            return None
        lengths = [
            (sum(cell.count(" ") for cell in cells), sum(map(len, cells))) for cells in zip_longest(*rows, fillvalue="")
        ]
        column = lengths.index(max(lengths))
        if path not in self._reported:
            self._reported.add(path)
            logger.warning(f"{path}: column {column + 2} of {len(lengths) + 1} is the caption. The rest are not read.")
        return column


class KarpathyReader(_CaptionReader):
    """The dataset_*.json files of Karpathy and Fei-Fei (2015): a row for each sentence."""

    class Options(condgen.Reader.Options):
        subsets: list[str] | None = None
        """The values of the file's `split` to read. For train, by default train and restval; for dev, val."""

    options: Options
    split_options = {
        "train": {"subsets": ["train", "restval"]},
        "dev": {"subsets": ["val"]},
        "test": {"subsets": ["test"]},
    }

    def read(self, path: Path, wanted: Sequence[str]) -> Iterator[condgen.Record]:
        whole, subsets = condgen.read_json(path, self.options.encoding), self.options.subsets
        try:
            rows = [
                (str(PurePosixPath(image.get("filepath") or "", image["filename"])), image["split"], sentence["raw"])
                for image in whole["images"]
                for sentence in image["sentences"]
            ]
        except (KeyError, TypeError, AttributeError):
            raise condgen.CondgenError(
                f"{path} is not one of Karpathy's files, whose 'images' have filename, split, and sentences with raw. "
                "For other JSON, use 'format: json'."
            ) from None
        if subsets and not any(split in subsets for _, split, _ in rows):
            raise condgen.CondgenError(
                f"{path} has no picture whose split is {' or '.join(subsets)}. Set it to null, or give it 'subsets'."
            )
        for number, (name, split, caption) in enumerate(rows, 1):
            if not subsets or split in subsets:
                yield condgen.Record({"image": name, "caption": " ".join(str(caption or "").split())}, number)
