"""What a model remembers of its training data."""

from condgen.options import Options


class DataFacts(Options):
    """What a model remembers of one task's training data."""

    longest_target: int
    """In tokens."""
    cut: str
    """A digest of the splits that were cut from it, to tell if they are still the same."""
    single_sentences: bool = False
    """Whether nearly every source was a text of one sentence, and the targets no summaries of them."""
    keeps_spaces: bool = False
    """Whether any target had white space around it."""

    @property
    def max_length(self) -> int:
        """The default limit on an output's tokens."""
        return self.longest_target * 5 // 4 + 5
