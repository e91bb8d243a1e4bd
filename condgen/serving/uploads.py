"""Turns clients' inputs into examples. Client text is never used as a path."""

import base64
import json
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from condgen.data.codec import Codec, source_values
from condgen.data.examples import Example
from condgen.data.readers.reading import join_sources
from condgen.data.readers.structured import parse_json
from condgen.errors import CondgenError, at
from condgen.serving.messages import MAX_TEXT


@contextmanager
def as_examples(codec: Codec, inputs: Sequence[Any]) -> Iterator[list[Example]]:
    """The inputs as examples. Uploaded files are kept in a temporary folder until the context ends."""
    sources, examples = codec.sources, []
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory())) if codec.extensions else None
        try:
            for number, input in enumerate(inputs, 1):
                with at(f"input {number}"):
                    values = source_values(Example(input), list(sources))
                    for index, source in enumerate(sources.values()):
                        if folder and (extensions := source.featurizer.extensions):
                            values[index] = _store(values[index], folder / f"upload-{number}-{index}", extensions)
                        else:
                            check_size(values[index])
                examples.append(Example(join_sources(list(sources), values), place=f"input {number}"))
            yield examples
        except CondgenError as error:
            raise CondgenError(str(error).replace(f"{folder}{os.sep}", "") if folder else str(error)) from None


def _store(upload: Any, stem: Path, extensions: Sequence[str]) -> Path:
    if not isinstance(upload, Mapping) or not isinstance(upload.get("base64"), str):
        raise CondgenError('send the file itself, as {"base64": "..."}. The server opens no path or address.')
    if (extension := upload.get("extension", extensions[0])) not in extensions:
        raise CondgenError(f"'extension' must be one of {', '.join(extensions)}.")
    try:
        data = base64.b64decode(upload["base64"])
    except ValueError as error:
        raise CondgenError(f"'base64' is not base64 ({error}).") from None
    path = stem.with_suffix(extension)
    path.write_bytes(data)
    return path


def check_size(value: Any) -> None:
    text, limit = (value, MAX_TEXT) if isinstance(value, str) else (json.dumps(value), 10 * MAX_TEXT)
    if len(text) > limit:
        raise CondgenError(f"it has {len(text):,} characters, over this server's limit of {limit:,}. Split it.")
    if not isinstance(value, str):
        parse_json(text, "its JSON")  # refuses deep nesting
