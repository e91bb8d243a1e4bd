"""A reader for WebNLG's XML (Gardent et al., 2017)."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import condgen
from condgen_table.triples import FIELDS


class WebNlgReader(condgen.Reader):
    """A file, or a folder of them. Each entry gives `triples`, `texts`, `category`, and `domain`: seen or unseen."""

    class Options(condgen.Reader.Options):
        unseen: list[str] = ["Artist", "Athlete", "CelestialBody", "MeanOfTransportation", "Politician"]
        """The categories that training lacks. By default those of the 2017 challenge."""
        language: str = "en"
        """Of the texts, where they name theirs."""

    options: Options
    source, target = "triples", "texts"

    @classmethod
    def recognizes(cls, path: Path) -> bool:
        entries = condgen.read_xml(path, "entry") if path.suffix.lower() == ".xml" else ()
        return any(entry.find("modifiedtripleset") is not None for entry in islice(entries, 1))

    def read(self, path: Path, wanted: Sequence[str]) -> Iterator[condgen.Record]:
        files = sorted(file for file in path.rglob("*.xml") if file.name[0] != ".") if path.is_dir() else [path]
        number = 0
        for file in files:
            for entry in condgen.read_xml(file, "entry"):
                number += 1
                yield condgen.Record(self._fields(entry, file), number if path.is_dir() else entry.sourceline)
        if not number:
            raise condgen.CondgenError(f"{path} holds no <entry> of WebNLG. Name its XML file, or a folder of them.")

    def _fields(self, entry: Any, file: Path) -> dict[str, Any]:
        triples = [_parse(triple, file) for triple in entry.iterfind("modifiedtripleset/mtriple")]
        if not triples:
            raise condgen.CondgenError(f"{file}:{entry.sourceline}: the entry has no <mtriple>. Add its triples.")
        lexes = (lex for lex in entry.iterfind("lex") if lex.get("lang", "") in ("", self.options.language))
        texts = [" ".join((lex.findtext("text") or lex.text or "").split()) for lex in lexes]  # <text>, if enriched
        category = entry.get("category", "")
        domain = "unseen" if category in self.options.unseen else "seen"
        return {"triples": triples, "texts": list(filter(None, texts)), "category": category, "domain": domain}


def _parse(triple: Any, file: Path) -> dict[str, str]:
    """Writes `Aarhus_Airport | cityServed | "Aarhus"` as a text would: Aarhus Airport, city served, Aarhus."""
    parts = re.split(r"(?<!\s)\s+\|\s+", triple.text or "", maxsplit=2)
    if len(parts) < 3:
        raise condgen.CondgenError(f"{file}:{triple.sourceline}: expected subject | predicate | object. Mend it.")
    parts[1] = re.sub(r"(?<=[a-z\d])[A-Z](?![A-Z])", lambda capital: " " + capital[0].lower(), parts[1])
    return dict(zip(FIELDS, (" ".join(part.replace("_", " ").replace('"', "").split()) for part in parts), strict=True))
