"""Each stated limit is refused, in a process that may not have more than 4 GB."""

import gzip
import json
import re
import subprocess
import sys

import pytest

from toy import STORED, tiny_config

RUNNER = """
import contextlib, io, json, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (4 * 2**30, 4 * 2**30))
from condgen.cli import main
for arguments in json.loads(sys.argv[1]):
    with contextlib.redirect_stderr(io.StringIO()) as error:
        print(json.dumps([main(arguments), error.getvalue()]))
"""


def bomb(path, head, piece, times):
    """Small on disk, and huge once it is decompressed."""
    path.write_bytes(gzip.compress(head) + gzip.compress(piece * (2**20 // len(piece))) * times)


def oversized(folder, model):
    """Commands with input past a limit, by a part of the message that each must give."""
    bomb(folder / "line.txt.gz", b"", b"a", 5000)
    bomb(folder / "row.csv.gz", b'source,target\n"', b'x","' + b"x" * 1000 + b"\n", 5000)
    bomb(folder / "wide.csv.gz", b"source,target\n", b"a,", 1)
    bomb(folder / "whole.json.gz", b"[\n", b"0,\n", 5000)
    (folder / "text.txt").write_text("a " * 2_500_000)
    (folder / "deep.jsonl").write_text('{"source": ' + "[" * 100 + "]" * 100 + "}")
    (folder / "deeper.jsonl").write_text("[" * 100_000)
    (folder / "aliases.yaml").write_text(
        "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(30))
    )
    (folder / "deep.yaml").write_text("a: " + "[" * 5000)
    (folder / "brackets.yaml").write_text("a: [" + ("[" * 200 + "]" * 200 + ",") * 240)
    (folder / "long.yaml").write_text(json.dumps(tiny_config()) + "#" * 100_000)
    (folder / "huge.ppm").write_bytes(b"P6 32000 32000 255\n")
    inputs = {
        "line.txt.gz": "line.txt.gz:1: the line is over the limit of 16,000,000",
        "row.csv.gz": "row.csv.gz:2: .* over the limit of 16,000,000",
        "wide.csv.gz": "wide.csv.gz:2: the row is over the limit of 100,000 cells",
        "whole.json.gz": "over the limit of 200,000,000 bytes",
        "text.txt": "text.txt:1: .* over the limit of 50,000",
        "deep.jsonl": "deep.jsonl:1: .* more than 64 deep",
        "deeper.jsonl": "deeper.jsonl:1: .* more than 64 deep",
    }
    configs = {
        "aliases.yaml": "more than 100,000 values",
        "deep.yaml": "more than 32 deep",
        "brackets.yaml": "brackets.yaml: nested more than 32 deep",
        "long.yaml": "limit of 100,000 bytes",
    }
    return {
        **{message: ["generate", str(model / "text"), str(folder / name)] for name, message in inputs.items()},
        **{message: ["check", str(folder / name)] for name, message in configs.items()},
        "over the limit of 80,000,000 pixels": ["generate", str(model / "image"), str(folder / "huge.ppm")],
    }


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory needs Linux")
def test_input_past_a_limit_is_refused_within_the_memory_cap(tmp_path):
    commands = oversized(tmp_path, STORED)
    done = subprocess.run(
        [sys.executable, "-c", RUNNER, json.dumps(list(commands.values()))], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    for message, line in zip(commands, done.stdout.splitlines(), strict=True):
        status, error = json.loads(line)
        assert (status, bool(re.search(message, error))) == (2, True), error
