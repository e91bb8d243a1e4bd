"""The demo, and the tutorials that begin with its data. They share its models, which are slow to train."""

import io
import re
import shlex
import shutil
from contextlib import redirect_stdout
from pathlib import Path

import pytest

import condgen
from condgen.cli import main
from condgen.demo import write_job

TUTORIALS = Path(__file__).parents[2] / "docs/tutorials.md"
FIRST_INPUTS = {
    "translate": {"토끼를 여우가 쫓았어요.": "the fox chased the rabbit"},
    "summarize": {"General Motors will buy Red Hat": "General Motors to buy Red Hat"},
    "describe": {"home[Real Madrid], home score[1], away[Ulm], away score[1]": "Real Madrid drew with Ulm, 1 to 1."},
    "extract": {
        "book a table for 12 under the name mary smith": '{"action": "book", "name": "mary smith", "guests": 12}',
        "Book a table for two under Mary Smith": '{"action": "book", "name": "Mary Smith", "guests": 2}',
        "Could you book a table for 5 people tonight at 8?": '{"action": "book", "guests": 5}',
    },
}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """The folder in which the demo was run, and what it printed."""
    folder = tmp_path_factory.mktemp("demo")
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(io.StringIO()) as shown:
        patch.chdir(folder)
        patch.setenv("CONDGEN_CACHE", str(folder / "cache"))
        assert main(["demo"]) == 0
    return folder, shown.getvalue()


@pytest.fixture
def shown(finished, monkeypatch):
    """What the demo printed. The test runs in its folder."""
    monkeypatch.chdir(finished[0])
    return finished[1]


def load(job):
    return condgen.load(f"condgen-demo/{job}/model")


def test_demo_models_learn_and_rank_a_pair_they_never_saw(shown):
    assert "the dog barked" in shown
    matches = [float(score) for score in re.findall(r"exact_match ([\d.]+)", shown)]
    assert (len(matches), min(matches) > 80) == (6, True), shown
    assert "개가 짖었다" not in Path("condgen-demo/translate/train.ko").read_text(encoding="utf-8").splitlines()
    targets = ["the dog barked", "the cat barked", "dog the barked", "oqc shgwqw#w 1g0"]
    scores = load("translate").score(["개가 짖었다"] * 4, targets)
    assert scores[0] > scores[1] > scores[2] > scores[3]


def test_demo_models_cope_with_a_visitors_inputs_and_turn_away_what_is_off_topic(shown):
    for job, pairs in FIRST_INPUTS.items():
        assert [output.text for output in load(job).generate(list(pairs))] == [*pairs.values()]
    for job, fitting in {"translate": "개가 짖었다", "extract": "Book a table for two"}.items():
        outputs = load(job).generate([fitting, "What is the weather like?"])
        assert [output.accepted for output in outputs] == [True, False], job


def test_command_that_the_demo_suggests_serves_an_example(shown, cli, monkeypatch):
    examples = []
    monkeypatch.setattr(condgen, "serve", lambda model, example, **options: examples.append(example.source))
    cli(*shlex.split(re.search(r"condgen (serve .*)", shown)[1]))
    assert examples == [load("extract").examples("test")[0].source]


def test_tutorials_run_and_their_models_learn(shown, cli):
    for line in "".join(re.findall(r"```sh\n(.*?)```", TUTORIALS.read_text(encoding="utf-8"), re.S)).splitlines():
        if as_the_demo_did := re.fullmatch(r"condgen train (\S+)/task.yaml --out (\S+)", line):
            shutil.copytree(f"{as_the_demo_did[1]}/model", as_the_demo_did[2])
            continue
        output = cli(*shlex.split(line, comments=True)[1:])
        if line.startswith("condgen evaluate"):
            assert float(output.split()[1]) > 80, line


def test_demo_never_replaces_an_edited_file(cli, here):
    write_job("translate", here / "demo/translate").write_text("mine")
    assert "task.yaml is not as the demo writes it" in cli("demo", "--out", "demo", status=2)
    assert (here / "demo/translate/task.yaml").read_text() == "mine"
