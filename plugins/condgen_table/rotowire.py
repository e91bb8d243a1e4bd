"""A reader for RotoWire (Wiseman et al., 2017)."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import condgen


class RotowireReader(condgen.Reader):
    """The line scores and the box score form the source. Other keys, some of which restate the text, do not."""

    source = ["home_line", "vis_line", "box_score"]
    target = "summary"

    def read(self, path: Path, wanted: Sequence[str]) -> Iterator[condgen.Record]:
        format = "jsonl" if ".jsonl" in path.name.lower() else "json"
        return condgen.read_records(path, format, wanted, encoding=self.options.encoding)
