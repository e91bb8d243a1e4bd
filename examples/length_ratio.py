"""A metric."""

from collections.abc import Sequence

import condgen


@condgen.register("length_ratio")
class LengthRatio(condgen.Metric):
    """The outputs' words, as a percentage of the first references' words."""

    def statistics(self, samples: Sequence[condgen.Sample]) -> list[tuple[int, int]]:
        return [(len(sample.output.split()), len(sample.references[0].split())) for sample in samples]
