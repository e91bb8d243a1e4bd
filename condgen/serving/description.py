"""What the server tells of its model, so that a page can show what the model takes."""

import base64
import json
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from condgen.data.readers.reading import read_examples
from condgen.errors import CondgenError
from condgen.inference.onnx_backend import ExportedModel
from condgen.interfaces.featurizer import Featurizer
from condgen.serving.messages import MAX_BODY, ModelInfo, SourceInfo, TaskInfo
from condgen.serving.uploads import check_size

_SEARCHED_ROWS = 20
_MAX_FIELDS = 40  # more make no usable form


def describe(model: Any) -> ModelInfo:
    tasks = {}
    for name in model.config.tasks:
        sources = model.codec(name).sources
        values = _example_values(model, name) or [None] * len(sources)
        described = {source: _source(sources[source].featurizer, v) for source, v in zip(sources, values, strict=True)}
        tasks[name] = TaskInfo(sources=described, single_sentences=model.facts[name].single_sentences)
    folder = model.folder or Path("model")
    name = f"{folder.parent.name}/{folder.name}".lstrip("/") if folder.name == "model" else folder.name
    return ModelInfo(
        name=name, tasks=tasks, beam=model.config.search.beam, is_exported=isinstance(model, ExportedModel)
    )


def _example_values(model: Any, task: str) -> list[Any]:
    """Each source's value in the first row of the dev data, or else of the training data."""
    config, codec = model.config.tasks[task], model.codec(task)
    if not isinstance(model, ExportedModel):  # which keeps no paths
        with suppress(CondgenError):  # the data has moved
            rows = read_examples(config.data.dev or config.data.parts[0], list(config.encoders))
            for example in islice(rows, _SEARCHED_ROWS):
                (item,) = codec.try_encode([example])
                if not (isinstance(item, CondgenError) or codec.is_blank(example)):
                    return [value for _, value in codec.values(example)]
    return []


def _source(featurizer: Featurizer, value: Any) -> SourceInfo:
    fields, example = list(featurizer.form_fields()), _as_input(featurizer, value)
    if fields and example is not None:
        cells = [(*label.cell, label.text) for label in featurizer.labels(value) if label.cell]
        if len({row for row, _, _ in cells}) > 1:  # several records
            fields = []
        else:
            example = {name: "".join(text for _, own, text in cells if own == name).strip() for name in fields}
    elif isinstance(example, dict) and not featurizer.extensions:
        fields = list(example) if all(isinstance(cell, str | int | float) for cell in example.values()) else []
    fields = fields if len(fields) <= _MAX_FIELDS else []
    return SourceInfo(extensions=list(featurizer.extensions), fields=fields, example=example)


def _as_input(featurizer: Featurizer, value: Any) -> Any:
    """The value as a client would send it, or None if it is too large or is no JSON."""
    if featurizer.extensions:
        if not isinstance(value, Path) or value.stat().st_size > MAX_BODY // 4:
            return None
        extension = value.suffix.lower()
        data = base64.b64encode(value.read_bytes()).decode()
        return {"base64": data, "extension": extension} if extension in featurizer.extensions else None
    with suppress(TypeError, ValueError, CondgenError):
        check_size(value)
        return json.loads(json.dumps(value, allow_nan=False))
    return None
