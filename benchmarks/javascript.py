"""A web export in Node and in Chromium, against Python on the same folder: equal outputs, equal ids, speed and size.

    python benchmarks/javascript.py MODEL [--right "chrf>=50" --accuracy 0.7] [--folder DIR]

MODEL is a trained folder. It is exported, calibrated on its dev split, and run on its test inputs. DIR keeps the
export for another run. It needs `make node_modules` and Chromium. Times are CPU time. Speed is on one core, in turns,
from each side's best round.
"""

import argparse
import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from playwright.sync_api import sync_playwright

import condgen

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from web import PACKAGES, agree, in_node, in_page, in_python, odd_texts, static_server

TIME_NODE = """
import readline from "node:readline";
const model = await (await import(process.argv[1])).load();
for await (const line of readline.createInterface({ input: process.stdin })) {
  const [inputs, before] = [JSON.parse(line), process.cpuUsage()];
  await model.generate(inputs);
  const { user, system } = process.cpuUsage(before);
  console.log((user + system) / 1e6);
}"""
LOAD_IN_PAGE = "async () => void (window.model = await (await import('/index.js')).load())"
RUN_IN_PAGE = "async (inputs) => { for (const input of inputs) await model.generate([input]); }"
SETTINGS = [{"beam": 1}, {"beam": 8, "n_best": 3}, {"max_length": 4}]
FEW = 100  # inputs for each other setting, and for the time of one input


def essence(output):
    return [*(output[key] for key in ("text", "accepted", "finished")), [best["text"] for best in output["n_best"]]]


def compare_outputs(runners, model, inputs):
    calls = [("generate", inputs, {}), *(("generate", inputs[:FEW], settings) for settings in SETTINGS)]
    wanted = in_python(model, *calls)
    print(f"Python accepts {sum(bool(output['accepted']) for output in wanted[0])} of {len(inputs)}")
    for name, run in runners.items():
        for (*_, settings), ours, theirs in zip(calls, run(*calls), wanted, strict=True):
            equal = sum(essence(a) == essence(b) for a, b in zip(ours, theirs, strict=True))
            changed = sum(
                a["tokens"] != b["tokens"] or bool(a["n_best"]) for a, b in zip(ours, wanted[0], strict=False)
            )
            effect = f"; {changed} differ from the default search's" if settings else ""
            print(f"{name} {settings or ''}: {equal} of {len(ours)} equal ({equal / len(ours):.1%}){effect}")


def compare_ids(runners, model, inputs):
    texts = odd_texts(2000, sorted({word for input in inputs for word in str(input).split()}))
    if fields := model.codec().sources[""].featurizer.form_fields():
        texts = [dict.fromkeys(fields, "3") | {fields[n % len(fields)]: text} for n, text in enumerate(texts)]
    calls = [("featurize", text) for text in texts]
    wanted = in_python(model, *calls)
    refused = sum("error" in arrays for arrays in wanted)
    for name, run in runners.items():
        equal = sum(agree(*pair, 1e-6) for pair in zip(run(*calls), wanted, strict=True))
        print(f"{name}, ids: equal on {equal} of {len(calls)} synthetic strings, of which Python refuses {refused}")


def compare_speed(folder, model, inputs, rounds):
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    command = ["node", "--input-type=module", "-e", TIME_NODE, (folder / "index.js").as_uri()]
    node_times, python_times = [], []
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as node:
        for _ in range(rounds):
            print(json.dumps(inputs), file=node.stdin, flush=True)
            node_times.append(float(node.stdout.readline()))
            began = time.process_time()
            model.generate(inputs)
            python_times.append(time.process_time() - began)
    ours, theirs = len(inputs) / min(node_times), len(inputs) / min(python_times)
    print(f"inputs a second: Node {ours:.0f}, Python {theirs:.0f}: {ours / theirs:.2f}x", end=" ")
    print(f"({python_times[0] / node_times[0]:.2f}x in Node's first round)")


def measure_page(page, address, folder, inputs):
    """What a first visit downloads, and the time that the page's thread then takes for one input."""
    fetched = set()
    page.on("request", lambda request: fetched.add(request.url))
    page.evaluate(LOAD_IN_PAGE)
    names = [url.removeprefix(address) for url in fetched if url.startswith(address) and "favicon" not in url]
    sizes = {name: (folder / name).stat().st_size / 1e6 for name in names}
    runtime = sum(size for name, size in sizes.items() if "onnxruntime" in name)
    print(f"download, uncompressed: {sum(sizes.values()) - runtime:.2f} MB, and {runtime:.1f} MB of the runtime")
    tools = page.context.new_cdp_session(page)
    tools.send("Performance.enable")

    def seconds():
        return next(m["value"] for m in tools.send("Performance.getMetrics")["metrics"] if m["name"] == "ThreadTime")

    for turn, chosen in (("the first", inputs[:1]), (f"the mean of the next {FEW}", inputs[1 : FEW + 1])):
        began = seconds()
        page.evaluate(RUN_IN_PAGE, chosen)
        print(f"Chromium, one input, {turn}: {1000 * (seconds() - began) / len(chosen):.1f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--right", default="exact_match")
    parser.add_argument("--accuracy", type=float, default=0.95)
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--inputs", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    logging.getLogger("condgen").setLevel(logging.ERROR)  # synthetic tables have many unknown fields
    trained = condgen.load(args.model)
    inputs = [example.source for example in trained.examples("test")[: args.inputs]]
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.folder or Path(scratch, "web")).absolute()
        if not folder.exists():
            condgen.export(args.model, folder, format="web")
            (folder / "node_modules").symlink_to(PACKAGES)
        condgen.calibrate(folder, trained.examples("dev"), right=args.right, accuracy=args.accuracy)
        model = condgen.load(folder)
        with sync_playwright() as playwright, static_server(folder) as address:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
            page = browser.new_page()
            page.goto(f"{address}requirements.txt")
            measure_page(page, address, folder, inputs)
            runners = {"Node": partial(in_node, folder), "Chromium": partial(in_page, page)}
            compare_outputs(runners, model, inputs)
            compare_ids(runners, model, inputs)
        compare_speed(folder, model, inputs, args.rounds)


if __name__ == "__main__":
    main()
