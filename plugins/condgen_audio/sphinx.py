"""A reader for corpora in CMU Sphinx's layout, such as AN4."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import condgen

_LINE = re.compile(r"\s*(?:<s>)?(.*?)(?:</s>)?\s*\(([^()\s]+)\)\s*")
_LONGEST = 10_000  # characters of a line


class SphinxReader(condgen.Reader):
    """Lines such as `<s> YES </s> (id)` in etc/, for recordings in wav/. Gives `file`, `text` and `speaker`."""

    source, target = "file", "text"

    @classmethod
    def recognizes(cls, path: Path) -> bool:
        return path.suffix.lower() == ".transcription" and (path.absolute().parents[1] / "wav").is_dir()

    def read(self, path: Path, wanted: Sequence[str]) -> Iterator[condgen.Record]:
        if path.suffix.lower() != ".transcription":
            raise condgen.CondgenError(f"{path} is no .transcription file. Name one, or another format.")
        corpus, files = path.absolute().parents[1], defaultdict(list)
        for file in corpus.glob("wav/**/*.*"):
            files[file.stem].append(Path("..", file.relative_to(corpus)))
        for number, line in enumerate(condgen.read_lines(path, self.options.encoding), 1):
            if match := len(line) < _LONGEST and _LINE.fullmatch(line):
                file, *others = files.get(match[2]) or [Path("../wav", match[2])]  # a missing one fails when it is read
                if others:
                    raise condgen.CondgenError(f"{path}:{number}: several files are called {match[2]}. Keep one.")
                yield condgen.Record({"file": str(file), "text": match[1].strip(), "speaker": file.parent.name}, number)
            elif line.strip():
                raise condgen.CondgenError(f"{path}:{number}: expected a text and then (a file's name). Mend the line.")
