"""A reader that makes records of the transcripts in a Sphinx corpus such as AN4: the words, and their count.

`configs/an4-record.yaml` trains on them.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import condgen


@condgen.register("counted_words")
class CountedWords(condgen.Reader):
    """Gives the fields of `sphinx`, and `record`, such as {"transcript": ["ENTER", "SIX"], "word_count": 2}."""

    source, target = "file", "record"

    def read(self, path: Path, wanted: Sequence[str]) -> Iterator[condgen.Record]:
        for row in condgen.read_records(path, "sphinx", encoding=self.options.encoding):
            words = row.fields["text"].split()
            yield condgen.Record({**row.fields, "record": {"transcript": words, "word_count": len(words)}}, row.line)
