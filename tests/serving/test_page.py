"""The server's page, in a browser."""

import os
from contextlib import contextmanager
from functools import partial

import pytest
from PIL import Image
from playwright.sync_api import expect

import condgen
from condgen.serving.app import make_app
from toy import ATTACK, PAIRS, STORED, served, tiny_config, tone, two_tasks


@pytest.fixture
def opened(browser, monkeypatch):
    @contextmanager
    def open_page(model, example=None):
        monkeypatch.setattr("condgen.serving.app.make_app", partial(make_app, example=example))
        with served(model) as client, browser.new_page(viewport={"width": 500, "height": 900}) as page:
            page.set_default_timeout(20_000)
            page.goto(str(client.base_url))
            page.wait_for_selector("form")
            yield page
            assert page.evaluate("window.attacked") is None
            assert page.evaluate("document.documentElement.scrollWidth") <= 500

    return open_page


def generate(page, kind="text"):
    page.click("#generate")
    page.wait_for_selector("output p")
    return page.locator(f"output .{kind}").all_inner_texts()


def texts(model, inputs, **search):
    return [each.text for each in model.generate(inputs, **search)]


def test_page_names_the_model_and_gives_each_line_and_sentence_an_output(opened, model):
    with opened(model, PAIRS[0][0]) as page:
        assert page.inner_text("h1") == "model"
        page.click("#example")
        assert (page.input_value("textarea"), generate(page)) == (PAIRS[0][0], texts(model, [PAIRS[0][0]]))
        page.fill("textarea", "eins zwei\n\ndrei vier! fünf sechs")
        first, *sentences = texts(model, ["eins zwei", "drei vier!", "fünf sechs"])
        assert generate(page) == [first, " ".join(sentences)]
        page.select_option("#sentences", "never")
        assert generate(page) == texts(model, ["eins zwei", "drei vier! fünf sechs"], sentences=False)
        page.select_option("#sentences", "always")
        page.fill("#language", "?")
        assert "no language's code" in generate(page, "refused")[0]


def test_controls_reach_the_search(opened, model):
    with opened(model) as page:
        page.fill("textarea", "eins zwei")
        page.fill("#count", "7")
        assert generate(page) == [each.text for each in model.generate(["eins zwei"], beam=7, n_best=7)[0].n_best]
        page.fill("#count", "1")
        page.fill("#require", "six, five")
        assert {"six", "five"} <= set(generate(page)[0].split())
        page.check("#sample")
        assert "turn sampling off" in generate(page, "refused")[0]
        page.fill("#require", "")
        page.fill("#count", "20")
        page.fill("#temperature", "5")
        assert len(set(generate(page))) > 5


def test_page_is_busy_clears_a_stale_answer_and_says_what_is_wrong(opened, model):
    with opened(model) as page:
        expect(page.locator("#example")).to_be_hidden()
        assert generate(page, "refused") == ["Type an input first."]
        page.fill("textarea", "eins zwei")
        generate(page)
        page.fill("textarea", "drei")
        assert page.inner_text("output") == ""
        held = []
        page.route("**/generate", lambda route: held.append(route))
        with page.expect_request("**/generate"):
            page.click("#generate")
        expect(page.locator("#busy")).to_be_visible()
        expect(page.locator("#generate")).to_be_disabled()
        held[0].abort("connectionrefused")
        expect(page.locator(".refused")).to_contain_text("The server does not answer")
        expect(page.locator("#busy")).to_be_hidden()
        page.route("**/generate", lambda route: route.fulfill(status=500, body="Internal Server Error"))
        assert "The server failed (500)" in generate(page, "refused")[0]


def test_cut_off_output_is_marked_and_long_or_right_to_left_text_lays_out(opened, trained):
    with opened(condgen.load(trained, overrides={"search.max_length": 1})) as page:
        page.fill("textarea", f"שלום eins zwei\n{'x' * 500} eins zwei")
        assert generate(page, "warning") == ["The output was cut off at the length limit."] * 2
        assert page.locator(".cut").count() == 2
        assert page.eval_on_selector_all(".from", "all => all.map(p => p.matches(':dir(rtl)'))") == [True, False]


def test_table_has_a_form_and_rows_and_a_mistyped_field_is_named(opened):
    model = condgen.load(STORED / "table")
    with opened(model) as page:
        page.fill("[name=name]", ATTACK)
        page.fill("[name=rating]", "3")
        page.click("#add")
        page.fill(".row:last-child [name=name]", "Zed")
        page.fill(".row:last-child [name=rating]", "4")
        shown = generate(page)
        assert (shown, "<script>" in shown[0]) == (
            texts(model, [{"name": ATTACK, "rating": "3"}, {"name": "Zed", "rating": "4"}]),
            True,
        )
        page.click("summary")
        page.fill("textarea", '{"name": "Al", "rating": 3,\n "ratin": 3}')
        assert "'ratin' is ignored" in generate(page, "warning")[0]
        page.fill("textarea", '[{"name": "Al", "rating": 1},\n {"name": "Bo", "rating": 2}]')
        assert generate(page)[1:3] == texts(model, [{"name": "Al", "rating": 1}, {"name": "Bo", "rating": 2}])


def test_pictures_are_uploaded_and_fit_and_bad_ones_are_named(opened, here):
    Image.new("RGB", (4000, 100), "red").save("wide.png")
    for name, data in {"notes.txt": b"a", "fake.png": b"a", "huge.png": os.urandom(8_000_000)}.items():
        (here / name).write_bytes(data)
    with opened(condgen.load(STORED / "image")) as page:
        assert generate(page, "refused") == ["Choose a file first."]
        for name, cause in {
            "notes.txt": "is not a file that",
            "fake.png": "cannot be read",
            "huge.png": "is too",
        }.items():
            page.set_input_files("[type=file]", name)
            assert generate(page, "refused")[0].startswith(f"{name} {cause}")
        page.set_input_files("[type=file]", ["wide.png", STORED / "red.png"])
        assert (generate(page), page.locator(".from").all_inner_texts()) == (
            ["a red wall"] * 2,
            ["wide.png", "red.png"],
        )
        expect(page.locator(".preview img")).to_have_count(2)


def test_each_task_has_its_own_form(opened):
    model = condgen.prepare(two_tasks()).model
    with opened(model) as page:
        for task in ("first", "whole"):
            page.select_option("#task", task)
            assert page.inner_text("output") == ""
            page.fill("textarea", "eins zwei")
            assert generate(page) == texts(model, ["eins zwei"], task=task)


def test_several_sources_of_which_one_is_a_sound(opened, here):
    rows = [{"hint": source, "clip": str(tone(here / "a.wav")), "target": target} for source, target in PAIRS[:4]]
    encoder = {"sources": {"hint": {"type": "text", "hidden": 8}, "clip": {"type": "audio", "hidden": 8}}}
    model = condgen.prepare(tiny_config(data={"train": rows[1:], "dev": rows[:1]}) | {"encoder": encoder}).model
    with opened(model, rows[0]) as page:
        page.fill("[name=hint]", "eins")
        assert "1 for hint and 0 for clip" in generate(page, "refused")[0]
        page.click("#example")
        assert generate(page) == texts(model, rows[:1])
        assert page.eval_on_selector(".preview video", "async v => (v.muted = true, await v.play(), v.duration)") == 0.5
