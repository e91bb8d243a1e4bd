"""The command line. Each command is a module with `configure` and `run`, imported only when it is called."""

import argparse
import importlib
import io
import logging
import os
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from condgen.errors import CondgenError, Interrupted, suggest

COMMANDS = {
    "demo": "Write small synthetic data, train on it, and show held-out outputs.",
    "data": "List public corpora, or get one with its recipes.",
    "init": "Write a configuration for your own files.",
    "check": "Check a configuration and its data, without training.",
    "train": "Train a model.",
    "distill": "Teach a small, fast model from a large one.",
    "update": "Teach a model new rows, without its forgetting the old ones.",
    "calibrate": "Give outputs a confidence, and prove a threshold for accepting them.",
    "generate": "Write one output for each input.",
    "score": "Print the log-probability of each source and target pair.",
    "evaluate": "Generate, and score the outputs against references.",
    "metrics": "Score a file of outputs against references.",
    "compare": "Compare models and output files, with intervals and significance.",
    "sweep": "Train a grid of settings under several seeds, and print a table.",
    "report": "Write an HTML page about a model.",
    "attention": "Plot a model's attention for one input.",
    "serve": "Put a model behind an HTTP API.",
    "export": "Copy a model for someone else, or write it as one ONNX graph that runs without torch.",
    "plugins": "List the available components, or the options of one.",
    "schema": "Print a JSON Schema of the configuration, for editors.",
}


def main(arguments: Sequence[str] | None = None) -> int:
    # Huge pages for torch's large tensors. Without them, a tenth of a large model's step goes into page faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace", newline="\n")
    try:
        with _log_warnings_to_stderr():
            _dispatch(sys.argv[1:] if arguments is None else arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (CondgenError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except ModuleNotFoundError as error:  # as where only an exported model's requirements are installed
        print(f"error: {error}. This needs all of condgen. In a clone of it, run: pip install .", file=sys.stderr)
        return 2
    except KeyboardInterrupt as stop:
        print(stop if isinstance(stop, Interrupted) else "Stopped.", file=sys.stderr)
        return 130
    return 0


def _dispatch(arguments: Sequence[str]) -> None:
    listing = "\n".join(f"  {name:11}{summary}" for name, summary in COMMANDS.items())
    top = argparse.ArgumentParser(
        prog="condgen",
        usage="condgen COMMAND [ARGUMENTS]",
        description=f"Conditional text generation.\n\ncommands:\n{listing}",
        epilog="'condgen COMMAND --help' explains one command.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    top.add_argument("--version", action="store_true", help="show the version and exit")
    top.add_argument("command", nargs="?", help=argparse.SUPPRESS)
    chosen = top.parse_args(arguments[:1])
    if chosen.version:
        print("condgen", importlib.import_module("importlib.metadata").version("condgen"))
    elif chosen.command is None:
        top.print_help()
    elif chosen.command not in COMMANDS:
        raise CondgenError(f"There is no command '{chosen.command}'. {suggest(chosen.command, COMMANDS)}")
    else:
        command = importlib.import_module(f"condgen.cli.{chosen.command}")
        parser = argparse.ArgumentParser(
            prog=f"condgen {chosen.command}", description=COMMANDS[chosen.command], allow_abbrev=False
        )
        command.configure(parser)
        command.run(parser.parse_intermixed_args(arguments[1:]))


class _OnlyOnce(logging.Filter):
    """A file is read, and a metric is computed, several times in one command."""

    def __init__(self) -> None:
        super().__init__()
        self._recent: deque[str] = deque(maxlen=100)

    def filter(self, record: logging.LogRecord) -> bool:
        if (message := record.getMessage().replace(f"{Path.cwd()}{os.sep}", "")) in self._recent:
            return False
        self._recent.append(message)
        return True


@contextmanager
def _log_warnings_to_stderr() -> Iterator[None]:
    logger, handler = logging.getLogger("condgen"), logging.StreamHandler(sys.stderr)
    handler.addFilter(_OnlyOnce())
    handler.setFormatter(logging.Formatter("warning: %(message)s"))
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
