"""What released versions stored, and the names that they offered, must keep working."""

import importlib
import inspect
import json
import re
import shutil
from argparse import ArgumentParser
from collections import ChainMap
from itertools import filterfalse
from pathlib import Path

import pydantic
import pytest

import condgen
from condgen.cli import COMMANDS
from condgen.inference.base import BaseModel
from condgen.interfaces.module import TrainedModule
from condgen.registry import registry
from toy import STORED, tiny_config

EXPECTED = {
    path.parent.name: json.loads(path.read_bytes()) for path in sorted(STORED.parent.glob("format-*/expected.json"))
}


@pytest.mark.parametrize(("folder", "name"), [(folder, name) for folder, models in EXPECTED.items() for name in models])
def test_stored_model_gives_its_outputs(folder, name, monkeypatch):
    monkeypatch.chdir(STORED.with_name(folder))
    found = condgen.load(name, device="cpu").generate([row["input"] for row in EXPECTED[folder][name]])
    assert [(each.text, each.log_prob) for each in found] == [
        (row["text"], pytest.approx(row["log_prob"], abs=1e-3)) for row in EXPECTED[folder][name]
    ]


def test_checkpoint_of_format_1_resumes(tmp_path):
    shutil.copytree(STORED / "text", tmp_path / "text")
    steps = []

    class Steps(condgen.Callback):
        def on_update(self, update):
            steps.append((update.step, update.loss < 1.5))

    condgen.train(
        STORED / "text.yaml",
        tmp_path / "text",
        resume=True,
        overrides={"train.steps": 302},
        callbacks=[Steps()],
        progress=False,
    )
    assert steps == [(301, True), (302, True)]


def test_checkpoint_of_format_2_resumes(tmp_path):
    shutil.copytree(STORED.with_name("format-2") / "transformer", tmp_path / "run")
    small = {"type": "transformer", "layers": 1}
    config = tiny_config(encoder=small, decoder=small, dropout=0, batch_tokens=200, steps=201)
    condgen.train(config, tmp_path / "run", resume=True, progress=False)
    update = json.loads((tmp_path / "run/log.jsonl").read_text().splitlines()[0])
    assert (update["step"], update["loss"] < 1) == (201, True)


# Users receive these objects and never build them, so neither their constructors nor their workings are promised.
INTERNAL = re.compile(
    r"condgen\.(Model|Task|Workbench|ConditionalLM)\(|condgen\.Task\.(anchor|spellings|is_trainable|collate)"
    r"|condgen\.Task\.(score_targets|per_pair_losses)"
    r"|condgen\.(PublicCorpus\.files|nn\.Shortlist\.(rows|closed|of))"
)


def names_in(prefix, value):
    yield prefix
    if inspect.isclass(value) and issubclass(value, pydantic.BaseModel):
        value.model_rebuild()
        yield from (f"{prefix}.{field.alias or name}" for name, field in value.model_fields.items())
    elif inspect.isclass(value):
        bases = [vars(base) for base in (TrainedModule, BaseModel) if issubclass(value, base)]
        members = ChainMap(vars(value), *bases)
        for name in dict.fromkeys([*members, *getattr(value, "__annotations__", {})]):
            if not name.startswith("_"):
                member = members.get(name)
                yield from names_in(f"{prefix}.{name}", member if inspect.isfunction(member) else None)
        if "__init__" in vars(value) and not hasattr(value, "__dataclass_fields__"):
            yield from names_in(prefix, value.__init__)
    elif inspect.isfunction(value):
        yield from (f"{prefix}({name})" for name in inspect.signature(value).parameters if name != "self")


def keys_in(prefix, schema):
    for name, inner in schema.get("properties", {}).items():
        yield f"{prefix}{name}"
        yield from keys_in(f"{prefix}{name}.", inner)
    for choice in schema.get("anyOf", []):
        yield from keys_in(prefix, choice)


def public_api():
    for module in (condgen, condgen.nn, condgen.testing):
        for name in module.__all__:
            yield from filterfalse(INTERNAL.match, names_in(f"{module.__name__}.{name}", getattr(module, name)))
    for command in COMMANDS:
        importlib.import_module(f"condgen.cli.{command}").configure(parser := ArgumentParser())
        yield from (
            f"command {command} {flag}" for action in parser._actions for flag in action.option_strings or [action.dest]
        )
    for entry in registry.entries():
        if entry.origin.startswith("condgen"):
            yield from names_in(f"{entry.offer.kind} {entry.offer.name}", entry.load().Options)
    schema = condgen.config_schema()
    yield from keys_in("key ", schema)
    yield from keys_in("key encoder.", schema["definitions"]["encoder"])
    routes = importlib.import_module("condgen.serving.app").make_app(None).openapi()
    yield from (f"route {path}" for path in routes["paths"])
    for name, message in routes["components"]["schemas"].items():
        yield from keys_in(f"message {name}.", message)


def test_public_api_is_the_listed_one():
    listed, present = set(Path(__file__).with_name("public-api.txt").read_text().splitlines()), set(public_api())
    assert sorted(listed - present) == [], "these were released, so they must stay"
    assert sorted(present - listed) == [], "add these to public-api.txt, or make them private"
