"""Dev and test examples are kept out of training."""

import pytest

import condgen
from condgen.data.overlap import HeldOut, mark_seen, without_leaks
from condgen.data.splits import Splits
from toy import PAIRS, same_weights, tiny_config, two_tasks

LONG = [(source, target) for source, target in PAIRS if len(source.split()) > 3]


def kept(config):
    """The sources that each task trains on; a language model's targets."""
    tasks = {name: Splits(task) for name, task in condgen.load_config(config).tasks.items()}
    rows = without_leaks(tasks, {name: list(tasks[name].train_with_parts()) for name in tasks}, HeldOut(tasks))
    return {name: [example.source or example.references[0] for _, example in rows[name]] for name in tasks}


def test_rows_whose_source_is_held_out_are_left_out_and_counted(caplog):
    train = [*LONG[:10], (LONG[11][0].title() + "!", "leaked")]
    bench = condgen.prepare(tiny_config(data={"train": train, "dev": LONG[8:12], "test": [(LONG[0][0], "other")]}))
    assert sum(map(len, bench.batches())) == 7
    assert "leaked" not in bench.model.task().codec.tokenizer.tokens
    assert (
        "Left out 4 training rows that overlap a dev or test split; the first is at the data in memory:1" in caplog.text
    )


def test_the_same_data_as_train_and_dev_is_refused_unless_that_is_meant(caplog):
    data = {"train": PAIRS[:20], "dev": PAIRS[:20]}
    with pytest.raises(condgen.CondgenError, match=r"20 of the 20 training rows overlap.*drop_overlap"):
        condgen.check(tiny_config(data=data))
    assert len(kept(tiny_config(data=data | {"drop_overlap": False}))["main"]) == 20
    assert "Kept 20 training rows" in caplog.text


def test_a_task_with_few_distinct_sources_keeps_them_all(caplog):
    data = {"train": PAIRS[:8] * 12 + PAIRS[8:9], "dev": PAIRS[6:9]}
    assert len(kept(tiny_config(data=data))["main"]) == 97
    assert "Kept 25 training rows" in caplog.text
    assert len(kept(tiny_config(data=data | {"drop_overlap": True}))["main"]) == 72


def test_one_source_with_many_targets_is_still_a_leak():
    data = {"train": PAIRS[:1] * 12 + PAIRS[10:30], "dev": PAIRS[:5]}
    assert kept(tiny_config(data=data))["main"] == [source for source, _ in PAIRS[10:30]]


def test_a_language_model_loses_held_out_lines_but_no_stock_phrase():
    data = {"train": ["yes"] * 10 + ["one two", "two one"], "dev": ["yes", "one two"]}
    assert kept({"data": data, "encoder": "none", "decoder": "lstm"})["main"] == ["yes"] * 10 + ["two one"]


def test_rows_that_give_away_another_tasks_examples_are_left_out():
    config, stock = two_tasks(), "Sorry, I did not understand."
    dev = [("eins", "one"), ("zwei", "one two three four five"), ("nanu", stock)]
    harmless = [("drei", "one"), *((f"was {number}", stock) for number in range(10))]
    train = [("eins", "a"), ("vier", "ONE, two; three four five!"), *harmless]
    config["tasks"]["whole"]["data"] = {"train": LONG, "dev": dev}
    config["tasks"]["first"]["data"] = {"train": train, "dev": [("fünf", "five")]}
    assert kept(config)["first"] == [source for source, _ in harmless]


def test_files_of_several_sources_are_compared_by_their_paths(here):
    for folder in ("train", "dev"):
        (here / folder).mkdir()
        (here / folder / "0.png").touch()
    sources = [{"picture": name, "question": "what"} for name in ("0.png", "../dev/0.png")]
    data = {"train": {"records": [(source, "a") for source in sources], "root": "train"}}
    data["dev"] = {"records": [(sources[0], "a")], "root": "dev"}
    config = tiny_config(data=data) | {"encoder": {"sources": {"picture": "text", "question": "text"}}}
    assert kept(config)["main"] == sources[:1]


def test_a_model_that_trained_on_test_examples_is_scored_on_the_others_too(model, caplog):
    data = {"train": PAIRS[:3], "dev": PAIRS[9:10]}
    examples = [condgen.Example(PAIRS[2][0], ("wrong",)), condgen.Example(PAIRS[50][0], PAIRS[50][1:])]
    dropped, leaky = (
        condgen.load_config(tiny_config(data=data | {"drop_overlap": mode})).tasks["main"] for mode in ("auto", False)
    )
    assert (mark_seen(dropped, examples), caplog.text) == (examples, "")
    scores = model.evaluate(mark_seen(leaky, examples), metrics=["exact_match"]).scores
    assert scores.groups == {"seen": {"exact_match": 0}, "unseen": {"exact_match": 100}}
    assert "1 of these 2 examples also stand in the model's training data" in caplog.text


def test_a_run_that_left_rows_out_resumes_exactly(here):
    def train(out, steps):
        config = tiny_config(data={"train": PAIRS[5:30], "dev": PAIRS[:10]}, steps=steps, decay=0, validate_every=1)
        return condgen.train(config, out, resume=True, progress=False)

    train("cut", 1)
    assert same_weights(train("cut", 2), train("whole", 2))
