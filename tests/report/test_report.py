import io
import json
import math
import shutil
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import pytest
from PIL import Image

import condgen
from condgen.report import charts
from condgen.report.views import words_of
from toy import ATTACK, PAIRS, STORED, tiny_config, two_tasks, untrained, write_lines

INPUTS = {"text": "eins zwei drei", "table": {"name": "Zed", "rating": 3}, "image": STORED / "red.png"}
WEIGHTS = "places => places.map(place => +place.style.getPropertyValue('--weight'))"


def opened(browser, path):
    page, requests = browser.new_page(), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.absolute().as_uri())
    assert [url for url in requests if not url.startswith("data:")] == [page.url]
    return page


@pytest.mark.parametrize(("name", "place"), [("text", "p"), ("table", "td"), ("image", ".picture")])
def test_pointing_at_a_word_shows_its_probability_and_where_it_looked(name, place, browser, here):
    model = condgen.load(STORED / name)
    condgen.write_report(model, "report.html", [condgen.Example(INPUTS[name], ("one",))])
    token = words_of(model.generate([INPUTS[name]], details=True)[0].details)[0]
    page = opened(browser, here / "report.html")
    page.hover(".token")
    assert float(page.inner_text(".chance").split()[2].rstrip(",")) == pytest.approx(math.exp(token.log_prob), abs=0.01)
    shown = page.eval_on_selector_all(f".input {place} [data-position]", WEIGHTS)
    weights = token.copied if token.copied and sum(token.copied) > 0.5 else token.attention
    assert len(shown) > 1
    assert shown == pytest.approx([0.8 * weight / max(weights) for weight in weights[: len(shown)]], abs=0.03)


def test_report_has_curves_and_intervals_and_users_text_stays_text(trained, browser, here, cli):
    shutil.copytree(trained, "model")
    sources, targets = (
        write_lines(here / "in", [f"eins {ATTACK}", "zwei", ""]),
        write_lines(here / "out", [ATTACK, "=cmd()", "x"]),
    )
    cli("report", "model", "--source", sources, "--target", targets)
    page = opened(browser, here / "model/report.html")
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
        assert any(red > 200 and green < 50 for _, (red, green, *_) in picture.getcolors(2**20))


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


def test_worst_come_first_and_never_stand_under_best_and_it_says_what_it_measured(model, browser, here):
    path = write_lines(here / "few.csv", ["source,target", "eins zwei,one two", "drei vier,no", "fünf sechs,five"])
    condgen.write_report(model, "report.html", model.read(path, references=True), beam=2, length_penalty=0.5)
    page = opened(browser, here / "report.html")
    shown = page.locator("h2:has-text('outputs'), bdi").all_inner_texts()
    assert [text.split(" outputs")[0] for text in shown] == ["Worst", "no", "five", "Best", "one two"]
    about, data, search = page.locator("dd").all_inner_texts()
    assert about.startswith("text → lstm") and "as at step" in about
    assert (data, search) == ("3 given examples, from few.csv", "beam 2, length_penalty 0.5")
    assert page.locator(".kept").count() == page.locator("figure").count()


def test_chart_marks_the_kept_step_and_does_not_stretch_noise(here):
    values = [(100, 40.0, True), (200, 40.1, True), (400, 40.05, False)]
    events = [{"event": "validation", "step": s, "scores": {"t": {"bleu": v}}, "best": best} for s, v, best in values]
    (chart,), kept = charts.read_log(write_lines(here / "log", map(json.dumps, events)), "t")
    heights = [y for _, y in chart.points]
    assert (kept, chart.kept, max(heights) - min(heights) < charts.HEIGHT / 50) == (200, chart.points[1][0], True)


def test_long_source_shows_its_attention_and_scrolls_to_it(browser, here):
    model = condgen.prepare(tiny_config()).model
    example = condgen.Example("eins " * 900 + "zwei " + "x" * 300, ("one",))
    condgen.write_report(model, "report.html", [example], min_length=1, max_length=2)
    page = opened(browser, here / "report.html")
    page.set_viewport_size({"width": 400, "height": 1500})
    page.eval_on_selector(
        ".token", "word => word.dataset.weights = word.dataset.weights.replace(/\\d+ \\d+$/, '999 1')"
    )
    page.hover(".token")
    assert sum(weight > 0.02 for weight in page.eval_on_selector_all("[data-position]", WEIGHTS)) > 800
    assert page.eval_on_selector(".input", "pane => pane.scrollTop > 0 && pane.scrollWidth <= pane.clientWidth")


def test_word_has_its_whole_probability_and_bytes_form_characters(browser, here):
    model = condgen.prepare(tiny_config(encoder={"tokenizer": "subwords"}, decoder={"tokenizer": "subwords"})).model
    search = {"prefix": "Zoë שלום ", "max_length": 20}
    condgen.write_report(model, "report.html", [condgen.Example("שלום Zoë", ("one",))], **search)
    page = opened(browser, here / "report.html")
    assert page.locator(".token").all_text_contents()[:2] == ["Zoë", " שלום"]
    assert "" not in page.locator("[data-position]").all_text_contents()
    assert page.eval_on_selector_all(".input p, .output", "all => all.map(p => p.matches(':dir(rtl)'))") == [
        True,
        False,
    ]
    details = model.generate(["שלום Zoë"], details=True, **search)[0].details[: len(model.token_ids("Zoë"))]
    assert float(page.get_attribute(".token", "data-log-prob")) == pytest.approx(
        sum(t.log_prob for t in details), abs=1e-3
    )


def test_picture_is_dimmed_but_for_where_the_model_looked(browser, here):
    condgen.write_report(condgen.load(STORED / "image"), "report.html", [condgen.Example(INPUTS["image"], ("a",))])
    page = opened(browser, here / "report.html")
    colours = "all => [...new Set(all.map(box => getComputedStyle(box).backgroundColor))]"
    assert page.eval_on_selector_all(".picture span", colours) == ["rgba(0, 0, 0, 0)"]
    page.eval_on_selector(".token", "word => word.dataset.weights = word.dataset.weights.replace(/^\\d+/, '400')")
    page.hover(".token")
    strongest, *others = page.eval_on_selector_all(".picture span", colours)
    assert (strongest, bool(others), all(each.startswith("rgba(0, 0, 0, 0.") for each in others)) == (
        "rgba(0, 0, 0, 0)", True, True,
    )  # fmt: skip


def test_report_has_every_task_and_every_source(browser, here):
    condgen.write_report(condgen.prepare(two_tasks()).model, "tasks.html", shown=1)
    assert opened(browser, here / "tasks.html").locator("h1").all_inner_texts() == ["Model: whole", "Model: first"]
    rows = [{"text": source, "table": {"name": source[:4]}, "target": target} for source, target in PAIRS[:4]]
    config = tiny_config(data={"train": rows[1:], "dev": rows[:1]})
    model = condgen.prepare(config | {"encoder": {"sources": {"text": config["encoder"], "table": "table"}}}).model
    condgen.write_report(model, "sources.html")
    page = opened(browser, here / "sources.html")
    page.hover(".token")
    assert all(any(page.eval_on_selector_all(f".input {at} [data-position]", WEIGHTS)) for at in ("p", "td"))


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
    monkeypatch.setattr("condgen.report.html.words_of", lambda details: shown.append(details) or list(details))
    example = condgen.Example(PAIRS[0][0], (PAIRS[0][1],))
    condgen.write_report(model, "report.html", [example], ensemble=[other])
    (together,), (alone,) = model.generate([example], ensemble=[other]), model.generate([example])
    assert sum(token.log_prob for token in shown[0]) == pytest.approx(together.log_prob, abs=1e-3)
    assert together.log_prob < alone.log_prob - 1
