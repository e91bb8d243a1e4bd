"""Does a model use its input? Changes its test inputs, and looks at what comes out.

Run: python benchmarks/probes.py rename E2E_MODEL
     python benchmarks/probes.py shuffle MODEL
"""

import random
import re
import sys

import condgen

FIRST = ["Quokka", "Zephyr", "Marzipan", "Tundra", "Obelisk", "Kumquat", "Vellum", "Jubilee", "Nimbus", "Fjord"]
SECOND = ["Bistro", "Lodge", "& Sons", "No. 47", "Trattoria", "Café", "Yard", "o'Malley's", "Nook", "Smokehouse"]


def rename(model: condgen.Model, examples: list[condgen.Example]) -> None:
    """Gives 100 restaurants invented names, of other kinds than those that training substitutes."""
    names = [f"{first} {second}" for first in FIRST for second in SECOND]
    chosen = random.Random(0).sample(examples, len(names))
    sources = [re.sub(r"name\[.*?\]", f"name[{name}]", each.source) for name, each in zip(names, chosen, strict=True)]
    pairs = zip(names, model.generate(sources), strict=True)
    missed = [(name, output.text) for name, output in pairs if not re.search(rf"{re.escape(name)}(?!\w)", output.text)]
    print(f"{len(names) - len(missed)} of {len(names)} outputs hold the new name.", *missed, sep="\n")


def shuffle(model: condgen.Model, examples: list[condgen.Example]) -> None:
    """Scores each example's references against the output for another input."""
    others = random.Random(0).sample(examples, len(examples))
    print("Shuffled:", dict(model.evaluate(others, [each.references for each in examples]).scores))


if __name__ == "__main__":
    loaded = condgen.load(sys.argv[2])
    {"rename": rename, "shuffle": shuffle}[sys.argv[1]](loaded, loaded.examples("test"))
