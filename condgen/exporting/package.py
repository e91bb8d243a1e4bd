"""The JavaScript package of `export --format web`: the modules that a model needs, and what they are built from."""

import json
from pathlib import Path
from typing import Any

from condgen.atomic import write_all_atomically
from condgen.config.facts import DataFacts
from condgen.config.search import SearchOptions
from condgen.data.codec import Codec
from condgen.data.facts import may_write_json
from condgen.errors import CondgenError
from condgen.folder import GRAPH, ModelFolder, sums
from condgen.inference.onnx_backend import FOLLOWED
from condgen.interfaces.javascript import MODULES, JavaScript

_ALWAYS = "index.js index.d.ts codec.js confidence.js files.js search.js settings.js strings.js package.json"
_PAGE = "index.html page.js worker.js"
_NPMRC = b"# No package needs its install script, and onnxruntime-node's would download CUDA.\nignore-scripts=true\n"
_BOUNDS = {"minimum": "from", "exclusiveMinimum": "above", "maximum": "up to"}


class Package:
    """Made before the graph is traced, so that a model that JavaScript cannot feed is refused at once."""

    def __init__(self, codec: Codec, facts: DataFacts) -> None:
        self._copies = codec.copies
        self._classes: set[str] = set()  # the modules that parts are built from
        self._modules = {MODULES / name for name in f"{_ALWAYS} {_PAGE}".split()}
        self._data: dict[str, bytes] = {}
        sources = [
            {
                "name": name,
                "featurizer": self._part(source.featurizer, f"source.{name}".rstrip(".")),
                "form": list(source.featurizer.form_fields()),
            }
            for name, source in codec.sources.items()
        ]
        splits = facts.piecewise and not may_write_json(codec, facts)
        splitter = JavaScript(MODULES / "sentences.js", settings={"size": facts.sentences})
        schemas = SearchOptions.model_json_schema()["properties"]
        description = {
            "sources": sources,
            "target": self._part(codec.tokenizer, "target"),
            "splitter": self._describe(splitter, "splitter") if splits else None,
            "settings": {name: _described(schemas[name]) for name in sorted(FOLLOWED - {"precision"})},
        }
        self._data["web.json"] = json.dumps(description, ensure_ascii=False).encode()

    def write(self, folder: ModelFolder) -> None:
        """Adds the package to an exported folder."""
        files = {path.name: path.read_bytes() for path in self._modules} | self._data
        files |= {"model.js": self._listing(folder).encode(), ".npmrc": _NPMRC}
        write_all_atomically({folder.path / name: data for name, data in files.items()})
        folder.write_calibrations(folder.read_calibrations())

    def _part(self, part: Any, name: str) -> dict[str, Any]:
        """A subclass may featurize otherwise than its parent, so only a class's own declaration counts."""
        declared = part.javascript() if "javascript" in vars(type(part)) else None
        if declared is None or (self._copies and not declared.locates):
            model = f" of {Path(model).name}" if (model := getattr(part.options, "model", None)) else ""
            cause = "cannot serve a decoder that copies" if declared else "does not run"
            raise CondgenError(
                f"The {part.kind} {type(part).__name__}{model} {cause} in JavaScript. The format web is for texts "
                "and tables, with the built-in tokenizers or T5's. Export this model with --format onnx."
            )
        return self._describe(declared, name)

    def _describe(self, declared: JavaScript, name: str) -> dict[str, Any]:
        self._classes.add(declared.module.name)
        self._modules |= {declared.module, *declared.imports}
        self._data |= {f"{name}.{key}.json": data for key, data in declared.files.items()}
        return {
            "module": declared.module.name,
            "settings": declared.settings,
            "parts": {key: self._part(part, name) for key, part in declared.parts.items()},
            "files": {key: f"{name}.{key}.json" for key in declared.files},
        }

    def _listing(self, folder: ModelFolder) -> str:
        """model.js, which names each module and file in a form that a bundler follows."""
        checked = {GRAPH: (folder.path / GRAPH).read_bytes(), **self._data}
        checks = {
            name: f', size: {len(checked[name])}, sha256: "{digest}"' for name, digest in sums(checked).items()
        } | dict.fromkeys(["exported.json", "calibration.json"], "")  # which may change later
        classes = sorted(self._classes)
        lines = [
            "// Written by condgen export.",
            *(f"import class{number} from {json.dumps(f'./{name}')};" for number, name in enumerate(classes)),
            "\nexport const classes = {",
            *(f"  {json.dumps(name)}: class{number}," for number, name in enumerate(classes)),
            "};\n\nexport const files = {",
            *(
                f"  {json.dumps(name)}: {{ url: new URL({json.dumps(f'./{name}')}, import.meta.url){check} }},"
                for name, check in checks.items()
            ),
            "};\n",
        ]
        return "\n".join(lines)


def _described(whole: dict[str, Any]) -> dict[str, Any]:
    """A numeric setting's JSON Schema, with a description such as "a whole number from 1 up to 10,000"."""
    schema = whole.get("anyOf", [whole])[0]  # without the alternative null
    bounds = (f"{words} {schema[key]:,}" for key, words in _BOUNDS.items() if key in schema)
    kind = "a whole number" if schema["type"] == "integer" else "a number"
    return {**schema, "default": whole["default"], "description": " ".join([kind, *bounds])}
