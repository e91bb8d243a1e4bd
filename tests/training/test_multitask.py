from collections import Counter

import pandas
import pytest
import torch

import condgen
from toy import PAIRS, tiny_config, two_tasks


def test_one_decoder_serves_two_outputs_from_one_source(tmp_path):
    config = two_tasks(steps=150, batch_tokens=200, dropout=0, warmup=10, validate_every=999)
    condgen.train(config, tmp_path, progress=False)
    model = condgen.load(tmp_path)
    assert {name.partition("/")[0] for name in model.network.weights()} == {"encoder.german", "decoder.english"}
    assert [model.generate(["drei eins vier"], task=task)[0].text for task in ("whole", "first")] == [
        "three one four",
        "three",
    ]
    with pytest.raises(condgen.CondgenError, match="Choose one"):
        model.generate(["eins"])


@pytest.mark.parametrize(("overrides", "share"), [({}, 0.1), ({"train.temperature": 2, "tasks.first.weight": 3}, 0.5)])
def test_tasks_are_drawn_by_size_temperature_and_weight(overrides, share, tmp_path):
    drawn = Counter()

    class Tally(condgen.Callback):
        def on_update(self, update):
            drawn[update.task] += 1

    config = two_tasks(width=4, steps=200, batch_tokens=1, optimizer="sgd", validate_every=999)
    for name, count in (("whole", 90), ("first", 10)):
        config["tasks"][name]["data"]["train"] = PAIRS[20 : 20 + count]
    condgen.train(config, tmp_path, overrides=overrides, callbacks=[Tally()], progress=False)
    assert drawn["first"] / 200 == pytest.approx(share, abs=0.07)


def test_best_model_follows_the_tasks_that_select():
    from condgen.training.trainer import Validator

    scores = {"whole": {"bleu": 30, "perplexity": 1}, "first": {"bleu": 10, "perplexity": 1}}
    for selects, rank in ((True, 20), (False, 30)):
        bench = condgen.prepare(two_tasks(), overrides={"tasks.first.selects": selects})
        assert Validator(bench.model, bench._corpora).rank(scores)[0] == rank


def test_both_of_two_sources_are_read(tmp_path):
    rows = [
        {"lemma": lemma, "tags": f"V;{tag}", "form": lemma + ending}
        for lemma in ("walk", "jump", "talk")
        for tag, ending in (("PST", "ed"), ("3", "s"))
    ]
    config = tiny_config(
        data={
            "source": {"lemma": "lemma", "tags": "tags"},
            "target": "form",
            "train": pandas.DataFrame(rows),
            "dev": rows,
            "drop_overlap": False,
        },
        decoder={"tokenizer": "chars"},
        width=32,
        steps=80,
        dropout=0,
    )
    sources = {
        "lemma": {"type": "text", "tokenizer": "chars", "hidden": 16},
        "tags": {"type": "text", "hidden": 8, "tokenizer": {"type": "words", "separator": ";"}},
    }
    model = condgen.train(
        config | {"encoder": {"sources": sources}, "metrics": ["exact_match"]}, tmp_path, progress=False
    )
    assert [each.text for each in model.generate([{"lemma": "jump", "tags": "V;PST"}, "talk\tV;3"])] == [
        "jumped",
        "talks",
    ]


def test_a_loop_of_ones_own_trains_and_saves(tmp_path):
    bench = condgen.prepare(tiny_config())
    task, before = bench.model.task(), bench.model.evaluate(split="dev", metrics=["perplexity"]).scores["perplexity"]
    optimizer = torch.optim.Adam(task.parameters(), 0.02)
    assert sum(map(len, bench.batches(tokens=100))) == 100
    for batch in (batch for epoch in range(5) for batch in bench.batches(epoch, tokens=100)):
        loss = task(batch)
        (loss.total / loss.tokens).backward()
        optimizer.step()
        optimizer.zero_grad()
    bench.model.save(tmp_path / "own")
    after = condgen.load(tmp_path / "own").evaluate(*zip(*PAIRS[:10], strict=True), metrics=["perplexity"])
    assert after.scores["perplexity"] < 0.7 * before
