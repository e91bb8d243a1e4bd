"""The tokenizer of records, which is a plugin, and its JSON Schema."""

import json
from collections.abc import Mapping
from typing import Any

from condgen.config.choice import Choice
from condgen.interfaces.tokens import Tokenizer
from condgen.registry import registry

SCHEMA_FILE = "schema.json"  # among the files of a tokenizer that writes records


def record_tokenizer() -> str:
    """The name of the first tokenizer that writes records."""
    return next(name for name, tokenizer in registry.loadable("tokenizer") if tokenizer.writes_records)


def schema_of(tokenizer: Tokenizer) -> dict[str, Any]:
    """The JSON Schema of a fitted tokenizer that writes records."""
    return json.loads(tokenizer.save()[SCHEMA_FILE])


def tokenizer_for(schema: Mapping[str, Any]) -> Tokenizer:
    """A tokenizer whose `encode` refuses what breaks the schema. It refuses a schema that no model could keep to."""
    component, options = Choice.model_validate({"type": record_tokenizer(), "schema": schema}).load("tokenizer")
    tokenizer = component(options)
    tokenizer.fit([])
    return tokenizer
