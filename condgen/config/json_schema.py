"""Generates the JSON Schema of the YAML file, short forms included."""

import os
from collections.abc import Iterable
from typing import Any

import pydantic

from condgen.config.choice import Choice, Module
from condgen.config.schema import SPLITS, DataConfig, SplitFiles, TaskConfig, TrainingPart, TrainOptions
from condgen.config.search import SearchOptions
from condgen.errors import CondgenError
from condgen.hookspecs import Kind
from condgen.interfaces.tokens import TokenizerOptions
from condgen.options import Options
from condgen.registry import registry

Schema = dict[str, Any]
_TEXT: Schema = {"type": "string"}
_PART_KEYS = ("weight", "targets_from", "sources_from")


def config_schema(plugins: Iterable[str | os.PathLike[str]] = ()) -> Schema:
    """The JSON Schema of the configuration file, for completion and validation in editors.

    It covers the installed plugins and `plugins`, which are modules or .py files. `load_config` is stricter.
    """
    registry.load_plugins(plugins)
    metric, encoder, decoder = ({"$ref": f"#/definitions/{kind}"} for kind in ("metric", "encoder", "decoder"))
    split = _keys(SplitFiles, skip="records")
    for name in registry.names("reader"):
        split = _option_keys("reader", name) | split
    split |= {side: {"description": split[side]["description"]} for side in ("source", "target")}  # may be numbers
    split["format"] |= {"anyOf": [{"enum": registry.names("reader")}]}
    TrainingPart.model_rebuild()
    part = split | {name: {"description": TrainingPart.model_fields[name].description} for name in _PART_KEYS}
    parts = _object({"parts": {"type": "array", "items": {"anyOf": [_TEXT, _object(part)]}}})
    task = _keys(TaskConfig, skip="data") | {
        "data": _object(
            split
            | _keys(DataConfig, skip="train dev test")
            | {name: {"anyOf": [_TEXT, _object(split), *[parts] * (name == "train")]} for name in SPLITS}
        ),
        "encoder": {"anyOf": [encoder, _object({"sources": _mapping_of(encoder)})]},
        "decoder": decoder,
        "metrics": {"anyOf": [metric, {"type": "array", "items": metric}]},
    }
    top = task | {
        "seed": {"type": "integer"},
        "from": _TEXT | {"description": "A saved model to go on from."},
        "preset": {"enum": registry.names("preset")},
        "plugins": {"type": ["array", "string"], "items": _TEXT},
        "encoders": _mapping_of(encoder),
        "decoders": _mapping_of(decoder),
        "tasks": _mapping_of(_object(task)),
        "train": _object(_keys(TrainOptions) | {kind: _component(kind, Choice) for kind in ("optimizer", "objective")}),
        "search": _object(_keys(SearchOptions) | {"mbr": metric}),
    }
    definitions = {
        "metric": _component("metric", Choice),
        "encoder": _component("encoder", Module),
        "decoder": _component("decoder", Module),
    }
    dialect = "http://json-schema.org/draft-07/schema#"
    return {"$schema": dialect, "title": "condgen", **_object(top), "definitions": definitions}


def _component(kind: Kind, common: type[Choice]) -> Schema:
    names = registry.names(kind)
    shared = _keys(common) | {"type": {"enum": names}}
    by_type = [
        {
            "if": {"properties": {"type": {"const": name}}, "required": ["type"]},
            "then": _object(shared | _option_keys(kind, name)),
        }
        for name in names
    ]
    free = [] if common is Choice else [_TEXT]  # the name of a declared module
    return {"anyOf": [{"enum": names}, *free, {"type": "object", "properties": shared, "allOf": by_type}]}


def _option_keys(kind: Kind, name: str) -> Schema:
    try:
        return _keys(registry.find(kind, name).load().Options)
    except CondgenError:  # `condgen plugins NAME` shows why
        return {}


def _keys(options: type[Options], skip: str = "") -> Schema:
    """The schema of each field but those in `skip`, with references written out and short forms allowed."""
    options.model_rebuild()
    fields: Any = {
        name: (field.annotation, field) for name, field in options.model_fields.items() if name not in skip.split()
    }
    whole = pydantic.create_model(options.__name__, **fields).model_json_schema()

    def inline(node: Any) -> Any:
        if isinstance(node, list):
            return list(map(inline, node))
        if not isinstance(node, dict):
            return node
        inlined = {key: inline(value) for key, value in node.items() if key != "$ref"}
        if "$ref" not in node:
            takes_single_item = inlined.get("type") == "array" and "default" in inlined
            return {"anyOf": [inlined, inlined.get("items", {})]} if takes_single_item else inlined
        target = inline(whole["$defs"][node["$ref"].rpartition("/")[2]])
        if node["$ref"].endswith("TokenizerOptions") and not issubclass(options, TokenizerOptions):
            for name in registry.names("tokenizer"):  # a plugin's tokenizer has keys of its own
                target["properties"] = _option_keys("tokenizer", name) | target["properties"]
        bare = target.get("properties", {}).get("type")  # a bare name is short for {type: name}
        return inlined | {"anyOf": [target, *filter(None, [bare])]}

    return inline(whole["properties"])


def _object(keys: Schema) -> Schema:
    return {"type": "object", "properties": keys, "additionalProperties": False}


def _mapping_of(value: Schema) -> Schema:
    return {"type": "object", "additionalProperties": value}
