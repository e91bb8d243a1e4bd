"""Writes options.md from the option models, so that the manual and the validation have one source."""

import json
from collections.abc import Iterator
from pathlib import Path

from condgen.cli.plugins import describe_options
from condgen.config.choice import Module
from condgen.config.schema import Cut, DataConfig, LlmTeacher, SplitFiles, TaskConfig, TrainingPart, TrainOptions
from condgen.config.search import SearchOptions
from condgen.interfaces.tokens import TokenizerOptions
from condgen.options import Options
from condgen.registry import registry

PAGE = Path(__file__).with_name("options.md")
SECTIONS: dict[str, type[Options]] = {
    "A task, or the top of a file with one": TaskConfig,
    "Any encoder or decoder": Module,
    "`data`": DataConfig,
    "A split, or all splits": SplitFiles,
    "A part of the training data, besides": TrainingPart,
    "`targets_from`, for an LLM": LlmTeacher,
    "`data.split`": Cut,
    "`train`": TrainOptions,
    "`search`": SearchOptions,
    "`tokenizer`": TokenizerOptions,
}


def table(options: type[Options]) -> Iterator[str]:
    bases = [base for base in (SplitFiles, TokenizerOptions) if issubclass(options, base) and options is not base]
    inherited = {name for base in bases for name in base.model_fields}
    for option in (option for option in describe_options(options) if option["name"] not in inherited):
        if option["help"] and "." not in option["name"]:
            default = "" if option["default"] is None else "`" + json.dumps(option["default"]).strip('"') + "`"
            choices = f" One of: {', '.join(map(str, option['choices']))}." if option["choices"] else ""
            about = option["help"].replace("|", r"\|")
            yield f"| `{option['name']}` | {default} | {about}{choices} |".replace("<", "&lt;")
        elif option["name"] == "tokenizer.type":
            yield "| `tokenizer` | | See [above](#tokenizer). |"


def render() -> str:
    sections = {"\n".join(table(options)): [title] for title, options in SECTIONS.items()}
    for entry in registry.entries():
        options = entry.load().Options if entry.origin.startswith("condgen") else Options
        if options is not TokenizerOptions and (rows := "\n".join(table(options))):
            sections.setdefault(rows, []).append(f"{entry.offer.kind} `{entry.offer.name}`")
    head = "| key | default | meaning |\n|---|---|---|"
    body = "".join(f"\n## {', '.join(titles)}\n\n{head}\n{rows}\n" for rows, titles in sections.items())
    return "# Options\n\n`make_options.py` writes this page from the code.\n" + body


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
