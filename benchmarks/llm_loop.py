"""Stands in for an LLM on SNIPS. The LLM is a local mock that knows the labels. Needs Unix, and $CONDGEN_DATA/snips.

Run: python benchmarks/llm_loop.py {logs,intent,loop} FOLDER

logs    The same pairs as chat logs and as records: both go through `init` and a short run, and the logs on to `serve`.
intent  Trains without one intent, and updates with 50 rows of it.
loop    Starts from 500 rows, serves the rest of train in four rounds, and updates on the log after each.

A model that FOLDER already holds is not trained again.
"""

import gzip
import json
import os
import random
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import openai

import condgen
from condgen.data.splits import Splits
from processes import mock_llm, run_condgen, serving

Row = dict[str, Any]
PROMPT = "Give the intent and the slots of the request, as one JSON object."
INTENT, NEW_ROWS = "GetWeather", 50
FIRST_ROWS, ROUNDS = 500, 4
SHORT_RUN = "--set=train.epochs=3", "--set=train.validate_every=9999"  # for `logs`, on the first 2,000 rows
SPLITS = {
    name: list(map(json.loads, gzip.open(Path(os.environ["CONDGEN_DATA"], f"snips/{name}.jsonl.gz"))))  # noqa: SIM115
    for name in ("train", "dev", "test")
}
BY_TEXT = {row["text"]: row for rows in SPLITS.values() for row in rows}


def write(path: str, rows: list[Row]) -> str:
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def request(text: str) -> list[Any]:
    return [{"role": "system", "content": PROMPT}, {"role": "user", "content": text}]


def answer(row: Row) -> Row:
    return {"role": "assistant", "content": f"```json\n{json.dumps(row['command'], indent=2)}\n```"}


def as_log(rows: list[Row]) -> list[Row]:
    return [{"messages": [*request(row["text"]), answer(row)]} for row in rows]


def init(out: str, *files: str) -> str:
    if not Path(out).exists():
        run_condgen("init", *files, "--out", out)
    return out


def cpu_seconds(*command: str, out: str) -> float:
    """Runs a command that trains into `out`, unless it has been run."""
    if not (record := Path(f"{out}.seconds")).exists():
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        with Path(f"{out}.txt").open("w") as log:
            condgen_command = [sys.executable, "-m", "condgen", *command, "--out", out]
            subprocess.run(condgen_command, stdout=log, stderr=log, check=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        record.write_text(str(after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime))
    return float(record.read_text())


def knowing_the_labels(request: Row) -> Row:
    message = answer(BY_TEXT[request["messages"][-1]["content"]])
    return {"object": "chat.completion", "choices": [{"index": 0, "message": message, "finish_reason": "stop"}]}


def ask(model: str, rows: list[Row], *flags: str) -> list[tuple[bool, bool]]:
    """Serves the model to the openai client. For each row: whether the model answered, and whether that is right."""

    def outcome(row: Row) -> tuple[bool, bool]:
        response: Any = client.chat.completions.create(model="llm", messages=request(row["text"]))
        record = json.loads(response.choices[0].message.content.removeprefix("```json").removesuffix("```"))
        return response.answered_by == "model", record == row["command"]

    with serving(model, *flags) as (_, port), ThreadPoolExecutor(32) as pool:
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused")
        return list(pool.map(outcome, rows))


def percent(flags: list[bool]) -> str:
    return f"{100 * sum(flags) / len(flags):.1f}" if flags else "-"


def logs() -> None:
    examples = []
    for form, convert in {"records": list, "logs": as_log}.items():
        Path(form).mkdir(exist_ok=True)
        config = init(f"{form}/task.yaml", *(write(f"{form}/{name}.jsonl", convert(SPLITS[name])) for name in SPLITS))
        splits = Splits(condgen.load_config(config).tasks["main"])
        examples.append([(row.source, row.references) for name in SPLITS for row in splits.examples(name)])
        first = f"--set=data.train={{path: {form}/train.jsonl, first: 2000}}"
        cpu_seconds("train", config, first, *SHORT_RUN, out=f"{form}/model")
    print(f"The {len(examples[0]):,} examples are {'the same' if examples[0] == examples[1] else 'DIFFERENT'}.")
    print(f"Exact match on test, from records: {condgen.load('records/model').evaluate().scores['exact_match']:.1f}")
    print(f"From logs, by the openai client: {percent([right for _, right in ask('logs/model', SPLITS['test'])])}")


def intent() -> None:
    files = [write(f"{name}.jsonl", [r for r in SPLITS[name] if r["command"]["intent"] != INTENT]) for name in SPLITS]
    new = random.Random(0).sample([row for row in SPLITS["train"] if row["command"]["intent"] == INTENT], NEW_ROWS)
    seconds = {
        "model": cpu_seconds("train", init("task.yaml", *files), out="model"),
        "updated": cpu_seconds("update", "model", write("new.jsonl", new), out="updated"),
    }
    print(
        "| model | CPU seconds | new intent named | its exact match | exact match of the others |\n" + "|---" * 5 + "|"
    )
    for name in seconds:
        outputs = condgen.load(name).generate([row["text"] for row in SPLITS["test"]])
        pairs = [(row["command"], output.record) for row, output in zip(SPLITS["test"], outputs, strict=True)]
        named = percent([record["intent"] == INTENT for gold, record in pairs if gold["intent"] == INTENT])
        exact = [percent([g == r for g, r in pairs if (g["intent"] == INTENT) == is_new]) for is_new in (True, False)]
        print(f"| {name} | {seconds[name]:.0f} | {named} | {' | '.join(exact)} |")


def loop() -> None:
    rows = random.Random(0).sample(SPLITS["train"], len(SPLITS["train"]))
    seconds = cpu_seconds("train", init("task.yaml", write("first.jsonl", as_log(rows[:FIRST_ROWS]))), out="model-0")
    print("| round | CPU seconds to train | requests | answered locally | right among those | right in all |")
    print("|---" * 6 + "|")
    traffic = {str(number + 1): rows[FIRST_ROWS + number :: ROUNDS] for number in range(ROUNDS)}
    for number, (name, requests) in enumerate((traffic | {"test": SPLITS["test"]}).items()):
        model, log, saved = f"model-{number}", f"hard-{name}.jsonl", Path(f"outcomes-{name}.json")
        if not saved.exists():
            Path(log).unlink(missing_ok=True)
            with mock_llm(knowing_the_labels) as llm:
                outcomes = ask(model, requests, "--fallback", llm, "--fallback-model", "mock", "--log", log)
            saved.write_text(json.dumps(outcomes))
        local, right = map(list, zip(*(outcomes := json.loads(saved.read_text())), strict=True))
        shares = percent(local), percent([is_right for is_local, is_right in outcomes if is_local]), percent(right)
        print(f"| {name} | {seconds:.0f} | {len(requests):,} | {' | '.join(shares)} |", flush=True)
        if name in traffic:
            seconds = cpu_seconds("update", model, log, out=f"model-{number + 1}")


if __name__ == "__main__":
    Path(sys.argv[2]).mkdir(parents=True, exist_ok=True)
    os.chdir(sys.argv[2])
    {"logs": logs, "intent": intent, "loop": loop}[sys.argv[1]]()
