"""Fills in what a configuration inherits from a saved model, under the key `from`."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from condgen.config.document import Document
from condgen.config.manifest import Manifest, read_manifest
from condgen.config.schema import Module, TaskConfig
from condgen.errors import CondgenError, at, suggest
from condgen.hookspecs import Kind
from condgen.options import KeyPath
from condgen.registry import registry

logger = logging.getLogger("condgen")


def inherit_module(document: Document, kind: Kind, name: str, raw: Mapping[str, Any], path: KeyPath) -> dict[str, Any]:
    """A module that has `from`, with the type and options of the saved one."""
    folder, saved = _saved(document, raw["from"], (*path, "from"))
    modules: dict[str, Module] = getattr(saved.config, f"{kind}s")
    chosen = str(raw.get("from_module") or (next(iter(modules)) if len(modules) == 1 else name))
    if chosen not in modules:
        raise CondgenError(
            f"{document.describe(path)}: {folder} has no {kind} '{chosen}'. Set 'from_module'. "
            + suggest(chosen, modules)
        )
    with at(f"{document.describe(path)}: {folder}"):
        registry.require(kind, modules[chosen].type, saved.origins[f"{kind}.{chosen}"])
    options = modules[chosen].model_extra or {}
    return {"type": modules[chosen].type, **options, **raw, "from": folder, "from_module": chosen}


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
    """Applies a top-level `from`: each task inherits what it does not set from the saved model's task."""
    values = document.values = dict(document.values)
    folder, manifest = _saved(document, values.pop("from"), ("from",))
    saved = manifest.config
    values["search"] = saved.search.model_dump() | _mapping(values.get("search"))
    tasks = {name: _mapping(task) for name, task in _mapping(values.get("tasks")).items()}
    if tasks:
        values["tasks"] = tasks
    elif len(saved.tasks) > 1:
        raise CondgenError(
            f"{folder} has several tasks: {', '.join(saved.tasks)}. Put the new data under 'tasks', by those names."
        )
    for name, task in (tasks or {"main": values}).items():
        if name in saved.tasks or len(saved.tasks) == 1:
            _inherit_task(values, task, saved.tasks.get(name) or next(iter(saved.tasks.values())), folder)


def _inherit_task(values: dict[str, Any], task: dict[str, Any], old: TaskConfig, folder: Path) -> None:
    task.setdefault("metrics", [metric.model_dump() for metric in old.metrics])
    task.setdefault("lexicon", old.lexicon)
    inherits_all = True
    for kind, names in (("encoder", old.encoders), ("decoder", {"": old.decoder})):
        given = task.get(kind)
        if given is None:
            task[kind] = old.model_dump()[kind]
            declared = values[f"{kind}s"] = _mapping(values.get(f"{kind}s"))
            for module in names.values():
                declared[module] = {"from": folder, "from_module": module} | _mapping(declared.get(module))
        elif names and _only_adjusts(given):
            shared = {key: value for key, value in given.items() if key != "sources"}
            own = _mapping(given.get("sources"))
            modules = {source: {"from": folder, "from_module": module, **shared} for source, module in names.items()}
            modules |= {source: modules.get(source, {}) | changes for source, changes in own.items()}
            task[kind] = modules[""] if modules.keys() == {""} else {"sources": modules}
        else:
            inherits_all = False
            if isinstance(given, Mapping) and "type" in given and "from" not in given:
                logger.warning(f"The {kind} has a 'type', so it starts afresh. To keep the saved one, leave that out.")
    if inherits_all:
        task["losses"] = old.losses | _mapping(task.get("losses"))


def _only_adjusts(given: Any) -> bool:
    """Whether keys such as `freeze` are given, and no module of its own."""
    if not isinstance(given, Mapping) or given.keys() & {"type", "from"}:
        return False
    return all(map(_only_adjusts, _mapping(given.get("sources")).values()))


def _mapping(value: Any) -> Any:
    if value is not None and not isinstance(value, Mapping):
        raise CondgenError(f"Beside 'from', expected keys and values, not {value!r:.60}.")
    return dict(value or {})


def _saved(document: Document, folder: object, path: KeyPath) -> tuple[Path, Manifest]:
    located = document.locate(path, str(folder))
    with at(document.describe(path)):
        return located, read_manifest(located)
