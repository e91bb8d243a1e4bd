"""Faithfulness of a text to its table. Both metrics match strings, so they miss paraphrases."""

from collections.abc import Sequence

import regex

import condgen
from condgen_table.cells import Cell, numbers_in, read_cells

_SPACED_LETTER = regex.compile(r"[^\W\p{Ideographic}\p{Hiragana}\p{Katakana}\p{Line_Break=SA}]")


def _stands_whole(value: str, text: str) -> bool:
    """Only a letter of a script with spaces can be part of a longer word."""
    before, after = (_SPACED_LETTER.match(end) is not None or not end.isalnum() for end in (value[0], value[-1]))
    letter = _SPACED_LETTER.pattern
    return bool(regex.search(f"(?<!{letter})" * before + regex.escape(value) + f"(?!{letter})" * after, text))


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
            stated = [value for value in values if value in text and _stands_whole(value, text)]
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
