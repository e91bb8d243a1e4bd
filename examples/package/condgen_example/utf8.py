"""Text as its bytes, as ByT5 reads it (Xue et al., 2022)."""

from collections.abc import Iterable, Mapping, Sequence

import condgen


class ByteTokenizer(condgen.Tokenizer):
    """An id is a byte, and 256 ends the text. There is nothing to learn, and so nothing to save."""

    tokens = [bytes([byte]).decode(errors="surrogateescape") for byte in range(256)] + ["</s>"]
    stop, pad, unknown, lossless = 256, None, None, True

    def fit(self, texts: Iterable[str]) -> None:
        pass

    def tokenize(self, text: str) -> list[int]:
        return list(text.encode())

    def decode(self, ids: Sequence[int], unseen: Mapping[int, str] | None = None) -> str:
        return bytes(ids).decode(errors="replace")

    def save(self) -> Mapping[str, bytes]:
        return {}

    def load(self, files: Mapping[str, bytes]) -> None:
        pass
