"""Turns what a user writes into a complete `Config`: short forms, defaults, and what `from` inherits."""

import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from condgen.config.choice import MODULE_KEYS, options_of, width_option
from condgen.config.data_section import resolve_data
from condgen.config.document import Document
from condgen.config.schema import Choice, Config, Module, SearchOptions, Sources, TaskConfig, TrainOptions
from condgen.errors import CondgenError, at, suggest
from condgen.folder import Manifest, ModelFolder
from condgen.hookspecs import Kind
from condgen.interfaces.preset import Preset
from condgen.options import KeyPath, Options, OptionsT, validate
from condgen.registry import registry

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Config
ONLY_TASK = "main"
USUAL_METRICS = ["bleu", "chrf"]
logger = logging.getLogger("condgen")


def load_config(
    source: ConfigSource,
    *,
    overrides: Mapping[str, Any] | None = None,
    plugins: Iterable[str | os.PathLike[str]] = (),
) -> Config:
    """Reads and validates a YAML file, a dict of that shape or a `Config`, and fills in defaults that need no data.

    `overrides` sets dotted keys, as in {"train.epochs": 3}. `plugins` are modules or .py files to load first.
    Paths in a file are relative to it. A mistake raises a `CondgenError` that names the line and the key.
    """
    if isinstance(source, Config):
        document = Document(source.model_dump())
    elif isinstance(source, Mapping):
        document = Document(dict(source))
    else:
        document = Document.from_file(Path(source))
    document.override(overrides or {})
    registry.load_plugins(plugins)
    if document.values.get("from") is None:
        return _Resolver(document).config()
    _inherit_model(document)
    config = _Resolver(document).config()
    if not any(module.origin for _, _, module in config.modules()):
        raise CondgenError(
            f"{document.describe(('from',))}: nothing would be taken from this model, since a module that is given a "
            "type starts from scratch. Remove the 'encoder' or 'decoder' that you want to keep, or remove 'from'."
        )
    return config


class _Resolver:
    """Resolves a document section by section, and collects the modules that its tasks use."""

    def __init__(self, document: Document) -> None:
        self.document = document
        self.preset = Preset()
        self.modules: dict[str, dict[str, Module]] = {"encoder": {}, "decoder": {}}

    def config(self) -> Config:
        raw = self._section(
            self.document.values, (), [*Config.model_fields, *TaskConfig.model_fields, "preset", "from"]
        )
        plugins = self._load_plugins(raw.get("plugins", []))
        if "preset" in raw:
            with at(self.document.describe(("preset",))):
                self.preset = registry.find("preset", str(raw["preset"])).load()()
        tasks = self._tasks(raw)
        for kind, used in self.modules.items():
            if unused := [name for name in self._declared(kind) if name not in used]:
                raise CondgenError(f"{self.document.describe((kind + 's', unused[0]))} is not used by any task.")
        values = {
            "seed": raw.get("seed", Config.model_fields["seed"].default),
            "plugins": plugins,
            "encoders": self.modules["encoder"],
            "decoders": self.modules["decoder"],
            "tasks": tasks,
            "train": self._train(),
            "search": self._search(),
        }
        return self._validate(Config, values, ())

    def _train(self) -> TrainOptions:
        decoders = (registry.find("decoder", module.type).load() for module in self.modules["decoder"].values())
        asked = {decoder.default_label_smoothing for decoder in decoders} - {None}
        defaults = {"label_smoothing": min(asked)} if asked else {}
        train = self._with_defaults(TrainOptions, "train", defaults | dict(self.preset.train))
        kinds: tuple[Kind, ...] = ("optimizer", "objective")
        choices = {kind: self._choice(kind, train.model_dump()[kind], ("train", kind), None) for kind in kinds}
        return train.model_copy(update={str(kind): choice for kind, choice in choices.items()})

    def _search(self) -> SearchOptions:
        search = self._with_defaults(SearchOptions, "search", self.preset.search)

        def folder(key: str, model: Any) -> str | None:
            if not isinstance(model, str | os.PathLike | None):
                raise CondgenError(f"{self.document.describe(('search', key))} must name a model's folder.")
            return None if model is None else str(self.document.locate(("search", key), model))

        paths: dict[str, Any] = {key: folder(key, getattr(search, key)) for key in ("reverse", "fusion")}
        paths["ensemble"] = [folder("ensemble", model) for model in search.ensemble]
        return search.changed(
            paths | {"mbr": search.mbr and self._choice("metric", search.mbr.model_dump(), ("search", "mbr"), None)}
        )

    def _load_plugins(self, raw: Any) -> list[str]:
        plugins = []
        for index, plugin in enumerate(map(str, raw if isinstance(raw, list) else [raw])):
            path = ("plugins", index)
            plugins.append(str(self.document.locate(path, plugin)) if plugin.endswith(".py") else plugin)
            with at(self.document.describe(path)):
                registry.load_plugins(plugins[-1:])
        return plugins

    def _tasks(self, raw: Mapping[str, Any]) -> dict[str, TaskConfig]:
        inline = {key: raw[key] for key in TaskConfig.model_fields if key in raw}
        if "tasks" not in raw:
            return {ONLY_TASK: self._task(ONLY_TASK, inline, ())}
        if key := next(iter(inline), None):
            raise CondgenError(f"{self.document.describe((key,))} cannot stand beside 'tasks'. Move it into one.")
        tasks = self._section(raw["tasks"], ("tasks",))
        return {name: self._task(name, task, ("tasks", name)) for name, task in tasks.items()}

    def _task(self, name: str, section: object, path: KeyPath) -> TaskConfig:
        raw = self._section(section, path, TaskConfig.model_fields)
        for key, example in (("data", "{path: pairs.csv}"), ("encoder", "text"), ("decoder", "lstm")):
            if key not in raw:
                raise CondgenError(f"{self.document.describe((*path, key))} is missing. Add '{key}: {example}'.")
        decoder = self._module("decoder", name, raw["decoder"], (*path, "decoder"), None)
        encoder = self._encoder(name, raw["encoder"], (*path, "encoder"), self.modules["decoder"][decoder])
        metrics = raw.get("metrics", ["perplexity"] if encoder == "none" else USUAL_METRICS)
        values = raw | {
            "data": resolve_data(self.document, raw["data"], (*path, "data")),
            "encoder": encoder,
            "decoder": decoder,
            "metrics": [
                self._choice("metric", metric, (*path, "metrics", index), None)
                for index, metric in enumerate(metrics if isinstance(metrics, list) else [metrics])
            ],
        }
        task = self._validate(TaskConfig, values, path)
        self._check_sources(task, (*path, "data"))
        return task

    def _encoder(self, task: str, raw: Any, path: KeyPath, decoder: Choice) -> str | Sources:
        if raw in ("none", {"type": "none"}):
            return "none"
        if not (isinstance(raw, Mapping) and "sources" in raw and "type" not in raw):
            return self._module("encoder", task, raw, path, decoder)
        sources = self._section(self._section(raw, path, ["sources"])["sources"], (*path, "sources"))
        names = {
            source: self._module("encoder", f"{task}-{source}", value, (*path, "sources", source), decoder)
            for source, value in sources.items()
        }
        return self._validate(Sources, {"sources": names}, path)

    def _module(self, kind: Kind, name: str, raw: Any, path: KeyPath, decoder: Choice | None) -> str:
        """Resolves a declared module that `raw` names, or else the task's own, and returns its name."""
        declared = self._declared(kind)
        if isinstance(raw, str | int) and str(raw) in declared:
            name = str(raw)
            raw, path = declared[name], (f"{kind}s", name)
        elif isinstance(raw, str) and declared and raw not in registry.names(kind):
            choices = [*declared, *registry.names(kind)]
            raise CondgenError(f"{self.document.describe(path)}: there is no {kind} '{raw}'. {suggest(raw, choices)}")
        else:
            while name in declared or name in self.modules[kind] or name == "none":
                name += "_"
        if name not in self.modules[kind]:
            self.modules[kind][name] = self._new_module(kind, name, raw, path, decoder)
        return name

    def _new_module(self, kind: Kind, name: str, raw: Any, path: KeyPath, decoder: Choice | None) -> Module:
        if isinstance(raw, Mapping) and raw.get("from") is not None:
            raw = _inherit_module(self.document, kind, name, raw, path)
        module = self._validate(Module, raw, path)
        if module.origin and module.vectors:
            raise CondgenError(f"{self.document.describe(path)} has both 'from' and 'vectors'. Keep one.")
        choice = self._choice(kind, {"type": module.type, **(module.model_extra or {})}, path, decoder)
        vectors = module.vectors and self.document.locate((*path, "vectors"), module.vectors)
        module = Module.model_validate(module.model_dump() | choice.model_dump() | {"vectors": vectors})
        if module.origin:
            _check_inherited(self.document, kind, module, path)
        return module

    def _choice(self, kind: Kind, raw: Any, path: KeyPath, decoder: Choice | None) -> Choice:
        choice = self._validate(Choice, raw, path)
        with at(self.document.describe(path)):
            model = options_of(component := registry.find(kind, choice.type).load())
        defaults: Mapping[str, Any] = {}
        if kind == "decoder":
            defaults = self.preset.decoder(choice.type)
        elif decoder is not None:
            defaults = self.preset.encoder(choice.type, decoder.model_dump())
        if self._section(self.document.values.get("train") or {}, ("train",)).get("steps") == 0:
            defaults = {**getattr(component, "untrained_options", {}), **defaults}
        options = self._validate(model, {**defaults, **(choice.model_extra or {})}, path, choice.type)
        values = self._located(options, path).model_dump(mode="json", by_alias=True, serialize_as_any=True)
        width = width_option(kind, choice)
        if width and width not in options.model_fields_set and not self.document.values.get("preset"):
            del values[width]  # training chooses it
        return Choice(type=choice.type, **values)

    def _located(self, options: OptionsT, path: KeyPath) -> OptionsT:
        """The options with every path in them made absolute."""
        locate = self.document.locate
        paths: dict[str, Any] = {key: locate((*path, key), value) for key, value in options if isinstance(value, Path)}
        for key, field in type(options).model_fields.items():
            if field.json_schema_extra == {"format": "name-or-path"}:  # a path only if there is such a file
                found = locate((*path, key), getattr(options, key))
                paths |= {key: str(found)} if os.access(found, os.F_OK) else {}
        nested = {key: self._located(value, (*path, key)) for key, value in options if isinstance(value, Options)}
        return options.model_copy(update=paths | nested)

    def _check_sources(self, task: TaskConfig, path: KeyPath) -> None:
        for files in task.data.split_files:
            if getattr(files, "teacher", None) and task.encoder == "none":
                raise CondgenError(f"{self.document.describe(path)}: a model can write a side only beside an encoder.")
            if getattr(files, "sources_from", None):
                continue
            named = sorted(files.source) if isinstance(files.source, dict) else []
            wanted = sorted(task.encoder.sources) if isinstance(task.encoder, Sources) else []
            if task.encoder == "none" or (wanted and files.source is None and not files.line_aligned):
                continue
            if named != wanted:
                raise CondgenError(
                    f"{self.document.describe(path)} names the sources {named or 'without names'}, but the "
                    f"encoder has {wanted or 'one'}. Use the same names under 'source' and 'encoder.sources'."
                )
            if files.line_aligned and files.source is None:
                raise CondgenError(f"{self.document.describe(path)} has no 'source'. Add one, or 'encoder: none'.")

    def _declared(self, kind: str) -> dict[str, Any]:
        return self._section(self.document.values.get(f"{kind}s") or {}, (f"{kind}s",))

    def _with_defaults(self, model: type[OptionsT], key: str, defaults: Mapping[str, Any]) -> OptionsT:
        return self._validate(model, {**defaults, **self._section(self.document.values.get(key) or {}, (key,))}, (key,))

    def _section(self, raw: object, path: KeyPath, keys: Iterable[str] | None = None) -> dict[str, Any]:
        """`raw` as a dict without its empty values, checked to have only `keys`."""
        if not isinstance(raw, Mapping):
            raise CondgenError(f"{self.document.describe(path)}: expected keys and values, not {raw!r:.60}.")
        for key in raw:
            if keys is not None and key not in keys:
                raise CondgenError(
                    f"{self.document.describe((*path, key))} is not a known key. {suggest(str(key), set(keys))}"
                )
        return {str(key): value for key, value in raw.items() if value is not None}

    def _validate(self, model: type[OptionsT], raw: object, path: KeyPath, owner: str = "") -> OptionsT:
        siblings = MODULE_KEYS if owner else []
        return validate(
            model, raw, owner=owner, siblings=siblings, describe=lambda inner: self.document.describe(path + inner)
        )


def _inherit_model(document: Document) -> None:
    """Applies a top-level `from`: each task inherits what it does not set from the saved model's task."""
    values = document.values = dict(document.values)
    folder, manifest = _read_saved(document, values.pop("from"), ("from",))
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
            by_source = _mapping(given.get("sources"))
            modules = {source: {"from": folder, "from_module": module, **shared} for source, module in names.items()}
            modules |= {source: modules.get(source, {}) | changes for source, changes in by_source.items()}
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


def _inherit_module(document: Document, kind: Kind, name: str, raw: Mapping[str, Any], path: KeyPath) -> dict[str, Any]:
    """A module that has `from`, with the type and options of the saved one."""
    folder, saved = _read_saved(document, raw["from"], (*path, "from"))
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


def _check_inherited(document: Document, kind: Kind, module: Module, path: KeyPath) -> None:
    assert module.origin is not None
    saved = getattr(ModelFolder(module.origin).read_manifest().config, f"{kind}s")[module.from_module]
    for key, value in {"type": saved.type, **saved.model_extra}.items():
        given = module.model_dump().get(key)
        if key == "tokenizer" and isinstance(given, dict) and isinstance(value, dict):  # it checks a new schema itself
            given, value = (options | {"schema": None} for options in (given, value))
        if key != "dropout" and given != value:
            raise CondgenError(
                f"{document.describe((*path, key))} is {value} in {module.origin}. A module that starts from a "
                "saved one may change only its dropout."
            )


def _mapping(value: Any) -> Any:
    if value is not None and not isinstance(value, Mapping):
        raise CondgenError(f"Beside 'from', expected keys and values, not {value!r:.60}.")
    return dict(value or {})


def _read_saved(document: Document, folder: object, path: KeyPath) -> tuple[Path, Manifest]:
    located = document.locate(path, str(folder))
    with at(document.describe(path)):
        return located, ModelFolder(located).read_manifest()
