"""A reader for corpora in CMU Sphinx's layout, such as AN4."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import condgen

_LINE = re.compile(r"\s*(?:<s>)?(.*?)(?:</s>)?\s*\(([^()\s]+)\)\s*")


class SphinxReader(condgen.Reader):
    """Lines such as `<s> YES </s> (id)` in etc/, for recordings in wav/. Gives `file`, `text` and `speaker`."""

    source, target = "file", "text"

    @classmethod
    def recognizes(cls, path: Path) -> bool:
        return path.suffix == ".transcription" and path.with_suffix(".fileids").exists()

    def read(self, path: Path, wanted: Sequence[str]) -> Iterator[condgen.Record]:
        if path.suffix != ".transcription":
            raise condgen.CondgenError(f"{path} is no .transcription file. Name one, or another format.")
        files = {file.stem: file for file in sorted(path.absolute().parents[1].glob("wav/**/*.*"))}
        for number, line in enumerate(condgen.read_lines(path, self.options.encoding), 1):
            if (match := _LINE.fullmatch(line)) and (file := files.get(match[2])):
                name = Path("..", file.relative_to(path.absolute().parents[1])).as_posix()
                yield condgen.Record({"file": name, "text": match[1].strip(), "speaker": file.parent.name}, number)
            elif line.strip():
                raise condgen.CondgenError(f"{path}:{number}: expected a text and (the name of a file in ../wav).")
