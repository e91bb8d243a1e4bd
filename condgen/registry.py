"""Finds components by name. They come from entry points, from modules or files, or from `register`."""

import hashlib
import importlib
import importlib.metadata
import inspect
import os
import pkgutil
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import pluggy

from condgen import hookspecs
from condgen.errors import CondgenError, suggest
from condgen.hookspecs import Kind, Offer

ComponentT = TypeVar("ComponentT", bound=type)
_FILE_PREFIX = "condgen_file_"


@dataclass(frozen=True)
class Entry:
    offer: Offer
    origin: str  # a module's name or a file's path

    def load(self) -> Any:
        component = self.offer.component
        try:
            return pkgutil.resolve_name(component) if isinstance(component, str) else component
        except Exception as error:
            raise CondgenError(
                f"The {self.offer.kind} '{self.offer.name}' of {self.origin} failed to load: {_cause(error)}"
            ) from error


class Registry:
    """Every component on offer. Installed plugins are looked up on first use.

    A user's component replaces a built-in one of the same name. Two users' components may not share a name.
    """

    def __init__(self) -> None:
        self._entries: dict[tuple[Kind, str], dict[str, Entry]] = {}
        self._failures: dict[str, str] = {}
        self._built_in: set[str] = set()  # the origins that come with condgen
        self._discovered = False

    def entries(self) -> list[Entry]:
        self._discover()
        return [entry for kind, name in sorted(self._entries) for entry in self._winners(kind, name)]

    def failures(self) -> dict[str, str]:
        """Why each installed plugin that could not be loaded failed."""
        self._discover()
        return self._failures

    def names(self, kind: Kind) -> list[str]:
        return sorted({entry.offer.name for entry in self.entries() if entry.offer.kind == kind})

    def loadable(self, kind: Kind) -> Iterator[tuple[str, Any]]:
        """The name and the class of each component, but for those that fail to load."""
        for name in self.names(kind):
            with suppress(CondgenError):
                yield name, self.find(kind, name).load()

    def find(self, kind: Kind, name: str) -> Entry:
        rivals = self._winners(kind, name)
        if not rivals:
            broken = "".join(f" The plugin {plugin} failed to load: {why}" for plugin, why in self._failures.items())
            raise CondgenError(f"There is no {kind} '{name}'. {suggest(name, self.names(kind))}{broken}")
        if len(rivals) > 1:
            raise _clash(rivals[0], rivals[1])
        return rivals[0]

    def entry_of(self, component: Any) -> Entry | None:
        """The entry that offers this very class, if there is one. No other is imported to find out."""
        spellings = component, f"{component.__module__}:{component.__qualname__}"
        return next((entry for entry in self.entries() if entry.offer.component in spellings), None)

    def replacement(self, kind: Kind, name: str) -> str | None:
        """The module or file name of the user's plugin that replaces this built-in component, if any does."""
        winners = self._winners(kind, name)
        is_replaced = len(winners) < len(self._entries.get((kind, name), {}))
        return Path(winners[0].origin).name if is_replaced else None

    def require(self, kind: Kind, name: str, origin: str) -> None:
        """Raises unless the component that a stored model got from `origin` is on offer.

        A user's plugin may have moved to another file or package, but it and a built-in one never stand in for each
        other.
        """
        winners = self._winners(kind, name)
        was_built_in = origin in self._built_in
        if was_built_in and (plugin := self.replacement(kind, name)):
            raise CondgenError(
                f"this needs the built-in {kind} '{name}', which {plugin} replaces. Leave that plugin out."
            )
        if not winners or (winners[0].origin in self._built_in and not was_built_in):
            raise CondgenError(
                f"this needs the {kind} '{name}', which came from {origin}. Install that package, "
                "or pass the module or file as --plugin (in Python, plugins=[...])."
            )

    def add(self, entry: Entry) -> None:
        """Adds a component, replacing an earlier one of its name from the same origin."""
        self._discover()
        rivals = self._entries.setdefault((entry.offer.kind, entry.offer.name), {})
        for rival in rivals.values():
            if rival.origin != entry.origin and self._built_in.isdisjoint([rival.origin, entry.origin]):
                raise _clash(rival, entry)
        rivals[entry.origin] = entry

    def load_plugins(self, plugins: Iterable[str | os.PathLike[str]]) -> None:
        """Imports each module name or .py file, and takes what it offers."""
        self._discover()
        for plugin in map(str, [plugins] if isinstance(plugins, str | os.PathLike) else plugins):
            try:
                module = _run_file(Path(plugin)) if plugin.endswith(".py") else importlib.import_module(plugin)
                for entry in _hooked_entries(module):
                    self.add(entry)
            except CondgenError:
                raise
            except Exception as error:
                raise CondgenError(f"The plugin {plugin} failed to load: {_cause(error)}") from error

    def _winners(self, kind: Kind, name: str) -> list[Entry]:
        """The users' components of this name, or else the built-in one."""
        self._discover()
        rivals = list(self._entries.get((kind, name), {}).values())
        return [entry for entry in rivals if entry.origin not in self._built_in] or rivals

    def _discover(self) -> None:
        if self._discovered:
            return
        self._discovered = True
        # pluggy's own loader stops at the first broken plugin, and hides a name that is taken.
        for point in sorted(importlib.metadata.entry_points(group="condgen"), key=lambda point: point.value):
            if point.dist is not None and point.dist.name == "condgen":
                self._built_in.add(_origin(point.module))
            try:
                for entry in _hooked_entries(point.load()):
                    self._entries.setdefault((entry.offer.kind, entry.offer.name), {})[entry.origin] = entry
            except Exception as error:
                self._failures[point.value] = _cause(error)


registry = Registry()


def register(name: str) -> Callable[[ComponentT], ComponentT]:
    """A class decorator that offers a component, such as an Encoder, under `name`.

    Registering a name again from the same module or file replaces it, so a notebook cell can be rerun.
    """
    if not isinstance(name, str):
        raise CondgenError('register needs a name: write @condgen.register("my_name").')

    def decorate(component: ComponentT) -> ComponentT:
        kind = getattr(component, "kind", None)
        if kind is None:
            raise CondgenError(
                f"{component.__name__} cannot be registered: derive it from condgen.Encoder, Decoder, "
                "Featurizer, Tokenizer, Optimizer, Objective, Metric, Reader or Preset."
            )
        summary = inspect.cleandoc(component.__doc__ or "").partition("\n")[0]
        registry.add(Entry(Offer(kind, name, component, summary), _origin(component.__module__)))
        return component

    return decorate


def _hooked_entries(plugin: ModuleType) -> list[Entry]:
    manager = pluggy.PluginManager("condgen")
    manager.add_hookspecs(hookspecs)
    manager.register(plugin)
    manager.check_pending()
    origin = _origin(plugin.__name__)
    return [Entry(offer, origin) for offers in manager.hook.condgen_components() for offer in offers]


def _run_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise CondgenError(f"The plugin {path} does not exist. Check the path.")
    path = path.resolve()
    name = _FILE_PREFIX + hashlib.sha256(os.fsencode(path)).hexdigest()[:12]
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    # Compiled afresh: Python's bytecode cache misses an edit made within the same second.
    exec(compile(path.read_bytes(), path, "exec"), module.__dict__)
    return module


def _origin(module: str) -> str:
    return str(sys.modules[module].__file__) if module.startswith(_FILE_PREFIX) else module.partition(".")[0]


def _cause(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    inside = not frame.filename.startswith("<") and frame.filename != __file__
    return f"{type(error).__name__}: {error}" + (f" ({frame.filename}:{frame.lineno})" if inside else "")


def _clash(first: Entry, second: Entry) -> CondgenError:
    return CondgenError(
        f"Both {first.origin} and {second.origin} offer the {first.offer.kind} '{first.offer.name}'. "
        "Rename or remove one."
    )
