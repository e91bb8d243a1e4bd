"""Faithfulness of a text to its table. Both metrics match strings, so they miss paraphrases."""

import re
from collections.abc import Sequence

import condgen
from condgen_table.cells import Cell, numbers_in, read_cells


def _cells(sample: condgen.Sample) -> list[Cell]:
    if sample.source is None:
        raise condgen.CondgenError("This metric needs the tables. Use 'evaluate', or pass them as --source or --key.")
    return read_cells(sample.source)


class StatedValues(condgen.Metric):
    """The percentage of cells whose value stands in the text as whole words, in any letter case."""

    class Options(condgen.Metric.Options):
        fields: list[str] = []
        """The fields to count; by default all."""

    def statistics(self, samples: Sequence[condgen.Sample]) -> list[tuple[int, int]]:
        rows, fields = [], self.options.fields
        for sample in samples:
            text = " ".join(sample.output.casefold().split())
            values = [cell.value.casefold() for cell in _cells(sample) if not fields or cell.is_in(fields)]
            stated = [each for each in values if each in text and re.search(rf"(?<!\w){re.escape(each)}(?!\w)", text)]
            rows.append((len(stated), len(values)))
        if fields and not any(total for _, total in rows):
            raise condgen.CondgenError(f"stated_values: no table has any of the fields {fields}. Check their names.")
        return rows


class InventedNumbers(condgen.Metric):
    """The percentage of the text's numbers, written in digits, that stand in no cell."""

    higher_is_better = False

    def statistics(self, samples: Sequence[condgen.Sample]) -> list[tuple[int, int]]:
        rows = []
        for sample in samples:
            given = {number for cell in _cells(sample) for number in numbers_in(cell.value)}
            stated = numbers_in(sample.output)
            rows.append((sum(number not in given for number in stated), len(stated)))
        return rows
