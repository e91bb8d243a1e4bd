"""What a model remembers of its training data."""

from condgen.options import Options

_MOST_TOKENS = 100_000


class DataFacts(Options):
    """What a model remembers of one task's data, so that it can adapt, split or refuse an input that is unlike it."""

    longest_target: int
    """In tokens."""
    longest_source: int | None = None
    """In positions; None if the model did not store it."""
    piecewise: bool = False
    """Whether outputs follow inputs piece by piece, as translations and transcripts do."""
    sentences: int = 1
    """The most sentences that a source had, but for rare ones."""
    unpunctuated: bool = False
    """Whether the sources were texts, and none ended in a full stop, a question mark or the like."""
    lowercase: list[str] = []
    """The sources, by name, that had small letters and never a capital."""
    required: dict[str, list[str]] = {}
    """The sources that no row left blank, each with the fields that no row lacked."""
    keeps_spaces: bool = False
    """Whether any target had white space around it."""
    system_prompt: str | None = None
    """The one that all its chat logs had; empty if they had none, and None if the data was no chat log."""
    cut: str
    """A digest of the splits that were cut from the data, to tell if they are still the same."""

    def output_limit(self, source_size: int) -> int:
        """The default limit on the tokens of the output for an input of so many positions."""
        limit = self.longest_target * 5 // 4 + 5
        if self.longest_source and source_size > self.longest_source:
            limit = limit * (2 * source_size - self.longest_source) // self.longest_source
        return max(limit, 2 * source_size if self.piecewise else 0) if limit < _MOST_TOKENS else _MOST_TOKENS
