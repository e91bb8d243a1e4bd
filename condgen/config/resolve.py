"""Turns the short forms that users write into a complete `Config`, checked against the registry."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from condgen.config.choice import MODULE_KEYS, options_of
from condgen.config.data_section import resolve_data
from condgen.config.document import Document
from condgen.config.inheritance import check_inherited, inherit_model, inherit_module
from condgen.config.schema import Choice, Config, Module, SearchOptions, Sources, TaskConfig, TrainOptions
from condgen.errors import CondgenError, at, suggest
from condgen.hookspecs import Kind
from condgen.interfaces.preset import Preset
from condgen.options import KeyPath, Options, OptionsT, validate
from condgen.registry import registry

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Config
ONLY_TASK = "main"


def load_config(
    source: ConfigSource,
    *,
    overrides: Mapping[str, Any] | None = None,
    plugins: Iterable[str | os.PathLike[str]] = (),
) -> Config:
    """Reads and validates a YAML file, a dict of the same shape, or a `Config`, and fills in every default.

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
    inherit_model(document)
    config = _Resolver(document).config()
    if not any(module.origin for _, _, module in config.modules()):
        raise CondgenError(
            f"{document.describe(('from',))}: nothing would be taken from this model, since a module that is given a "
            "type starts from scratch. Remove the 'encoder' or 'decoder' that you want to keep, or remove 'from'."
        )
    return config


class _Resolver:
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
            for name in self._declared(kind).keys() - used.keys():
                raise CondgenError(f"{self.document.describe((kind + 's', name))} is not used by any task.")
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
        return train.model_copy(update={kind: own if own.model_extra else own.type for kind, own in choices.items()})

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
        for key in inline:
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
        metrics = raw.get("metrics", ["perplexity"] if encoder == "none" else ["bleu", "chrf"])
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
            raw = inherit_module(self.document, kind, name, raw, path)
        module = self._validate(Module, raw, path)
        if module.origin and module.vectors:
            raise CondgenError(f"{self.document.describe(path)} has both 'from' and 'vectors'. Keep one.")
        choice = self._choice(kind, {"type": module.type, **(module.model_extra or {})}, path, decoder)
        vectors = module.vectors and self.document.locate((*path, "vectors"), module.vectors)
        module = Module.model_validate(module.model_dump() | choice.model_dump() | {"vectors": vectors})
        if module.origin:
            check_inherited(self.document, kind, module, path)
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
                defaults = {**component.untrained_options, **defaults}
        options = self._validate(model, {**defaults, **(choice.model_extra or {})}, path, choice.type)
        values = self._located(options, path).model_dump(mode="json", by_alias=True, serialize_as_any=True)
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
