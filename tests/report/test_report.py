import io
import json
import math
import shutil
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
import soundfile
from PIL import Image

import condgen
from condgen.report import charts
from condgen.report.views import words_of
from tiny_models import untuned
from toy import ATTACK, PAIRS, STORED, on_phone_and_desk, tiny_config, tone, two_tasks, untrained, write_lines

INPUTS = {"text": "eins zwei drei", "table": {"name": "Zed", "rating": 3}, "image": STORED / "red.png"}
WEIGHTS = "places => places.map(place => +place.style.getPropertyValue('--weight'))"
PAUSE_AT_ONCE = (
    "it => { const a = it.querySelector('audio'); a.pause(); it.querySelector('.token').click(); a.pause() }"
)


@pytest.fixture(scope="module")
def tab(browser):
    """The one page of all these tests, since a new one costs more than most of them."""
    with browser.new_page() as page:
        yield page


@pytest.fixture
def opened(tab, width):
    """Opens a report, which may load nothing else and raise no error."""
    requests, errors = [], []
    listeners = {"request": lambda request: requests.append(request.url), "pageerror": lambda e: errors.append(e)}
    for event, listener in listeners.items():
        tab.on(event, listener)

    def open_report(path="report.html", *, forced_colors="none"):
        tab.set_viewport_size({"width": width, "height": 700})
        tab.emulate_media(forced_colors=forced_colors)
        tab.mouse.move(0, 0)
        requests.clear()
        tab.goto(Path(path).absolute().as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [tab.url]
        assert tab.evaluate("document.documentElement.scrollWidth") <= width
        return tab

    yield open_report
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert not errors


@pytest.fixture
def point(tab, device):
    """Points at the first word, or Tabs to it from the word after it."""

    def tab_back():
        tab.locator(".token").nth(1).press("Shift+Tab")

    return (lambda: tab.hover(".token")) if device == "mouse" else tab_back


def pixels(locator):
    return np.asarray(Image.open(io.BytesIO(locator.screenshot())).convert("RGB")).astype(int)


def attend(page, position):
    """Makes the first word attend to one position, far more than to any other."""
    page.eval_on_selector(
        ".token",
        "(word, at) => word.dataset.weights = word.dataset.weights.split(' ').with(at, 9999).join(' ')",
        position,
    )


@pytest.mark.parametrize(("name", "place"), [("text", "p"), ("table", "td"), ("image", ".picture")])
@on_phone_and_desk
def test_pointing_at_a_word_shows_its_probability_and_where_it_looked(name, place, opened, point, here):
    model = condgen.load(STORED / name)
    condgen.write_report(model, "report.html", [condgen.Example(INPUTS[name], ("one",))])
    token = words_of(model.generate([INPUTS[name]], details=True)[0].details)[0]
    page = opened()
    point()
    assert float(page.inner_text(".chance").split()[2].rstrip(",")) == pytest.approx(math.exp(token.log_prob), abs=0.01)
    shown = page.eval_on_selector_all(f".input {place} [data-position]", WEIGHTS)
    weights = token.copied if token.copied and sum(token.copied) > 0.5 else token.attention
    assert len(shown) > 1
    assert shown == pytest.approx([0.8 * weight / max(weights) for weight in weights[: len(shown)]], abs=0.03)


def test_report_has_curves_and_intervals_and_users_text_stays_text(trained, opened, here, cli):
    shutil.copytree(trained, "model")
    sources, targets = (
        write_lines(here / "in", [f"eins {ATTACK}", "zwei", ""]),
        write_lines(here / "out", [ATTACK, "=cmd()", "x"]),
    )
    cli("report", "model", "--source", sources, "--target", targets)
    page = opened("model/report.html")
    assert page.evaluate("window.attacked") is None
    assert page.inner_text("body").count(ATTACK) == 2
    assert page.locator("figcaption").all_inner_texts() == ["training loss", "dev bleu", "dev chrf", "dev perplexity"]
    assert " to " in page.inner_text(".scores")
    cli("evaluate", "model", "--source", sources, "--target", targets, "--output", "table.csv")
    assert ",'=cmd()\n" in (here / "table.csv").read_text()


def test_attention_as_svg_and_png(here, cli):
    output = cli("attention", STORED / "text", r"eins $\x$ <b>", "--out", "a.svg")
    texts = [node.text for node in ElementTree.parse("a.svg").iter("{http://www.w3.org/2000/svg}text")]
    assert {"eins", "<", output.split()[0]} <= set(texts)
    cli("attention", STORED / "image", STORED / "red.png", "--out", "a.png")
    with Image.open("a.png") as picture:
        assert any(red > 200 and green < 150 and blue < 50 for _, (red, green, blue, _) in picture.getcolors(2**20))


def test_attention_plot_is_a_generation_with_a_figure_that_a_notebook_shows(here):
    model, text = condgen.load(STORED / "text"), "eins zwei"
    plot, (output,) = condgen.plot_attention(model, text), model.generate([text], details=True)
    assert isinstance(plot, condgen.Generation)
    assert (plot.text, plot.details) == (output.text, output.details)
    assert plot.figure.axes[0].images[0].get_array().tolist() == [list(w.attention) for w in words_of(output.details)]
    assert Image.open(io.BytesIO(plot._repr_png_())).format == "PNG"
    assert not list(here.glob("*.*"))


def test_tensorboard_gets_losses_and_scores(here):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    condgen.train(tiny_config(steps=3), "model", callbacks=[condgen.TensorBoard("events")], progress=False)
    events = EventAccumulator("events").Reload()
    assert [[event.step for event in events.Scalars(tag)] for tag in ("main/loss", "main/dev bleu")] == [[1, 2, 3], [3]]


def test_report_of_a_plain_language_model_ranks_no_outputs(here):
    model = condgen.prepare(tiny_config() | {"encoder": "none"}).model
    condgen.write_report(model, "new/report.html")
    page = (here / "new/report.html").read_text(encoding="utf-8")
    assert ("perplexity" in page, "Best outputs" in page) == (True, False)


def test_only_faults_are_worst_and_each_case_names_its_line_and_the_report_what_it_measured(model, opened, here):
    path = write_lines(here / "few.csv", ["source,target", "eins zwei,one two", "drei vier,no", "fünf sechs,five"])
    condgen.write_report(model, "report.html", model.read(path, references=True), beam=2, length_penalty=0.5)
    page = opened()
    shown = [text.split(" outputs")[0] for text in page.locator("h3, bdi").all_inner_texts()]
    assert shown == ["Worst", "few.csv:3", "no", "few.csv:4", "five", "Best", "few.csv:2", "one two"]
    assert page.inner_text(".matches").startswith("1 of 3 match")
    assert page.title().startswith(f"{model.folder.parent.name}/model")
    about, data, search = page.locator("dd").all_inner_texts()
    assert about.startswith("text → lstm") and "as at step" in about
    assert (data, search) == ("3 given examples, from few.csv", "beam 2, length_penalty 0.5")
    assert page.locator(".kept").count() == page.locator("figure").count()
    condgen.write_report(model, "report.html", [condgen.Example(source, (target,)) for source, target in PAIRS[:2]])
    assert "Worst" not in (here / "report.html").read_text(encoding="utf-8")


def test_curve_says_its_values_to_the_mouse_and_to_the_keyboard(model, opened, here):
    condgen.write_report(model, "report.html", shown=0)
    events = map(json.loads, (model.folder / "log.jsonl").read_text().splitlines())
    losses = [(event["loss"], event["step"]) for event in events if event["event"] == "train"]
    page = opened()

    def said():
        value, step = page.inner_text(".chart output").split(" at step ")
        return pytest.approx((float(value), int(step)), rel=1e-3)

    page.hover(".chart svg", position={"x": 52, "y": 50})
    assert losses[0] == said()
    page.press(".chart svg", "ArrowRight")
    assert losses[1] == said()


def test_perplexity_has_a_logarithmic_axis_from_one_and_every_loss_is_called_so(here):
    def read(values):
        events = [{"event": "train", "step": 1, "task": "t", "loss": 1, "auxiliary": {"ctc": 2}}] + [
            {"event": "validation", "step": step, "scores": {"t": {"perplexity": value}}, "best": True}
            for step, value in enumerate(values)
        ]
        return charts.read_log(write_lines(here / "log", map(json.dumps, events)), "t")[0]

    assert [chart.title for chart in read([1.1])] == ["training loss", "ctc loss", "dev perplexity"]
    assert read([1.14, 1.07])[-1].ticks[-1] == 1
    assert [y for _, y in read([512, 2, 4])[-1].points] == [0, charts.HEIGHT, charts.HEIGHT * 7 / 8]


def test_chart_marks_the_kept_step_and_does_not_stretch_noise(here):
    values = [(100, 40.0, True), (200, 40.1, True), (400, 40.05, False)]
    events = [{"event": "validation", "step": s, "scores": {"t": {"bleu": v}}, "best": best} for s, v, best in values]
    (chart,), kept = charts.read_log(write_lines(here / "log", map(json.dumps, events)), "t")
    heights = [y for _, y in chart.points]
    assert (kept, chart.kept, max(heights) - min(heights) < charts.HEIGHT / 50) == (200, chart.points[1][0], True)


def test_long_source_shows_its_attention_and_scrolls_to_it(opened, here):
    model = condgen.prepare(tiny_config()).model
    example = condgen.Example("eins " * 900 + "zwei " + "x" * 300, ("one",))
    condgen.write_report(model, "report.html", [example], min_length=1, max_length=2)
    page = opened()
    page.set_viewport_size({"width": 400, "height": 1500})
    page.eval_on_selector(
        ".token", "word => word.dataset.weights = word.dataset.weights.replace(/\\d+ \\d+$/, '999 1')"
    )
    page.hover(".token")
    assert sum(weight > 0.02 for weight in page.eval_on_selector_all("[data-position]", WEIGHTS)) > 800
    assert page.eval_on_selector(".input", "pane => pane.scrollTop > 0 && pane.scrollWidth <= pane.clientWidth")


def test_text_runs_in_the_direction_of_most_of_its_letters(opened, here):
    model = condgen.prepare(tiny_config(decoder={"tokenizer": "subwords"})).model
    example = condgen.Example("Zoë قالت مرحبا", ("ليلى said hello",))
    condgen.write_report(model, "report.html", [example], prefix="ليلى said hello", max_length=30)
    is_rtl = "all => all.map(part => part.matches(':dir(rtl)'))"
    assert opened().eval_on_selector_all(".input p, .output, .reference bdi", is_rtl) == [True, False, False]


def test_word_has_its_whole_probability_and_bytes_form_characters(opened, here):
    model = condgen.prepare(tiny_config(encoder={"tokenizer": "subwords"}, decoder={"tokenizer": "subwords"})).model
    search = {"prefix": "Zoë שלום ", "max_length": 20}
    condgen.write_report(model, "report.html", [condgen.Example("שלום Zoë", ("one",))], **search)
    page = opened()
    assert page.locator(".token").all_text_contents()[:2] == ["Zoë", " שלום"]
    assert "" not in page.locator("[data-position]").all_text_contents()
    details = model.generate(["שלום Zoë"], details=True, **search)[0].details[: len(model.token_ids("Zoë"))]
    assert float(page.get_attribute(".token", "data-log-prob")) == pytest.approx(
        sum(t.log_prob for t in details), abs=1e-3
    )


@pytest.mark.parametrize(
    ("colour", "width", "device"), [("black", 390, "keyboard"), ("white", 390, "mouse"), ("orange", 1280, "mouse")]
)
def test_attended_part_of_any_picture_is_marked_and_the_picture_keeps_its_shape(colour, opened, point, here):
    Image.new("RGB", (900, 200), colour).save("wide.png")
    model = condgen.load(STORED / "image")
    condgen.write_report(model, "report.html", [condgen.Example("wide.png", ("a",))])
    page = opened()
    before = pixels(page.locator(".picture"))
    attend(page, 0)
    point()
    changed = abs(pixels(page.locator(".picture")) - before).max(-1) > 80
    height, width = changed.shape
    assert width / height == pytest.approx(4.5, abs=0.1)
    assert changed[: height // 2, : width // 2].mean() > 0.05 and not changed[:, width // 2 + 2 :].any()
    assert page.inner_text(".source") == "wide.png"
    assert page.inner_text(".lengths").split()[::3][:2] == ["parts", str(page.locator(".picture span").count())]


@on_phone_and_desk
def test_long_recording_scrolls_at_full_height_and_a_word_plays_from_its_time(opened, point, width, device, here):
    clips = [(str(tone(here / f"{n}.wav", seconds=0.5 + n / 10)), " ".join(["do"] * n)) for n in (1, 2, 3)]
    config = tiny_config(data={"train": clips[1:], "dev": clips[:1]}) | {"encoder": {"type": "audio", "hidden": 8}}
    samples, beep = np.zeros(20 * 16000), soundfile.read(clips[0][0])[0]
    for start in (2, 15):
        samples[start * 16000 :][: len(beep)] = beep
    soundfile.write("long.wav", samples, 16000)
    example = condgen.Example("long.wav", ("do",))
    condgen.write_report(untrained(config), "report.html", [example], min_length=1, max_length=1)
    page = opened()
    starts = page.eval_on_selector_all("[data-start]", "all => all.map(box => +box.dataset.start)")
    assert starts[0] == 2 and {int(start) for start in starts} == {2, 15}
    assert page.locator(".recording img").bounding_box()["height"] == 160
    assert page.locator(".times small").last.inner_text() == "19.5 s"
    assert page.inner_text(".lengths").split()[::3][:2] == ["seconds", "20"]
    attend(page, starts.index(15))
    page.eval_on_selector("audio", "player => player.muted = true")
    point()
    assert page.inner_text(".chance").endswith("at 15.0 s")
    assert 0 < page.locator(".peak").bounding_box()["x"] < width
    page.click(".token") if device == "mouse" else page.keyboard.press("Enter")
    played = page.eval_on_selector("audio", "a => [a.paused, a.duration, a.currentTime]")
    assert played[:2] == [False, 20] and played[2] >= 14.8
    page.eval_on_selector(".case:has(audio)", PAUSE_AT_ONCE)  # which is no error


def test_probability_stands_at_each_word_that_is_tabbed_to(model, opened, width, here):
    examples = [condgen.Example(f"{source}. " * 4, ("x",)) for source, _ in PAIRS[:4]]
    condgen.write_report(model, "report.html", examples, sentences=True, max_length=1)
    page = opened()
    page.set_viewport_size({"width": width, "height": 300})
    page.focus(".chart:last-of-type svg")
    for _ in range(12):
        page.keyboard.press("Tab")
        word, note = page.eval_on_selector_all(
            ".token:focus, .chance:not(:empty)", "all => all.map(part => part.getBoundingClientRect().toJSON())"
        )
        assert 0 <= note["top"] < note["bottom"] <= 300 and 0 <= note["left"] < note["right"] <= width
        assert abs(note["top"] - word["top"]) < 40


def test_forced_colours_keep_the_focus_the_lit_words_and_the_bars(model, opened, point, here):
    condgen.write_report(model, "report.html", [condgen.Example(PAIRS[0][0], PAIRS[0][1:])])
    page = opened(forced_colors="active")
    parts = page.locator(".output"), page.locator(".input")
    before = list(map(pixels, parts))
    point()
    assert all((pixels(part) != earlier).any(-1).sum() > 200 for part, earlier in zip(parts, before, strict=True))
    assert pixels(page.locator(".bar")).mean() < 150
    assert 0.03 < (pixels(page.locator(".chance")).min(-1) > 128).mean() < 0.5  # white letters on black


def test_input_is_shown_as_it_was_given(opened, here):
    rows = [{"text": source, "table": {"b": source[:4], "a": "x"}, "target": target} for source, target in PAIRS[:30]]
    rows[1] |= {"text": "", "table": {"b": "eins", "c": "y"}}
    config = tiny_config(data={"train": rows[1:], "dev": rows[:1]})
    model = condgen.prepare(config | {"encoder": {"sources": {"text": config["encoder"], "table": "table"}}}).model
    sources = [
        {"text": "Eins ZWEI", "table": {"B": "Drei Vier", "c": "", "id": 7, "a": "X"}},
        {"text": "", "table": "b[Eins], a[x]"},
        {"text": "", "table": {}},
    ]
    assert model.facts["main"].lowercase == ["text", "table"]
    condgen.write_report(model, "report.html", [condgen.Example(source, ("?",)) for source in sources], max_length=2)
    page = opened()
    recased, partly_blank, blank = page.locator(".case").all()
    assert recased.locator(".source").all_inner_texts() == ["text", "table"]
    assert recased.locator("p [data-position]").all_text_contents() == ["Eins ", "ZWEI", " "]
    assert recased.locator("th, td").all_inner_texts() == ["B", "c", "id", "a", "Drei Vier", "", "7", "X"]
    assert partly_blank.locator(".blank, .given p").all_text_contents() == ["blank", "b[Eins], a[x]"]
    assert partly_blank.locator("th").all_inner_texts() == ["b", "a"]
    assert blank.inner_text().split("\n\n")[:3] == ["example 3 · chrF 0.0", "blank input", "no output"]
    page.hover(".token")
    assert all(any(page.eval_on_selector_all(f".input {at} [data-position]", WEIGHTS)) for at in ("p", "td"))


def test_report_has_every_task(opened, here):
    condgen.write_report(condgen.prepare(two_tasks()).model, "report.html", shown=1, max_length=2)
    page = opened()
    assert page.locator("h1").all_inner_texts() == ["Model: whole", "Model: first"]
    page.locator(".token").last.hover()
    assert page.locator(".case").last.locator(".peak").count() == page.locator(".peak").count() == 1


def test_pretrained_model_shows_attention_and_no_path(opened, here):
    example = condgen.Example("Zwei, vier und eins.", ("two",))
    condgen.write_report(untuned("t5"), "report.html", [example], min_length=1, max_length=3)
    page = opened()
    page.hover(".token")
    assert page.inner_text("dd").startswith("t5 → t5, ")
    assert (page.inner_text(".input").strip(), page.locator(".peak").count()) == (example.source, 1)


def test_exported_model_has_a_report_without_attention_beside_its_folder(opened, here, cli):
    folder = shutil.copytree(STORED.parent / "exported-1", here / "shipped")
    (output,) = condgen.load(folder).generate(["eins zwei"])
    cli(
        "report",
        folder,
        "--source",
        write_lines(here / "in", ["eins zwei"]),
        "--target",
        write_lines(here / "out", "x"),
    )
    page = opened("shipped.html")
    assert "exported to ONNX" in page.inner_text("dd") and not (folder / "report.html").exists()
    assert (page.inner_text(".input").strip(), page.inner_text(".output")) == ("eins zwei", output.text)
    assert page.locator(".token").count() == 0


def test_attention_plot_names_the_characters_that_no_font_has(here, caplog, monkeypatch):
    monkeypatch.setattr("matplotlib.font_manager.findSystemFonts", list)
    model = condgen.load(STORED / "text")
    condgen.plot_attention(model, "eins 狗", "a.svg")
    assert not caplog.text
    condgen.plot_attention(model, "eins 狗", "a.png")
    assert "No installed font has '狗'" in caplog.text


def test_attention_plot_takes_another_font_where_the_default_lacks_a_character(here, caplog, monkeypatch):
    fonts = Path(matplotlib.get_data_path(), "fonts/ttf")
    monkeypatch.setattr("matplotlib.font_manager.findSystemFonts", lambda: [str(fonts / "STIXGeneral.ttf")])
    (axes, _) = condgen.plot_attention(condgen.load(STORED / "text"), "eins の", "a.png").figure.axes
    assert (axes.get_xticklabels()[0].get_fontfamily(), caplog.text) == (["DejaVu Sans", "STIXGeneral"], "")


def test_an_ensembles_cases_show_its_own_probabilities(model, here, monkeypatch):
    other, shown = untrained(tiny_config(data={"train": PAIRS[40:], "dev": PAIRS[:20]})), []
    other.network.float()
    monkeypatch.setattr("condgen.report.cases.words_of", lambda details: shown.append(details) or list(details))
    example = condgen.Example(PAIRS[0][0], (PAIRS[0][1],))
    condgen.write_report(model, "report.html", [example], ensemble=[other])
    (together,), (alone,) = model.generate([example], ensemble=[other]), model.generate([example])
    assert sum(token.log_prob for token in shown[0]) == pytest.approx(together.log_prob, abs=1e-3)
    assert together.log_prob < alone.log_prob - 1


def test_search_line_names_other_models_without_their_paths(model, here):
    condgen.write_report(model, "report.html", shown=0, ensemble=[shutil.copytree(model.folder, here / "wide"), model])
    page = (here / "report.html").read_text(encoding="utf-8")
    assert f"beam 5, ensemble wide + {model.folder.parent.name}/model" in page and str(here.parent) not in page
