"""Calls of a web export that overlap in a browser, whose runtime can serve only one at a time."""

import os

import pytest

import condgen
from toy import PAIRS, tiny_config, untrained
from web import PACKAGES, static_server

pytestmark = pytest.mark.skipif(not (os.environ.get("CI") or PACKAGES.exists()), reason="needs `make node_modules`")
# Each call begins a few microtasks after the one before, and the model is released while the last one runs.
OVERLAP = """async (inputs) => {
  const model = await (await import("/index.js")).load();
  const scoreOf = (input) => model.generate([input]).then(([output]) => output.score, String);
  const [alone, calls] = [[], []];
  for (const input of inputs) alone.push(await scoreOf(input));
  for (const input of inputs) {
    calls.push(scoreOf(input));
    for (let wait = 0; wait < 3; wait++) await null;
  }
  await model.release();
  return [alone, await Promise.all(calls)];
}"""


def test_calls_that_overlap_give_what_each_gives_alone(browser, tmp_path):
    inputs, folder = [source for source, _ in PAIRS[:4]], tmp_path / "model"
    model = untrained(tiny_config())
    model.network.float()
    model.save(tmp_path / "trained")
    condgen.export(tmp_path / "trained", folder, format="web", precision="fp32", inputs=inputs)
    (folder / "node_modules").symlink_to(PACKAGES)
    with static_server(folder) as address, browser.new_page() as page:
        page.goto(f"{address}requirements.txt")
        alone, together = page.evaluate(OVERLAP, inputs)
    scores = [output.score for output in condgen.load(folder).generate(inputs)]
    assert together == alone == pytest.approx(scores, abs=1e-3)
