"""Fills in what a configuration takes over from a saved model, under the key `from`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from condgen.config.document import Document
from condgen.config.manifest import read_manifest
from condgen.config.schema import Config, Module
from condgen.errors import CondgenError, at, suggest
from condgen.hookspecs import Kind
from condgen.options import KeyPath


def inherit_module(document: Document, kind: Kind, name: str, raw: Mapping[str, Any], path: KeyPath) -> dict[str, Any]:
    """A module that has `from`, with the type and options of the saved one."""
    folder, saved = _saved(document, raw["from"], (*path, "from"))
    modules: dict[str, Module] = getattr(saved, f"{kind}s")
    chosen = str(raw.get("from_module") or (next(iter(modules)) if len(modules) == 1 else name))
    if chosen not in modules:
        raise CondgenError(
            f"{document.describe(path)}: {folder} has no {kind} '{chosen}'. Set 'from_module'. "
            + suggest(chosen, modules)
        )
    return {
        "type": modules[chosen].type,
        **(modules[chosen].model_extra or {}),
        **raw,
        "from": folder,
        "from_module": chosen,
    }


def check_inherited(document: Document, kind: Kind, module: Module, path: KeyPath) -> None:
    assert module.origin is not None
    saved = getattr(read_manifest(module.origin).config, f"{kind}s")[module.from_module]
    for key, value in {"type": saved.type, **saved.model_extra}.items():
        if key != "dropout" and module.model_dump().get(key) != value:
            raise CondgenError(
                f"{document.describe((*path, key))} is {value} in {module.origin}. A module that starts from a "
                "saved one may change only its dropout."
            )


def inherit_model(document: Document) -> None:
    """Under a `from` at the top, each task takes the modules and metrics that it does not name from the saved one."""
    values = document.values = dict(document.values)
    folder, saved = _saved(document, values.pop("from"), ("from",))
    values["search"] = saved.search.model_dump() | _mapping(values.get("search"))
    tasks = {name: _mapping(task) for name, task in _mapping(values.get("tasks")).items()}
    if tasks:
        values["tasks"] = tasks
    for name, task in (tasks or {"main": values}).items():
        if name not in saved.tasks and len(saved.tasks) > 1:
            continue
        old = saved.tasks.get(name) or next(iter(saved.tasks.values()))
        task.setdefault("metrics", [metric.model_dump() for metric in old.metrics])
        for kind, names in (("encoder", list(old.encoders.values())), ("decoder", [old.decoder])):
            given = task.get(kind)
            if given is None:
                task[kind] = old.model_dump()[kind]
                declared = values[f"{kind}s"] = _mapping(values.get(f"{kind}s"))
                for module in names:
                    declared[module] = {"from": folder, "from_module": module} | _mapping(declared.get(module))
            elif isinstance(given, Mapping) and len(names) == 1 and not given.keys() & {"type", "from", "sources"}:
                task[kind] = {"from": folder, "from_module": names[0], **given}


def _mapping(value: Any) -> Any:
    if value is not None and not isinstance(value, Mapping):
        raise CondgenError(f"Beside 'from', expected keys and values, not {value!r:.60}.")
    return dict(value or {})


def _saved(document: Document, folder: object, path: KeyPath) -> tuple[Path, Config]:
    located = document.locate(path, str(folder))
    with at(document.describe(path)):
        return located, read_manifest(located).config
