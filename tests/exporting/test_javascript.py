"""A web export in Node and in Chromium, against Python on the same folder."""

import json
import os
import re
import shutil
import subprocess
import unicodedata
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from unittest import mock

import pytest
import tokenizers
from playwright.sync_api import expect

import condgen
import tiny_models
from toy import ATTACK, PAIRS, STORED, WORDS, tiny_config, untrained
from web import PACKAGES, agree, in_node, in_page, in_python, odd_texts, static_server

pytestmark = pytest.mark.skipif(
    not (os.environ.get("CI") or (shutil.which("node") and PACKAGES.exists())), reason="needs `make node_modules`"
)
MANUAL = Path(__file__).parents[2] / "docs/javascript.md"
TEXTS = odd_texts(200, [*WORDS, "eins.", "Zwei!", "Drei?"])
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
TABLES = [
    {"name": "Zed's (new) café", "Rating": 4.5, "more": [1e-7, "−$3", True, None]},
    'name[Al], rating[1,234.5]; nick_name[""]',
    '{"name": "Al", "rating": 4.50}',
    [{"name": "B", "rating": "٣٤"}, {"name": "A", "rating": "1.234,5 kg", "more": ["b", "a"]}],
    {"name": {"0": "A", "1": "B"}, "rating": {"1": 2, "0": 1}},
    [{"Subject": s, "predicate": "p", "object": o} for s, o in ("bc", "ab", "da", "xx")],
    {"name": "Al", "ratting": 3},
    {"colour": "red"},
    "{name",
    "plain text",
    {"name": "a " * 10_001},
    {"name": "Al", "more": list(range(10_001))},
    {"name": " "},
    {},
    *({"name": text, "rating": text} for text in TEXTS[:80]),
]


def _text():
    """Translates, and so splits paragraphs; copies, in subwords."""
    pairs = [(f"{source.capitalize()}.", target) for source, target in PAIRS[:60]]
    halves = {"encoder": {"tokenizer": "subwords"}, "decoder": {"tokenizer": "subwords", "copy": True}}
    return untrained(tiny_config(data={"train": pairs[2:], "dev": pairs[:2]}, **halves)), TEXTS


def _table():
    """Reads a table and a text in characters, and copies words that it lacks."""
    rows = [{"name": source, "rating": len(source), "more": [1, 2]} for source, _ in PAIRS[:30]]
    rows += [[{"subject": "a", "predicate": "p", "object": "b"}]]
    pairs = [({"facts": row, "note": "Eins"}, f"{PAIRS[index][1]}, (one).") for index, row in enumerate(rows)]
    config = tiny_config(data={"train": pairs[1:], "dev": pairs[:1]}, decoder={"copy": True})
    encoders = {"cells": {"type": "table", "hidden": 16}, "letters": config.pop("encoder") | {"tokenizer": "chars"}}
    task = {
        "data": config.pop("data"),
        "encoder": {"sources": {"facts": "cells", "note": "letters"}},
        "decoder": "main",
    }
    config |= {"encoders": encoders, "decoders": {"main": config.pop("decoder")}, "tasks": {"main": task}}
    inputs = [{"facts": table, "NOTE": text} for table, text in zip(TABLES, TEXTS, strict=False)]
    return untrained(config), [
        *inputs,
        "name[Al]\tzwei",
        "no tab",
        {"facts": "name[Al]"},
        {"facts": "name[Al]", "note": ""},
    ]


def _record():
    """Writes every kind of value."""
    pairs = [
        (
            source,
            {"first": source.split()[0], "n": 1000 * len(source), "x": index / 8, "7": [{"say": target, "b": True}]},
        )
        for index, (source, target) in enumerate(PAIRS[:40])
    ]
    halves = {"encoder": {"tokenizer": "subwords"}, "decoder": {"tokenizer": "record", "copy": True}}
    return untrained(tiny_config(data={"train": pairs[2:], "dev": pairs[:2]}, **halves), spread=0.6), TEXTS


def _t5():
    """Gains characters, and reads tables too."""
    pairs = [({"name": f"{source} {{ř}}"}, f"{target}\n{{ř}}") for source, target in PAIRS[:8]]
    pairs += PAIRS[8:10]  # so that it requires no field
    model = tiny_models.prepared(tiny_models.half("t5", prompt="eins:\n"), "t5", pairs=pairs)
    return model, ["eins {ř}", "Zwei, drei.", "vier", "eins\x85zwei </s><unk>", *TEXTS, *TABLES[:30]]


KINDS = {"text": _text, "table": _table, "record": _record, "t5": _t5}
# To tabulate all of Unicode for T5 takes seconds. These are the characters that the inputs may come to hold.
_WRITTEN = f"{TABLES}{''.join(TEXTS)}ř{bytes(range(128)).decode()}"
_CHARACTERS = sorted({*map(ord, _WRITTEN + unicodedata.normalize("NFC", _WRITTEN))})


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    """From a kind of model to its web export and its inputs. Each is made once."""
    root = tmp_path_factory.mktemp("web")

    @cache
    def folder_of(kind):
        if kind == "calibrated":
            source, inputs = STORED.with_name("format-3") / "record", [source for source, _ in PAIRS[:200]]
            words = [text.split() for text in inputs]
            records = [{"count": 3, "first": first, "last": WORDS[last]} for first, *_, last in words]
            options = {"calibrate_on": list(zip(inputs, records, strict=True))}
        else:
            model, inputs = KINDS[kind]()
            model.network.float()
            model.save(source := root / f"{kind}-trained")
            options = {"precision": "fp32", "overrides": {"search.max_length": 12}}
        with (
            mock.patch("condgen_pretrained.tokenizer._TABULATED", [_CHARACTERS]),
            mock.patch.multiple("condgen.exporting.quantization", _MIN_STORED=1, _MIN_MULTIPLIED=1),  # as if large
        ):
            condgen.export(source, root / kind, format="web", inputs=inputs[:3], **options)
        (root / kind / "node_modules").symlink_to(PACKAGES)
        return root / kind, inputs

    return folder_of


@contextmanager
def chromium(browser, folder):
    """What runs calls in a blank page of the folder's server."""
    with static_server(folder) as address, browser.new_page() as page:
        page.goto(f"{address}requirements.txt")
        yield partial(in_page, page)


def check(run, folder, calls, tolerance=1e-3):
    found, wanted = run(*calls), in_python(condgen.load(folder), *calls)
    for call, *results in zip(calls, found, wanted, strict=True):
        assert agree(*results, tolerance), call
    return found


@pytest.mark.parametrize("kind", KINDS)
def test_node_feeds_refuses_and_decodes_as_python_does(export, kind):
    folder, inputs = export(kind)
    inputs = [*inputs, "", None, 12, ["eins", 2], {"a": {"b": "c"}}, "\ud83d", {"name": "\ud83d"}, "a" * 50_001]
    calls = [("featurize", input) for input in inputs] + [("generate", [input]) for input in inputs[:30] + inputs[-8:]]
    found = check(partial(in_node, folder), folder, calls)
    assert 1 < sum("error" in result for result in found) < len(calls) * 2 / 3


def test_settings_are_obeyed_in_node_and_in_chromium(export, browser):
    folder, _ = export("text")
    inputs = ["Eins zwei. Drei z.B. vier!\nFünf", " ", "sechs", "EINS ZWEI DREI"]
    settings = [{}, {"beam": 1}, {"beam": 7, "n_best": 3}, {"max_length": 2}, {"margin": 0.01}, {"sentences": False}]
    settings += [{"no_repeat_ngram": 1, "min_length": 12}, {"max_length": None, "max_length_ratio": 0.5}]
    wrong = [{"nBest": 2}, {"beam": 0}, {"n_best": 6}, {"beam": 1.5}, {"min_length": 13}, {"method": "sample"}]
    wrong += [{"batch_size": 0}, {"length_penalty": 11}]
    calls = [("generate", inputs, given) for given in settings + wrong] + [("generate", "eins")]
    with chromium(browser, folder) as in_chromium:
        for run in (partial(in_node, folder), in_chromium):
            usual, *others = check(run, folder, calls)
            assert usual not in others
            assert (len(usual[0]["pieces"]), len(others[1][0]["n_best"]), len(others[2][2]["tokens"])) == (3, 3, 2)
            assert "Did you mean 'n_best'?" in others[len(settings) - 1]["error"]


def test_calls_that_overlap_in_a_browser_give_what_each_gives_alone(export, browser):
    folder, inputs = export("text")[0], [source for source, _ in PAIRS[:4]]
    with static_server(folder) as address, browser.new_page() as page:
        page.goto(f"{address}requirements.txt")
        alone, together = page.evaluate(OVERLAP, inputs)
    scores = [output.score for output in condgen.load(folder).generate(inputs)]
    assert together == alone == pytest.approx(scores, abs=1e-3)


def test_t5_runs_in_chromium(export, browser):
    folder, inputs = export("t5")
    with chromium(browser, folder) as in_chromium:
        (outputs,) = check(in_chromium, folder, [("generate", inputs[:3])])
    assert all(output["tokens"] for output in outputs)


def test_confidence_is_pythons_and_holds_only_for_the_calibrated_search(export):
    folder, inputs = export("calibrated")
    assert b"MatMulIntegerToFloat" in (folder / "model.onnx").read_bytes()  # int8 is the default
    calls = [("generate", [*inputs[:30], ""], given) for given in ({}, {"beam": 2}, {"min_length": 2})]
    usual, other, refused = check(partial(in_node, folder), folder, calls, tolerance=0.03)
    assert len({output["confidence"] for output in usual}) > 5
    assert {output["confidence"] for output in other} == {None}
    assert "keep to a schema" in refused["error"]


def test_the_tokenizer_file_gives_the_same_ids_in_its_own_library(export):
    folder, _ = export("text")
    library = tokenizers.Tokenizer.from_file(str(folder / "target.tokenizer.json"))
    ours = condgen.load(folder).codec().tokenizer
    assert [library.encode(text).ids for text in TEXTS] == list(map(ours.encode, TEXTS))


@pytest.mark.parametrize("name", ["model.onnx", "exported.json", "source.tokenizer.json", "calibration.json"])
def test_a_damaged_or_missing_file_is_named(export, tmp_path, name):
    copy = shutil.copytree(export("text")[0], tmp_path / "copy", symlinks=True)
    if name in ("model.onnx", "exported.json"):
        (copy / name).write_bytes((copy / name).read_bytes()[:-9] + bytes(9))
    else:
        (copy / name).unlink()
    assert in_node(copy, ("generate", []))[0]["error"].startswith(f"{name} is damaged or missing")


def test_a_released_model_says_so(export):
    *_, refused = in_node(export("text")[0], ("release",), ("release",), ("generate", ["eins"]))
    assert "was released" in refused["error"]


def test_a_folder_without_its_packages_says_to_install_them(export, tmp_path):
    copy = shutil.copytree(export("text")[0], tmp_path / "copy", ignore=shutil.ignore_patterns("node_modules"))
    assert "Run 'npm install'" in in_node(copy, ("generate", []))[0]["error"]


def test_the_page_shows_progress_and_text_as_text_and_asks_no_other_host(export, browser):
    folder, _ = export("calibrated")
    with static_server(folder) as address, browser.new_page(viewport={"width": 390, "height": 800}) as page:
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.add_init_script(
            "window.shown = []; new MutationObserver((changes) => changes.forEach(({ addedNodes }) =>"
            "shown.push(addedNodes[0]?.textContent))).observe(document, { childList: true, subtree: true })"
        )
        page.goto(address)
        page.wait_for_selector("progress", state="hidden", timeout=120_000)
        assert not page.inner_text("output")
        page.fill("textarea", text := f"{ATTACK} eins")
        assert page.evaluate("shown.some((text) => /Loading the model: [\\d.]+ of/.test(text))")
        page.click("button")
        (output,) = condgen.load(folder).generate([text])
        assert json.loads(page.inner_text(".record")) == output.record
        shown = re.search(r"confidence of (\d\.\d\d)", page.inner_text("output"))[1]
        assert float(shown) == pytest.approx(output.confidence, abs=0.03)
        page.fill("textarea", "a " * 25_001)
        page.click("button")
        expect(page.locator(".refused")).to_contain_text("over the limit of 50,000")
        assert page.evaluate("[window.attacked, document.documentElement.scrollWidth]") == [None, 390]
        assert len(page.workers) == 1
    assert all(url.removeprefix("blob:").startswith(address) for url in requests)


def test_the_manuals_example_runs_under_vite(export, browser, tmp_path):
    folder = shutil.copytree(export("text")[0], tmp_path / "model", symlinks=True)
    example = re.search(r"```js\n(.*?)```", MANUAL.read_text("utf-8"), re.S)[1]
    (tmp_path / "index.html").write_text(f'<script type="module">{example}window.text = output.text;</script>')
    subprocess.run([PACKAGES / ".bin/vite", "build", "--logLevel", "error"], cwd=tmp_path, check=True)
    (output,) = condgen.load(folder).generate(["play some jazz"])
    with static_server(tmp_path / "dist") as address, browser.new_page() as page:
        page.goto(address)
        assert page.wait_for_function("window.text", timeout=120_000).json_value() == output.text
