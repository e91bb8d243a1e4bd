"""condgen generate"""

import queue
import sys
import threading
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import condgen
from condgen.cli import flags
from condgen.cli.output import CutOff, as_json, generation_fields, one_line, print_usage
from condgen.data.batching import CHUNK, in_chunks
from condgen.data.examples import Example
from condgen.data.readers.lines import HEAD, refuse_markup
from condgen.errors import CondgenError
from condgen.textfile import decode_lines


def configure(parser: ArgumentParser) -> None:
    flags.add_model(parser)
    parser.add_argument(
        "inputs",
        nargs="*",
        type=Path,
        metavar="INPUT",
        help="lines, records, or files such as pictures and folders of them; by default standard input",
    )
    parser.add_argument("--split", help="take the inputs from the model's train, dev or test data")
    parser.add_argument("--with-input", action="store_true", help="print each input and a tab before its output")
    parser.add_argument("--json", action="store_true", help="print a JSON object for each input")
    flags.add_fallback(parser)
    flags.add_reading(parser)
    flags.add_search(parser)


def run(args: Namespace) -> None:
    model = flags.model(args)
    args.with_input |= any(path.is_dir() for path in args.inputs)
    if args.details and not args.json:
        raise CondgenError("--details are printed only as JSON. Add --json.")
    pending: list[list[Example]] = []

    def recorded_chunks() -> Iterator[list[Example]]:
        for chunk in _chunks(model, args):
            pending.append(chunk)
            yield chunk

    cut_off, fallback = CutOff(), flags.fallback(args)
    for outputs in model.stream(recorded_chunks(), task=args.task, fallback=fallback, **flags.search(args)):
        for example, output in zip(pending.pop(), outputs, strict=True):
            print(_line(example.source, output, args))
            cut_off.add(example.place, output)
        sys.stdout.flush()
    cut_off.warn()
    print_usage(fallback)


def _chunks(model: "condgen.Model", args: Namespace) -> Iterable[list[Example]]:
    reading = flags.reading(args)
    if args.split and args.inputs:
        raise CondgenError("Give an INPUT or --split, not both.")
    if args.split:
        flags.refuse_reading(args)
        return in_chunks(model.examples(args.split, task=args.task))
    if args.inputs not in ([], [Path("-")]):
        files = [model.read(path, task=args.task, **reading) for path in args.inputs]
        return in_chunks(example for file in files for example in file)
    if reading.keys() - {"encoding", "format"} or args.format not in (None, "lines"):
        raise CondgenError("Standard input is read as lines. Give records as a file.")
    return _chunks_as_available(_read_stdin(args.encoding or "utf-8", as_it_is=args.format == "lines"))


def _read_stdin(encoding: str, *, as_it_is: bool) -> Iterator[Example]:
    name, head = "standard input", list[str]()
    # Unbuffered: a thread that waits on a buffered stream holds a lock that Python needs at exit.
    stream = getattr(sys.stdin.buffer, "raw", sys.stdin.buffer)
    for number, line in enumerate(decode_lines(stream, name, encoding), 1):
        if number <= HEAD and not as_it_is:
            head.append(line)
            refuse_markup(Path(name), head)
        yield Example(line, place=f"{name}:{number}")


def _line(source: Any, output: "condgen.Generation", args: Namespace) -> str:
    if args.json:
        return as_json(
            {"input": source, **generation_fields(output), "confidence": output.confidence, "accepted": output.accepted}
        )
    cells = [source] * args.with_input + [best.record or best.text for best in output.n_best or [output]]
    return "\t".join(one_line(cell).replace("\t", " ") for cell in cells) if len(cells) > 1 else one_line(cells[0])


def _chunks_as_available(values: Iterable[Example]) -> Iterator[list[Example]]:
    """Chunks of the lines read so far, so that a typed line is answered at once and a piped file in bulk."""
    arrived: queue.Queue[Example | Exception] = queue.Queue(CHUNK)

    def receive() -> None:
        try:
            for value in values:
                arrived.put(value)
            arrived.put(StopIteration())
        except Exception as error:
            arrived.put(error)

    threading.Thread(target=receive, daemon=True).start()
    chunk: list[Example] = []
    while not isinstance(value := arrived.get(), Exception):
        chunk.append(value)
        if arrived.empty() or len(chunk) == CHUNK:
            yield chunk
            chunk = []
    if chunk:
        yield chunk
    if not isinstance(value, StopIteration):
        raise value
