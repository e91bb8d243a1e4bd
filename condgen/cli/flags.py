"""Flags that several commands share, each group beside the function that reads it."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace, _ArgumentGroup
from pathlib import Path
from typing import Any

import condgen
from condgen.config.address import is_address, read_prompt_file
from condgen.config.document import parse_override, parse_value
from condgen.config.search import SearchOptions
from condgen.data.examples import Example, group_by_source
from condgen.errors import CondgenError
from condgen.inference.endpoint import Endpoint
from condgen.textfile import read_lines

_VERBATIM = {  # the search's flags whose values are not read as YAML
    "method": "NAME",
    "precision": "NAME",
    "prefix": "TEXT",
    "ban": "PHRASE",
    "require_fields": "FIELD",
    "reverse": "MODEL",
    "ensemble": "MODEL",
    "fusion": "MODEL",
}


def add_plugins(parser: ArgumentParser) -> None:
    parser.add_argument("--plugin", action="append", default=[], help="a plugin's module or .py file; repeatable")


def add_overrides(parser: ArgumentParser) -> None:
    add_plugins(parser)
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="change a key, as in train.epochs=3; repeatable"
    )


def overrides(args: Namespace) -> dict[str, Any]:
    return {"plugins": args.plugin, "overrides": dict(map(parse_override, args.set))}


def add_model(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a folder that 'condgen train' or 'export' wrote")
    add_loading(parser)


def add_loading(parser: ArgumentParser) -> None:
    parser.add_argument("--task", help="which task, if the model has several")
    add_device(parser)
    add_overrides(parser)


def add_device(parser: ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="cpu, cuda or mps; by default the best that is there")


def model(args: Namespace) -> "condgen.Model":
    return condgen.load(args.model, device=args.device, **overrides(args))


def add_fallback(parser: ArgumentParser) -> None:
    about = "a model, or an LLM's address, that answers what this one, which must be calibrated, does not accept"
    parser.add_argument("--fallback", metavar="MODEL", help=about)
    add_endpoint(parser, "--fallback-model", "by default the one that the model remembers")


def fallback(args: Namespace) -> Endpoint | str | None:
    """The `fallback` of `Model.generate`."""
    return endpoint(args.fallback, args) or args.fallback


def add_endpoint(parser: ArgumentParser, model_flag: str, default_prompt: str) -> _ArgumentGroup:
    group = parser.add_argument_group("an LLM at an address", "Its key is read from OPENAI_API_KEY.")
    group.add_argument(model_flag, dest="llm", metavar="NAME", help="its name there; by default the server's only one")
    group.add_argument("--prompt", type=Path, metavar="FILE", help=f"the system prompt; {default_prompt}")
    group.add_argument("--request", action="append", metavar="KEY=VALUE", help="as in max_tokens=200; repeatable")
    group.add_argument("--parallel", type=int, metavar="N", help="the most requests in flight; by default 8")
    group.add_argument("--timeout", type=float, metavar="SECONDS", help="for one answer; by default 60")
    return group


def endpoint(name: str | None, args: Namespace, **more: Any) -> Endpoint | None:
    """The LLM that the flags of `add_endpoint` describe; or None if `name` is no address."""
    options = {
        "model": args.llm,
        "prompt": args.prompt and read_prompt_file(args.prompt),
        "request": args.request and dict(map(parse_override, args.request)),
        "parallel": args.parallel,
        "timeout": args.timeout,
    }
    given = {key: value for key, value in (options | more).items() if value is not None}
    if name and is_address(name):
        return Endpoint(name, **given)
    if given:
        raise CondgenError(
            f"An LLM's {min(given)} is given, but not its address. Name one, as in http://127.0.0.1:8080/v1."
        )
    return None


def add_search(parser: ArgumentParser, *, best_only: bool = False) -> None:
    """Adds a flag for each search option. `best_only` leaves out --n-best and --details."""
    group = parser.add_argument_group("search", "By default, the model's own settings under 'search'.")
    about = "Split each text into sentences, and join the outputs. By default, if the training pairs call for it."
    group.add_argument("--sentences", action=BooleanOptionalAction, help=about)
    group.add_argument("--language", metavar="CODE", help="Of the inputs, as in de, so that --sentences splits better.")
    for name, field in SearchOptions.model_fields.items():
        flag, about = "--" + name.replace("_", "-"), (field.description or "").replace("%", "%%")
        if best_only and name in ("n_best", "details"):
            parser.set_defaults(**{name: None})
        elif name == "require":
            group.add_argument(flag, type=Path, metavar="FILE", help="Tab-separated phrases, a line for each input.")
        elif isinstance(field.default, bool):
            group.add_argument(flag, action=BooleanOptionalAction, help=about)
        elif isinstance(field.default, list):
            group.add_argument(flag, action="append", metavar=_VERBATIM.get(name, "TEXT"), help=f"{about} Repeatable.")
        else:
            group.add_argument(flag, metavar=_VERBATIM.get(name, "METRIC" if name == "mbr" else "N"), help=about)


def search(args: Namespace) -> dict[str, Any]:
    given = {name: value for name in SearchOptions.model_fields if (value := getattr(args, name)) is not None}
    if "require" in given:
        lines = read_lines(given["require"], args.encoding or "utf-8")
        given["require"] = (list(filter(str.strip, line.split("\t"))) for line in lines)
    if args.language and not args.sentences:
        raise CondgenError(
            "--language only tells --sentences how to split. For Whisper, pass --set decoder.language=CODE."
        )
    splitting = {} if (sentences := args.language or args.sentences) is None else {"sentences": sentences}
    return splitting | {
        name: parse_value(value, name) if isinstance(value, str) and name not in _VERBATIM else value
        for name, value in given.items()
    }


def add_encoding(parser: ArgumentParser) -> None:
    parser.add_argument("--encoding", help="of the files read, if not UTF-8")


def add_reading(parser: ArgumentParser, default: str = "By default, read as the model's training data was.") -> None:
    add_encoding(parser)
    group = parser.add_argument_group("record files", default)
    add_reader_options(group)
    group.add_argument("--source-field", action="append", metavar="FIELD", help="repeatable")
    group.add_argument("--target-field", action="append", metavar="FIELD", help="repeatable")


def add_reader_options(group: _ArgumentGroup) -> None:
    group.add_argument("--format", help="a reader, or 'lines'; by default the file's extension")
    group.add_argument("--read", action="append", default=[], metavar="KEY=VALUE", help="an option, as in header=false")


def reading(args: Namespace) -> dict[str, Any]:
    source, target = _one_or_all(args.source_field), _one_or_all(args.target_field)
    given = {"encoding": args.encoding, "format": args.format, "source": source, "target": target}
    return dict(map(parse_override, args.read)) | {key: value for key, value in given.items() if value}


def refuse_reading(args: Namespace) -> None:
    if reading(args):
        raise CondgenError("A split is read as the configuration says. To read it otherwise, name its file.")


def add_table(parser: ArgumentParser) -> None:
    parser.add_argument("--table", choices=["markdown", "csv", "latex"], default="markdown", help="by default markdown")
    parser.add_argument("--json", action="store_true", help="print JSON, not a table")


def add_output_fields(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("outputs and references in record files")
    group.add_argument("--hyp-field", metavar="FIELD", help="the field that holds the output")
    group.add_argument("--ref-field", metavar="FIELD", help="the field that holds the reference")
    group.add_argument(
        "--key", metavar="FIELD", help="the field to join and group on; by default an id that all files have"
    )


def add_metrics(parser: ArgumentParser, default: str) -> None:
    parser.add_argument(
        "--metric",
        action="append",
        default=[],
        help=f"a name, or '{{type: bleu, tokenize: none}}'; repeatable; by default {default}",
    )
    parser.add_argument("--lowercase", action="store_true", help="ignore case")


def metrics(args: Namespace, default: list[Any]) -> list[Any]:
    from condgen.evaluation.scores import ignoring_case

    chosen = [parse_value(text, "--metric") for text in args.metric] or default
    return list(map(ignoring_case, chosen)) if args.lowercase else chosen


def usual_metrics(references: list[list[str]]) -> list[str]:
    """Those of records if the references are records, and else those of text."""
    from condgen.config.resolve import USUAL_METRICS
    from condgen.evaluation.fields import are_records
    from condgen.training.defaults import record_metrics

    return record_metrics() if are_records([text for texts in references for text in texts if text]) else USUAL_METRICS


def _one_or_all(fields: list[str] | None) -> str | list[str] | None:
    return fields[0] if fields and len(fields) == 1 else fields


def add_data(parser: ArgumentParser, default_split: str = "test") -> None:
    parser.add_argument("data", nargs="?", type=Path, metavar="DATA", help="a record file with sources and targets")
    parser.add_argument("--split", help=f"train, dev or test of the model's own data; by default {default_split}")
    parser.add_argument("--source", type=Path, metavar="FILE", help="the inputs")
    parser.add_argument(
        "--target", type=Path, nargs="+", action="extend", metavar="FILE", help="line-aligned references"
    )


def check_data(args: Namespace) -> None:
    if sum(map(bool, (args.data, args.split, args.target))) > 1 or (args.source and not args.target):
        raise CondgenError("Give one of: a record file, --split, or --source with --target.")


def examples(model: "condgen.Model", task: str, args: Namespace) -> list[Example]:
    """The examples, with references, that the flags of `add_data` name."""
    if args.target:
        return list(model.read(args.source, references=args.target, task=task, **reading(args)))
    if args.data:
        rows = model.read(args.data, references=True, task=task, **reading(args))
        return group_by_source(rows) if model.codec(task).sources else list(rows)
    refuse_reading(args)
    return model.examples(args.split or "test", task=task)
