"""A reader. Since it is called `arrows`, a file named pairs.arrows needs no `format`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import condgen


@condgen.register("arrows")
class ArrowReader(condgen.Reader):
    """Lines of the form: source => target."""

    class Options(condgen.Reader.Options):
        arrow: str = "=>"
        """What stands between the two sides."""

    options: Options

    def read(self, path: Path, wanted: Sequence[str]) -> Iterator[condgen.Record]:
        for number, line in enumerate(condgen.read_lines(path, self.options.encoding), 1):
            sides = [side.strip() for side in line.split(self.options.arrow)]
            if len(sides) == 2:
                yield condgen.Record({"source": sides[0], "target": sides[1]}, number)
            elif line.strip():
                raise condgen.CondgenError(f"{path}:{number}: expected one '{self.options.arrow}'. Mend the line.")
