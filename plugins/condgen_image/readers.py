"""Readers for caption corpora. Both give the fields `image` and `caption`."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import condgen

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
        for image in (image for image in whole["images"] if names[str(image["id"])] != image["file_name"]):
            raise condgen.CondgenError(f"{path}: two images have the id {image['id']}. Give each its own.")
        for number, (id, caption) in enumerate(rows, 1):
            if str(id) not in names:
                raise condgen.CondgenError(
                    f"{path}: annotation {number} is for image {id}, which 'images' lacks. Add it."
                )
            text = " ".join(caption.split()) if isinstance(caption, str) else caption
            yield condgen.Record({"image": names[str(id)], "image_id": id, "caption": text}, number)


class FlickrReader(_CaptionReader):
    """Lines of the form name.jpg#0, a tab and a caption; or else a CSV file with a header."""

    def read(self, path: Path, wanted: Sequence[str]) -> Iterator[condgen.Record]:
        lines = enumerate(condgen.read_lines(path, self.options.encoding), 1)
        started = False
        for number, line in lines:
            if match := _TOKEN_LINE.fullmatch(line):
                yield condgen.Record({"image": match[1].strip(), "caption": match[2]}, number)
                started = True
            elif line.strip() and started:
                raise condgen.CondgenError(f"{path}:{number}: expected name.jpg#0, a tab and a caption. Mend the line.")
            elif line.strip():
                yield from condgen.read_records(path, "csv", wanted, encoding=self.options.encoding)
                return
