import io
import math
import shutil
from xml.etree import ElementTree

import pytest
from PIL import Image

import condgen
from toy import ATTACK, STORED, tiny_config, write_lines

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
    token = model.generate([INPUTS[name]], details=True)[0].details[0]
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
    assert plot.figure.axes[0].images[0].get_array().tolist() == [list(token.attention) for token in output.details]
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
