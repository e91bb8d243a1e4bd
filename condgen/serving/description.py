"""What the server tells of its model, so that a page can show what the model takes."""

import base64
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from condgen.config.manifest import is_exported
from condgen.data.codec import Codec
from condgen.data.examples import Example
from condgen.errors import CondgenError, at
from condgen.interfaces.featurizer import Featurizer
from condgen.serving.messages import MAX_BODY, ModelInfo, SourceInfo, TaskInfo
from condgen.serving.uploads import check_size

if TYPE_CHECKING:
    from condgen.inference.model import Model

_MAX_FIELDS = 40  # more make no usable form


def describe(model: "Model", example: Any) -> ModelInfo:
    """What any client may know of the model. It reads none of the model's data; `example` is as `serve` takes it."""
    names = list(model.config.tasks)
    examples = {names[0]: example} if len(names) == 1 else example or {}
    if not isinstance(examples, Mapping) or examples.keys() - set(names):
        raise CondgenError(f"This model has several tasks. Give each example under one's name: {', '.join(names)}.")
    return ModelInfo(
        name=model.folder.name if model.folder else "model",
        tasks={name: _task(model.task(name).codec, examples.get(name)) for name in names},
        beam=model.config.search.beam,
        is_exported=model.folder is not None and is_exported(model.folder),
    )


def _task(codec: Codec, example: Any) -> TaskInfo:
    values = [None] * len(codec.sources)
    with at("The example"):
        if example is not None:
            example = example if isinstance(example, Example) else Example(example)
            codec.encode([example])  # refuses what the model cannot take
            values = [value for _, value in codec.values(example)]
        pairs = zip(codec.sources.items(), values, strict=True)
        return TaskInfo(sources={name: _source(source.featurizer, value) for (name, source), value in pairs})


def _source(featurizer: Featurizer, value: Any) -> SourceInfo:
    fields, example = list(featurizer.form_fields()), None if value is None else _as_input(featurizer, value)
    if fields and example is not None:
        cells = [(*label.cell, label.text) for label in featurizer.labels(value) if label.cell]
        if len({row for row, _, _ in cells}) > 1:  # several records
            fields = []
        else:
            example = {name: "".join(text for _, column, text in cells if column == name).strip() for name in fields}
    elif isinstance(example, dict) and not featurizer.extensions:
        fields = list(example) if all(isinstance(cell, str | int | float) for cell in example.values()) else []
    fields = fields if len(fields) <= _MAX_FIELDS else []
    return SourceInfo(extensions=list(featurizer.extensions), fields=fields, example=example)


def _as_input(featurizer: Featurizer, value: Any) -> Any:
    """The value as a client would send it."""
    if not featurizer.extensions:
        try:
            check_size(value)
            return json.loads(json.dumps(value, allow_nan=False))
        except (TypeError, ValueError) as error:
            raise CondgenError(f"a client could not send it as JSON ({error}). Choose another.") from None
    if not isinstance(value, Path) or value.suffix.lower() not in featurizer.extensions:
        raise CondgenError(f"a client would send a file. Name one that ends in {', '.join(featurizer.extensions)}.")
    if value.stat().st_size > MAX_BODY // 4:
        raise CondgenError(f"{value} is over the limit of {MAX_BODY // 4:,} bytes. Choose a smaller file.")
    return {"base64": base64.b64encode(value.read_bytes()).decode(), "extension": value.suffix.lower()}
