"""The server's page, in a browser: on a phone by keyboard, unless a test says otherwise. The tests share one tab."""

import json
from contextlib import ExitStack

import numpy as np
import pytest
import soundfile
from PIL import Image
from playwright.sync_api import expect

import condgen
from condgen.serving.access import KeyCheck
from condgen.serving.app import make_app
from condgen.serving.messages import describe
from tiny_models import untuned
from toy import ATTACK, PAIRS, STORED, on_phone_and_desk, running, tiny_config, tone, two_tasks

RECORDS = STORED.parent / "format-3" / "record"
HEIGHT = 640


@pytest.fixture(scope="module")
def serve():
    """Gives the port of a server for a model. It starts at the first call, and runs until the last test."""
    ports = {}

    def port_for(model, **arguments):
        if model not in ports:
            ports[model] = servers.enter_context(running(make_app(model, **arguments)))
        return ports[model]

    with ExitStack() as servers:
        yield port_for


@pytest.fixture(scope="module")
def tab(browser):
    permissions = ["clipboard-read", "clipboard-write"]
    with browser.new_page(permissions=permissions) as tab:
        tab.set_default_timeout(20_000)
        expect.set_options(timeout=20_000)
        yield tab


@pytest.fixture
def page(tab, width):
    """The tab. Afterwards it checks what holds for every use of the page."""
    requests, errors = [], []
    listeners = {"request": lambda request: requests.append(request), "pageerror": lambda error: errors.append(error)}
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.set_viewport_size({"width": width, "height": HEIGHT})
    yield tab
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    tab.unroute_all()
    widest, attacked = tab.evaluate("sessionStorage.clear(), [document.documentElement.scrollWidth, window.attacked]")
    assert (widest, attacked, errors) == (width, None, [])
    assert all(request.url.removeprefix("blob:").startswith("http://127.0.0.1:") for request in requests)
    calls = [request for request in requests if request.resource_type == "fetch"]
    assert {call.headers["content-type"] for call in calls} == {"application/json"}


@pytest.fixture
def press(page, device):
    """Presses a button, a tick box or a heading that unfolds."""
    return page.click if device == "mouse" else lambda selector: page.press(selector, "Space")


@pytest.fixture
def generate(page, press):
    """Submits the form, and gives the texts of what a selector then matches."""

    def submit(selector=".text"):
        press("#generate")
        expect(page.locator("#cancel")).to_be_hidden()
        return page.locator(selector).all_inner_texts()

    return submit


@pytest.fixture(scope="module")
def table():
    return condgen.load(STORED / "table")


@pytest.fixture(scope="module")
def records():
    return condgen.load(RECORDS)


@pytest.fixture(scope="module")
def tasks():
    """An untrained model. Its task `whole` translates sentences, and `first` sums up stories."""
    config = two_tasks(width=8)
    stories = [(f"{source.capitalize()}. Eins zwei! Drei vier.", target.split()[0]) for source, target in PAIRS[:30]]
    config["tasks"]["first"]["data"] = {"train": stories[2:], "dev": stories[:2]}
    config["tasks"]["whole"]["data"] = {"train": PAIRS[2:30], "dev": PAIRS[:2]}
    return condgen.prepare(config).model


def visit(page, port):
    page.goto(f"http://127.0.0.1:{port}/")
    page.wait_for_selector("#form")


def paste(page, selector, text):
    page.focus(selector)
    page.evaluate("text => navigator.clipboard.writeText(text)", text)
    page.keyboard.press("ControlOrMeta+V")


def values(page, selector):
    return page.eval_on_selector_all(selector, "boxes => boxes.map(box => box.value)")


def offered(page):
    return page.eval_on_selector_all("#settings label:not([hidden]) [id]", "all => all.map(control => control.id)")


def focused(page):
    return page.evaluate("document.activeElement.id || document.activeElement.value")


def texts(model, inputs, **search):
    return [output.text for output in model.generate(inputs, **search)]


def n_best(model, source, **search):
    return [output.text for output in model.generate([source], **search)[0].n_best]


def answer_with(page, **output):
    """Makes the server seem to give this output for every input."""
    record = output.get("record")
    usual = {"text": json.dumps(record), "finished": True, "confidence": None, "n_best": [], "warnings": []}
    page.route("**/generate", lambda route: route.fulfill(json={"outputs": [usual | output]}))


def marks(page):
    return page.eval_on_selector_all("mark", "all => all.map(mark => [mark.textContent, mark.dataset.field])")


def test_each_line_is_an_input_unless_all_are_one_json_text(page, generate, serve, model):
    visit(page, serve(model))
    assert (page.inner_text("h1"), generate("#refusal")[0]) == ("model", "Type an input first.")
    page.fill("textarea", "{eins} zwei\n\ndrei vier! fünf sechs")
    assert generate() == texts(model, ["{eins} zwei", "drei vier! fünf sechs"])
    page.fill("textarea", '{"eins":\n"zwei"}')
    assert len(generate()) == 1
    page.fill("textarea", "eins\n" * 65)
    assert generate("#refusal") == ["That is 65 inputs. Give up to 64 at once."]


def test_a_story_is_one_input_for_a_summarizer_and_each_task_answers_in_its_way(page, press, generate, serve, tasks):
    visit(page, serve(tasks, example={"whole": "vier"}))
    page.fill("textarea", story := "Eins zwei. Drei vier.\n\nFünf sechs.")
    assert generate() == texts(tasks, story.split("\n\n"), task="whole")
    page.select_option("#task", "first")
    assert (page.inner_text("#results"), page.is_visible("#example")) == ("", False)
    assert generate() == texts(tasks, [story], task="first")
    press("#lines")
    assert len(generate()) == 2


@pytest.mark.parametrize(("repeats", "reads_lines"), [(1, True), (20, False)], ids=["commands", "leads"])
def test_lines_are_inputs_only_for_a_model_that_learnt_from_short_ones(repeats, reads_lines):
    pairs = [(f"{source} " * repeats, target.split()[0]) for source, target in PAIRS[:30]]
    model = condgen.prepare(tiny_config(width=8, data={"train": pairs[2:], "dev": pairs[:2]})).model
    assert describe(model, None, has_fallback=False).tasks["main"].reads_lines is reads_lines


def test_typed_text_outlasts_the_example_another_task_a_reload_and_going_back(page, press, serve, tasks):
    visit(page, serve(tasks, example={"whole": "vier"}))
    page.fill("textarea", "eins zwei")
    press("#example")
    page.select_option("#task", "first")
    press("summary")
    page.fill("#require", "one")
    for leave in (page.reload, lambda: (page.goto("about:blank"), page.go_back())):
        leave()
        expect(page.locator("#require")).to_be_visible()
        assert values(page, "#task, textarea") == ["first", "eins zwei", "vier", "one"]


def test_the_servers_settings_are_shown_and_only_changes_are_sent(page, press, generate, serve, trained):
    model = condgen.load(trained, overrides={"search.beam": 3, "search.n_best": 2, "search.require": ["six"]})
    visit(page, serve(model))
    assert values(page, "#count, #beam, #require") == ["2", "3", "six"]
    page.fill("textarea", "eins zwei")
    with page.expect_request("**/generate") as sent:
        assert generate() == n_best(model, "eins zwei")
    assert sent.value.post_data_json == {"task": "main", "inputs": ["eins zwei"]}
    press("summary")
    page.fill("#require", "")
    page.fill("#count", "4")
    assert generate() == n_best(model, "eins zwei", beam=4, n_best=4, require=[])


def test_a_server_that_samples_shows_its_temperature_and_can_be_told_not_to(
    page, press, generate, serve, trained, model
):
    sampler = condgen.load(trained, overrides={"search.method": "sample", "search.temperature": 4})
    visit(page, serve(sampler))
    press("summary")
    assert (page.is_checked("#sample"), page.input_value("#temperature")) == (True, "4")
    page.fill("textarea", "eins zwei")
    page.fill("#count", "20")
    assert len(set(generate())) > 5
    page.fill("#count", "2")
    press("#sample")
    assert generate() == n_best(model, "eins zwei", n_best=2)


def test_splitting_goes_with_several_outputs_and_a_required_phrase(page, press, generate, serve, model):
    visit(page, serve(model))
    page.fill("textarea", source := "eins zwei! drei vier")
    press("summary")
    page.select_option("#sentences", "never")
    assert generate() == texts(model, [source], sentences=False) != texts(model, [source])
    page.select_option("#sentences", "always")
    page.fill("#count", "3")
    page.fill("#require", "six")
    shown = generate()
    assert shown == n_best(model, source, sentences=True, n_best=3, require=["six"])
    assert ["six" in text for text in shown] == [True] * 3
    page.fill("#language", "?")
    assert "no language's code" in generate(".result .refused")[0]


def test_a_bad_setting_gets_plain_words_and_the_focus_and_a_phrase_keeps_its_commas(
    page, press, generate, serve, model
):
    visit(page, serve(model))
    page.fill("textarea", "eins zwei")
    press("summary")
    page.fill("#count", "2.5")
    press("summary")
    assert (generate("#refusal")[0], focused(page)) == (
        "Outputs for each input must be a whole number from 1 to 20.",
        "count",
    )
    page.fill("#count", "1")
    page.fill("#require", "a" * 201)
    assert generate("#refusal") == ["Give up to 8 phrases, each of up to 200 characters."]
    page.fill("#require", "1,000\n six \n")
    with page.expect_request("**/generate") as sent:
        generate()
    assert sent.value.post_data_json["search"] == {"require": ["1,000", "six"]}
    press("#sample")
    assert "turn sampling off" in generate("#refusal")[0]


@on_phone_and_desk
def test_a_request_can_be_cancelled_a_failure_is_named_and_the_focus_stays(page, press, generate, serve, model):
    visit(page, serve(model))
    page.fill("textarea", "eins zwei")
    page.route("**/generate", lambda route: None)  # never answered
    with page.expect_request("**/generate"):
        page.press("textarea", "Control+Enter")
    with page.expect_event("requestfailed"):
        press("#cancel")
    assert (page.inner_text("#progress"), page.inner_text("#refusal"), focused(page)) == ("Cancelled.", "", "generate")
    page.route("**/generate", lambda route: route.abort("connectionrefused"))
    assert generate("#refusal")[0].startswith("The server does not answer")
    page.route("**/generate", lambda route: route.fulfill(status=500, body="Internal Server Error"))
    assert (generate("#refusal")[0], focused(page)) == ("The server failed (500). Its log says why.", "generate")


def test_another_model_of_the_same_name_is_noticed_and_the_text_is_kept(page, generate):
    first, second = (condgen.prepare(tiny_config(width=width)).model for width in (8, 16))
    with running(make_app(first)) as port:
        visit(page, port)
        page.fill("textarea", "eins zwei")
        assert generate("#notice") == [""]
    with running(make_app(second), port):
        assert generate() == texts(second, ["eins zwei"])
        assert ("another model" in page.inner_text("#notice"), focused(page)) == (True, "generate")


def test_a_cut_off_output_is_marked_and_long_or_right_to_left_text_lays_out(page, generate, serve, trained):
    visit(page, serve(condgen.load(trained, overrides={"search.max_length": 1})))
    page.fill("textarea", f"שלום eins zwei\n{'x' * 500} eins zwei")
    assert generate(".cut + .warning") == ["The output was cut off at the length limit."] * 2
    assert page.eval_on_selector_all(".input p", "all => all.map(p => p.matches(':dir(rtl)'))") == [True, False]


@on_phone_and_desk
def test_a_tables_form_starts_empty_and_its_rows_can_be_added_and_removed(page, press, generate, serve, table):
    visit(page, serve(table, example={"name": "Zed", "rating": 4}))
    assert (page.locator("[placeholder]").count(), generate("#refusal")[0]) == (0, "Type an input first.")
    page.fill("[name=name]", ATTACK)
    page.fill("[name=rating]", "3")
    press("#add")
    page.keyboard.type("Wrong")
    press("#example")
    press(".row:nth-child(2) .remove")
    assert focused(page) == "Zed"
    shown = generate()
    assert shown == texts(table, [{"name": ATTACK, "rating": "3"}, {"name": "Zed", "rating": "4"}])
    assert "<script>" in shown[0]


def test_rows_that_are_pasted_into_the_form_fill_it(page, press, serve, table):
    visit(page, serve(table, example={"name": "Zed", "rating": 4}))
    paste(page, "[name=rating]", 'Rating\tName\tNote\r\n3.50\t"Al ""A""\nLee"\tx\r\n\t\t\r\n4\tBo\t\r\n')
    assert page.inner_text("#notice") == "Left out, since the model has no such field: note."
    paste(page, "[name=name] >> nth=0", '"Cy, Jr.",1\nDi,2')
    assert "no header" in page.inner_text("#notice")
    paste(page, "[name=name] >> nth=0", "Ed\t1\t2")
    assert page.inner_text("#refusal").startswith("Pasted row 1 has 3 cells, for 2 columns.")
    press("#add")
    paste(page, "[name=name] >> nth=-1", "Fay, Sr.")
    assert values(page, ".cells input") == ['Al "A" Lee', "3.50", "Bo", "4", "Cy, Jr.", "1", "Di", "2", "Fay, Sr.", ""]


def test_rows_in_any_form_reach_the_model_as_they_were_typed(page, press, generate, serve, table):
    visit(page, serve(table, example={"name": "Zed", "rating": 4}))
    press(".table summary")
    expected = texts(table, [{"name": "Al", "rating": "101.0"}, {"name": "Bo", "rating": "2"}])
    assert "101.0" in expected[0]
    for rows in [
        '[{"name": "Al", "rating": 101.0},\n {"name": "Bo", "rating": 2}]',
        '{"name": "Al", "rating": 101.0}\n{"name": "Bo", "rating": 2}',
        "name[Al], rating[101.0]\nname[Bo], rating[2]",
        "rating;name\n101.0;Al\n2;Bo\n",
    ]:
        page.fill("textarea", rows)
        assert generate() == expected, rows
    page.fill("textarea", '{"name": "Al", "rating": 3,\n "ratin": 3}')
    assert "'ratin' is ignored" in generate(".result .warning")[0]
    page.fill("textarea", "Al, 3")
    assert generate("#refusal") == ["The pasted rows need a first line that names their columns, from: name, rating."]


@on_phone_and_desk
def test_a_bad_file_fails_alone_and_captions_come_into_view_beside_their_pictures(page, generate, serve, here):
    Image.new("RGB", (4000, 100), "red").save("wide.png")
    for name, size in {"notes.txt": 1, "damaged.png": 1, "huge.png": 25_000_000}.items():
        with (here / name).open("wb") as file:
            file.truncate(size)
    visit(page, serve(condgen.load(STORED / "image")))
    assert generate("#refusal") == ["Choose a file first."]
    page.set_input_files("[type=file]", ["wide.png", "damaged.png", STORED / "red.png", "notes.txt", "huge.png"])
    assert generate() == ["a red wall"] * 2
    expect(page.locator(".result .refused")).to_contain_text(
        ["damaged.png cannot be read", "notes.txt is not a file that", "huge.png is too large"]
    )
    assert page.locator(".result figcaption").all_inner_texts()[:3] == ["wide.png", "damaged.png", "red.png"]
    picture, caption = (page.locator(f".result {part}").first.bounding_box() for part in ("img", ".text"))
    assert picture["x"] + picture["width"] <= caption["x"]
    assert 0 <= picture["y"] <= caption["y"] < picture["y"] + picture["height"] < HEIGHT / 2


def test_several_sources_of_which_one_is_a_long_stereo_recording(page, press, generate, serve, here):
    rows = [{"hint": source, "clip": str(tone(here / "a.wav")), "target": target} for source, target in PAIRS[:4]]
    encoder = {"sources": {"hint": {"type": "text", "hidden": 8}, "clip": {"type": "audio", "hidden": 8}}}
    config = tiny_config(data={"train": rows[1:], "dev": rows[:1]}) | {"encoder": encoder, "search": {"max_length": 3}}
    model = condgen.prepare(config).model
    visit(page, serve(model, example=rows[0]))
    assert page.get_attribute("[type=file]", "accept") == ".wav,.flac,.ogg,.opus,.mp3,.aif,.aiff"
    press("#example")
    assert generate() == texts(model, rows[:1])
    assert page.locator(".result audio").evaluate("async sound => (await sound.play(), sound.duration)") == 0.5
    press("#add")
    page.keyboard.type("eins")
    assert generate("#refusal") == ["Choose a file for clip."]
    soundfile.write("long.wav", 0.5 * np.sin(np.arange(45 * 44_100 * 2) / 30).reshape(-1, 2), 44_100)
    page.set_input_files("[type=file] >> nth=1", "long.wav")
    assert generate(".result:has(.text) figcaption") == ["example.wav", "long.wav"]


def test_a_tables_fields_stand_in_the_order_of_the_example(table):
    described = describe(table, {"Rating": 4, "name": "Zed"}, has_fallback=False)
    assert described.tasks["main"].sources[""].fields == ["rating", "name"]


def test_tab_reaches_every_control_in_the_order_of_the_page(page, serve, tasks):
    visit(page, serve(tasks, example={"whole": "vier"}))
    page.evaluate("document.querySelector('#settings').open = true")
    controls = page.locator(":is(a, button, input, select, summary, textarea):visible").all()
    assert len(controls) > 10
    for control in controls:
        page.keyboard.press("Tab")
        assert control.evaluate("control => control.matches(':focus-visible')")


def test_a_language_model_needs_no_input(page, generate, serve):
    model = condgen.prepare(tiny_config(width=8) | {"encoder": "none"}).model
    visit(page, serve(model))
    assert generate() == texts(model, [None])


def test_a_pretrained_model_answers(page, generate, serve):
    model = untuned("t5")
    visit(page, serve(model))
    page.fill("textarea", "eins zwei\ndrei")
    generate()
    assert page.locator(".text").all_text_contents() == texts(model, ["eins zwei", "drei"])


def test_an_exported_model_answers_and_is_offered_only_what_it_can_do(page, press, generate, serve):
    model = condgen.load(STORED.parent / "exported-1")
    visit(page, serve(model))
    assert offered(page) == ["count", "beam", "sentences"]
    page.fill("textarea", "eins zwei")
    press("summary")
    page.fill("#count", "2")
    assert generate() == n_best(model, "eins zwei", n_best=2)


@on_phone_and_desk
def test_a_record_is_shown_as_fields_with_its_span_and_its_confidence(page, press, generate, serve, records):
    (output,) = records.generate(["Eins zwei drei"])
    visit(page, serve(records))
    assert offered(page) == ["count", "beam", "sample"]
    page.fill("textarea", "Eins zwei drei")
    assert generate("dt, dd") == ["count", "3", "first", "Eins", "last", "three"]
    assert (marks(page), page.text_content(".json")) == ([["Eins", "first"]], output.text)
    verdict = f"Answered by the model, with a confidence of {int(100 * output.confidence)}%: accepted."
    assert page.inner_text(".verdict") == verdict
    press("#settings summary")
    page.fill("#count", "2")
    assert (len(generate(".record")), page.locator(".verdict").count()) == (2, 0)
    assert "calibrated for other settings" in page.inner_text("#notice")


def test_values_are_marked_as_whole_words_and_never_twice_in_one_place(page, generate, serve, records):
    stops = [{"city": "York", "nights": 2}, {"city": "New York", "nights": 2}, {"city": "서울"}]
    record = {"action": "book", "stops": stops, "note": ATTACK, "pets": [], "late": None}
    answer_with(page, record=record, confidence=0.999, accepted=False)
    visit(page, serve(records))
    page.fill("textarea", source := f"booking 2.5 days: New York 2, 서울에서, York 2 {ATTACK}")
    assert generate("dd") == ["book", "York", "2", "New York", "2", "서울", ATTACK, "[]", "null"]
    assert marks(page) == [
        ["New York", "stops[1].city"],
        ["2", "stops[0].nights"],
        ["서울", "stops[2].city"],
        ["York", "stops[0].city"],
        ["2", "stops[1].nights"],
        [ATTACK, "note"],
    ]
    assert page.text_content(".input") == source
    assert page.inner_text(".verdict") == "Answered by the model, with a confidence of 99%: not accepted."


def test_the_page_says_who_answered_and_offers_no_setting_beside_a_fallback(page, generate, serve, model):
    strict, sources = condgen.load(RECORDS), ["eins zwei drei", "sechs vier"]
    low, high = sorted(strict.generate(sources), key=lambda output: output.confidence)
    calibration = strict.calibrations["main"]
    proof = calibration.proof.model_copy(update={"threshold": (low.confidence + high.confidence) / 2})
    strict.calibrations = {"main": calibration.model_copy(update={"proof": proof})}
    expected = strict.generate(sources, fallback=model)
    visit(page, serve(strict, fallback=model))
    page.fill("textarea", "\n".join(sources))
    expect(page.locator("#settings")).to_be_hidden()
    assert generate() == [output.text for output in expected if output.answered_by == "fallback"] != []
    expect(page.locator(".verdict")).to_contain_text([f"Answered by the {output.answered_by}" for output in expected])


def test_the_key_is_asked_for_until_it_is_right_and_is_kept_only_in_the_tab(page, generate, model):
    app = make_app(model)
    app.add_middleware(KeyCheck, key="open sesame")
    with running(app) as port:
        page.goto(f"http://127.0.0.1:{port}/")
        for why, key in {
            "This server needs its key.": "wrong",
            "The server did not take that key.": "open sesame",
        }.items():
            expect(page.locator("dialog[open] #why")).to_have_text(why)
            page.keyboard.type(f"{key}\n")
        page.fill("#inputs textarea", "eins zwei")
        visit(page, port)
        assert generate() == texts(model, ["eins zwei"])
        assert page.evaluate("[localStorage.length, document.cookie, location.search]") == [0, "", ""]
        page.evaluate("sessionStorage.clear()")
        page.reload()
        page.press("dialog[open] #key", "Escape")
        expect(page.locator("#refusal")).to_contain_text("needs its key")
