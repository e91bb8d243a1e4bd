"""A web export in Node and in Chromium, against Python on the same folder: equal outputs, equal ids, speed and size.

    python benchmarks/javascript.py MODEL [--folder DIR] [--inputs 1000] [--rounds 5]

MODEL is a trained folder, whose test inputs are used. DIR is its web export; without one it is exported. It needs
`make node_modules`. Speed is by CPU time on one core, in turns, each side's best round.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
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
TIME_PAGE = """async (inputs) => {
  const [model, times] = [await (await import("/index.js")).load(), []];
  for (const input of inputs) {
    const began = performance.now();
    await model.generate([input]);
    times.push(performance.now() - began);
  }
  return times;
}"""


def report(name, found, wanted):
    pairs = list(zip(found, wanted, strict=True))
    equal = sum(all(ours[key] == theirs[key] for key in ("text", "accepted", "finished")) for ours, theirs in pairs)
    print(f"{name}: {equal} of {len(pairs)} outputs and decisions equal ({equal / len(pairs):.2%})")


def compare_ids(folder, model, inputs):
    words = sorted({word for input in inputs for word in str(input).split()})
    texts = odd_texts(2000, words)
    if fields := model.codec().sources[""].featurizer.form_fields():
        texts = [dict.fromkeys(fields, "3") | {fields[n % len(fields)]: text} for n, text in enumerate(texts)]
    calls = [("featurize", text) for text in texts]
    wanted = in_python(model, *calls)
    equal = sum(agree(*pair, 1e-6) for pair in zip(in_node(folder, *calls), wanted, strict=True))
    print(f"ids: equal on {equal} of {len(calls)} synthetic strings, of which Python refuses {sum('error' in w for w in wanted)}")


def compare_speed(folder, model, inputs, rounds):
    command = ["node", "--input-type=module", "-e", TIME_NODE, (folder / "index.js").as_uri()]
    times = {"Node": [], "Python": []}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as node:
        for _ in range(rounds):
            print(json.dumps(inputs), file=node.stdin, flush=True)
            times["Node"].append(float(node.stdout.readline()))
            began = time.process_time()
            model.generate(inputs)
            times["Python"].append(time.process_time() - began)
    ours, theirs = (len(inputs) / min(seconds) for seconds in times.values())
    first = times["Python"][0] / times["Node"][0]
    print(f"inputs a second: Node {ours:.0f}, Python {theirs:.0f}: {ours / theirs:.2f}x ({first:.2f}x in the first round)")


def in_chromium(folder, inputs, wanted):
    with sync_playwright() as playwright, static_server(folder) as address:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"]).new_page()
        fetched = set()
        page.goto(address + "requirements.txt")
        page.on("request", lambda request: fetched.add(request.url.removeprefix(address)))
        report("Chromium", *in_page(page, ("generate", inputs)), wanted)
        times = page.evaluate(TIME_PAGE, inputs[:100])
    print(f"Chromium, one input: median {statistics.median(times):.1f} ms")
    sizes = {name: (folder / name).stat().st_size / 1e6 for name in fetched if not name.startswith(("blob:", "favicon"))}
    runtime = sum(size for name, size in sizes.items() if "onnxruntime" in name)
    print(f"download, uncompressed: {sum(sizes.values()) - runtime:.2f} MB, and {runtime:.1f} MB of the runtime")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--inputs", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    inputs = [example.source for example in condgen.load(args.model).examples("test")[: args.inputs]]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "web")
        shutil.copytree(args.folder, folder) if args.folder else condgen.export(args.model, folder, format="web")
        (folder / "node_modules").symlink_to(PACKAGES)
        model = condgen.load(folder)
        (wanted,) = in_python(model, ("generate", inputs))
        report("Node", *in_node(folder, ("generate", inputs)), wanted)
        compare_ids(folder, model, inputs)
        in_chromium(folder, inputs, wanted)
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        compare_speed(folder, model, inputs, args.rounds)


if __name__ == "__main__":
    main()
