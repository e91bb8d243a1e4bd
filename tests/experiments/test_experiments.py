import csv
import json
import math
import random
from itertools import product

import pytest

import condgen
from condgen.cli.output import format_table
from condgen.experiments import sweeping
from toy import PAIRS, tiny_config, write_lines


def test_sweep_resumes_and_reports_mean_and_std(here, cli, monkeypatch):
    config = tiny_config(steps=2) | {"metrics": ["perplexity"]}
    (here / "task.yaml").write_text(json.dumps(config, ensure_ascii=False), encoding="utf-8")
    trained, train = [], sweeping.train

    def train_or_stop(config, folder, **options):
        trained.append(folder)
        if len(trained) == 3:
            raise KeyboardInterrupt
        return train(config, folder, **options)

    monkeypatch.setattr(sweeping, "train", train_or_stop)
    command = ["sweep", "task.yaml", "--out", "runs", "--vary", "decoder.hidden=8,12", "--seeds", "1", "2"]
    cli(*command, status=130)
    first, second = json.loads(cli(*command, "--json"))
    assert (len(trained), len(set(trained))) == (5, 4)
    a, b = second["values"]
    assert (second["mean"], second["spread"]) == pytest.approx(((a + b) / 2, abs(a - b) / math.sqrt(2)))
    assert condgen.load(second["folders"][1]).config.decoders["main"].hidden == 12
    assert f"| 8 | {first['mean']:.2f} ± {first['spread']:.2f} |" in cli(*command)
    assert float(next(csv.DictReader(cli(*command, "--table", "csv").splitlines()))["perplexity"]) == first["mean"]
    assert len(trained) == 5
    config["data"]["train"] = PAIRS[10:50]
    condgen.sweep(config, "runs", {"decoder.hidden": [8]}, progress=False)
    assert len(set(trained)) == 5  # changed data is never answered from an old run


def test_text_in_a_table_stays_text():
    rows = [{"name": "=a_b|<c> & 5%"}]
    assert format_table(rows, "csv") == "name\n'=a_b|<c> & 5%\n"
    assert format_table(rows, "markdown").endswith("| =a_b\\|\\<c\\> \\& 5% |\n")
    assert r"=a\_b$|$$<$c$>$ \& 5\% \\" in format_table(rows, "latex")


def test_interval_and_p_value_match_the_binomial():
    references = ["y"] * 400
    first, second = ["y"] * 200 + ["n"] * 200, ["n"] * 3 + ["y"] * 206 + ["n"] * 191
    base, other = condgen.compare({"a": first, "b": second}, references, ["exact_match"], trials=4000)
    assert (base.score, base.low, base.high) == pytest.approx((50, 50 - 4.9, 50 + 4.9), abs=0.4)
    assert other.p == pytest.approx(2 * sum(math.comb(12, k) for k in range(4)) / 2**12, abs=0.02)  # 9 wins, 3 losses


def evaluation(outputs):
    samples = [condgen.Sample(output, ("y",)) for output in outputs]
    generation = condgen.Generation("", tokens=(), log_prob=0, score=0, finished=True)
    return condgen.Evaluation(condgen.Scores(), samples, generations=(generation,) * len(samples))


@pytest.mark.parametrize("counts", [(3, 1), (1, 3), (2, 3)])
def test_p_value_for_unequal_numbers_of_seeds_matches_every_possible_swap(counts):
    rng = random.Random(1)
    first, second = (
        [rng.choices("yn", [right, 1 - right], k=12) for _ in range(count)]
        for count, right in zip(counts, (0.7, 0.45), strict=True)
    )
    means = [[column.count("y") / len(runs) for column in zip(*runs, strict=True)] for runs in (first, second)]
    gaps = [a - b for a, b in zip(*means, strict=True)]
    swapped = [abs(sum(signed)) for signed in product(*((gap, -gap) for gap in gaps))]
    exact = sum(gap >= abs(sum(gaps)) - 1e-9 for gap in swapped) / len(swapped)
    systems = {"a": list(map(evaluation, first)), "b": list(map(evaluation, second))}
    rows = condgen.compare(systems, metrics=["exact_match"], trials=20_000)
    assert [row.score for row in rows] == pytest.approx([100 * sum(mean) / 12 for mean in means])
    assert 0.02 < exact < 0.9
    assert rows[1].p == pytest.approx(exact, abs=0.015)


def test_identical_seeds_are_no_more_evidence_against_a_published_output_than_one(model):
    ours = model.evaluate(split="dev")
    references = [sample.references for sample in ours.samples]
    published = ["one"] * 3 + [sample.output for sample in ours.samples[3:]]
    one, three = (condgen.compare({"ours": [ours] * n, "theirs": published}, references)[1] for n in (1, 3))
    assert three.p == one.p == pytest.approx(2 / 2**3, abs=0.05)
    with pytest.raises(condgen.CondgenError, match="same examples"):
        condgen.compare({"ours": [ours] * 3, "theirs": published}, references[::-1])


def test_command_compares_models_and_files(trained, here, cli):
    targets = [target for _, target in PAIRS[20:40]]
    write_lines(here / "bad.txt", [" ".join(random.Random(0).sample(t.split(), 2)) for t in targets])
    (here / "same.txt").write_text(cli("generate", trained, "--split", "test"))
    own, same, bad = json.loads(cli("compare", trained, "same.txt", "bad.txt", "--metric", "bleu", "--json"))
    assert (own["p"], same["p"], same["score"]) == (None, 1, own["score"])
    assert bad["p"] < 0.01
    references = write_lines(here / "ref.txt", targets)
    assert (
        json.loads(cli("compare", "same.txt", "bad.txt", "--target", references, "--metric", "bleu", "--json"))[1]
        == bad
    )


def test_sweep_goes_on_past_a_run_that_diverges(here):
    config = tiny_config(steps=15, warmup=0) | {"metrics": ["perplexity"], "seed": 7}
    failed, good = condgen.sweep(config, "runs", {"train.learning_rate": [1e30, 0.01]}, progress=False)
    assert math.isnan(failed.mean)
    assert 1 < good.mean < 10
    assert condgen.load(good.folders[0]).config.seed == 7


@pytest.mark.parametrize("key", ["from", "ensemble"])
def test_sweep_notices_that_another_model_has_changed(key, model, here):
    config = {"data": tiny_config()["data"], "train": {"steps": 1}, "metrics": ["chrf"]}
    config |= {"from": "base"} if key == "from" else {"from": model.folder, "search": {"ensemble": ["base"]}}
    base, means = condgen.load(model.folder), []
    for boost in (0, 1000):
        base.task().decoder.output.bias.data[1] += boost  # of STOP
        base.save("base", overwrite=True)
        means.append(condgen.sweep(config, "runs", progress=False)[0].mean)
    assert means[0] > 90 > means[1]


def test_compare_refuses_perplexities_over_different_tokens():
    samples = {name: [condgen.Sample("", ("y",), reference_tokens=count)] for name, count in {"a": 2, "b": 3}.items()}
    systems = {name: condgen.Evaluation(condgen.Scores(), scored) for name, scored in samples.items()}
    with pytest.raises(condgen.CondgenError, match="different tokens"):
        condgen.compare(systems, metrics=["perplexity"])


def test_compare_refuses_what_it_cannot_score(model):
    silent = model.evaluate(split="dev", metrics=["perplexity"])
    for systems, message in (({"a": silent}, "no outputs"), ([silent], "by name"), ({"a": model}, "model.evaluate")):
        with pytest.raises(condgen.CondgenError, match=message):
            condgen.compare(systems)
