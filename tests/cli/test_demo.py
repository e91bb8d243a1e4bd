import re
import shlex

import condgen
from condgen.demo import write_job

FIRST_INPUTS = {
    "translate": {"토끼를 여우가 쫓았어요.": "the fox chased the rabbit"},
    "summarize": {"General Motors will buy Red Hat": "General Motors to buy Red Hat"},
    "describe": {"home[Real Madrid], home score[1], away[Ulm], away score[1]": "Real Madrid drew with Ulm, 1 to 1."},
    "extract": {
        "book a table for 12 under the name mary smith": '{"action": "book", "name": "mary smith", "guests": 12}'
    },
}


def test_demo_models_rank_a_pair_they_never_saw_and_cope_with_a_visitors_inputs(cli, here, monkeypatch):
    shown = cli("demo", "--out", "demo")
    assert "the dog barked" in shown
    matches = [float(score) for score in re.findall(r"exact_match ([\d.]+)", shown)]
    assert (len(matches), min(matches) > 80) == (6, True), shown
    assert "개가 짖었다" not in (here / "demo/translate/train.ko").read_text(encoding="utf-8").splitlines()
    targets = ["the dog barked", "the cat barked", "dog the barked", "oqc shgwqw#w 1g0"]
    scores = condgen.load("demo/translate/model").score(["개가 짖었다"] * 4, targets)
    assert scores[0] > scores[1] > scores[2] > scores[3]
    for job, pairs in FIRST_INPUTS.items():
        assert [output.text for output in condgen.load(f"demo/{job}/model").generate(list(pairs))] == [*pairs.values()]
    examples = []
    monkeypatch.setattr(condgen, "serve", lambda model, example, **options: examples.append(example.source))
    cli(*shlex.split(re.search(r"condgen (serve .*)", shown)[1]))
    assert examples == ["개가 짖었다"]


def test_demo_never_replaces_an_edited_file(cli, here):
    write_job("translate", here / "demo/translate").write_text("mine")
    assert "task.yaml is not as the demo writes it" in cli("demo", "--out", "demo", status=2)
    assert (here / "demo/translate/task.yaml").read_text() == "mine"
