"""How a featurizer or a tokenizer runs in JavaScript."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

MODULES = Path(__file__).parents[1] / "javascript"  # the core's


@dataclass(frozen=True)
class JavaScript:
    """What `javascript()` of a featurizer or a tokenizer returns, for `export --format web`.

    Attributes:
        module: An ES module, whose default export is a class that does what the Python one does. Its constructor gets
            one object, with the entries of the next three.
        settings: JSON values.
        parts: Other featurizers or tokenizers, which arrive built.
        files: Values that are stored in JSON files of their own, each given as its bytes.
        imports: Further modules that it imports.
        locates: Whether it tells where in a text each token stands, which a decoder that copies needs.
    """

    module: Path
    _: KW_ONLY
    settings: Mapping[str, Any] = field(default_factory=dict)
    parts: Mapping[str, Any] = field(default_factory=dict)
    files: Mapping[str, bytes] = field(default_factory=dict)
    imports: tuple[Path, ...] = ()
    locates: bool = True
